"""Imports PyTorch's recurrent layers, and paddle.nn's, which store the same arrays."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrnn.cells import GRUCell, LSTMCell, SimpleCell
from jaxrnn.cells._dense import Params
from jaxrnn.interop._activations import STANDARD
from jaxrnn.interop._layout import GATES, BuiltIn, Imported, cell_params, stack_params
from jaxrnn.interop._peers import comes_from
from jaxrnn.interop._torch_module import read_module
from jaxrnn.interop._weights import Weights, as_array, flatten, listing
from jaxrnn.recurrence import Stack

_STEM = r"(?P<stem>weight_(?:ih|hh|hr)|bias_(?:ih|hh))"
_NAME = re.compile(_STEM + r"(?:_l(?P<layer>\d+)(?P<reverse>_reverse)?)?")
# paddle.nn lists each weight a second time, under the cell that owns it.
_PADDLE_CELL = r"(?P<layer>\d+)\.cell(?:_fw|(?P<reverse>_bw))?\."
_PADDLE_NAME = re.compile(_PADDLE_CELL + _STEM)
_QUANTISED = re.compile(r"_all_weight_values|_packed_weight_(ih|hh)")
_REWRITTEN = re.compile(rf"parametrizations\.{_STEM}|(weight|bias)_(ih|hh|hr)\w*_(orig|g|v|raw)$")


def from_torch(
    module_or_state_dict: Any, *, prefix: str = "", nonlinearity: str = "tanh"
) -> Imported:
    """Imports an LSTM, GRU or RNN, or one of their ``*Cell`` forms, from PyTorch or paddle.nn.

    The kind of cell, the layers, directions, projection and biases follow from the weights. They
    keep their floating type, and the conversion can be differentiated. A state dict of arrays
    needs no PyTorch.

    Args:
        module_or_state_dict: A module, or a mapping of tensors, NumPy arrays or JAX arrays.
        prefix: Where the layer is in a larger model, such as ``"encoder.rnn"``. The trailing dot
            is optional.
        nonlinearity: ``"tanh"`` or ``"relu"``, for a plain RNN's state dict, which does not record
            it. A module's own nonlinearity and dropout are used.

    Returns:
        ``(net, params)``: a :class:`~jaxrnn.Stack` and its parameters.
    """
    source, dropout = module_or_state_dict, 0.0
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}.")
    if not isinstance(prefix, str):
        raise ValueError(f"prefix must be a string such as 'encoder.rnn.', got {prefix!r}.")
    if isinstance(source, Mapping):
        values, prefix = _select(flatten(source), prefix)
        owner = "the state dict"
    elif comes_from("torch", source) and hasattr(source, "named_modules"):
        values, nonlinearity, dropout = read_module(source, prefix)
        owner, prefix = "the module", prefix and prefix.removesuffix(".") + "."
    else:
        raise ValueError(
            "module_or_state_dict must be a torch.nn.Module or a mapping of arrays, got "
            f"{type(source).__name__}. Files are not opened here: read one with safetensors, or "
            "with torch.load(path, weights_only=True)."
        )

    weights = Weights(values, owner, prefix)
    found = [match for name in values if (match := _NAME.fullmatch(name))]
    numbers = [int(match["layer"]) for match in found if match["layer"]]
    directions = ("", "_reverse") if any(match["reverse"] for match in found) else ("",)
    cell = _cell(weights, {m["stem"] for m in found}, "_l0" if numbers else "", nonlinearity)
    layers, width = [], "input_size"
    for index in range(max(numbers, default=0) + 1):
        suffixes = [f"_l{index}{side}" if numbers else "" for side in directions]
        forward = _direction(weights, cell, suffixes[0], width)
        width = len(forward["input_kernel"])
        layers.append([forward, *(_direction(weights, cell, s, width) for s in suffixes[1:])])
        width = len(directions) * cell.out_features
    weights.finish()
    net = Stack(cell, num_layers=len(layers), bidirectional=len(directions) == 2, dropout=dropout)
    return net, stack_params(layers)


def _select(state: dict[str, Any], prefix: str) -> tuple[dict[str, Any], str]:
    """Returns the weights under ``prefix`` by PyTorch's names, and the prefix as it was found."""
    for start in (prefix, prefix + "."):
        values = {key[len(start) :]: v for key, v in state.items() if key.startswith(start)}
        _refuse_rewritten(values, start)
        if any(_NAME.fullmatch(key) or _PADDLE_NAME.fullmatch(key) for key in values):
            return _without_paddle_names(values, start), start
    ending = re.compile(rf"({_PADDLE_CELL})?weight_(ih|hh)(_l0)?$")
    quantised = list(filter(_QUANTISED.search, state))
    ends = (ending.search(key) for key in state if key not in quantised)
    working = dict.fromkeys(end.string[: end.start()] for end in ends if end)
    if working:
        detail = f"Prefixes that would work: {listing(working)}."
    elif quantised:
        detail = f"Its recurrent weights are quantised: {listing(quantised)}."
    else:
        detail = f"No prefix would work; its keys are {listing(state)}."
    raise ValueError(
        f"The state dict has no weight_ih_l0 or weight_ih under prefix={prefix!r}. {detail}"
    )


