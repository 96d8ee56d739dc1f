"""Makes nodes. It returns an existing node for repeated work, and simplifies as it goes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrnn.compiler._axes import other_axes
from jaxrnn.compiler._nodes import LINE, Node, Shape, View, collapse, inverse


class Builder:
    """All the nodes of a step and of its derivatives. ``wide`` says that values have 64 bits."""

    def __init__(self, wide: bool) -> None:
        self.wide = wide
        self._nodes: dict[Any, Node] = {}

    def node(self, op: str, shape: Shape, operands: Sequence[View] = (), param: Any = None) -> View:
        identity = (param.dtype, param.tobytes()) if op == "constant" else param
        key = (op, shape, *operands, identity)
        if key not in self._nodes:
            self._nodes[key] = Node(op, shape, tuple(operands), param)
        return self._nodes[key].whole()

    def constant(self, array: Any, shape: Sequence[int] | None = None) -> View:
        """A NumPy array or a number, broadcast to ``shape``."""
        array, bits = np.asarray(array), 8 if self.wide else 4
        shape = tuple(array.shape if shape is None else shape)
        if array.dtype == bool:
            array = -array.astype(np.int8)
        with np.errstate(over="ignore"):
            array = array.astype(f"i{bits}" if array.dtype.kind in "iu" else f"f{bits}")
        flat = array.ravel() if array.size else np.zeros(1, array.dtype)
        if flat.tobytes() == flat[:1].tobytes() * flat.size:
            return self.node("constant", (), param=flat[:1]).broadcast(shape)
        return self.node("constant", array.shape, param=array).broadcast(shape)

    def map(self, op: str, *operands: View | float) -> View:
        """Applies an elementwise operation. Work that a broadcast would repeat is done once."""
        shape = next(view.shape for view in operands if isinstance(view, View))
        views = [v if isinstance(v, View) else self.constant(v, shape) for v in operands]
        if simpler := self._simplify(op, views):
            return simpler
        live = [axis for axis in range(len(shape)) if any(v.strides[axis] for v in views)]
        # The result is laid out as the first operand that has every axis.
        leader = next((v for v in views if all(v.strides[axis] for axis in live)), None)
        if leader and op != "copy":
            live.sort(key=lambda axis: -abs(leader.strides[axis]))
        views = [view.select(live) for view in views]
        merged, strides = collapse(views[0].shape, [view.strides for view in views])
        flat = [View(v.node, v.offset, merged, s) for v, s in zip(views, strides, strict=True)]
        return self.reshape(self.node(op, merged, flat), views[0].shape).broadcast(shape, live)

    def _simplify(self, op: str, views: list[View]) -> View | None:
        if op == "sub" and views[0].scalar == 1:
            return self.map("one_minus", views[1])
        if op == "select" and views[0].scalar is not None:
            return views[1 if views[0].scalar else 2]
        if op not in ("add", "mul"):
            return None
        for a, b in (views, views[::-1]):
            if b.scalar == (op == "mul"):
                return a
            if op == "mul" and b.operands_of("one_minus") == [a]:
                return self.map("sigmoid_slope", a)
            if op == "add" and (negated := b.operands_of("neg")):
                return self.map("sub", a, *negated)
            if op == "add" and (found := self._tanh_slope(a, b) or self._add_by_parts(a, b)):
                return found
        return None

    def _tanh_slope(self, a: View, b: View) -> View | None:
        """Recognises ``a + a y`` with ``a = g (1 - y)``, which is JAX's derivative of tanh.

        Other cotangents may already have been added to ``a``.
        """
        for earlier, own in itertools.permutations(a.operands_of("add") or (), 2):
            if own in (b.operands_of("mul") or ()) and (found := self._tanh_slope(own, b)):
                return self.map("add", earlier, found)
        for same, y in itertools.permutations(b.operands_of("mul") or (), 2):
            for g, rest in itertools.permutations(a.operands_of("mul") or (), 2):
                if same == a and rest.operands_of("one_minus") == [y]:
                    return self.map("mul", g, self.map("one_minus_square", y))
        return None

    def _add_by_parts(self, padded: View, other: View) -> View | None:
        """Adds without the zeros, which is how the cotangents of slices are put together."""
        parts = _parts(padded)
        if not any(part.scalar == 0 for part in parts):
            return None
        axis = padded.node.param
        others = _parts(other) if other.node.param == axis else ()
        ends = {0}
        for group in (parts, others):
            ends.update(itertools.accumulate(part.shape[axis] for part in group))
        pieces = [
            self.map("add", *(self.cut(v, axis, start, end - start) for v in (padded, other)))
            for start, end in itertools.pairwise(sorted(ends))
        ]
        return self.join(pieces, axis)

    def dense(self, view: View) -> View:
        """The view itself if it is contiguous, or else a copy."""
        return view if view.is_dense else self.node("copy", view.shape, [view])

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        found = view.reshaped(shape) or self.dense(view).reshaped(shape)
        assert found is not None
        return found

    def cut(self, view: View, axis: int, start: int, length: int, step: int = 1) -> View:
        """:meth:`View.cut`, which looks into a concatenation for a piece of one part."""
        if length == view.shape[axis]:
            return view
        if (parts := _parts(view)) and view.node.param == axis:
            first = start
            for part in parts:
                if first >= 0 and first + (length - 1) * step < part.shape[axis]:
                    return self.cut(part, axis, first, length, step)
                first -= part.shape[axis]
        return view.cut(axis, start, length, step)

    def join(self, views: Sequence[View], axis: int) -> View:
        """Concatenates."""
        parts: list[View] = []
        for view in views:
            inner = _parts(view)
            parts += inner if inner and view.node.param == axis else [view] * bool(view.size)
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.node("concat", tuple(shape), parts, axis)

    def reduce(self, op: str, views: Sequence[View], axes: Sequence[int]) -> View:
        """Reduces over ``axes``, none of them empty. ``dot`` sums the product of two views."""
        first, rank = views[0], len(views[0].shape)
        kept = other_axes(rank, axes)
        axes = sorted((a for a in axes if first.shape[a] > 1), key=lambda a: -abs(first.strides[a]))
        if not axes:
            views = [view.select(kept) for view in views]
            return self.map("mul", *views) if op == "dot" else views[0]
        shape = [*first.select(kept).shape, math.prod(first.shape[axis] for axis in axes)]
        merged = [view.select([*kept, *axes]).reshaped(shape) for view in views]
        if not all(merged):
            partial = self.reduce(op, [view.select([*kept, *axes]) for view in views], [len(kept)])
            rest = range(len(kept), len(partial.shape))
            return self.reduce("sum" if op == "dot" else op, [partial], rest)
        views, last = [view for view in merged if view], len(kept)

        # Vectors run along the reduced axis if that is contiguous, or else along one that is.
        across = [a for a in range(last) if {v.strides[a] for v in views} in ({1}, {0, 1})]
        if not across or all(view.strides[last] == 1 for view in views):
            return self.node(f"{op}_inner", tuple(shape[:-1]), views)
        lanes = max(across, key=shape.__getitem__)
        order = [*other_axes(last, [lanes]), lanes]
        operands = [view.select([*order[:-1], last, lanes]) for view in views]
        operands.sort(key=lambda view: view.strides[-1])
        result = self.node(f"{op}_outer", tuple(shape[axis] for axis in order), operands)
        return result.select(inverse(order))

    def product(self, left: View, matrix: View, dtype: str) -> View:
        """``(heads, count, terms)`` times ``(heads, terms, columns)``, with the heads first."""
        (heads, count, _), columns = left.shape, matrix.shape[2]
        padded = columns if heads * count == 1 else -(-columns // LINE) * LINE
        result = self.node("product", (count, heads, padded), [left, matrix], dtype)
        return result.cut(2, 0, columns).select([1, 0, 2])


def _parts(view: View) -> tuple[View, ...]:
    """The parts of a view that is exactly a concatenation, or none."""
    return view.node.operands if view.node.op == "concat" and view == view.node.whole() else ()
