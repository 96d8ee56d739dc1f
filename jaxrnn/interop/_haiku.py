"""Imports Haiku's LSTM, GRU and VanillaRNN from their parameters alone."""

import re
from collections.abc import Mapping
from typing import Any

import jax

from jaxrnn.cells import GRUCell, LSTMCell, SimpleCell
from jaxrnn.cells._dense import Params
from jaxrnn.interop._layout import BuiltIn, Imported, cell_params, stack_params
from jaxrnn.interop._weights import Weights, flatten, listing
from jaxrnn.recurrence import Stack

# A core's scope, then a weight that only a core would have there.
_CORE = re.compile(r"(?P<gru>(?:.*/)?)w_[ih]|(?P<linear>.*[^~]/)linear(?:_1)?/w")


def from_haiku(params: Mapping[str, Any]) -> Imported:
    """Imports an ``hk.LSTM``, ``hk.GRU`` or ``hk.VanillaRNN``. Haiku need not be installed.

    Haiku's LSTM adds 1 to its forget gate at every step. That 1 becomes part of the stored bias.

    Args:
        params: The parameters of one core, under any name and scope, such as
            ``{"model/~/lstm/linear": {"w": ..., "b": ...}}``. If you pass several cores, the
            error lists their scopes.

    Returns:
        ``(net, params)``: a :class:`~jaxrnn.Stack` and its parameters.
    """
    if not isinstance(params, Mapping):
        raise ValueError(f"params must be Haiku's dict of modules, got {type(params).__name__}.")
    values = {key.replace(".", "/"): value for key, value in flatten(params, "/").items()}
    matches = filter(None, map(_CORE.fullmatch, values))
    scopes = list(dict.fromkeys(match["linear"] or match["gru"] for match in matches))
    # A module that owns another candidate is a model with a Linear of its own, and no core.
    scopes = [s for s in scopes if not any(t != s and t.startswith(s) for t in scopes)]
    if not scopes:
        raise ValueError(
            "params must hold a Haiku core, with names such as 'lstm/linear/w' or 'gru/w_i', "
            f"got {listing(values)}."
        )
    scope = scopes[0]
    hint = (
        " Select one core, as in {k: v for k, v in params.items() if (k + '/').startswith("
        f"{scope!r})}}."
    )
    if len(scopes) > 1:
        raise ValueError(f"params must hold one core, got the scopes {listing(scopes)}.{hint}")

    weights = Weights(values, "params")
    name = scope.removesuffix("/").rpartition("/")[2]
    if scope + "w_i" in weights or scope + "w_h" in weights:
        read = _gru
    elif re.fullmatch(r"lstm(_\d+)?", name):
        read = _lstm
    elif name.startswith("vanilla_rnn") or any(f"{scope}linear_1/{k}" in weights for k in "wb"):
        read = _vanilla
    else:
        read = _lstm
    cell, converted = read(weights, scope)
    weights.finish(hint)
    return Stack(cell), stack_params([[converted]])


def _lstm(weights: Weights, scope: str) -> tuple[BuiltIn, Params]:
    kernel = weights.take(scope + "linear/w", "input_size + hidden_size", "4 * hidden_size")
    features, rest = divmod(kernel.shape[1], 4)
    if rest or len(kernel) <= features:
        raise ValueError(
            f"{weights.describe(scope + 'linear/w')} must have shape (input_size + hidden_size, "
            f"4 * hidden_size) for an LSTM, got {kernel.shape}."
        )
    cell, bias = LSTMCell(features), weights.take(scope + "linear/b", 4 * features)
    params = cell_params(cell, kernel[:-features], kernel[-features:], bias, order="igfo")
    return cell, params | {"bias": params["bias"].at[features : 2 * features].add(1)}


def _gru(weights: Weights, scope: str) -> tuple[BuiltIn, Params]:
    features = len(weights.take(scope + "w_h", "hidden_size", "3 * hidden_size"))
    cell = GRUCell(features, reset_after=False)
    params = cell_params(
        cell,
        weights.take(scope + "w_i", "input_size", 3 * features),
        weights.take(scope + "w_h", features, 3 * features),
        weights.take(scope + "b", 3 * features),
        order="zrn",
    )
    # Haiku's z admits the candidate where ours keeps the state, and 1 - sigmoid(x) = sigmoid(-x).
    z = slice(features, 2 * features)
    return cell, {name: value.at[..., z].set(-value[..., z]) for name, value in params.items()}


def _vanilla(weights: Weights, scope: str) -> tuple[BuiltIn, Params]:
    kernel = weights.take(scope + "linear/w", "input_size", "hidden_size")
    features, second = kernel.shape[1], scope + "linear_1/b"
    cell = SimpleCell(features, activation=jax.nn.relu)
    return cell, cell_params(
        cell,
        kernel,
        weights.take(scope + "linear_1/w", features, features),
        weights.take(scope + "linear/b", features),
        weights.take(second, features) if second in weights else None,  # double_bias
    )
