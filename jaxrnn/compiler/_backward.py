"""Differentiates a kernel's step with JAX, at the batch's real shapes.

A shared matrix is held fixed, and each product with it gets a *tap*: a zero that is added to the
result. The tap's cotangent and the product's other operand are the two factors of the matrix's
gradient, which a kernel multiplies for many rows and steps at once.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jaxrnn.compiler._graph import (
    MOST_OPERATIONS,
    Inliner,
    Value,
    ancestors,
    bind,
    evaluate,
    open_custom_derivatives,
)
from jaxrnn.compiler._products import before_conversion
from jaxrnn.compiler._step import Step


class Tap(NamedTuple):
    """A product with a matrix that needs a gradient."""

    product: Value
    side: int  # of the matrix

    @property
    def matrix(self) -> Value:
        return before_conversion(self.product.operands[self.side])

    @property
    def operand(self) -> Value:
        return self.product.operands[1 - self.side]


class Backward(NamedTuple):
    """A step together with its backward pass, as one graph over the step's own inputs."""

    outputs: list[Value]  # the step's
    cotangents: dict[int, Value]  # new inputs, by the position of the output that each is for
    zeros: list[Value]  # new inputs, one for each tap
    gradients: dict[Value, Value]  # by input, for all but the matrices
    taps: list[Tap]
    factors: list[tuple[Value, Value]]  # each tap's operand and cotangent


def differentiate(
    step: Step, matrices: Collection[Value], moving: Collection[Value], live: Sequence[int]
) -> Backward:
    """Derives the backward pass for the ``moving`` inputs and the :func:`live_outputs`.

    Every other derivative stays symbolic, since a zero times an infinite slope would be NaN.
    """
    active = _active_values(step, moving)
    varied = [v for v in step.inputs if v in active and v not in matrices]
    reached = set(ancestors([step.outputs[index] for index in live]))
    taps = [
        tap
        for value in step.values
        if value.name == "dot_general" and value in reached
        for tap in (Tap(value, 0), Tap(value, 1))
        if tap.matrix in matrices and tap.matrix in active
    ]

    def both(arrays: Sequence[Any], zeros: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        def forward(moved: Sequence[Any], zeros: Sequence[Any]) -> Any:
            added = {tap.product: zero for tap, zero in zip(taps, zeros, strict=True)}

            def compute(value: Value, operands: list[Any]) -> Sequence[Any]:
                results = bind(value, operands)
                return [results[0] + added[value]] if value in added else results

            inputs = dict(zip([*step.inputs, *varied], [*arrays, *moved], strict=True))
            results = evaluate([*step.outputs, *(tap.operand for tap in taps)], inputs, compute)
            return [results[index] for index in live], results

        moved = [array for v, array in zip(step.inputs, arrays, strict=True) if v in varied]
        _, pull_back, results = jax.vjp(forward, moved, list(zeros), has_aux=True)
        return results, pull_back(list(cotangents))

    zeros = [Value(tap.product.aval, rows=tap.product.rows) for tap in taps]
    cotangents = {i: Value(step.outputs[i].aval, rows=step.outputs[i].rows) for i in live}
    groups = (step.inputs, zeros, list(cotangents.values()))
    closed = jax.make_jaxpr(both)(*([v.aval for v in group] for group in groups))
    inliner = Inliner(8 * MOST_OPERATIONS)
    results = inliner.inline(closed, [v for group in groups for v in group])
    rest = iter(open_custom_derivatives(results))
    outputs, operands, gradients = ([next(rest) for _ in v] for v in (step.outputs, taps, varied))
    by_input = dict(zip(varied, gradients, strict=True))
    return Backward(outputs, cotangents, zeros, by_input, taps, [*zip(operands, rest, strict=True)])


def _passes_derivatives(value: Value) -> bool:
    return value.is_inexact and value.name != "stop_gradient"


def _active_values(step: Step, moving: Collection[Value]) -> set[Value]:
    """The values that have a tangent at some step."""
    active = set(moving)
    while True:
        for value in step.values:
            if _passes_derivatives(value) and active.intersection(value.operands):
                active.add(value)
        pairs = zip(step.carry, step.new_carry, strict=True)
        if not (fed := {old for old, new in pairs if new in active} - active):
            return active
        active |= fed


def live_outputs(step: Step, moving: Collection[Value], given: Iterable[int]) -> tuple[int, ...]:
    """The outputs that get a cotangent at some step, from those ``given``, and can pass it on."""
    active = _active_values(step, moving)
    inactive, live = {value for value in step.values if value not in active}, set(given)
    while True:
        read = set(ancestors([step.outputs[index] for index in live], inactive))
        if not (fed := {i for i, leaf in enumerate(step.carry) if leaf in read} - live):
            break
        live |= fed
    carried = dict(enumerate(step.carry))
    return tuple(sorted(i for i in live if carried.get(i, step.outputs[i]) in active))
