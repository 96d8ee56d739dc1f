"""Trades time for memory: keeps the carry every few steps, and recomputes the steps between."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrnn.backends._loop import Backend, Loop, Outcome
from jaxrnn.backends.xla._bfloat16 import scan_for
from jaxrnn.backends.xla._walk import read_in_place


def checkpointed(backend: Backend, loop: Loop, every: int) -> Outcome:
    """Runs ``backend`` on chunks of ``every`` steps, each under :func:`jax.checkpoint`."""
    if jax.export.is_symbolic_dim(loop.time):
        return _for_any_length(backend, loop, int(every))
    size = min(int(every), loop.time)
    return _in_chunks(backend, loop, size, *divmod(loop.time, size))


def _for_any_length(backend: Backend, loop: Loop, size: int) -> Outcome:
    """Fills the last chunk with skipped steps, since a symbolic length leaves an unknown rest."""

    def with_steps(tree: Any, count: int) -> Any:
        steps = jnp.minimum(jnp.arange(count), loop.time - 1)
        return jax.tree.map(lambda v: v.take(steps, loop.time_axis_of(v), mode="clip"), tree)

    chunks = (loop.time + size - 1) // size
    xs, mask = with_steps((loop.xs, loop.mask), chunks * size)
    lengths = loop.lengths
    if lengths is None:
        lengths = jnp.full(loop.body.batch, loop.time, jnp.int32)
    longer = loop.replace(xs=xs, mask=mask, lengths=lengths, time=chunks * size)
    carry, ys = _in_chunks(backend, longer, size, chunks, 0)
    return Outcome(carry, with_steps(ys, loop.time))


def _in_chunks(backend: Backend, loop: Loop, size: int, chunks: int, rest: int) -> Outcome:
    inputs, axis_of = (loop.xs, loop.mask), loop.time_axis_of

    def span(begin: int, count: int, size: int, carry: list[Array]) -> tuple[Any, list[Array]]:
        """Scans over ``count`` chunks of ``size`` steps from step ``begin`` on."""

        def cut(v: Array) -> Array:
            axis = axis_of(v)
            v = jax.lax.slice_in_dim(v, begin, begin + count * size, axis=axis)
            return jnp.moveaxis(
                v.reshape(*v.shape[:axis], count, size, *v.shape[axis + 1 :]), axis, 0
            )

        def join(v: Array) -> Array:
            axis = loop.time_axis
            v = jnp.moveaxis(v, 0, axis)
            return v.reshape(*v.shape[:axis], count * size, *v.shape[axis + 2 :])

        def chunk(carry: list[Array], scanned: Any) -> tuple[Any, ...]:
            start, parts = scanned
            xs, mask = read_in_place(
                inputs, parts, lambda v: jax.lax.dynamic_slice_in_dim(v, start, size, axis_of(v))
            )
            lengths = None if loop.lengths is None else loop.lengths - start
            initial = jax.tree.structure(loop.initial).unflatten(carry)
            here = loop.replace(initial=initial, xs=xs, time=size, lengths=lengths, mask=mask)
            return tuple(backend.run([here])[0])  # scan may refuse a named tuple

        starts = begin + size * jnp.arange(count, dtype=jnp.int32)
        carry, ys = scan_for(loop.body)(
            jax.checkpoint(chunk, prevent_cse=count == 1),
            carry,
            (starts, jax.tree.map(cut, inputs)),
            reverse=loop.reverse,
        )
        return carry, list(map(join, ys))

    spans = [(0, chunks, size)] + ([(chunks * size, 1, rest)] if rest else [])
    carry, pieces = jax.tree.leaves(loop.initial), []
    for begin, count, length in spans[::-1] if loop.reverse else spans:
        carry, ys = span(begin, count, length, carry)
        pieces.insert(0 if loop.reverse else len(pieces), ys)
    return Outcome(carry, jax.tree.map(lambda *v: jnp.concatenate(v, loop.time_axis), *pieces))
