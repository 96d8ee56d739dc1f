"""The form in which a kernel gets a step: one row's work, as nodes read through strided views."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]

LINE = 16  # values to which a product pads its result, so that it can write whole vectors


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A dense, row-major array, and the operation that computes it.

    ================ ===========================================================================
    ``op``           Meaning
    ================ ===========================================================================
    input, state     Read from the buffer named in ``param``. A state changes at every step.
    constant         The NumPy array ``param``.
    concat           The operands joined along the axis ``param``.
    product          ``(heads, count, terms)`` times a shared ``(heads, terms, columns)``, stored
                     as ``(count, heads, columns)``. ``param`` is the type of the operands.
    \\*_inner         A reduction over the operands' last axis.
    \\*_outer         A reduction over their last axis but one.
    cum\\*            A running reduction along the last axis.
    any other        Elementwise, on operands of the node's shape.
    ================ ===========================================================================

    A boolean is an integer with all bits set or none.
    """

    op: str
    shape: Shape
    operands: tuple["View", ...] = ()
    param: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def whole(self) -> "View":
        return View(self, 0, self.shape, dense_strides(self.shape))

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)}"


def sources(node: Node) -> Iterable[Node]:
    """The nodes that ``node`` reads."""
    return (view.node for view in node.operands)


def dense_strides(shape: Sequence[int]) -> Shape:
    """The strides of a row-major array. An axis of length 1 always has the stride 0."""
    return tuple(0 if n == 1 else math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape))


class View(NamedTuple):
    """A node's values at ``offset + index · strides``."""

    node: Node
    offset: int
    shape: Shape
    strides: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        return self.strides == dense_strides(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether this is all of the node, in order."""
        return self.is_dense and self.size == self.node.size

    @property
    def span(self) -> tuple[int, int]:
        """The first position read, and the one after the last."""
        reach = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(r, 0) for r in reach), sum(max(r, 0) for r in reach)
        return self.offset + low, self.offset + high + 1

    @property
    def scalar(self) -> Any:
        """The one constant that all values are, or ``None``."""
        is_scalar = self.node.op == "constant" and self.node.size == 1
        return self.node.param.item() if is_scalar else None

    def select(self, axes: Iterable[int]) -> "View":
        """Keeps ``axes`` in that order. Any other axis stays at its first position."""
        axes = list(axes)
        shape, strides = (tuple(part[axis] for axis in axes) for part in self[2:])
        return View(self.node, self.offset, shape, strides)

    def broadcast(self, shape: Sequence[int], axes: Sequence[int] | None = None) -> "View":
        """Repeats the values to ``shape``, of which ``axes`` are the present ones."""
        strides = dict(zip(axes or range(len(self.shape)), self.strides, strict=True))
        spread = tuple(strides.get(axis, 0) for axis in range(len(shape)))
        return View(self.node, self.offset, tuple(shape), spread)

    def cut(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        """Takes ``length`` positions along an axis, from ``start`` on. ``step`` may be negative."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, 0 if length == 1 else step * strides[axis]
        offset = self.offset + start * self.strides[axis]
        return View(self.node, offset, tuple(shape), tuple(strides))

    def flip(self, axis: int) -> "View":
        return self.cut(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """The same values in another shape, if strides can describe that."""
        lengths, (steps,) = collapse(self.shape, [self.strides])
        runs, strides = list(zip(lengths, steps, strict=True)), []
        for length in reversed(shape):
            if length == 1:
                strides.append(0)
                continue
            run, stride = runs.pop()
            if run % length:
                return None
            strides.append(stride)
            if run != length:
                runs.append((run // length, stride * length))
        return View(self.node, self.offset, tuple(shape), tuple(reversed(strides)))

    def operands_of(self, op: str) -> list["View"] | None:
        """If this is all of an elementwise ``op``, its operands in this view's shape."""
        if self.node.op != op or not self.is_whole:
            return None
        views = [view.reshaped(self.shape) for view in self.node.operands]
        return [view for view in views if view] if all(views) else None


def collapse(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[Shape, list[Shape]]:
    """Drops axes of length 1, and merges neighbouring axes that all strides run through evenly."""
    lengths: list[int] = []
    columns: list[list[int]] = []
    for axis, length in enumerate(shape):
        if length == 1:
            continue
        column = [own[axis] for own in strides]
        if columns and columns[-1] == [stride * length for stride in column]:
            length *= lengths.pop()
            columns.pop()
        lengths.append(length)
        columns.append(column)
    return tuple(lengths), [tuple(c[at] for c in columns) for at in range(len(strides))]


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes ``order``."""
    return np.argsort(order).tolist()
