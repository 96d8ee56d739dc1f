"""Trades time for memory: keeps the carry every few steps, and recomputes the steps between."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxrnn.backends._layer import Backend, Layer, Operands, Outcome, count_steps
from jaxrnn.backends.xla._loop import read_in_place


def checkpointed(
    backend: Backend, layer: Layer, operands: Operands, every: int
) -> tuple[Outcome, ...]:
    """Runs ``backend`` on chunks of ``every`` steps, each under :func:`jax.checkpoint`."""
    return tuple(
        _chunked(
            backend,
            dataclasses.replace(layer, reverse=(reverse,)),
            operands._replace(directions=(direction,)),
            min(int(every), count_steps(layer, operands)),
        )
        for reverse, direction in zip(layer.reverse, operands.directions, strict=True)
    )


def _chunked(backend: Backend, layer: Layer, operands: Operands, size: int) -> Outcome:
    (direction,), (reverse,), axis = operands.directions, layer.reverse, layer.time_axis
    chunks, rest = divmod(count_steps(layer, operands), size)
    inputs = (operands.xs, operands.mask, direction.resets)

    def span(begin: int, count: int, size: int, carry: PyTree) -> tuple[PyTree, PyTree]:
        """Scans over ``count`` chunks of ``size`` steps from step ``begin`` on."""

        def cut(v: Array, axis: int = axis) -> Array:
            v = jax.lax.slice_in_dim(v, begin, begin + count * size, axis=axis)
            return jnp.moveaxis(
                v.reshape(*v.shape[:axis], count, size, *v.shape[axis + 1 :]), axis, 0
            )

        def join(v: Array) -> Array:
            v = jnp.moveaxis(v, 0, axis)
            return v.reshape(*v.shape[:axis], count * size, *v.shape[axis + 2 :])

        def chunk(carry: PyTree, scanned: Any) -> tuple[PyTree, PyTree]:
            start, parts, keys = scanned
            xs, mask, resets = read_in_place(
                inputs, parts, lambda v: jax.lax.dynamic_slice_in_dim(v, start, size, axis)
            )
            lengths = None if operands.lengths is None else operands.lengths - start
            here = direction._replace(initial=carry, resets=resets, keys=keys)
            (outcome,) = backend.run(layer, Operands(xs, (here,), lengths, mask, operands.context))
            return outcome.carry, outcome[1:]

        starts = begin + size * jnp.arange(count, dtype=jnp.int32)
        keys = None if direction.keys is None else cut(direction.keys, 0)
        carry, outputs = jax.lax.scan(
            jax.checkpoint(chunk, prevent_cse=count == 1),
            carry,
            (starts, jax.tree.map(cut, inputs), keys),
            reverse=reverse,
        )
        return carry, jax.tree.map(join, outputs)

    spans = [(0, chunks, size)] + ([(chunks * size, 1, rest)] if rest else [])
    carry, pieces = direction.initial, []
    for begin, count, length in spans[::-1] if reverse else spans:
        carry, outputs = span(begin, count, length, carry)
        pieces.insert(0 if reverse else len(pieces), outputs)
    return Outcome(carry, *jax.tree.map(lambda *v: jnp.concatenate(v, axis), *pieces))
