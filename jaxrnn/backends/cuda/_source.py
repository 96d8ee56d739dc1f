"""Writes the CUDA source of a launch, in terms of the headers beside this file."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrnn.backends._folding import Geometry
from jaxrnn.backends.cuda._groups import Port
from jaxrnn.backends.cuda._indices import Digits, Index, counter, through
from jaxrnn.backends.cuda._phases import Phases, Task, reach
from jaxrnn.backends.cuda._plan import LANE_BYTES, Plan, words_of
from jaxrnn.compiler._nodes import Node, View, dense_strides

HEADERS = ("hardware.cuh", "operations.cuh", "lanes.cuh", "products.cuh")
_TYPES = {
    "bfloat16": "BFloat16",
    "bool": "bool",
    "float16": "Float16",
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "int64": "long long",
    "uint32": "int",
    "uint64": "long long",
}


class Parameter(NamedTuple):
    """An array of the launch, with a shape as ``_folding.py`` describes."""

    position: int
    shape: tuple[int, ...]
    dtype: Any


class Direction(NamedTuple):
    """One loop of a launch.

    Attributes:
        parameters: The arrays, by the node that a port views, by the product that multiplies by
            them, or by the name ``"lengths"``, ``"mask"`` or ``"workspace"``.
    """

    phases: Phases
    plan: Plan
    reverse: bool
    parameters: Mapping[Node | str, Parameter]


def write_source(
    directions: Sequence[Direction], geometry: Geometry, *, threads: int, arrays: int, wide: bool
) -> str:
    """The kernel ``loops``. The second coordinate of its grid chooses the direction."""
    cluster = directions[0].plan.cluster
    attribute = f" JAXRNN_CLUSTER({cluster})" if cluster > 1 else ""
    lines = [
        f"#define JAXRNN_WIDE {int(wide)}",
        *(f'#include "{header}"' for header in HEADERS),
        f"struct Arrays {{ void* at[{arrays}]; }};",
    ]
    for number, direction in enumerate(directions):
        lines += _Writer(direction, geometry, threads).write(f"direction{number}")
    lines.append(f"JAXRNN_KERNEL({threads}){attribute} void loops(const Arrays arrays) {{")
    for number in range(len(directions)):
        lines.append(f"  if (direction_index() == {number}) direction{number}::run(arrays);")
    return "\n".join([*lines, "}", ""])


class _Writer:
    def __init__(self, direction: Direction, geometry: Geometry, threads: int) -> None:
        self._phases, self._plan, self._reverse, self._parameters = direction
        self._geometry, self._threads = geometry, threads
        self._lines: list[str] = []
        self._depth = 0
        self._names: dict[str, str] = {}  # of the expressions that the current loop has computed
        self._values: dict[tuple[Node, Index], str] = {}

    def write(self, name: str) -> list[str]:
        phases = self._phases
        self._line(f"namespace {name} {{")
        self._constants()
        with self._block("JAXRNN_DEVICE void run(const Arrays& arrays)"):
            self._line(f"if (block_index() / Plan::kCluster >= {self._plan.clusters}) return;")
            self._set_up()
            self._phase(phases.starts, in_step=False)
            self._line("sync_block();")
            with self._block("for (int done = 0; done < steps; ++done)"):
                self._line("const Step<Plan> step(done, steps);")
                for at, tasks in enumerate(phases.phases):
                    if at:
                        self._barrier([*phases.phases[at - 1], *tasks])
                    self._phase(tasks, in_step=True)
                if phases.closes:
                    self._line("sync_block();")
            self._line("sync_block();")
            self._phase(phases.ends, in_step=False)
            self._clear_the_rest()
        self._line(f"}}  // namespace {name}")
        return self._lines

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextlib.contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")
        self._names, self._values = {}, {}

    def _constants(self) -> None:
        plan, geometry = self._plan, self._geometry
        constants = {
            "kThreads": self._threads,
            "kLanes": plan.lanes,
            "kWords": words_of(self._phases),
            "kCluster": plan.cluster,
            "kGroups": self._phases.groups,
            "kMembers": geometry.members,
            "kRows": geometry.rows,
            "kTime": geometry.time,
            "kInner": geometry.inner,
            "kSharesWeights": int(bool(self._phases.weights)),
            "kReverse": int(self._reverse),
        }
        self._line("struct Plan {")
        for name, value in constants.items():
            self._line(f"  static constexpr int {name} = {value};")
        self._line("};")

    def _pointer(self, name: Node | str, ctype: str = "") -> str:
        if name not in self._parameters:
            return "nullptr"
        position, _, dtype = self._parameters[name]
        return f"static_cast<{ctype or _TYPES[str(dtype)]}*>(arrays.at[{position}])"

    def _set_up(self) -> None:
        """Finds the block's lanes, and copies its weights to shared memory."""
        plan, table = self._plan, self._plan.lanes * LANE_BYTES
        memory = f"reinterpret_cast<Real*>(shared_memory() + {table})"
        if plan.in_workspace:
            stride = "(Plan::kLanes * Plan::kWords)"
            memory = f"{self._pointer('workspace', 'Real')} + Wide(block_index()) * {stride}"
        self._line("Lane* const lanes = reinterpret_cast<Lane*>(shared_memory());")
        self._line(f"Real* const memory = {memory};")
        self._line(f"const bool* const mask = {self._pointer('mask')};")
        self._line(
            f"const int steps = start_lanes<Plan>(lanes, memory, {self._pointer('lengths')});"
        )
        end = plan.shared_bytes
        for number, (node, weights) in enumerate(self._phases.weights.items()):
            end -= plan.resident[node] * weights.tile_bytes
            count, _, padded = node.shape
            sizes = (weights.heads, count, weights.rounds, weights.line)
            sizes += (weights.matrix.view.shape[2], padded, plan.resident[node])
            kind = f"Product<Plan, Format::{weights.format}, {', '.join(map(str, sizes))}>"
            # The place of the group's matrices among all that the array holds.
            groups = self._phases.groups if weights.matrix.is_split else 1
            member = f"lanes->member * {groups}" if self._parameters[node].shape[0] > 1 else "0"
            place = member + " + lanes->group" * weights.matrix.is_split
            packed = self._pointer(node, "Fragment")
            self._line(f"const {kind} product{number}({packed}, {place}, shared_memory() + {end});")

    def _barrier(self, beside: Sequence[Task]) -> None:
        """A product writes its result to the memory of every block in the cluster."""
        remote = self._plan.cluster > 1 and any(task.kind == "product" for task in beside)
        self._line("sync_cluster();" if remote else "sync_block();")

    def _phase(self, tasks: Sequence[Task], *, in_step: bool) -> None:
        maps: dict[int, list[Task]] = defaultdict(list)
        for task in tasks:
            if task.kind == "map":
                maps[task.size].append(task)
            elif task.kind == "fold":
                self._fold(task)
            else:
                number = list(self._phases.weights).index(task.target.node)
                places = (self._phases.places[v.node] for v in (task.views[0], task.target))
                self._line("product{}.multiply(memory + {}, memory + {});".format(number, *places))
        for size, own in maps.items():
            with self._each_value(size):
                self._map(own, size, in_step=in_step)

    @contextlib.contextmanager
    def _each_value(self, size: int) -> Iterator[None]:
        with self._block(f"JAXRNN_EACH(i, Plan::kLanes * {size})"):
            self._line(f"[[maybe_unused]] const int e = i % {size};")
            self._lane(f"i / {size}")
            yield

    def _lane(self, number: str) -> None:
        self._line(f"const Lane lane = lanes[{number}];")
        self._line(f"[[maybe_unused]] Real* const own = memory + {number} * Plan::kWords;")

    def _map(self, tasks: Sequence[Task], size: int, *, in_step: bool) -> None:
        """Changes the states and the outputs last, once all values have been loaded."""
        last = []
        if in_step:
            self._line("[[maybe_unused]] const bool real = step.is_real(lane, mask);")
        for task in tasks:
            node, index = task.target.node, through(task.target, counter(size))
            value = self._value(task.views[0], counter(size))
            if node.op == "write":
                last.append(self._store(node, index, f"real ? {value} : 0" if in_step else value))
                continue
            if node.op == "staged":
                value = f"round_operand<Format::{node.param.format}>({value})"
            statement = f"{self._kept(node, index)} = {value};"
            if node.op == "state":
                last.append("if (real) " * in_step + statement)
            else:
                self._line(statement)
        for statement in last:
            self._line(statement)

    def _fold(self, task: Task) -> None:
        node, length, team = task.target.node, task.views[0].shape[-1], task.team
        results, running = task.size // length, node.op.startswith("cum")
        name = node.op.removeprefix("cum") if running else node.op.rsplit("_", 1)[0]
        join = f"join_{'sum' if name == 'dot' else name}"
        count = f"Plan::kLanes * {results}"
        # Whole warps go round, since all of a warp's threads take part in an exchange.
        with self._block(f"JAXRNN_EACH(i, whole_warps({count} * {team}))"):
            self._line(f"const bool wanted = i / {team} < {count};")
            self._line(f"const int result = wanted ? i / {team} : 0;")
            self._lane(f"result / {results}")
            self._line("Real total = 0;")
            with self._block(f"for (int k = i % {team}; wanted && k < {length}; k += {team})"):
                self._line(f"const int e = result % {results} * {length} + k;")
                term = " * ".join([self._value(view, counter(task.size)) for view in task.views])
                self._line(f"total = k < {team} ? {term} : {join}(total, {term});")
                if running:
                    self._line(f"{self._kept(node, counter(task.size))} = total;")
            for shift in range(team.bit_length() - 1):
                self._line(f"total = {join}(total, exchange(total, {1 << shift}));")
            if not running:
                place = f"own[{self._phases.places[node]} + result % {results}]"
                self._line(f"if (wanted && i % {team} == 0) {place} = total;")

    def _clear_the_rest(self) -> None:
        """Zeroes the outputs past the end of the block's longest row."""
        outputs = dict.fromkeys(t.target.node for t in self._phases.tasks)
        with self._block("for (int t = steps; t < Plan::kTime; ++t)"):
            self._line("const Step<Plan> step(t);")
            for node in (node for node in outputs if node.op == "write"):
                with self._each_value(node.size):
                    self._line(self._store(node, counter(node.size), "0"))

    def _name(self, ctype: str, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = f"v{len(self._names)}"
            self._line(f"const {ctype} {self._names[expression]} = {expression};")
        return self._names[expression]

    def _index(self, index: Index) -> str:
        if not index.scale:
            return str(index.offset)
        base = "e" if index.base is None else self._name("int", self._digits(index.base))
        scaled = base if index.scale == 1 else f"{base} * {index.scale}"
        return f"({scaled} + {index.offset})" if index.offset else f"({scaled})"

    def _digits(self, digits: Digits) -> str:
        flat, (_, shape, strides) = self._index(digits.flat), digits
        places = zip(dense_strides(shape), shape, strides, strict=True)
        return " + ".join(f"{flat} / {unit} % {n} * {step}" for unit, n, step in places if step)

    def _kept(self, node: Node, index: Index) -> str:
        return f"own[{self._phases.places[node]} + {self._index(index)}]"

    def _address(self, port: Port, index: Index) -> str:
        shape = self._parameters[port.view.node].shape
        entry = ("lane.member" if shape[0] > 1 else "0", "lane.row", "step.of(lane)")[
            len(shape) - 2
        ]
        address = f"{self._pointer(port.view.node)} + Wide({entry}) * {shape[-1]}"
        group = f"lane.group * {port.group_stride} + " if port.group_stride else ""
        return f"{address} + ({group}{self._index(through(port.view, index))})"

    def _store(self, node: Node, index: Index, value: str) -> str:
        # What is not split is computed by every group, and written by the first.
        repeated = self._phases.groups > 1 and not node.param.group_stride
        condition = "lane.writes" + " && lane.group == 0" * repeated
        return f"if ({condition}) store({self._address(node.param, index)}, {value});"

    def _value(self, view: View, index: Index) -> str:
        """Computes a value, and whatever it needs that the loop does not have yet."""
        root, places = (view.node, through(view, index)), self._phases.places
        for node, at in reach([root], places):
            if (node, at) not in self._values:
                self._values[node, at] = self._name("Real", self._expression(node, at))
        return self._values[root]

    def _expression(self, node: Node, index: Index) -> str:
        if node in self._phases.places:
            return self._kept(node, index)
        if node.op == "constant":
            bits = node.param.view(f"u{node.param.itemsize}").item()
            return f"from_bits({bits:#x}u)"
        if node.op == "read":
            address, shape = (
                self._address(node.param, index),
                self._parameters[node.param.view.node].shape,
            )
            if len(shape) < 4:
                return f"load({address})"
            return f"load_and_prefetch({address}, step.ahead * {shape[-1]})"
        operands = (self._values[view.node, through(view, index)] for view in node.operands)
        return f"op_{node.op}({', '.join(operands)})"
