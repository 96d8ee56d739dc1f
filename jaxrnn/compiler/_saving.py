"""Chooses what the forward pass saves for the backward pass, which recomputes the rest.

The carry and the products are too costly to recompute, so the choice starts with them. A later
value then takes their place wherever that needs no more room: an LSTM ends up saving its gates
after their activations, and never the two products that were added to form them.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from jaxrnn.compiler._graph import topological
from jaxrnn.compiler._nodes import Node, View, sources

_SMALL = 8  # a reduction that shrinks its operand by this factor is worth saving for its own sake

Span = tuple[int, int]


class Saved(NamedTuple):
    """A stretch of a node's values, and where it lies in a step's saved values."""

    node: Node
    start: int
    size: int
    offset: int


def choose_saved(outputs: Sequence[View], cotangents: Container[Node]) -> list[Saved]:
    """Chooses for a backward program with these ``outputs`` and these inputs of its own."""
    order = topological([view.node for view in outputs], sources)
    backward: set[Node] = set()
    costly: set[Node] = set()  # the forward nodes that the inputs alone do not cheaply give
    reads: dict[Node, dict[Node | None, list[Span]]] = defaultdict(lambda: defaultdict(list))
    for node in order:
        if node in cotangents or backward.intersection(sources(node)):
            backward.add(node)
        elif node.op in ("state", "product") or costly.intersection(sources(node)):
            costly.add(node)
        for view in node.operands:
            reads[view.node][node].append(view.span)
    for view in outputs:
        reads[view.node][None].append(view.span)

    def spans(node: Node, without: Node | None = None) -> list[Span]:
        readers = reads[node].items()
        return _merge(s for reader, own in readers if not without or reader != without for s in own)

    def room(node: Node, without: Node | None = None) -> int:
        return sum(end - start for start, end in spans(node, without))

    saved: dict[Node, None] = {}
    for node in filter(costly.__contains__, order):
        freed = sum(room(v) - room(v, node) for v in set(sources(node)) if v in saved)
        small = (
            node.op.endswith(("_inner", "_outer")) and _SMALL * node.size <= node.operands[0].size
        )
        # The derivative of an extremum compares it with its operands, which must not have been
        # recomputed with other roundings.
        worthwhile = (small or freed >= room(node)) and not node.op.startswith(("max", "min"))
        if node.op in ("state", "product") or worthwhile:
            saved[node], unread = None, [node]
            while unread:  # nothing is now needed on its behalf
                reader = unread.pop()
                for source in set(sources(reader)):
                    if reads[source].pop(reader, None) and not reads[source]:
                        unread.append(source)

    chosen, offset = [], 0
    for node in saved:
        for start, end in spans(node):
            chosen.append(Saved(node, start, end - start, offset))
            offset += end - start
    return chosen


def _merge(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged
