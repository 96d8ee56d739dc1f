"""The scan as a backend, and its settings for each kind of device."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxrnn.backends._layer import Backend, Direction, Layer, Operands, Outcome, count_steps
from jaxrnn.backends.xla._hoisting import deferred, hoisted
from jaxrnn.backends.xla._loop import loop, real_flags
from jaxrnn.backends.xla._step import bound_step
from jaxrnn.cells._base import splits_input
from jaxrnn.cells._dense import DenseCell
from jaxrnn.cells._precision import carry_dtype, cast_floats


@dataclasses.dataclass(frozen=True)
class Scan(Backend):
    """A ``lax.scan`` over time. The settings change its speed, never its result.

    Attributes:
        hoist: Project all inputs before the loop, if the cell splits off its projection.
        defer: Form the weights' gradients after the loop, if the cell is a built-in one.
        pair: Run two directions as one loop, vmapped over direction.
        unroll: Steps per iteration.
        recompute: With ``defer``, keep only a step's carry and products for the backward pass,
            which repeats the rest. On a GPU each array kept is a launch, and arithmetic is not.
    """

    hoist: bool = False
    defer: bool = False
    pair: bool = False
    unroll: int = 1
    recompute: bool = False

    def run(self, layer: Layer, operands: Operands) -> tuple[Outcome, ...]:
        if self.pair and len(layer.reverse) == 2 and _alike(*operands.directions):
            return self._paired(layer, operands)
        return tuple(
            self._single(
                dataclasses.replace(layer, reverse=(reverse,)), operands._replace(directions=(d,))
            )
            for reverse, d in zip(layer.reverse, operands.directions, strict=True)
        )

    def _single(self, layer: Layer, operands: Operands) -> Outcome:
        cell, (direction,) = layer.cell, operands.directions
        splits = splits_input(cell) and count_steps(layer, operands) != 1
        dense = splits and isinstance(cell, DenseCell)
        if dense:  # widened before the loop, so that their gradients are summed in that width
            params = cast_floats(direction.params, carry_dtype(direction.params))
            operands = operands._replace(directions=(direction._replace(params=params),))

        def plain(operands: Operands) -> Outcome:
            if self.hoist and splits:
                return hoisted(layer, operands, self.unroll)
            step = bound_step(cell, operands.directions[0].params, operands.context)
            return loop(step, layer, operands, self.unroll)

        if self.defer and dense and not (cell.uses_key or cell.uses_context):
            return deferred(plain, layer, operands, self.unroll, self.recompute)
        return plain(operands)

    def _paired(self, layer: Layer, operands: Operands) -> tuple[Outcome, ...]:
        """Flips the reversed direction, which is exact because padding is skipped, not cut."""
        forward = dataclasses.replace(layer, reverse=(False,))
        real = real_flags(layer, operands)

        def orient(tree: PyTree, reverse: bool, axis: int = layer.time_axis) -> PyTree:
            return jax.tree.map(lambda v: jax.lax.rev(v, (axis,)), tree) if reverse else tree

        def oriented(d: Direction, reverse: bool) -> Operands:
            xs, mask, resets = orient((operands.xs, real, d.resets), reverse)
            d = d._replace(resets=resets, keys=orient(d.keys, reverse, 0))
            return Operands(xs, (d,), mask=mask)

        calls = map(oriented, operands.directions, layer.reverse)
        stacked = jax.vmap(lambda c: self._single(forward, c._replace(context=operands.context)))(
            jax.tree.map(lambda *v: jnp.stack(v), *calls)
        )
        outcomes = [jax.tree.map(lambda v, i=i: v[i], stacked) for i in range(2)]
        return tuple(
            Outcome(outcome.carry, *orient(outcome[1:], reverse))
            for outcome, reverse in zip(outcomes, layer.reverse, strict=True)
        )


def _alike(first: Direction, second: Direction) -> bool:
    """Whether two directions' arrays can be stacked."""
    a, b = (jax.tree.map(lambda v: (v.shape, v.dtype), d) for d in (first, second))
    return a == b


# On a GPU or TPU each operation in the loop is a launch, so as much as possible leaves it.
ACCELERATOR = Scan(hoist=True, defer=True, pair=True, unroll=4, recompute=True)


def for_cpu(layer: Layer, operands: Operands) -> Scan:
    """The fastest settings measured on a CPU for a call of this size.

    Hoisting and unrolling lose there. Deferring trades a pass over the weights' gradients at every
    step for storing that step's rows, which pays when the weights have many more rows than that.
    It also doubles the memory, so long sequences go without.
    """
    if not isinstance(layer.cell, DenseCell):
        return Scan(pair=True)
    rows = math.prod(jax.tree.leaves(operands.directions[0].initial)[0].shape[: layer.batch_rank])
    reads = jax.tree.leaves(operands.xs)[0].shape[-1] + layer.cell.out_features
    time = count_steps(layer, operands)
    known = not any(map(jax.export.is_symbolic_dim, (rows, time)))
    return Scan(pair=True, defer=known and reads >= 16 * rows and time <= 512)
