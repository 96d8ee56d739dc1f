"""Runs one layer: prepares each direction for a backend, and finishes what comes back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxrnn.backends._choice import choose
from jaxrnn.backends._layer import Direction, Layer, Operands, Outcome
from jaxrnn.backends._varying import vary_alike
from jaxrnn.backends.xla._loop import real_flags
from jaxrnn.backends.xla._step import both
from jaxrnn.cells import Cell
from jaxrnn.cells._base import splits_input
from jaxrnn.cells._carry import fit_carry
from jaxrnn.cells._dense import DenseCell
from jaxrnn.cells._precision import carry_dtype, cast_floats
from jaxrnn.cells._stored import StoredCell
from jaxrnn.recurrence._arguments import Settings, Steps, same_cell
from jaxrnn.recurrence._checkpoint import checkpointed
from jaxrnn.recurrence._contract import check_step, features_of, with_batch
from jaxrnn.recurrence._noise import Zoneout
from jaxrnn.recurrence._sharding import follow_batch, mesh_of


class Pass(NamedTuple):
    """One direction of a layer, as the caller gave it. ``None`` carries are the cell's own."""

    cell: Cell
    params: PyTree
    reverse: bool = False
    initial_carry: PyTree = None
    reset_carry: PyTree = None
    key: Any = None
    params_name: str = "params"  # these two name the arguments in errors
    carry_index: str = ""


def run_layer(
    passes: Sequence[Pass], xs: PyTree, steps: Steps, settings: Settings, context: PyTree
) -> list[tuple[PyTree, PyTree]]:
    """Returns ``(carry, ys)`` for each pass over ``xs``."""
    if len(passes) > 1 and not same_cell(passes[0].cell, passes[1].cell):
        return [run_layer([one], xs, steps, settings, context)[0] for one in passes]
    cell, batch = passes[0].cell, settings.batch_shape
    reverse = tuple(bool(one.reverse) for one in passes)
    layer = Layer(cell, reverse, len(batch), settings.time_major, settings.every_carry)
    with mesh_of(xs), jax.named_scope(type(cell).__name__):
        call = Operands(xs, (), steps.lengths, steps.mask, context if cell.uses_context else None)
        directions, outputs = zip(
            *(prepare(one, layer, call, steps.resets, settings) for one in passes), strict=True
        )
        call = vary_alike(follow_batch(layer, call._replace(directions=directions)))
        backend = choose(settings.implementation, layer, call)
        if settings.time == 0:
            outcomes = map(_no_steps, call.directions, outputs, [settings] * len(passes))
        elif settings.checkpoint_every:
            outcomes = checkpointed(backend, layer, call, settings.checkpoint_every)
        else:
            outcomes = backend.run(layer, call)
        return [
            (_hold(layer, call, index, carries) if settings.every_carry else carry, ys)
            for index, (carry, ys, carries) in enumerate(outcomes)
        ]


def prepare(
    one: Pass, layer: Layer, call: Operands, resets: Array | None, settings: Settings
) -> tuple[Direction, PyTree]:
    """Checks a pass. Returns it as a backend takes it, and the features of its output."""
    cell, batch = one.cell, settings.batch_shape
    dtype = carry_dtype(one.params, call.xs)
    hint = f" xs was read as {settings.time} steps, with time_major={settings.time_major}."
    if settings.stepping:
        hint = " step reads x as (*batch, features); for a whole sequence, use apply."
    first = "carry" if settings.stepping else "initial_carry"
    initial, reset_carry = (
        fit_carry(name + one.carry_index, carry, cell, batch, dtype, hint)
        for name, carry in ((first, one.initial_carry), ("reset_carry", one.reset_carry))
    )
    inner = cell.cell if isinstance(cell, Zoneout) else cell
    if settings.stepping and isinstance(inner, StoredCell) and splits_input(inner):
        inner.check_input(one.params, features_of(call.xs, 1), one.params_name)
    output = check_step(inner, one.params, initial, call.xs, batch, call.context, one.params_name)
    if resets is not None and one.reverse and settings.time != 0:
        resets = _resets_in_reverse(resets, real_flags(layer, call), layer.time_axis)
    keys = step_keys(cell, one.key, settings.time)
    reset_carry = None if resets is None else reset_carry
    # A kernel reads a gated cell's parameters as they are stored, and the scan widens its own.
    params = one.params if isinstance(cell, DenseCell) else widened(inner, one.params)
    return Direction(params, initial, resets, reset_carry, keys), output


def step_keys(cell: Cell, key: Any, time: int) -> Array | None:
    """One key per step, in input order, if the cell asks for them and the caller gave one."""
    return jax.random.split(key, time) if cell.uses_key and key is not None else None


def widened(cell: Cell, params: PyTree) -> PyTree:
    """A built-in cell's parameters in at least float32, for a loop to sum their gradients in."""
    built_in = isinstance(cell, StoredCell) and splits_input(cell)
    return cast_floats(params, carry_dtype(params)) if built_in else params


def _resets_in_reverse(resets: Array, real: Array | None, axis: int) -> Array:
    """Moves each flag to the previous real step, where a reversed run enters that segment."""
    time = resets.shape[axis]
    steps = jax.lax.broadcasted_iota(jnp.int32, resets.shape, axis)
    # The smallest code to the right is the next real step's, and its low bit is that step's flag.
    codes = 2 * steps + resets
    codes = codes if real is None else jnp.where(real, codes, 2 * time)
    following = jnp.roll(jax.lax.cummin(codes, axis, reverse=True), -1, axis)
    flags = both(following % 2 == 1, steps < time - 1)
    assert flags is not None
    return flags


def _hold(layer: Layer, call: Operands, index: int, carries: PyTree) -> PyTree:
    """Gives each skipped step the carry that it kept."""
    real, axis = real_flags(layer, call), layer.time_axis
    if real is None or real.size == 0:
        return carries
    time, steps = real.shape[axis], jax.lax.broadcasted_iota(jnp.int32, real.shape, axis)
    if layer.reverse[index]:
        source = jax.lax.cummin(jnp.where(real, steps, time), axis, reverse=True)
    else:
        source = jax.lax.cummax(jnp.where(real, steps, -1), axis)

    def fill(leaf: Array, initial: Array) -> Array:
        at = jnp.expand_dims(source, tuple(range(source.ndim, leaf.ndim)))
        held = jnp.take_along_axis(leaf, jnp.clip(at, 0, time - 1), axis, mode="clip")
        return jnp.where((at >= 0) & (at < time), held, jnp.expand_dims(initial, axis))

    return jax.tree.map(fill, carries, call.directions[index].initial)


def _no_steps(direction: Direction, output: PyTree, settings: Settings) -> Outcome:
    ys = jax.tree.map(
        lambda v: jnp.zeros(v.shape, v.dtype), with_batch(output, settings.steps_shape)
    )
    carries = jax.tree.map(
        lambda v: jnp.repeat(jnp.expand_dims(v, settings.time_axis), 0, settings.time_axis),
        direction.initial,
    )
    return Outcome(direction.initial, ys, carries)
