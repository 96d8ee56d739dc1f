"""Turns a graph with proven rows into nodes, which compute one row."""

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrnn.compiler._arithmetic import (
    TABLES,
    Lowered,
    Pair,
    complex_product,
    convert,
    integer_power,
    is_wide,
    kind_of,
    wrap,
)
from jaxrnn.compiler._axes import CUMULATIVE, ELEMENTWISE, IDENTITIES, REDUCTIONS, other_axes
from jaxrnn.compiler._builder import Builder
from jaxrnn.compiler._graph import CUSTOM_DERIVATIVES, CannotCompileError, Value, ancestors
from jaxrnn.compiler._moves import MOVES
from jaxrnn.compiler._nodes import Node, Shape, View, inverse

_REDUCERS = {
    "real": {name: name for name in ("sum", "prod", "max", "min")},
    "int": {name: f"{name}_int" for name in ("sum", "prod", "max", "min")},
    "bool": {"and": "max_int", "min": "max_int", "or": "min_int", "max": "min_int"},
    "complex": {"sum": "sum"},
}
_KEEP_A_LITERAL = ("broadcast_in_dim", "convert_element_type", "label", "pvary")
_OVERFLOWING = frozenset(
    "abs add div dot_general integer_pow mul neg prod shift_left square sub sum".split()  # noqa: SIM905
)
_LARGEST_TABLE = 1 << 16  # values of a constant array, which travel in the program


def row_shape(value: Value, sizes: Sequence[int]) -> Shape:
    """The shape that ``value`` would have in a batch of one row."""
    shape = list(value.shape)
    for place, size in zip(value.rows or (), sizes, strict=False):
        if place is not None:
            shape[place.axis] //= size
    return tuple(shape)


def half_type(product: Value, side: int) -> str:
    """The type of a product's matrix if that is half precision, or else an empty string."""
    dtype = product.operands[side].dtype
    return str(dtype) if dtype.itemsize == 2 else ""


def is_literal(value: Value) -> bool:
    """Whether all of ``value`` is one number that the program can hold."""
    while value.name in _KEEP_A_LITERAL and kind_of(value.dtype):
        value = value.operands[0]
    return value.literal is not None and not value.shape and kind_of(value.dtype) is not None


def refusal(value: Value) -> CannotCompileError | None:
    """Why a kernel cannot do the operation behind ``value``, whatever its operands are."""
    if value.op is not None and value.name in CUSTOM_DERIVATIVES:
        return next(filter(None, map(refusal, ancestors(value.op.body[1]))), None)
    lowering = Lowering(Builder(any(is_wide(v.dtype) for v in (value, *value.operands))), ())
    try:
        check_types(value)
        if value.op is not None:
            operands = [lowering.read("input", at, v) for at, v in enumerate(value.operands)]
            lowering.operation(value, operands)
    except CannotCompileError as error:
        return error
    return None


def check_types(value: Value) -> None:
    """Raises unless a kernel has the types of a value and of its operands."""
    for dtype in (v.dtype for v in (value, *value.operands)):
        if kind_of(dtype) is None:
            subject = "works on" if value.op else "the step has an array of"
            raise CannotCompileError(f"{subject} the type {dtype}, which no kernel has", value)


def partwise(function: Callable[..., View], *operands: Any) -> Lowered:
    """Applies a function to real operands, or to each part of complex ones."""
    if not any(isinstance(operand, Pair) for operand in operands):
        return function(*operands)
    return Pair(
        *(function(*(v[i] if isinstance(v, Pair) else v for v in operands)) for i in (0, 1))
    )


