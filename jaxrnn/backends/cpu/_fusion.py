"""Chooses the interpreter's operation for each node, joining common patterns into one."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrnn.compiler._graph import topological
from jaxrnn.compiler._nodes import Node, View, dense_strides, sources

# What a node's value varies with. One that varies with both rows and steps counts as the state.
SHARED, ROWS, STEPS, STATE = 0, 1, 2, 7

# A pattern is an operand's letter, or an operation with patterns for its operands. Larger patterns
# come first. Each is an operation of operations.cc, which takes the operands in alphabetical order.
_AB = ("mul", "a", "b")
_EXCESS = ("log1p", ("exp", ("neg", ("abs", "c"))))
_PATTERNS: dict[str, Any] = {
    "log_add_exp": ("select", ("ne", "c", "c"), "d", ("add", ("max", "a", "b"), _EXCESS)),
    "mul_through_tanh_add": ("add", ("mul", _AB, ("one_minus_square", "c")), "d"),
    "blend_through_sigmoid": ("mul", ("sub", _AB, ("mul", "a", "c")), ("sigmoid_slope", "d")),
    "rest_through_tanh": ("mul", ("mul", "a", ("one_minus", "b")), ("one_minus_square", "c")),
    "blend": ("add", _AB, ("mul", ("one_minus", "a"), "c")),
    "mul_through_sigmoid": ("mul", _AB, ("sigmoid_slope", "c")),
    "mul_through_tanh": ("mul", _AB, ("one_minus_square", "c")),
    "mul_add_mul": ("add", _AB, ("mul", "c", "d")),
    "tanh_mul_add": ("tanh", ("add", _AB, "c")),
    "through_sigmoid": ("mul", "a", ("sigmoid_slope", "b")),
    "through_tanh": ("mul", "a", ("one_minus_square", "b")),
    "mul_one_minus": ("mul", "a", ("one_minus", "b")),
    "mul_tanh": ("mul", "a", ("tanh", "b")),
    "mul_add": ("add", _AB, "c"),
    "mul_sub": ("sub", _AB, "c"),
    "sub_mul": ("sub", "a", ("mul", "b", "c")),
    "mul_mul": ("mul", _AB, "c"),
    "add_add": ("add", ("add", "a", "b"), "c"),
    "sigmoid_add": ("sigmoid", ("add", "a", "b")),
    "tanh_add": ("tanh", ("add", "a", "b")),
    "exp_sub": ("exp", ("sub", "a", "b")),
    "exp_mul": ("exp", _AB),
    "replace": ("select", ("eq", "a", "b"), "c", "a"),
    "clamp": ("min", ("max", "a", "b"), "c"),
}
_COMMUTATIVE = ("add", "mul", "max", "min")
_FREE = ("one_minus", "one_minus_square", "sigmoid_slope")  # cheaper to repeat than to store

# The operations that take one scalar ("s") for a line in place of a contiguous operand ("v").
_WITH_SCALARS = frozenset(
    {"add.sv", "sub.vs", "mul.sv", "div.vs", "mul_add.svv", "mul_add_mul.svsv", "select.svv"}
)
_OWN_FORMS = ("input", "state", "constant", "concat", "copy")


class Work(NamedTuple):
    """How a node is computed."""

    op: str
    operands: Sequence[View]


class Fusion:
    """The work for some sinks. A sink is a node of the op ``store``, ``sum`` or ``update``.

    Args:
        sinks: Nodes that only read.
        level_of_input: Says what the buffer behind an input node varies with.
    """

    def __init__(self, sinks: Sequence[Node], level_of_input: Callable[[Node], int]) -> None:
        order = topological(sinks, sources)
        self.levels: dict[Node, int] = {}
        self.work: dict[Node, Work] = {}
        self._readers = Counter(source for node in order for source in sources(node))
        self._copies: dict[View, View] = {}
        self._level_of_input = level_of_input
        for node in order:
            self._add_level(node)
        self._products = {node: found for node in order if (found := self._with_base(node))}
        topological(sinks, lambda node: [view.node for view in self._choose(node).operands])

    def _add_level(self, node: Node) -> None:
        level = STATE if node.op == "state" else SHARED
        if node.op == "input":
            level = self._level_of_input(node)
        for source in sources(node):
            level |= self.levels[source]
        if node.op == "product" and level == SHARED:
            level = ROWS
        self.levels[node] = STATE if level == ROWS | STEPS else level

    def _with_base(self, node: Node) -> Work | None:
        """A sum of a product and something that is ready as soon, as one product."""
        if node.op != "add" or len(node.shape) > 1:
            return None
        for first, other in itertools.permutations(node.operands):
            product = first.node
            single = product.op == "product" and product.shape[:2] == (1, 1)
            ready = self.levels[product] == self.levels[node]
            if single and ready and first.is_whole and self._readers[product] == 1:
                return Work(f"product.{product.param}", (*product.operands, other))
        return None

    def _choose(self, node: Node) -> Work:
        if node not in self.work:
            self.work[node] = self._work_for(node)
        return self.work[node]

    def _work_for(self, node: Node) -> Work:
        op, operands = node.op, node.operands
        if op == "product" or node in self._products:
            op, (left, matrix, *base) = self._products.get(node) or (f"{op}.{node.param}", operands)
            return Work(op, [self._contiguous(left), matrix, *map(self._contiguous, base)])
        if op in _OWN_FORMS or op == "update":
            return Work(op, operands)
        if op == "store":
            return Work(op, [view if view.is_dense else self._copy(view) for view in operands])
        if op.startswith("cum"):
            return Work(f"{op}.a", operands)
        if op == "dot_outer" and operands[0].strides[-1] == 0:
            return Work(f"{op}.sv", operands)
        if op in ("sum_inner", "sum_outer") and (factors := self._absorb(operands[0], "mul", node)):
            factors.sort(key=lambda view: view.strides[-1] != 0)
            if self._forms(factors) == "vv":
                op, operands = op.replace("sum", "dot"), factors
            elif op == "sum_outer" and self._forms(factors) == "sv":
                return Work("dot_outer.sv", [factors[0], self._contiguous(factors[1])])
        elif op != "sum" and not op.endswith(("_inner", "_outer")):
            fused = (
                (name, [found[letter] for letter in sorted(found)])
                for name, pattern in _PATTERNS.items()
                if pattern[0] == op
                for views in _shapes(operands)
                for found in self._match_operands(pattern, views, {}, node)
            )
            plain = ((op, views) for views in _orders(op, operands))
            for name, views in itertools.chain(fused, plain):
                forms = self._forms(views)
                if "s" not in forms or f"{name}.{forms}" in _WITH_SCALARS:
                    pairs = zip(views, forms, strict=True)
                    views = [v if form == "s" else self._contiguous(v) for v, form in pairs]
                    return Work(f"{name}.{forms}", views)
        forms = "" if op == "sum" else "." + "v" * len(operands)
        return Work(op + forms, [*map(self._contiguous, operands)])

    def _forms(self, views: Sequence[View]) -> str:
        """A shared scalar counts as contiguous, since it is spread out only once."""
        return "".join(
            "s" if not _is_contiguous(v) and not v.strides[-1] and self.levels[v.node] else "v"
            for v in views
        )

    def _absorb(self, view: View, op: str, reader: Node) -> list[View] | None:
        """The operands behind ``view``, if it is an ``op`` that can be done within its reader."""
        node = view.node
        alone = self._readers[node] == 1 or op in _FREE
        as_often = self.levels[node] >= STEPS or self.levels[node] == self.levels[reader]
        return view.operands_of(op) if alone and as_often and node not in self._products else None

    def _match_operands(
        self, pattern: Any, views: Sequence[View], found: Mapping[str, View], root: Node
    ) -> Iterator[Mapping[str, View]]:
        for order in _orders(pattern[0], views):
            matches = [found]
            for part, view in zip(pattern[1:], order, strict=True):
                matches = [
                    more for so_far in matches for more in self._match(part, view, so_far, root)
                ]
            yield from matches

    def _match(
        self, pattern: Any, view: View, found: Mapping[str, View], root: Node
    ) -> Iterator[Mapping[str, View]]:
        if isinstance(pattern, str):
            if found.get(pattern, view) == view:
                yield {**found, pattern: view}
        elif operands := self._absorb(view, pattern[0], root):
            yield from self._match_operands(pattern, operands, found, root)

    def _contiguous(self, view: View) -> View:
        """The view, or a copy of it that is contiguous along its last axis."""
        if _is_contiguous(view):
            return view
        rank = len(view.shape)
        live = [axis for axis in range(rank) if view.strides[axis] or axis == rank - 1]
        return self._copy(view.select(live)).broadcast(view.shape, live)

    def _copy(self, view: View) -> View:
        if view not in self._copies:
            node = Node("copy", view.shape, (view,))
            self._add_level(node)
            self._copies[view] = View(node, 0, view.shape, dense_strides(view.shape))
        return self._copies[view]


def _is_contiguous(view: View) -> bool:
    return not view.shape or view.shape[-1] == 1 or view.strides[-1] == 1


def _shapes(views: Sequence[View]) -> Iterator[Sequence[View]]:
    """The operands as they are, and in the shape of each outer product among them."""
    yield views
    for view in views:
        if view.node.op == "mul" and view.is_whole and view.node.shape != view.shape:
            reshaped = [other.reshaped(view.node.shape) for other in views]
            if all(reshaped):
                yield [other for other in reshaped if other]


def _orders(op: str, views: Sequence[View]) -> list[Sequence[View]]:
    return [views, views[::-1]] if op in _COMMUTATIVE else [views]
