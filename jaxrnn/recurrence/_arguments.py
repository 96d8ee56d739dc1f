"""Reads and checks the arguments that :func:`unroll` and :class:`Stack` share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxrnn.backends._choice import check_implementation
from jaxrnn.cells import Cell
from jaxrnn.cells._carry import show_shapes
from jaxrnn.cells._fields import check_positive
from jaxrnn.recurrence._explain import is_explaining
from jaxrnn.sequence import Ragged, pad
from jaxrnn.sequence._ragged import pad_rows, rows_like
from jaxrnn.sequence._steps import check_flags, check_lengths


class Flags(NamedTuple):
    """Which steps are real and where segments begin, as the caller marked them."""

    lengths: Array | None = None
    mask: Array | None = None
    resets: Array | None = None


@dataclasses.dataclass(frozen=True)
class Settings:
    """The static side of a call."""

    batch_shape: tuple[int, ...]
    time: int
    time_major: bool = False
    every_carry: bool = False
    checkpoint_every: int | None = None
    implementation: Any = None
    stepping: bool = False  # the caller used Stack.step, and errors name its arguments

    def __post_init__(self) -> None:
        check_implementation(self.implementation)
        if isinstance(self.time, int) and self.time >= 2**30:  # twice a step's number is an int32
            raise ValueError(
                f"xs must have fewer than 2**30 steps, got {self.time}. Feed it in chunks, "
                "passing the carry on."
            )
        if self.checkpoint_every is not None:
            check_positive("checkpoint_every", self.checkpoint_every)

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else len(self.batch_shape)

    @property
    def steps_shape(self) -> tuple[int, ...]:
        """The shape of ``xs`` without its feature axes."""
        return (self.time, *self.batch_shape) if self.time_major else (*self.batch_shape, self.time)


def check_cell(name: str, cell: Any) -> None:
    """Raises unless ``cell`` is a :class:`Cell`."""
    if not isinstance(cell, Cell):
        hint = ""
        if type(cell).__module__.startswith("flax"):
            hint = " A Flax cell runs in jaxrnn.linen.RNN or jaxrnn.nnx.RNN."
        elif type(cell).__name__ == "Stack":
            hint = " Run a Stack with its own apply."
        got = f"the class {cell.__name__}" if isinstance(cell, type) else type(cell).__name__
        raise ValueError(f"{name} must be an instance of jaxrnn.Cell, got {got}.{hint}")


def leading_shape(cell: Cell, xs: PyTree, name: str = "xs") -> tuple[int, ...]:
    """The axes that all leaves of ``xs`` have before their feature axes."""
    try:
        counts = jax.tree.leaves(jax.tree.broadcast(cell.num_feature_axes, xs))
    except ValueError:
        raise ValueError(
            f"{name} must be built like the cell's num_feature_axes, {cell.num_feature_axes}, "
            f"got {show_shapes(xs)}."
        ) from None
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(xs)]
    leads = {shape[: len(shape) - count] for shape, count in zip(shapes, counts, strict=True)}
    if len(leads) != 1 or any(len(s) < count for s, count in zip(shapes, counts, strict=True)):
        got = "a list of numbers; make it an array" if shapes and not any(shapes) else None
        raise ValueError(
            f"{name} must be an array, or a pytree of arrays with the same leading axes, ending "
            f"in {cell.num_feature_axes} feature axes (the cell's num_feature_axes), "
            f"got {got if isinstance(xs, list) and got else show_shapes(xs)}."
        )
    return leads.pop()


def read_call(
    cell: Cell, xs: Any, seq_lengths: Any, mask: Any, resets: Any, **options: Any
) -> tuple[PyTree, Flags, Settings]:
    """Returns the input as padded arrays, with its checked flags and the call's settings."""
    time_major = options["time_major"]
    if isinstance(xs, Ragged):
        if seq_lengths is not None or time_major:
            raise ValueError(
                f"{'time_major' if time_major else 'seq_lengths'} cannot be given with a Ragged "
                "xs, whose offsets already place every step."
            )
        rows = leading_shape(cell, xs.values, "xs.values")
        if len(rows) != 1:
            raise ValueError(
                f"xs.values must have one axis of rows before {cell.num_feature_axes} feature "
                f"axes, got {show_shapes(xs.values)}."
            )
        given = [
            None if value is None else check_flags(name, value, rows)
            for name, value in (("mask", mask), ("resets", resets))
        ]
        (mask, resets), (xs, seq_lengths) = pad_rows(xs, given), pad(xs)

    lead = leading_shape(cell, xs)
    if not lead:
        layout = "(time, *batch, features)" if time_major else "(*batch, time, features)"
        raise ValueError(f"xs must be {layout}, got {show_shapes(xs)}, which has no time axis.")
    time, batch = (lead[0], lead[1:]) if time_major else (lead[-1], lead[:-1])
    swapped = (
        f"xs of shape {show_shapes(xs)} was read as batch {batch} and {time} steps; "
        f"if time is {'not ' if time_major else ''}first, pass time_major={not time_major}."
    )
    flags = Flags(
        None if seq_lengths is None else check_lengths(seq_lengths, batch, time, hint=swapped),
        None if mask is None else check_flags("mask", mask, lead, hint=swapped),
        None if resets is None else check_flags("resets", resets, lead, hint=swapped),
    )
    return xs, flags, Settings(batch, time, **options)


def answer_in_kind(xs: Any, settings: Settings, carry: PyTree, ys: PyTree) -> tuple[PyTree, Any]:
    """Makes whatever has a time axis a :class:`Ragged` again, if ``xs`` was one."""
    if not isinstance(xs, Ragged):
        return carry, ys

    def ragged(padded: PyTree) -> Ragged:
        return xs.replace(values=rows_like(xs, padded))

    return jax.tree.map(ragged, carry) if settings.every_carry else carry, ragged(ys)


def _is_value(thing: Any) -> bool:
    """Whether equality tells all about a cell or stack, so that compiled code may be reused."""
    declared = vars(type(thing)).get("__dataclass_params__")
    if declared is None or not (declared.frozen and declared.eq):
        return False
    try:
        hash(thing)
    except TypeError:
        return False
    return all(_is_value(part) for part in vars(thing).values() if hasattr(part, "initial_carry"))


def same_cell(first: Cell, second: Cell) -> bool:
    """Whether one cell may stand for the other. An inherited ``==`` may overlook fields."""
    return first is second or (_is_value(first) and _is_value(second) and first == second)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jits ``function(model, settings, *arrays)``, so all checks precede all computation."""
    cached = jax.jit(function, static_argnums=(0, 1))

    def call(model: Any, settings: Any, *arrays: Any) -> Any:
        if _is_value(model) and not is_explaining():
            return cached(model, settings, *arrays)
        return jax.jit(functools.partial(function, model, settings))(*arrays)

    return call
