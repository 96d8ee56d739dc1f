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
    size = min(int(every), loop.time)
    chunks, rest = divmod(loop.time, size)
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

        def chunk(carry: list[Array], scanned: Any) -> Outcome:
            start, parts = scanned
            xs, mask = read_in_place(
                inputs, parts, lambda v: jax.lax.dynamic_slice_in_dim(v, start, size, axis_of(v))
            )
            lengths = None if loop.lengths is None else loop.lengths - start
            initial = jax.tree.structure(loop.initial).unflatten(carry)
            here = loop.replace(initial=initial, xs=xs, time=size, lengths=lengths, mask=mask)
            return backend.run([here])[0]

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
