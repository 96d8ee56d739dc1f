"""Cuts out of a step the part that a kernel runs. Ordinary JAX runs the rest, before and after."""

import enum
from collections.abc import Iterable
from typing import NamedTuple

from jaxrnn.compiler._axes import other_axes
from jaxrnn.compiler._graph import CannotCompileError, Value, ancestors, frontier, rewrite
from jaxrnn.compiler._lowering import is_literal, refusal
from jaxrnn.compiler._products import before_conversion
from jaxrnn.compiler._step import CARRY, INPUT, PINNED, Step


class Role(enum.Enum):
    """How an array varies over the rows and steps of a loop."""

    MATRIX = enum.auto()  # shared by all, and only ever multiplied by
    VECTOR = enum.auto()  # shared by all, though it may have been broadcast along the rows
    ROWS = enum.auto()
    STEPS = enum.auto()


class Partition(NamedTuple):
    """A step as three loops in sequence. Each reads what the earlier ones output."""

    before: Step  # random draws, look-ups, and parts of the carry such as keys
    core: Step  # the kernel's; its inputs are new values
    after: Step  # what the kernel cannot do and no later step of it reads, such as a summed loss
    sources: list[Value]  # the value of the whole step behind each input of `core`
    results: list[Value]  # and behind each of its outputs
    roles: list[Role]  # of the inputs of `core`
    layouts: dict[Value, tuple[int, ...]]  # a matrix's axes in the order heads, terms, columns


def partition(step: Step, *, may_finish_outside: bool) -> Partition:
    """Divides a labelled step, or raises if no kernel can run its loop.

    Args:
        step: The step.
        may_finish_outside: Whether outputs that the kernel cannot compute may be computed after
            it. That is right only where no step is skipped.
    """
    if step.mixed and not may_finish_outside:
        raise next(iter(step.mixed.values()))
    early = _early_leaves(step)
    core_bits = _bits(i for i in range(len(step.carry)) if i not in early)
    failures, outside = _sort_values(step, early, core_bits)

    inner = [i for i, leaf in enumerate(step.carry) if i not in early and leaf.rows is not None]
    late = [i for i in range(len(step.carry)) if i not in early and i not in inner]
    required = [step.new_carry[i] for i in inner] + ([] if may_finish_outside else [*step.ys])
    for value in [*(step.carry[i] for i in inner), *required]:
        if value in failures:
            raise failures[value]
    if not inner:
        raise CannotCompileError("the carry holds nothing that a kernel could advance")

    inside = {v for v in step.values if step.dependence[v] and v not in failures} - outside
    finishing = [*(step.new_carry[i] for i in late), *step.ys]
    given = inside | outside | set(step.inputs)
    read_after = [v for v in frontier(finishing, given) if step.dependence[v]]
    results = [step.new_carry[i] for i in inner] + [v for v in read_after if v in inside]
    core, sources, roles, layouts = _cut_core(step, inner, results, inside)

    handed = dict.fromkeys(v for v in [*sources, *read_after] if v in outside and v not in step.xs)
    before = step.replace(
        carry=[step.carry[i] for i in early],
        new_carry=[step.new_carry[i] for i in early],
        ys=list(handed),
        mixed={},
    )
    after = step.replace(
        carry=[step.carry[i] for i in late],
        xs=[v for v in read_after if v in inside or v in outside],
        new_carry=finishing[: len(late)],
    )
    return Partition(before, core, after, sources, results, roles, layouts)


def _bits(leaves: Iterable[int]) -> int:
    return sum(CARRY << index for index in leaves)


def _early_leaves(step: Step) -> list[int]:
    """The parts of the carry that advance on their own, and that a kernel cannot hold or update."""

    def is_foreign(index: int) -> bool:
        leaf = step.carry[index]
        if leaf.rows is None or leaf.is_inexact:
            return leaf.rows is None
        return any(map(refusal, [leaf, *ancestors([step.new_carry[index]], set(step.inputs))]))

    leaves = [index for index in range(len(step.carry)) if is_foreign(index)]
    while True:
        allowed = _bits(leaves) | INPUT | PINNED
        closed = [i for i in leaves if not step.dependence[step.new_carry[i]] & ~allowed]
        if closed == leaves:
            return leaves
        leaves = closed


