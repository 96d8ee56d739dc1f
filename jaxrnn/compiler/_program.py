"""The programs that a kernel runs for a step, forward and backward."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax

from jaxrnn.compiler._arithmetic import Lowered, Pair, is_wide
from jaxrnn.compiler._backward import Tap, differentiate, live_outputs
from jaxrnn.compiler._builder import Builder
from jaxrnn.compiler._graph import (
    CannotCompileError,
    Value,
    ancestors,
    open_custom_derivatives,
    topological,
)
from jaxrnn.compiler._lowering import Lowering, check_types, half_type, is_literal
from jaxrnn.compiler._nodes import Node, View, sources
from jaxrnn.compiler._partition import Partition, Role
from jaxrnn.compiler._rows import label_rows
from jaxrnn.compiler._saving import Saved, choose_saved


class Buffer(NamedTuple):
    """Names an array of a kernel's call, by its position among the step's inputs or outputs."""

    group: Literal["input", "output", "saved", "d_input", "d_output"]
    index: int = 0  # pyright: ignore[reportIncompatibleMethodOverride]


SAVED = Buffer("saved")


class State(NamedTuple):
    """A value that each row carries from one step to the next."""

    node: Node
    update: View
    start: Buffer | None  # None starts from zeros
    end: Buffer | None


class Store(NamedTuple):
    """A value that is written at every step."""

    buffer: Buffer
    offset: int
    value: View


class Sum(NamedTuple):
    """``left.T @ right``, or ``right`` alone, summed over all rows and steps."""

    buffer: Buffer
    offset: int
    left: View | None  # (count, terms)
    right: View  # (count, columns)
    dtype: str = ""  # the half-precision type to which the factors may be rounded


class Program(NamedTuple):
    """What a kernel does at each real step of each row."""

    wide: bool  # whether values have 64 bits, and not 32
    states: list[State]
    stores: list[Store]
    sums: list[Sum]


class _Derivative(NamedTuple):
    outputs: list[View]
    cotangents: dict[int, Node]
    gradients: dict[int, View]  # by the input's position
    sums: list[Sum]  # the gradients of the matrices

    def views(self) -> list[View]:
        factors = [v for total in self.sums for v in (total.left, total.right) if v]
        return [*self.gradients.values(), *factors]


class Programs:
    """Makes the programs of one step. Each is derived when it is first asked for.

    Inputs and outputs are named by position. ``moving`` are the inputs that have derivatives.
    """

    def __init__(self, partition: Partition) -> None:
        self.step, self._layouts = partition.core, partition.layouts
        self._roles = partition.roles
        self.backward_failure: CannotCompileError | None = None  # of a gradient that was asked for
        self._mesh = jax.sharding.get_abstract_mesh()
        outputs = open_custom_derivatives(self.step.outputs)
        arrays = [v for v in ancestors([*self.step.inputs, *outputs]) if not is_literal(v)]
        self.wide = any(is_wide(value.dtype) for value in arrays)
        for value in arrays:
            check_types(value)
            if self.wide and value.dtype.itemsize == 2:
                raise CannotCompileError("the step has both half-precision and 64-bit arrays")
        self._builder = Builder(self.wide)
        self._lowering = Lowering(self._builder, self.step.sizes)
        self._inputs = {
            value: self._lowering.read(
                "state" if value in self.step.carry else "input",
                Buffer("input", index),
                value,
                self._layouts.get(value, ()),
            )
            for index, value in enumerate(self.step.inputs)
        }
        self._outputs = [*map(self._flat, self._lower(outputs, self.step.outputs, {}))]
        self._derive = functools.cache(self._derive)
        self.saved = functools.cache(self.saved)

    def saved(self, moving: frozenset[int]) -> list[Saved]:
        """What each step saves. It is enough for the cotangents of any outputs."""
        derivative = self.derivative(moving, range(len(self.step.outputs)))
        return choose_saved(derivative.views(), set(derivative.cotangents.values()))

    def forward(self, wanted: Collection[int], moving: frozenset[int] | None = None) -> Program:
        """The program for the ``wanted`` outputs, which also saves if ``moving`` is given."""
        step, outputs, stores = self.step, self._outputs, []
        if moving is not None:
            outputs = self.derivative(moving, range(len(outputs))).outputs
            for node, start, size, offset in self.saved(moving):
                flat = self._builder.reshape(node.whole(), [node.size])
                stores.append(Store(SAVED, offset, flat.cut(0, start, size)))
        states = [
            State(
                _node(self._inputs[leaf]),
                outputs[index],
                Buffer("input", len(step.consts) + index),
                Buffer("output", index) if index in wanted else None,
            )
            for index, leaf in enumerate(step.carry)
        ]
        stores += [Store(Buffer("output", i), 0, outputs[i]) for i in wanted if i >= len(states)]
        return Program(self.wide, states, stores, [])

    def backward(
        self,
        moving: frozenset[int],
        given: Collection[int],
        wanted: Collection[int],
        per_row: Collection[int],
    ) -> Program:
        """The program from the ``given`` outputs' cotangents to the ``wanted`` inputs'.

        The vectors in ``per_row`` get a gradient for each row, and the others one for all rows.
        """
        step, builder = self.step, self._builder
        derivative = self._reading_saved(self.derivative(moving, given), self.saved(moving))
        states, stores = [], []
        sums = [total for total in derivative.sums if total.buffer.index in wanted]
        for index, role in enumerate(self._roles):
            buffer, leaf = Buffer("d_input", index), index - len(step.consts)
            gradient = derivative.gradients.get(index)
            if gradient is None or role is Role.MATRIX:
                continue
            if 0 <= leaf < len(step.carry):
                if leaf in derivative.cotangents:
                    start = Buffer("d_output", leaf) if leaf in given else None
                    end = buffer if index in wanted else None
                    states.append(State(derivative.cotangents[leaf], gradient, start, end))
            elif index not in wanted:
                continue
            elif role is Role.STEPS:
                stores.append(Store(buffer, 0, gradient))
            elif role is Role.VECTOR and index not in per_row:
                sums.append(Sum(buffer, 0, None, builder.reshape(gradient, (1, gradient.size))))
            else:
                total = builder.node("state", gradient.shape, param=(buffer, 0))
                states.append(State(total.node, builder.map("add", total, gradient), None, buffer))
        return Program(self.wide, states, stores, sums)

    def derivative(self, moving: frozenset[int], given: Iterable[int]) -> _Derivative:
        """Differentiates the step, or raises if its backward pass cannot be compiled."""
        step = self.step
        moving = frozenset(index for index in moving if step.inputs[index].size)
        inputs = [step.inputs[index] for index in moving]
        return self._derive(moving, live_outputs(step, inputs, given))

    def _derive(self, moving: frozenset[int], live: tuple[int, ...]) -> _Derivative:
        step, lowering = self.step, self._lowering
        with jax.sharding.use_abstract_mesh(self._mesh):
            found = differentiate(step, self._layouts, [step.inputs[i] for i in moving], live)
        cotangents = {
            value: lowering.read(
                "state" if index < len(step.carry) else "input", Buffer("d_output", index), value
            )
            for index, value in found.cotangents.items()
        }
        zeros = {zero: lowering.constant(0, zero) for zero in found.zeros}
        factors = [value for pair in found.factors for value in pair]
        like = [value for tap in found.taps for value in (tap.operand, tap.product)]
        rest = iter(
            self._lower(
                [*found.outputs, *found.gradients.values(), *factors],
                [*step.outputs, *found.gradients, *like],
                cotangents | zeros,
                cotangents,
            )
        )
        return _Derivative(
            [self._flat(next(rest)) for _ in step.outputs],
            {index: _node(cotangents[value]) for index, value in found.cotangents.items()},
            {step.inputs.index(value): self._flat(next(rest)) for value in found.gradients},
            [total for tap in found.taps for total in self._sums(tap, next(rest), next(rest))],
        )

    def _lower(
        self,
        outputs: Sequence[Value],
        like: Sequence[Value],
        extra: dict[Value, Lowered],
        cotangents: Collection[Value] = (),
    ) -> list[Lowered]:
        """Proves that ``outputs`` have the rows of the values ``like``, and lowers them."""
        given = self._inputs | extra
        seeds = {value: value.rows for value in given if value.rows}
        found = label_rows(outputs, [value.rows or None for value in like], seeds, self.step.sizes)
        if found.mixed:
            raise next(iter(found.mixed.values()))
        for output, other in zip(found.outputs, like, strict=True):
            if output.rows and not other.rows:
                raise CannotCompileError("gives rows to the gradient of a shared array", output)
        # Cotangents keep their precision: rounding them would cost time, and gain nothing.
        linear = {found.seeds.get(value, value) for value in cotangents}
        for value in ancestors(found.outputs):
            if linear.intersection(value.operands):
                linear.add(value)
        given = {found.seeds.get(value, value): lowered for value, lowered in given.items()}
        return self._lowering.lower(found.outputs, given, linear)

    def _flat(self, lowered: Lowered) -> View:
        """One view of all the numbers, in the order in which a buffer holds them."""
        if isinstance(lowered, View):
            return lowered
        if not lowered.real.size:
            return lowered.real
        return self._builder.join([self._builder.reshape(v, [v.size]) for v in lowered], 0)

    def _sums(self, tap: Tap, operand: Any, cotangent: Any) -> list[Sum]:
        """The products of a tap's two factors that add up to its matrix's gradient."""
        builder, buffer = self._builder, Buffer("d_input", self.step.inputs.index(tap.matrix))
        terms = [(0, operand, cotangent)]
        if isinstance(operand, Pair):
            minus = builder.map("neg", operand.imag)
            terms = [(0, operand.real, cotangent.real), (0, minus, cotangent.imag)]
            terms += [(1, operand.real, cotangent.imag), (1, operand.imag, cotangent.real)]
        sums = []
        for plane, left, right in terms if tap.product.size else ():
            left = self._lowering.operand_of_product(tap.product, 1 - tap.side, left)
            heads, count, height = left.shape
            columns = right.size // (heads * count)
            if tap.side == 0:
                right = builder.reshape(right, (heads, columns, count)).select([0, 2, 1])
            right = builder.reshape(right, (heads, count, columns))
            for head in range(heads):
                factors = (v.cut(0, head, 1).select([1, 2]) for v in (left, right))
                offset = (plane * heads + head) * height * columns
                sums.append(Sum(buffer, offset, *factors, half_type(tap.product, tap.side)))  # pyright: ignore
        return sums

    def _reading_saved(self, derivative: _Derivative, saved: Sequence[Saved]) -> _Derivative:
        """Replaces what the forward pass saved by reads of it."""
        stretches: dict[Node, list[Saved]] = defaultdict(list)
        for stretch in saved:
            stretches[stretch.node].append(stretch)
        rebuilt: dict[Node, Node] = {}

        def as_saved(view: View) -> View | None:
            low, high = view.span
            for _, start, size, offset in stretches.get(view.node, ()):
                if start <= low and high <= start + size:
                    node = self._builder.node("input", (size,), param=(SAVED, offset)).node
                    return view._replace(node=node, offset=view.offset - start)
            return None

        def moved(view: View) -> View:
            return as_saved(view) or view._replace(node=rebuilt[view.node])

        def unsaved(views: Iterable[View]) -> list[Node]:
            return [view.node for view in views if not as_saved(view)]

        for node in topological(unsaved(derivative.views()), lambda n: unsaved(n.operands)):
            if node.op == "state" and node.param[0].group == "input" and node.size:
                raise CannotCompileError("the backward pass needs a value that was not saved")
            operands = [*map(moved, node.operands)]
            changed = [*sources(node)] != [view.node for view in operands]
            rebuilt[node] = dataclasses.replace(node, operands=tuple(operands)) if changed else node
        return derivative._replace(
            gradients={index: moved(view) for index, view in derivative.gradients.items()},
            sums=[
                total._replace(left=total.left and moved(total.left), right=moved(total.right))
                for total in derivative.sums
            ],
        )


def _node(lowered: Lowered) -> Node:
    return (lowered.real if isinstance(lowered, Pair) else lowered).node
