"""Sorts a step's work into stages, for a loop in which every operation has a price.

Work leaves the loop only if what then crosses into or out of it is no wider than a product's
result. Each stage computes for itself whatever the earlier stages do not hand it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxrnn.compiler._axes import KEY_OPERATIONS
from jaxrnn.compiler._graph import CUSTOM_DERIVATIVES, Value, ancestors, frontier
from jaxrnn.compiler._products import before_narrowing
from jaxrnn.compiler._rows import has_rule
from jaxrnn.compiler._step import INPUT, Step

PRODUCTS = ("dot_general", "conv_general_dilated")
_BROADCASTS = ("broadcast_in_dim", "iota", "label", "literal", "pvary")


class Stages(NamedTuple):
    """The values that one stage hands to the later ones."""

    once: list[Value]  # computed once for the call
    before: list[Value]  # the inputs, and what is computed from them for all steps at once
    kept: list[Value]  # stacked by the loop, for the outputs to be computed from afterwards
    taps: list[Value]  # results in the loop whose shared operands get their gradients after it


def sort_stages(step: Step, *, hoist: bool) -> Stages:
    """Sorts ``step``. Without ``hoist``, only work on the constants leaves the loop."""
    bits, inputs = step.dependence, set(step.inputs)
    # A conversion to half precision stays in the loop, or the gradient would be summed in it.
    once = set(step.consts)
    for value in step.values:
        narrows = before_narrowing(value) is not value
        if not bits[value] and not narrows and once.issuperset(value.operands):
            once.add(value)
    once = {value for value in once if value in inputs or value.name not in _BROADCASTS}
    if not hoist:
        return Stages(frontier(step.outputs, once), list(step.xs), list(step.ys), [])

    computed = [value for value in step.values if bits[value] and value not in inputs]
    widths = [v.size for v in computed if _uses_weights(step, v) or _makes_rows(step, v)]
    widest = max([*widths, *(v.size for v in step.xs)], default=0)

    early = set(step.xs)
    for value in computed:
        ready = all(v in early or not bits[v] for v in value.operands)
        fits = value.size <= widest or value.name in _BROADCASTS
        if bits[value] == INPUT and ready and fits and _can_vmap(value):
            early.add(value)
    early -= {v for v in computed if v.name in (*_BROADCASTS, "split")}

    recurrent = set(ancestors(step.new_carry, inputs))
    late: set[Value] = set()
    for value in computed:
        if value not in recurrent and value not in early:
            narrow = all(v.size <= widest for v in value.operands if bits[v])
            if late.intersection(value.operands) or (_uses_weights(step, value) and narrow):
                late.add(value)
    if not all(map(_can_vmap, late)):
        late.clear()
    hoisted = set(ancestors(early, inputs))
    in_loop = {v for v in step.values if bits[v] and v not in late and v not in hoisted}
    in_loop -= {v for v in computed if v.name in _BROADCASTS and not step.reads_carry(v)}
    kept = frontier(step.ys, in_loop | early | once)
    kept = [value for value in kept if value in in_loop]

    looped = ancestors([*step.new_carry, *kept], early | once | inputs)
    taps = [
        value
        for value in looped
        if value in in_loop and value not in inputs and _can_tap(step, value, widest)
    ]
    before = frontier(step.outputs, early | once | set(step.carry))
    before = [value for value in before if value in early]
    return Stages(frontier(step.outputs, once), before, kept, taps)


def _uses_weights(step: Step, value: Value) -> bool:
    return value.name in PRODUCTS and not all(step.dependence[v] for v in value.operands)


def _makes_rows(step: Step, value: Value) -> bool:
    """Whether ``value`` is drawn or looked up, and so may be wider than any input."""
    return not step.reads_carry(value) and value.name in ("random_bits", "gather")


def _can_vmap(value: Value) -> bool:
    if value.name in KEY_OPERATIONS:  # an rbg key draws other numbers under vmap
        return not any("rbg" in str(v.dtype) for v in (value, *value.operands))
    return value.op is None or has_rule(value)


def _can_tap(step: Step, value: Value, widest: int) -> bool:
    if value.op is None or value.name in CUSTOM_DERIVATIVES or not has_rule(value):
        return False
    fixed: Sequence[Value] = [v for v in value.operands if not step.dependence[v]]
    varying = [value, *(v for v in value.operands if step.dependence[v])]
    single = len(value.op.equation.outvars) == 1
    narrow = all(v.size <= widest for v in varying) or value.name in PRODUCTS
    return single and narrow and value.is_inexact and any(v.is_inexact for v in fixed)
