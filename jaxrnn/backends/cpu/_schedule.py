"""Decides when the interpreter computes each node, and in which register it keeps it.

``program.h`` describes the sections, the phases and the spaces of registers.
"""

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jaxrnn.backends.cpu._fusion import ROWS, SHARED, STATE, STEPS, Fusion, Work
from jaxrnn.compiler._graph import topological
from jaxrnn.compiler._nodes import LINE, Node, View
from jaxrnn.compiler._program import Program

Section = enum.IntEnum("Section", "SETUP START BEFORE STEP AFTER END", start=0)
Space = enum.IntEnum("Space", "SHARED BLOCK CHUNK TILE", start=0)


class Time(NamedTuple):
    """When a node is computed. Products and sums have the odd phases."""

    section: int
    phase: int
    position: float


class Schedule:
    """A program's nodes in order, each with its work and its place.

    Attributes:
        order: The nodes and the sinks, which are ``store``, ``sum`` and ``update`` nodes.
        registers: The space and the width of each register.
    """

    def __init__(self, program: Program, level_of_input: Callable[[Node], int]) -> None:
        self._updates = [
            Node("update", (), (self._unshared(state.node, state.update),), state)
            for state in program.states
            if state.node.size
        ]
        sinks = [
            *self._updates,
            *(Node("store", (), (s.value,), s) for s in program.stores if s.value.size),
            *(
                Node("sum", (), (s.right, *filter(None, [s.left])), s)
                for s in program.sums
                if s.right.size
            ),
        ]
        fusion = Fusion(sinks, level_of_input)
        self.work, self._levels = fusion.work, fusion.levels
        for state in program.states:
            self.work.setdefault(state.node, Work("state", ()))
        self._sections = self._sort_sections(sinks)
        self.order = topological(sinks, self._sources)
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for node in self.order:
            for source in self._sources(node):
                self._readers[source].append(node)
        self.times = self._sort_phases()
        self._homes: dict[Node, tuple[Node, int]] = {}
        self._place_parts()
        self._place_updates()
        self.order.sort(key=self.times.__getitem__)
        self.registers: list[tuple[int, int]] = []
        self._numbers: dict[Node, int] = {}
        self._allocate([update.param.node for update in self._updates])

    def address(self, node: Node) -> tuple[int, int]:
        """The register that holds a node, and the node's offset in it."""
        root, offset = self._root(node)
        return self._numbers[root], offset

    def ends_its_register(self, node: Node) -> bool:
        """Whether the values after a node are spare."""
        return node not in self._homes or self._homes[node][0].op == "state"

    @staticmethod
    def _unshared(state: Node, update: View) -> View:
        """Copies an update that is read from a state, since that may be overwritten first."""
        if update.node.op != "state" or (update.node is state and update.is_whole):
            return update
        return Node("copy", update.shape, (update,)).whole()

    def _sources(self, node: Node) -> list[Node]:
        op, operands = self.work[node]
        # A product's matrix is packed straight from its buffer.
        return [v.node for at, v in enumerate(operands) if at != 1 or not op.startswith("product")]

    def _is_product(self, node: Node) -> bool:
        return self.work[node].op.startswith("product") or node.op == "sum"

    def _sort_sections(self, sinks: list[Node]) -> dict[Node, int]:
        """Products leave the step where they can. Other work stays beside what it is for."""
        order = topological(sinks, self._sources)
        recurrent = set(topological(self._updates, self._sources))
        sections: dict[Node, int] = {}
        for node in order:
            level, is_sink = self._levels[node], node.op in ("store", "sum", "update")
            late = any(sections.get(source) == Section.AFTER for source in self._sources(node))
            if level in (SHARED, ROWS) and not is_sink:
                sections[node] = Section.SETUP if level == SHARED else Section.START
            elif late or (self._is_product(node) and node not in recurrent):
                sections[node] = Section.AFTER
            elif is_sink or level == STATE:
                sections[node] = Section.STEP
            elif self._is_product(node):
                sections[node] = Section.BEFORE
        needed: dict[Node, int] = {}
        for node in reversed(order):
            section = sections.setdefault(node, needed.get(node, Section.STEP))
            for source in self._sources(node):
                needed[source] = min(section, needed.get(source, section))

        # What a block keeps for its rows is gone after the step, unless it is copied to the chunk.
        copies: dict[Node, Node] = {}

        def in_chunk(view: View) -> View:
            node = view.node
            if node.op != "state" and sections.get(node) != Section.START:
                return view
            if node not in copies:
                copy = copies[node] = Node("copy", node.shape, (node.whole(),))
                self.work[copy], self._levels[copy] = Work("copy", copy.operands), STATE
                sections[copy] = Section.STEP
            return view._replace(node=copies[node])

        for node in order:
            if sections[node] == Section.AFTER:
                op, operands = self.work[node]
                self.work[node] = Work(op, [*map(in_chunk, operands)])
        return sections

    def _sort_phases(self) -> dict[Node, Time]:
        sections, phases = self._sections, {}

        def beside(node: Node, others: Iterable[Node]) -> list[int]:
            return [phases[other] for other in others if sections[other] == sections[node]]

        for node in self.order:
            ready = max(beside(node, self._sources(node)), default=0)
            phases[node] = ready + 1 + ready % 2 if self._is_product(node) else ready + ready % 2
        positions: dict[Node, float] = {node: at for at, node in enumerate(self.order)}
        # Work that waits for nothing joins a later phase, since threads meet after each one.
        later = 2 if any(phases[n] == 2 and sections[n] == Section.STEP for n in self.order) else 0
        for node in reversed(self.order):
            if sections[node] != Section.STEP or self._is_product(node) or node.op == "state":
                continue
            if node.op == "store":
                (source,) = self._sources(node)
                phases[node] = phases[node] or later
                positions[node] = -1 if source.op == "state" else positions[source] + 0.5
            elif self._levels[node] == STEPS:
                first = min(beside(node, self._readers[node]), default=0)
                phases[node] = first - first % 2
        last = max((phases[n] for n in self.order if sections[n] == Section.STEP), default=0)
        for update in self._updates:
            phases[update], positions[update] = last + last % 2, math.inf
        return {node: Time(sections[node], phases[node], positions[node]) for node in self.order}

    def _root(self, node: Node) -> tuple[Node, int]:
        offset = 0
        while node in self._homes:
            node, more = self._homes[node]
            offset += more
        return node, offset

    def _place_parts(self) -> None:
        """Has the parts of a concatenation computed where it needs them."""
        for node in self.order:
            if node.op != "concat" or self._sections[node] < Section.BEFORE:
                continue
            for part, spot in zip(self.work[node].operands, spots(node), strict=True):
                source = part.node
                movable = source.op != "state" and not self._is_product(source)
                free = source not in self._homes and self._sections[source] >= Section.BEFORE
                if movable and free and part.is_whole and spot.is_dense:
                    self._homes[source] = (node, spot.offset)

    def _place_updates(self) -> None:
        """Has a state's new value computed in its register, once the old one has been read."""
        for update in self._updates:
            state, (view,) = update.param.node, self.work[update].operands
            node, time = view.node, self.times[view.node]
            free = node not in self._homes and node.op not in ("concat", "state")
            in_step = all(self._sections[v] == Section.STEP for v in [node, *self._readers[node]])
            if not (free and in_step and view.is_whole):
                continue
            if self._is_product(node):  # other threads may be reading during its whole phase
                time = time._replace(position=-math.inf)
            others = [reader for reader in self._readers[state] if reader is not node]
            if all(self.times[reader] < time for reader in others) and self._may_overwrite(
                node, state
            ):
                self._homes[node] = (state, 0)

    def _may_overwrite(self, node: Node, source: Node) -> bool:
        """Whether ``node`` reads each value of ``source``, if at all, just as it replaces it."""
        op, operands = self.work[node]
        reads = [at for at, view in enumerate(operands) if view.node is source]
        if op.startswith("product"):
            return node.shape[:-1] in ((), (1, 1)) and all(
                at == 2 and operands[2].is_whole for at in reads
            )
        elementwise = "_inner" not in op and "_outer" not in op
        return all(elementwise and operands[at].is_whole for at in reads)

    def _allocate(self, states: list[Node]) -> None:
        users: dict[Node, list[Node]] = {state: [] for state in states}
        for node in self.order:
            if node.op not in ("store", "sum", "update", "state"):
                users.setdefault(self._root(node)[0], []).extend([node, *self._readers[node]])
        in_use: dict[int, Time] = {}  # when each tile is last read
        tiles: dict[int, list[int]] = defaultdict(list)
        for root, nodes in users.items():
            times = [self.times[node] for node in nodes]
            space, width = self._space(root, nodes), -(-root.size // LINE) * LINE
            spare = (n for n in tiles[width] if in_use[n] < min(times))
            number = next(spare, None) if space == Space.TILE else None
            if number is None:
                number = len(self.registers)
                self.registers.append((space, root.size if space != Space.TILE else width))
                tiles[width] += [number] * (space == Space.TILE)
            self._numbers[root] = number
            if space == Space.TILE:
                in_use[number] = max(times)

    def _space(self, root: Node, users: list[Node]) -> int:
        if root.op == "state" or self._sections[root] == Section.START:
            return Space.BLOCK
        if self._sections[root] == Section.SETUP:
            return Space.SHARED
        phases = {self.times[node][:2] for node in users}
        if len(phases) == 1 and not any(map(self._is_product, users)):
            return Space.TILE
        return Space.BLOCK if {section for section, _ in phases} == {Section.STEP} else Space.CHUNK


def spots(concat: Node) -> list[View]:
    """Where each part lies in a concatenation."""
    axis, start, found = concat.param, 0, []
    for part in concat.operands:
        found.append(concat.whole().cut(axis, start, part.shape[axis]))
        start += part.shape[axis]
    return found
