"""Exports a Stack as one of PyTorch's recurrent modules."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrnn.cells import Cell, GRUCell, LSTMCell, SimpleCell
from jaxrnn.cells._activations import standard_name
from jaxrnn.interop._layout import GATES
from jaxrnn.interop._peers import require
from jaxrnn.interop._weights import Weights, flatten
from jaxrnn.recurrence import Stack

_MODULES: dict[type, str] = {LSTMCell: "LSTM", GRUCell: "GRU", SimpleCell: "RNN"}


def to_torch(net: Stack, params: Mapping[str, Any]) -> Any:
    """Returns the ``torch.nn.LSTM``, ``GRU`` or ``RNN`` that computes what ``net`` does.

    Like ``net.apply`` without keywords, it is batch-first and has dropout off: call its
    ``train()`` to go on training. It holds a copy of the weights in their own floating type.
    An option that PyTorch lacks is refused by name.

    Args:
        net: A stack of ``LSTMCell``, ``GRUCell`` or ``SimpleCell``.
        params: Its parameters.
    """
    torch = require("torch")
    if not isinstance(net, Stack):
        raise ValueError(f"net must be a jaxrnn.Stack, got {type(net).__name__}.")
    if not isinstance(params, Mapping):
        raise ValueError(f"params must be the Stack's dict, got {type(params).__name__}.")
    kept = {"cell", "backward_cell", "num_layers", "bidirectional", "dropout", "wavefront"}
    _require_defaults("net", net, kept | (set() if net.bidirectional else {"merge"}))
    kind, options = _module_options("net.cell", net.cell)
    if net.backward_cell is not None:
        backward = _module_options("net.backward_cell", net.backward_cell)
        if backward != (kind, options):
            raise ValueError(
                "PyTorch runs one kind of cell in both directions, but net.backward_cell is "
                f"{backward} and net.cell is {(kind, options)}."
            )
    state = _state_dict(net, Weights(flatten(params), "params"))
    dtype = getattr(torch, jnp.result_type(*state.values()).name)
    # On the meta device nothing is initialised, which would advance PyTorch's global generator.
    module = getattr(torch.nn, kind)(
        state["weight_ih_l0"].shape[1],
        **options,
        num_layers=net.num_layers,
        bidirectional=bool(net.bidirectional),
        dropout=net.dropout if net.num_layers > 1 else 0.0,
        batch_first=True,
        device="meta",
    )
    tensors = {
        name: torch.from_numpy(np.array(value, np.float64, order="C")).to(dtype)
        for name, value in state.items()
    }
    module.load_state_dict(tensors, assign=True)
    return module.eval()


def _require_defaults(name: str, value: Any, kept: set[str]) -> None:
    """Raises unless every field outside ``kept`` has its default, which is PyTorch's only form."""
    for field in dataclasses.fields(value):
        if field.name in kept or field.name.endswith("_init"):
            continue
        default: Any = field.default
        got = getattr(value, field.name)
        if field.name.endswith("activation"):
            got, default = standard_name(got) or got, standard_name(default)
        if got != default:
            raise ValueError(
                f"{name}.{field.name} must be {default!r}, since PyTorch's recurrent modules have "
                f"no such option, got {got!r}."
            )


def _module_options(name: str, cell: Cell) -> tuple[str, dict[str, Any]]:
    if not isinstance(cell, LSTMCell | GRUCell | SimpleCell) or type(cell) not in _MODULES:
        raise ValueError(
            f"{name} must be an LSTMCell, GRUCell or SimpleCell, got {type(cell).__name__}."
        )
    _require_defaults(name, cell, {"features", "use_bias", "projection", "activation"})
    options: dict[str, Any] = {"hidden_size": int(cell.features), "bias": bool(cell.use_bias)}
    if isinstance(cell, SimpleCell):
        options["nonlinearity"] = standard_name(cell.activation)
        if options["nonlinearity"] not in ("tanh", "relu"):
            raise ValueError(
                f"{name}.activation must be jnp.tanh or jax.nn.relu, got {cell.activation!r}."
            )
    if isinstance(cell, LSTMCell) and cell.projection:
        if cell.projection >= cell.features:
            raise ValueError(
                f"{name}.projection must be below features={cell.features} for PyTorch, "
                f"got {cell.projection}."
            )
        options["proj_size"] = int(cell.projection)
    return _MODULES[type(cell)], options


def _state_dict(net: Stack, weights: Weights) -> dict[str, Array]:
    cell: Any = net.cell
    sides = {"forward": ""} | ({"backward": "_reverse"} if net.bidirectional else {})
    rows = len(GATES[type(cell)]) * cell.features
    width = len(weights.take("layer_0.forward.input_kernel", "in_features", rows))
    state = {}
    for index in range(net.num_layers):
        for side, suffix in sides.items():
            own = {
                key: weights.take(f"layer_{index}.{side}.{key}", *shape)
                for key, (shape, _) in cell.layout(width).items()
            }
            arrays = {"weight_ih": own["input_kernel"].T, "weight_hh": own["recurrent_kernel"].T}
            if "bias" in own:
                tail = own.get("candidate_bias", own["bias"][:0])
                arrays |= {"bias_ih": own["bias"], "bias_hh": jnp.pad(tail, (rows - len(tail), 0))}
            if "projection_kernel" in own:
                arrays["weight_hr"] = own["projection_kernel"].T
            state |= {f"{stem}_l{index}{suffix}": value for stem, value in arrays.items()}
        width = len(sides) * cell.out_features
    weights.finish()
    return state
