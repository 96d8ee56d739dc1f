"""Divides a program between the kernel and XLA.

A product that does not read the state is one large product before the launch, and one that no
later step reads is one after it. So are the sums that form the gradients of the weights.
"""

import enum
from typing import Any, NamedTuple

from jaxrnn.backends.cuda._outside import OPERATIONS
from jaxrnn.compiler._graph import topological
from jaxrnn.compiler._nodes import Node, View, collapse, sources
from jaxrnn.compiler._program import Program, Store, Sum


class When(enum.Enum):
    """The parts of a kernel."""

    START = enum.auto()
    STEP = enum.auto()
    END = enum.auto()


class Assignment(NamedTuple):
    """Writes ``value`` to all of ``target``, which is a state or an ``output`` node.

    An output's ``param`` is its place in an ``array`` node. That node's ``param`` is a buffer with
    an offset, or else the node whose values XLA will read from it.
    """

    when: When
    target: Node
    value: View


class Division(NamedTuple):
    """The kernel's assignments, and what XLA does around them."""

    assignments: list[Assignment]
    given: set[Node]  # the nodes that the kernel reads from arrays, and does not compute
    stores: list[Store]
    sums: list[Sum]


def divide(program: Program) -> Division:
    """Leaves in the kernel what reads the state, or what only the kernel can compute."""
    states = [state for state in program.states if state.node.size]
    stores = [store for store in program.stores if store.value.size]
    sums = [t for t in program.sums if t.right.size and (t.left is None or t.left.size)]
    updates = [state.update.node for state in states]
    factors = [view.node for total in sums for view in (total.left, total.right) if view]
    order = topological([*updates, *(store.value.node for store in stores), *factors], sources)
    unknown = [node for node in order if node.op not in OPERATIONS]
    needed_inside = set(topological([*updates, *unknown], sources))

    early: set[Node] = set()
    late: set[Node] = set()
    for node in order:
        if node.op in OPERATIONS and early.issuperset(sources(node)):
            early.add(node)
        elif node not in needed_inside and (node.op == "product" or late & {*sources(node)}):
            late.add(node)
    outside = early | late
    given = {
        node
        for node in early
        if node.op in ("input", "product") or (node.op == "constant" and node.size > 1)
    }

    assignments = []
    for node, update, start, end in states:
        assignments.append(Assignment(When.STEP, node, update))
        if start:
            given.add(first := Node("input", (node.size,), param=(start, 0)))
            assignments.append(Assignment(When.START, node, first.whole()))
        if end:
            assignments += _output(When.END, (end, 0), node.whole())
    for buffer, offset, value in stores:
        if value.node not in outside:
            assignments += _output(When.STEP, (buffer, offset), value)
    read_later = [*factors, *(v for node in order if node in late for v in sources(node))]
    for node in dict.fromkeys(read_later):
        if node not in outside:
            assignments += _output(When.STEP, node, node.whole())
    return Division(assignments, given, [s for s in stores if s.value.node in outside], sums)


def parts_of(target: View, value: View) -> list[tuple[View, View]]:
    """Pairs each part of a concatenation with its place, so that it can go straight there."""
    node = value.node
    whole = target.reshaped(node.shape) if node.op == "concat" and value.is_whole else None
    if whole is None:
        return [(target, value)]
    pairs, start = [], 0
    for part in node.operands:
        pairs += parts_of(whole.cut(node.param, start, part.shape[node.param]), part)
        start += part.shape[node.param]
    return pairs


def _output(when: When, name: Any, value: View) -> list[Assignment]:
    """Each part is an output of its own, since groups may share each in a different way."""
    assignments = []
    for place, part in parts_of(Node("array", (value.size,), param=name).whole(), value):
        shape, (strides,) = collapse(place.shape, [place.strides])
        target = Node("output", shape, param=place._replace(shape=shape, strides=strides))
        assignments.append(Assignment(when, target, part))
    return assignments