class Lowering:
    """Lowers the values of one step, whose batch axes have the lengths ``sizes``."""

    def __init__(self, builder: Builder, sizes: Sequence[int]) -> None:
        self.builder, self.sizes = builder, sizes
        self.matrices: set[Node] = set()
        self._unrounded: Container[Value] = ()

    def read(self, op: str, buffer: Any, like: Value, layout: Sequence[int] = ()) -> Lowered:
        """One row of a buffer. A complex one holds the real parts, and then the imaginary parts.

        A matrix comes with its ``layout``, the order in which the buffer holds its axes.
        """
        shape, order = row_shape(like, self.sizes), layout or range(len(like.shape))
        planes = 2 if kind_of(like.dtype) == "complex" else 1
        stored = self.builder.node(op, (planes, *(shape[a] for a in order)), param=(buffer, 0))
        if layout:
            self.matrices.add(stored.node)
        axes = [axis + 1 for axis in inverse(order)]
        parts = [stored.cut(0, plane, 1).select(axes) for plane in range(planes)]
        return Pair(*parts) if planes == 2 else parts[0]

    def lower(
        self,
        outputs: Sequence[Value],
        given: Mapping[Value, Lowered],
        unrounded: Container[Value] = (),
    ) -> list[Lowered]:
        """Lowers ``outputs``. Conversions among the ``unrounded`` values keep all precision."""
        self._unrounded, lowered = unrounded, dict(given)
        for value in ancestors(outputs, given):
            if value not in lowered:
                check_types(value)
                lowered[value] = self.operation(value, [lowered[v] for v in value.operands])
        return [lowered[value] for value in outputs]

    def constant(self, array: Any, value: Value) -> Lowered:
        """``array`` in the type and the shape of one row of ``value``."""
        array, shape = np.asarray(array).astype(value.dtype), row_shape(value, self.sizes)
        if array.size > _LARGEST_TABLE:
            raise CannotCompileError(f"needs a constant of {array.size} values", value)
        if kind_of(value.dtype) == "complex":
            return Pair(*(self.builder.constant(part, shape) for part in (array.real, array.imag)))
        return self.builder.constant(array, shape)

    def operation(self, value: Value, operands: list[Any]) -> Lowered:
        """Lowers one value, given its lowered operands."""
        name, shape = value.name, row_shape(value, self.sizes)
        if not value.size or name == "literal":
            return self.constant(value.literal if value.size else 0, value)
        if name == "label" and value.rows and is_literal(value):
            return partwise(lambda view: view.select([]).broadcast(shape), operands[0])
        if name in IDENTITIES or (name == "label" and not value.rows):
            return operands[0]
        if name == "bitcast_convert_type":
            bits = 8 if self.builder.wide else 4
            if {v.dtype.itemsize for v in (value, *value.operands)} == {bits}:
                return partwise(lambda view: self.builder.map("or", view, 0), operands[0])
        if name in MOVES:
            return partwise(functools.partial(MOVES[name], self.builder, value, shape), *operands)
        if name == "iota":
            axis = value.params["dimension"]
            counts = np.arange(shape[axis])
            return self.constant(np.expand_dims(counts, other_axes(len(shape), [axis])), value)
        result = None
        if name in ELEMENTWISE:
            spread = functools.partial(View.broadcast, shape=shape)
            result = self._elementwise(value, [partwise(spread, v) for v in operands])
        elif name in REDUCTIONS:
            result = self._reduction(value, operands[0])
        elif name in CUMULATIVE:
            result = self._cumulative(value, operands[0])
        elif name == "dot_general":
            result = self._dot(value, *operands)
        elif name == "transpose":
            result = self._transpose(value, operands[0])
        if result is None:
            types = " and ".join(dict.fromkeys(str(v.dtype) for v in value.operands))
            raise CannotCompileError(f"is not an operation that a kernel has for {types}", value)
        overflows = name.removeprefix("reduce_").removeprefix("cum") in _OVERFLOWING
        return wrap(self.builder, result, value.dtype) if overflows else result  # pyright: ignore

    def _elementwise(self, value: Value, operands: list[Any]) -> Lowered | None:
        f, name, params, first = self.builder.map, value.name, value.params, value.operands[0]
        table = TABLES[kind_of(first.dtype) or ""]
        if name == "convert_element_type":
            # A matrix is rounded as it is packed.
            is_matrix = isinstance(operands[0], View) and operands[0].node in self.matrices
            rounds = value not in self._unrounded and not is_matrix
            return convert(self.builder, operands[0], first.dtype, value.dtype, rounds=rounds)
        if name == "select_n":
            which, result, *others = operands
            for index, other in enumerate(others, 1):
                chosen = which if first.dtype == bool else f("le_int", index, which)
                result = partwise(functools.partial(f, "select", chosen), other, result)
            return result
        if name == "complex":
            return Pair(*operands)
        if name == "round":
            even = params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
            return f("nearest" if even else "round", *operands)
        if name == "reduce_precision":
            info = jax.numpy.finfo(value.dtype)
            same = params["exponent_bits"] >= info.nexp and params["mantissa_bits"] >= info.nmant
            return operands[0] if same else None
        if name == "integer_pow" and "mul" in table:
            one, exponent = self.constant(1, value), params["y"]
            if exponent == 0:
                return one
            power = integer_power(functools.partial(table["mul"], f), operands[0], abs(exponent))
            return power if exponent > 0 else table["div"](f, one, power)
        if name == "pow" and kind_of(value.operands[1].dtype) == "int":
            exponent = value.operands[1].dtype
            operands[1] = convert(self.builder, operands[1], exponent, first.dtype, rounds=False)
        return table[name](f, *operands) if name in table else None

    def _reduction(self, value: Value, operand: Any) -> Lowered | None:
        builder, f, axes = self.builder, self.builder.map, value.params["axes"]
        source = value.operands[0]
        kind, name = kind_of(source.dtype) or "", value.name.removeprefix("reduce_")
        op = _REDUCERS[kind].get(name.removeprefix("arg"))
        if op is None or (not source.size and name not in ("sum", "prod", "and", "or")):
            return None
        if not source.size:
            return self.constant(name in ("prod", "and"), value)
        best = partwise(lambda view: builder.reduce(op, [view], axes), operand)
        if not name.startswith("arg"):
            return best
        # The first position that holds the extremum, or a NaN.
        assert isinstance(best, View)
        shape, length = operand.shape, operand.shape[axes[0]]
        best = best.broadcast(shape, other_axes(len(shape), axes))
        if kind == "real":
            found = f("or", f("eq", operand, best), f("ne", operand, operand))
        else:
            found = f("eq_int", operand, best)
        positions = builder.constant(np.arange(length)).broadcast(shape, axes)
        return builder.reduce("min_int", [f("select", found, positions, length)], axes)

    def _cumulative(self, value: Value, operand: Any) -> Lowered | None:
        kind, name, axis = kind_of(value.dtype) or "", value.name[3:], value.params["axis"]
        op = name if (kind, name) == ("real", "logsumexp") else _REDUCERS[kind].get(name)

        def along(view: View) -> View:
            order = [*other_axes(len(view.shape), [axis]), axis]
            view = (view.flip(axis) if value.params["reverse"] else view).select(order)
            view = self.builder.node(f"cum{op}", view.shape, [view]).select(inverse(order))
            return view.flip(axis) if value.params["reverse"] else view

        return partwise(along, operand) if op else None

    def _transpose(self, value: Value, operand: Any) -> Lowered:
        def transpose(view: View) -> View:
            # An outer product is formed in the order in which it will be read.
            factors = view.operands_of("mul") if value.operands[0].name == "dot_general" else None
            views = [v.select(value.params["permutation"]) for v in factors or [view]]
            return self.builder.map("mul", *views) if factors else views[0]

        return partwise(transpose, operand)

    def _dot(self, value: Value, left: Any, right: Any) -> Lowered | None:
        kinds = {kind_of(v.dtype) for v in (value, *value.operands)}
        if len(kinds) > 1 or "bool" in kinds:
            return None
        if not value.operands[0].size:
            return self.constant(0, value)
        multiply = functools.partial(self._real_dot, value)
        if "complex" in kinds:
            return complex_product(self.builder.map, multiply, left, right)
        return multiply(left, right)

    def _real_dot(self, value: Value, *views: View) -> View:
        builder, (summed, paired) = self.builder, value.params["dimension_numbers"]
        free = [other_axes(len(v.shape), summed[i], paired[i]) for i, v in enumerate(views)]
        shape = row_shape(value, self.sizes)
        for side, view in enumerate(views):
            if view.node not in self.matrices:
                continue
            sizes = _group_sizes(view, paired[side], summed[side], free[side])
            order = [*paired[side], *sorted(summed[side]), *free[side]]
            matrix = view.select(order).reshaped(sizes)
            if matrix is None or not (1 in matrix.strides[1:] or 1 in sizes[1:]):
                continue
            other = self.operand_of_product(value, 1 - side, views[1 - side])
            result = builder.product(other, matrix, half_type(value, side))
            return builder.reshape(result.select([0, 2, 1]) if side == 0 else result, shape)

        terms = [views[0].shape[axis] for axis in summed[0]]
        heads, middle, rank = len(paired[0]), len(paired[0]) + len(free[0]), len(shape)
        spots = (range(heads, middle), range(middle, rank))
        spread = [
            view.select([*paired[i], *free[i], *summed[i]]).broadcast(
                (*shape, *terms), [*range(heads), *spots[i], *range(rank, rank + len(terms))]
            )
            for i, view in enumerate(views)
        ]
        axes = range(rank, rank + len(terms))
        if kind_of(value.dtype) == "int":
            return builder.reduce("sum_int", [builder.map("mul_int", *spread)], axes)
        return builder.reduce("dot", spread, axes)

    def operand_of_product(self, product: Value, side: int, view: View) -> View:
        """A product's side as ``(heads, count, terms)``, in the other side's order of terms."""
        both, paired = product.params["dimension_numbers"]
        pairs, paired = sorted(zip(both[1 - side], both[side], strict=True)), paired[side]
        summed = [axis for _, axis in pairs]
        free = other_axes(len(view.shape), summed, paired)
        sizes = _group_sizes(view, paired, free, summed)
        return self.builder.reshape(view.select([*paired, *free, *summed]), sizes)


def _group_sizes(view: View, *groups: Sequence[int]) -> list[int]:
    return [math.prod(view.shape[axis] for axis in group) for group in groups]
