"""Gives a kernel's arrays the axes that it expects, and gives its results their own axes back.

A kernel knows M *members*, each with matrices of its own, and B rows for each member. The batch
axes are rows. An axis that ``vmap`` added is rows too, unless a matrix differs along it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrnn.compiler._axes import split_batch_axes
from jaxrnn.compiler._graph import Rows
from jaxrnn.compiler._nodes import inverse
from jaxrnn.compiler._partition import Role


class Slot(NamedTuple):
    """An operand or a result of a kernel, as it is outside any ``vmap``."""

    role: Role
    aval: Any  # without the time axis
    rows: Rows | None
    layout: Sequence[int] = ()  # the order in which the kernel wants a matrix's axes


class Geometry(NamedTuple):
    """The lengths of a call's axes on one device."""

    maps: tuple[int, ...]  # the axes that vmap added, outermost first
    of_members: tuple[bool, ...]  # which of them are members
    batch: tuple[int, ...]  # the batch axes that rows have entries for
    time: int
    time_axis: int

    @property
    def members(self) -> int:
        return math.prod(n for n, flag in zip(self.maps, self.of_members, strict=True) if flag)

    @property
    def rows(self) -> int:
        """Of each member."""
        return math.prod((*self.maps, *self.batch)) // self.members

    @property
    def inner(self) -> int:
        """How many rows lie between one step of a row and its next."""
        return math.prod(self.batch) if self.time_axis == 0 else 1


class Folding:
    """Converts between one array and the form in which a kernel has it.

    That form is ``(M, B, width)`` for rows, and ``(M, B, T, width)`` or, when time is the first
    axis, ``(M, B / inner, T inner, width)`` for steps. A shared array is ``(M, width)``, or
    ``(1, width)`` if it is read and no member has its own. Real parts precede imaginary parts.

    Args:
        shape: The array's shape, with the ``mapped`` axes first.
        shared: Whether the kernel has one entry for all rows.
        is_result: Whether the kernel writes it, in which case each member has its own.
    """

    def __init__(
        self,
        slot: Slot,
        shape: Sequence[int],
        mapped: Sequence[bool],
        geometry: Geometry,
        *,
        shared: bool,
        is_result: bool,
    ) -> None:
        self._shape, self._dtype, lead = tuple(shape), slot.aval.dtype, sum(mapped)
        one, timed = list(shape[lead:]), slot.role is Role.STEPS
        time_axis = min(geometry.time_axis, len(one) - 1)
        if timed:
            one.pop(time_axis)
        places = [place for place in slot.rows or () if place]
        split, spots = split_batch_axes(one, places, geometry.batch[: len(places)])
        self._time = (lead + time_axis, lead) if timed else (0, 0)  # to move it after the maps
        first = lead + timed
        self._split = (*shape[:lead], *[geometry.time] * timed, *split)

        # Each of the kernel's leading axes is (where the array has it, its length in the kernel).
        own = is_result or not shared or any(map(bool.__and__, mapped, geometry.of_members))
        members, rows = [], []
        for level, (size, is_member) in enumerate(zip(*geometry[:2], strict=True)):
            axis = sum(mapped[:level]) if mapped[level] else None
            kept = own if is_member else not shared
            (members if is_member else rows).append((axis, size if kept else 1))
        batch = [
            (first + spots[at] if spots else None, 1 if shared else size)
            for at, size in enumerate(geometry.batch)
        ]
        time = [(lead, geometry.time)] * timed
        groups = [members, rows + batch, time]
        if timed and geometry.inner > 1:
            groups = [members, rows, time + batch]
        leading = [pair for group in groups for pair in group]
        features = [first + a for a in slot.layout or range(len(split)) if a not in spots]
        self._order = [axis for axis, _ in leading if axis is not None] + features
        self._present = [1 if axis is None else self._split[axis] for axis, _ in leading]
        self._full = [size for _, size in leading]
        self._width = math.prod(self._split[axis] for axis in features)
        self._is_complex = jnp.issubdtype(self._dtype, jnp.complexfloating)
        sizes = [math.prod(size for _, size in group) for group in groups]
        self.shape = (*sizes[: 1 if shared else 2 + timed], self._width * (1 + self._is_complex))

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        dtype = jnp.finfo(self._dtype).dtype if self._is_complex else self._dtype
        return jax.ShapeDtypeStruct(self.shape, dtype)

    def fold(self, array: Array) -> Array:
        array = jnp.moveaxis(array, *self._time) if self._shape else jnp.asarray(array)
        array = array.reshape(self._split).transpose(self._order)
        array = array.reshape(*self._present, self._width)
        array = array[tuple(slice(size) for size in self._full)]  # one row of a broadcast
        if self._is_complex:
            array = jnp.concatenate([array.real, array.imag], -1)
        return jnp.broadcast_to(array, (*self._full, array.shape[-1])).reshape(self.shape)

    def unfold(self, array: Array) -> Array:
        """The transpose of :meth:`fold`, which sums over the axes that the array lacks."""
        array = array.reshape(*self._full, self.shape[-1])
        if self._is_complex:
            array = jax.lax.complex(*jnp.split(array, 2, -1))
        gaps = [own - full for own, full in zip(self._present, self._full, strict=True)]
        if lacking := [axis for axis, gap in enumerate(gaps) if gap < 0]:
            array = array.sum(lacking, keepdims=True)
        if any(gap > 0 for gap in gaps):
            array = jnp.pad(array, [(0, max(gap, 0)) for gap in [*gaps, 0]])
        array = array.reshape([self._split[axis] for axis in self._order])
        shape = list(self._shape)
        shape[self._time[1] : self._time[1]] = [shape.pop(self._time[0])] if shape else []
        array = array.transpose(inverse(self._order)).reshape(shape).astype(self._dtype)
        return jnp.moveaxis(array, *self._time[::-1]) if shape else array
