"""Positions in a node, as functions of the counter of the loop that reads them."""

import math
from typing import NamedTuple

from jaxrnn.compiler._nodes import Shape, View, collapse, dense_strides


class Digits(NamedTuple):
    """The sum of an index's coordinates in ``shape``, each times its stride."""

    flat: "Index"
    shape: Shape
    strides: Shape


class Index(NamedTuple):
    """``base * scale + offset``. A base of ``None`` is the loop's counter."""

    base: Digits | None
    scale: int
    offset: int


def counter(size: int) -> Index:
    """The counter of a loop over ``size`` values."""
    return Index(None, int(size > 1), 0)


def through(view: View, index: Index) -> Index:
    """Where the view's value number ``index`` lies in its node."""
    shape, (strides,) = collapse(view.shape, [view.strides])
    if not index.scale or not any(strides):
        places = zip(dense_strides(shape), shape, strides, strict=True)
        moves = ((index.offset // unit % length, stride) for unit, length, stride in places)
        return Index(None, 0, view.offset + sum(map(math.prod, moves)))
    if len(shape) == 1:
        return Index(index.base, index.scale * strides[0], index.offset * strides[0] + view.offset)
    return Index(Digits(index, shape, strides), 1, view.offset)


def owner(size: int, index: Index) -> int | None:
    """``size`` if a loop of that size touches position ``p`` only in its round ``p % size``.

    Loops of one size share their rounds among the threads in the same way. So two accesses with
    the same owner never have different threads meet at a position, and need no barrier.
    """
    return size if index._replace(offset=index.offset % size) == counter(size) else None
