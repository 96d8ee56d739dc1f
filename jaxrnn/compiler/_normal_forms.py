"""Rewrites operations that the later passes do not know into equal ones that they do."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrnn.compiler._graph import Inliner, Value, evaluate, rewrite
from jaxrnn.compiler._step import Step

_MOST_PIECES = 64  # slices into which an indexing with constant indices is cut
_LARGEST_INDEXED = 1 << 22


def normalise(step: Step) -> Step:
    """Leaves products of one type, padding by literals, and slices in place of constant indices."""
    inliner, literal = Inliner(), set()

    def rule(old: Value, new: Value) -> Value:
        if old.literal is not None or (old.op and literal.issuperset(old.operands)):
            literal.add(old)
        function = None
        if not step.dependence[old]:
            return new
        if old.name == "dot_general" and len({v.dtype for v in (old, *old.operands)}) > 1:
            function = _promoted_product(old)
        elif old.name == "pad" and old.operands[1] not in literal:
            function = functools.partial(_pad_by_selection, old.params["padding_config"])
        elif (data := _DATA_OPERANDS.get(old.name)) and step.reads_carry(old):
            indices = [v for at, v in enumerate(old.operands) if at not in data]
            if literal.issuperset(indices) and 0 < old.operands[0].size <= _LARGEST_INDEXED:
                function = _indexing_by_slices(old, data, indices)
        return inliner.apply(function, *new.operands, source=old.op)[0] if function else new

    return step.with_outputs(rewrite(step.outputs, rule))


def _promoted_product(value: Value) -> Callable[..., Array] | None:
    dtypes = [v.dtype for v in value.operands]
    if not all(v.is_inexact for v in value.operands) or dtypes[0] == dtypes[1]:
        return None
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*dtypes)
    numbers, precision = value.params["dimension_numbers"], value.params["precision"]
    return lambda a, b: jax.lax.dot_general(
        a.astype(dtype), b.astype(dtype), numbers, precision, preferred_element_type=value.dtype
    )


def _pad_by_selection(config: Any, array: Array, filler: Array) -> Array:
    """The filler's gradient is then that of a broadcast."""
    inside = jax.lax.pad(jnp.ones_like(array, bool), False, config)
    return jnp.where(inside, jax.lax.pad(array, np.zeros((), array.dtype), config), filler)


# The operands that hold values, and not indices.
_DATA_OPERANDS = {
    "dynamic_slice": (0,),
    "gather": (0,),
    "dynamic_update_slice": (0, 1),
    "scatter": (0, 2),
    "scatter-add": (0, 2),
}


def _indexing_by_slices(
    value: Value, data: Sequence[int], indices: Sequence[Value]
) -> Callable[..., Array] | None:
    """Runs the operation on numbered positions, to see where each value of its result comes from.

    That must be a rearrangement along one axis, which leaves all other axes as they are.
    """
    assert value.op is not None
    sources = [value.operands[at] for at in data]
    adds, offset = value.name == "scatter-add", sources[0].size
    numbers = [np.arange(v.size, dtype=np.int32).reshape(v.shape) for v in sources]
    numbers[1:] = [v + offset for v in numbers[1:]]
    params = dict(value.params)
    if adds and not params["unique_indices"]:
        return None
    with jax.ensure_compile_time_eval():
        known = dict(zip(indices, evaluate(indices, {}), strict=True))
        operands = [
            numbers[data.index(at)] if at in data else known[v]
            for at, v in enumerate(value.operands)
        ]
        if value.name == "gather":
            layout = params["dimension_numbers"], params["slice_sizes"]
            source, places = operands
            moved = jax.lax.gather(source, places, *layout, mode=params["mode"], fill_value=-1)
        elif value.name.startswith("scatter"):
            target, places, updates = operands
            layout = params["dimension_numbers"]
            moved = jax.lax.scatter(target, places, updates, layout, mode=params["mode"])
        else:
            (moved,) = value.op.bind(operands)
    moved, shape = np.asarray(moved), sources[0].shape
    for axis in reversed(range(len(shape))):
        along = (*shape[:axis], -1, *shape[axis + 1 :])
        line = offset // shape[axis]
        if any(v.size % line for v in (moved, *numbers)):
            continue
        table, result = (
            np.concatenate([v.reshape(along) for v in numbers], axis),
            moved.reshape(along),
        )
        first = (*[0] * axis, slice(None), *[0] * (len(shape) - axis - 1))
        spots = {number: spot for spot, number in enumerate(table[first].tolist())}
        picks = [spots.get(number, 0) for number in result[first].tolist()]
        runs = [
            [p for _, p in run]
            for _, run in itertools.groupby(enumerate(picks), lambda e: e[1] - e[0])
        ]
        if 0 < len(runs) <= _MOST_PIECES and np.array_equal(table.take(picks, axis), result):
            return functools.partial(_take_runs, data, along, axis, runs, adds, value.shape)
    return None


def _take_runs(
    data: Sequence[int],
    along: Sequence[int],
    axis: int,
    runs: Sequence[Sequence[int]],
    adds: bool,
    shape: Sequence[int],
    *operands: Array,
) -> Array:
    first, *updates = (operands[at].reshape(along) for at in data)
    table = jnp.concatenate([jnp.zeros_like(first) if adds else first, *updates], axis)
    taken = jnp.concatenate(
        [jax.lax.slice_in_dim(table, r[0], r[-1] + 1, axis=axis) for r in runs], axis
    )
    return (first + taken if adds else taken).reshape(shape)