def _refuse_rewritten(values: dict[str, Any], prefix: str) -> None:
    """Raises if the layer at ``prefix`` stores something other than its weights."""
    if keys := [prefix + key for key in values if _QUANTISED.match(key)]:
        raise ValueError(f"The weights {listing(keys)} are quantised; import the floating model.")
    if keys := [prefix + key for key in values if _REWRITTEN.match(key)]:
        raise ValueError(
            f"The entries {listing(keys)} belong to a pruned, normalised or parametrised weight, "
            "whose formula a state dict does not record. Pass the module itself."
        )


def _without_paddle_names(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    plain = {key: value for key, value in values.items() if not _PADDLE_NAME.fullmatch(key)}
    for key, value in values.items():
        if match := _PADDLE_NAME.fullmatch(key):
            name = f"{match['stem']}_l{match['layer']}{'_reverse' if match['reverse'] else ''}"
            pair = as_array(prefix + name, plain.setdefault(name, value)), as_array(key, value)
            traced = any(isinstance(array, jax.core.Tracer) for array in pair)  # pyright: ignore[reportAttributeAccessIssue]
            if not traced and not np.array_equal(*pair, equal_nan=True):
                raise ValueError(
                    f"{prefix + key!r} and {prefix + name!r} are paddle.nn's two names for one "
                    "weight, but hold different values."
                )
    return plain


def _cell(weights: Weights, stems: set[str], suffix: str, nonlinearity: str) -> BuiltIn:
    """Tells the cell from the first layer's shapes."""
    use_bias = bool(stems & {"bias_ih", "bias_hh"})
    name = "weight_hh" + suffix
    rows, columns = weights.take(name, "gates * hidden_size", "hidden_size").shape
    if "weight_hr" in stems:
        projection, features = weights.take("weight_hr" + suffix, "proj_size", "hidden_size").shape
        cell = LSTMCell(features, use_bias=use_bias, projection=projection)
    elif rows == columns:
        return SimpleCell(columns, use_bias=use_bias, activation=STANDARD[nonlinearity])
    elif rows in (3 * columns, 4 * columns):
        cell = (GRUCell if rows == 3 * columns else LSTMCell)(columns, use_bias=use_bias)
    else:
        # PyTorch keeps proj_size below hidden_size, so a lost projection always ends up here.
        hint = f" If this LSTM has a projection, 'weight_hr{suffix}' is missing."
        raise ValueError(
            f"{weights.describe(name)} must have 1 (RNN), 3 (GRU) or 4 (LSTM) times as many rows "
            f"as columns, got {(rows, columns)}.{hint if rows > 4 * columns else ''}"
        )
    if nonlinearity != "tanh":
        raise ValueError(
            f"nonlinearity={nonlinearity!r} is for a plain RNN, but {weights.describe(name)} has "
            f"the shape {(rows, columns)} of a gated {type(cell).__name__}."
        )
    return cell


def _direction(weights: Weights, cell: BuiltIn, suffix: str, width: int | str) -> Params:
    rows = len(GATES[type(cell)]) * cell.features
    params = cell_params(
        cell,
        weights.take("weight_ih" + suffix, rows, width).T,
        weights.take("weight_hh" + suffix, rows, cell.out_features).T,
        *(weights.take(stem + suffix, rows) for stem in ("bias_ih", "bias_hh") if cell.use_bias),
    )
    if isinstance(cell, LSTMCell) and cell.projection:
        shape = cell.projection, cell.features
        params["projection_kernel"] = weights.take("weight_hr" + suffix, *shape).T
    return params