def _sort_values(
    step: Step, early: list[int], core_bits: int
) -> tuple[dict[Value, CannotCompileError], set[Value]]:
    """Finds the values that the kernel cannot compute, and those computed before it."""
    bits, failures = step.dependence, {}
    outside = {*step.xs, *(step.carry[index] for index in early)}
    for value in step.values:
        if not bits[value] or value in outside:
            continue
        culprits = (failures[v] for v in value.operands if v in failures)
        problem = next(culprits, None) or step.mixed.get(value) or _obstacle(step, value)
        if problem and bits[value] & core_bits:
            failures[value] = problem
        # The derivatives of these act on a sum over the rows or the devices that share an input.
        elif problem or (
            value.name in ("custom_vjp_call", "pvary") and not bits[value] & core_bits
        ):
            outside.add(value)
    return failures, {v for v in ancestors(outside, set(step.inputs)) if bits[v]}


def _has_all_rows(step: Step, value: Value) -> bool:
    return not step.sizes or (value.rows is not None and None not in value.rows)


def _obstacle(step: Step, value: Value) -> CannotCompileError | None:
    """Why a kernel cannot compute a varying value from its operands."""
    if not _has_all_rows(step, value):
        return CannotCompileError("a part of the carry without rows is read by the others", None)
    for operand in value.operands:
        bits = step.dependence[operand]
        pinned = bits == PINNED and value.name == "dot_general"
        if pinned or ((bits or operand.rows) and not _has_all_rows(step, operand)):
            return CannotCompileError(
                "reads an array that rows share, and that is not the same for all rows and steps "
                "or has a custom_vjp rule",
                value,
            )
    return refusal(value) or (
        CannotCompileError("is the same at every step", value)
        if step.dependence[value] == PINNED
        else None
    )


def _cut_core(
    step: Step, inner: list[int], results: list[Value], inside: set[Value]
) -> tuple[Step, list[Value], list[Role], dict[Value, tuple[int, ...]]]:
    """Copies the kernel's part of the graph onto inputs of its own."""
    carry = [step.carry[index] for index in inner]
    literals = set(filter(is_literal, step.values))
    edge = {v for v in step.values if v not in inside and v not in literals} | set(carry)
    inputs: dict[tuple[Value, tuple[int, ...] | None], Value] = {}

    def new_input(source: Value, layout: tuple[int, ...] | None = None) -> Value:
        return inputs.setdefault((source, layout), Value(source.aval, rows=source.rows))

    def rule(old: Value, new: Value) -> Value:
        if old in edge:
            return new_input(old)
        if (side := _matrix_side(step, old)) is None:
            return new
        matrix, (summed, paired) = old.operands[side], old.params["dimension_numbers"]
        leading = (*paired[side], *sorted(summed[side]))
        layout = (*leading, *other_axes(len(matrix.shape), leading))
        wide = new_input(before_conversion(matrix), tuple(map(int, layout)))
        used = wide if wide.dtype == matrix.dtype else matrix.replace(operands=(wide,))
        return new.replace(operands=(*new.operands[:side], used, *new.operands[side + 1 :]))

    outputs = rewrite(results, rule, edge)
    read, differing = set(ancestors(outputs)), _differing_by_row(step)
    others = [(key, v) for key, v in inputs.items() if v in read and key[0] not in carry]
    consts = [(key, v) for key, v in others if not step.dependence[key[0]]]
    xs = [(key, v) for key, v in others if step.dependence[key[0]]]
    roles = [
        Role.MATRIX if layout else Role.ROWS if source in differing else Role.VECTOR
        for (source, layout), _ in consts
    ]
    core = Step(
        [v for _, v in consts], [*map(new_input, carry)], [v for _, v in xs], (), (), step.batch
    )
    return (
        core.with_outputs(outputs),
        [*(key[0] for key, _ in consts), *carry, *(key[0] for key, _ in xs)],
        roles + [Role.ROWS] * len(carry) + [Role.STEPS] * len(xs),
        {v: layout for (_, layout), v in consts if layout},
    )


def _matrix_side(step: Step, value: Value) -> int | None:
    """Which operand of a product is a matrix that all rows and steps share."""
    if value.name != "dot_general" or not value.is_inexact:
        return None
    for side, operand in enumerate(value.operands):
        shared = not step.dependence[operand] and not operand.rows
        if shared and operand.shape and operand.size and operand.is_inexact:
            return side
    return None


def _differing_by_row(step: Step) -> set[Value]:
    """The values whose rows may differ. The others with rows are broadcasts of shared values."""
    differing: set[Value] = set()
    for value in step.values:
        if value.rows and (value.op is None or differing.intersection(value.operands)):
            differing.add(value)
    return differing
