"""Imports Flax's own cells, from linen and from NNX."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrnn.cells import GRUCell, LSTMCell, SimpleCell
from jaxrnn.interop._layout import GATES, BuiltIn, Imported, cell_params, stack_params
from jaxrnn.interop._peers import definer, package_of
from jaxrnn.interop._weights import Weights, flatten, listing
from jaxrnn.recurrence import Stack

_KINDS = ("LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell")


def from_flax(cell: Any, params: Mapping[str, Any]) -> Imported:
    """Imports Flax's ``LSTMCell``, ``OptimizedLSTMCell``, ``GRUCell`` or ``SimpleCell``.

    Args:
        cell: The linen or NNX cell, which gives the width, the activations and ``residual``.
        params: The cell's own parameters: a dict, with or without partitioning metadata, or
            ``nnx.state(cell)``. If you pass a larger tree, the error names the paths that would
            work.

    Returns:
        ``(net, params)``: a :class:`~jaxrnn.Stack` and its parameters, as plain arrays.
    """
    ours, inputs, recurrents = _describe(cell)
    if not isinstance(params, Mapping):
        raise ValueError(
            f"params must be a dict or an nnx.State, got {type(params).__name__}. For an NNX "
            "cell, pass nnx.state(cell)."
        )
    _check_level(params, inputs + recurrents, type(cell).__name__)
    _check_start(cell, ours.features)
    weights = Weights(_unboxed(flatten(params)), "params")
    block = len(GATES[type(ours)]) * ours.features // len(inputs)

    def joined(names: list[str], leaf: str, *rows: int) -> Array:
        return jnp.concatenate([weights.take(f"{n}.{leaf}", *rows, block) for n in names], axis=-1)

    width = len(weights.take(f"{inputs[0]}.kernel", "in_features", block))
    input_kernel = joined(inputs, "kernel", width)
    recurrent_kernel = joined(recurrents, "kernel", ours.features)
    if getattr(cell, "residual", False):  # h is added inside the activation
        recurrent_kernel += jnp.eye(ours.features, dtype=recurrent_kernel.dtype)
    bias = joined(recurrents if isinstance(ours, LSTMCell) else inputs, "bias")
    converted = cell_params(ours, input_kernel, recurrent_kernel, bias)
    if "hn" in recurrents:
        converted["candidate_bias"] = weights.take("hn.bias", block)
    weights.finish()
    return Stack(ours), stack_params([[converted]])


def _describe(cell: Any) -> tuple[BuiltIn, list[str], list[str]]:
    """Returns our cell, and the names of Flax's input and recurrent layers in gate order."""
    cls = definer(cell, "__call__")
    if cls is None or package_of(cls) != "flax" or cls.__name__ not in _KINDS:
        hint = ""
        if hasattr(cell, "cell") or hasattr(cell, "forward_rnn"):
            hint = " Pass the cell inside it, one direction at a time."
        elif any(package_of(c) == "flax" and c.__name__ in _KINDS for c in type(cell).__mro__):
            hint = " It overrides __call__; pass the plain cell if it still computes the same."
        got = f"the class {cell.__name__}" if isinstance(cell, type) else type(cell).__name__
        raise ValueError(f"cell must be one of Flax's {', '.join(_KINDS)}, got {got}.{hint}")
    is_nnx = cls.__module__.startswith("flax.nnx")
    features, activation = cell.hidden_features if is_nnx else cell.features, cell.activation_fn
    if cls.__name__ == "SimpleCell":
        ours, gates = SimpleCell(features, activation=activation), [""]
    else:
        shared = {"gate_activation": cell.gate_fn, "candidate_activation": activation}
        if cls.__name__ == "GRUCell":
            ours = GRUCell(features, **shared)
        else:
            ours = LSTMCell(features, **shared, cell_activation=activation)
        gates = GATES[type(ours)]
    if is_nnx and cls.__name__ != "LSTMCell":
        return ours, ["dense_i"], ["dense_h"]
    inputs = ["if_" if is_nnx and gate == "f" else f"i{gate}" for gate in gates]
    return ours, inputs, [f"h{gate}" for gate in gates]


def _check_level(params: Mapping[str, Any], names: list[str], kind: str) -> None:
    """Raises if the cell's layers are further down in ``params``, or nowhere."""

    def paths(tree: Any, path: str) -> list[str]:
        if not isinstance(tree, Mapping):
            return []
        below = [p for key, value in tree.items() for p in paths(value, f"{path}[{key!r}]")]
        return [path] if all(name in tree for name in names) else below

    leaves = flatten(params)
    if all(f"{name}.kernel" in leaves for name in names):
        return
    if working := [path for path in paths(params, "params") if path != "params"]:
        raise ValueError(
            f"params must be the {kind}'s own subtree, with the keys {listing(names)}, got "
            f"{listing(params)}. Paths that would work: {', '.join(working)}."
        )


def _check_start(cell: Any, features: int) -> None:
    if cell.carry_init is None:
        return
    with jax.ensure_compile_time_eval():
        start = cell.carry_init(jax.random.key(0), (1, features), jnp.float32)
    if np.asarray(start).any():
        raise ValueError(
            "cell.carry_init must give zeros, which is where a Stack starts. Import a cell with "
            "the default carry_init, and pass the other state as initial_carry."
        )


def _unboxed(leaves: dict[str, Any]) -> dict[str, Any]:
    """Strips variables and partitioning metadata. An NNX cell's random stream is no weight."""
    from flax.core import meta  # only here, so that the other importers do not load Flax

    # NNX fails to import on some versions of JAX. Whoever holds its variables has imported it.
    nnx = sys.modules.get("flax.nnx")
    return {
        name: leaf.get_value() if nnx and isinstance(leaf, nnx.Variable) else meta.unbox(leaf)
        for name, leaf in leaves.items()
        if not name.startswith("rngs.")
    }
