"""The rules for padding and resets, at one step of any cell."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from jaxrnn.cells import Cell

Advance = Callable[[PyTree], tuple[PyTree, PyTree]]


def where(flags: Bool[Array, "*lead"] | None, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """Selects by flags over each leaf's leading axes; ``None`` is all true.

    Selecting, unlike multiplying by a mask, keeps a NaN on the other side out of values and
    gradients alike.
    """
    if flags is None:
        return chosen

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(flags, tuple(range(flags.ndim, jnp.ndim(a)))), a, b)

    return jax.tree.map(choose, chosen, otherwise)


def mark_real(lengths: Array | None, mask: Array | None, time: int, axis: int) -> Array | None:
    """Marks the real steps, with time along ``axis`` as in the mask; ``None`` if all are."""
    if lengths is None:
        return mask
    lengths = jnp.expand_dims(lengths, axis)
    others = tuple(other for other in range(lengths.ndim) if other != axis)
    return both(jnp.expand_dims(jnp.arange(time, dtype=jnp.int32), others) < lengths, mask)


def fill_padding(cell: Cell, x: PyTree, real: Bool[Array, "*lead"] | None) -> PyTree:
    """Replaces the input of skipped steps with the cell's padding input."""
    if real is None:
        return x
    # The hook sees zeros, so that padding cannot reach it even if it computes on its argument.
    filler = cell.padding_input(jax.tree.map(jnp.zeros_like, x))
    return where(real, x, jax.tree.map(lambda v, f: jnp.asarray(f, v.dtype), x, filler))


def fill_idle(cell: Cell, carry: PyTree, real: Bool[Array, "*lead"] | None) -> PyTree:
    """Replaces the carry that skipped steps read with zeros, if the cell is safe there.

    A NaN in a row that is only passed through would otherwise reach the weights' gradients.
    """
    if not cell._finite_at_zero:
        return carry
    return where(real, carry, jax.tree.map(jnp.zeros_like, carry))


def step_keywords(cell: Cell, context: PyTree, key: Any) -> dict[str, Any]:
    """The extra arguments that the cell has asked for."""
    return ({"context": context} if cell.uses_context else {}) | (
        {"key": key} if cell.uses_key else {}
    )


def bound_step(cell: Cell, params: PyTree, context: PyTree) -> Callable[..., Any]:
    """Returns ``(carry, x, real, key) -> (carry, y)``, fed the padding input where not real."""

    def step(carry: PyTree, x: PyTree, real: Array | None, key: Any) -> tuple[PyTree, PyTree]:
        keywords = step_keywords(cell, context, key)
        return cell.step(params, carry, fill_padding(cell, x, real), **keywords)

    return step


def masked_step(
    cell: Cell,
    advance: Advance,
    carry: PyTree,
    real: Bool[Array, "*batch"] | None,
    reset: Bool[Array, "*batch"] | None,
    reset_carry: PyTree,
) -> tuple[PyTree, PyTree]:
    """Runs ``advance`` from the right carry. Skipped rows keep theirs, and output zero."""
    start = carry if reset is None else where(both(reset, real), reset_carry, carry)
    new, y = advance(fill_idle(cell, start, real))
    leaves, structure = jax.tree.flatten(carry)
    new = structure.unflatten(
        jnp.asarray(n, old.dtype) for n, old in zip(jax.tree.leaves(new), leaves, strict=True)
    )
    return where(real, new, carry), where(real, y, jax.tree.map(jnp.zeros_like, y))


def both(*flags: Array | None) -> Array | None:
    """The conjunction of the flags that are given."""
    given = [f for f in flags if f is not None]
    return functools.reduce(jnp.logical_and, given) if given else None
