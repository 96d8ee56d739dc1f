"""The loop over time that every schedule runs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxrnn.backends._derivatives import graft
from jaxrnn.backends._layer import Layer, Operands, Outcome, count_steps
from jaxrnn.backends.xla._step import both, mark_real, masked_step


def read_in_place(whole: PyTree, scanned: PyTree, take: Callable[[Array], Array]) -> PyTree:
    """Returns ``take`` of each leaf of ``whole``, differentiated as the equal ``scanned``.

    Scanning over a batch-major input would copy all of it, while indexing it would give every
    step a gradient as large as the whole. This takes the good half of each.
    """

    def read(leaf: Array, part: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return take(leaf)
        return graft(take(jax.lax.stop_gradient(leaf)), part)

    return jax.tree.map(read, whole, scanned)


def move_axis(tree: PyTree, source: int, destination: int) -> PyTree:
    """``jnp.moveaxis`` on every leaf."""
    return jax.tree.map(lambda v: jnp.moveaxis(v, source, destination), tree)


def real_flags(layer: Layer, operands: Operands) -> Array | None:
    """:func:`mark_real` for a call."""
    return mark_real(operands.lengths, operands.mask, count_steps(layer, operands), layer.time_axis)


def loop(
    step: Callable[..., tuple[PyTree, PyTree]], layer: Layer, operands: Operands, unroll: int = 1
) -> Outcome:
    """Scans ``step(carry, x, real, key)`` over the call's only direction."""
    (direction,), (reverse,) = operands.directions, layer.reverse
    time, axis = count_steps(layer, operands), layer.time_axis
    inputs = (operands.xs, operands.mask, direction.resets)

    def body(state: tuple[Array, PyTree], scanned: Any) -> tuple[Any, Any]:
        (t, carry), (now, key) = state, scanned
        if axis != 0 and time != 1:
            now = read_in_place(inputs, now, lambda v: _index(v, t, axis))
        x, mask, reset = now
        real = both(mask, None if operands.lengths is None else t < operands.lengths)

        def advance(carry: PyTree) -> tuple[PyTree, PyTree]:
            new, y = step(carry, x, real, key)
            return new, (y, jax.tree.leaves(new) if layer.every_carry else None)

        carry, outputs = masked_step(layer.cell, advance, carry, real, reset, direction.reset_carry)
        return (t - 1 if reverse else t + 1, carry), outputs

    start = (jnp.asarray(time - 1 if reverse else 0, jnp.int32), direction.initial)
    scanned = (move_axis(inputs, axis, 0), direction.keys)
    if time == 1:
        (_, carry), outputs = body(start, jax.tree.map(lambda v: v[0], scanned))
        outputs = jax.tree.map(lambda v: v[None], outputs)
    else:
        unroll = 1 if jax.export.is_symbolic_dim(time) else unroll
        (_, carry), outputs = jax.lax.scan(body, start, scanned, reverse=reverse, unroll=unroll)
    ys, carries = move_axis(outputs, 0, axis)
    if layer.every_carry:
        carries = jax.tree.structure(carry).unflatten(carries)
        carries = jax.tree.map(lambda v, like: v.astype(like.dtype), carries, carry)
    return Outcome(carry, ys, carries)


def _index(array: Array, t: Array, axis: int) -> Array:
    return jax.lax.dynamic_index_in_dim(
        array, t, axis, keepdims=False, allow_negative_indices=False
    )
