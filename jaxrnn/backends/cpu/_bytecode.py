"""Writes a program as the words that ``decode.cc`` reads."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrnn.backends.cpu._fusion import ROWS, SHARED, STEPS
from jaxrnn.backends.cpu._schedule import Schedule, Section, spots
from jaxrnn.compiler._nodes import Node, View, collapse, dense_strides
from jaxrnn.compiler._program import SAVED, Buffer, Program, State, Store, Sum

_TYPES = ("float32", "float64", "bfloat16", "float16", "int32", "int64", "bool")
_RAW = {"uint32": "int32", "uint64": "int64"}  # saved values, which are copied as they are


class Assembled(NamedTuple):
    """A program's words, and the buffers that it reads and writes, each in their order."""

    words: list[int]
    read: list[Buffer]
    written: list[Buffer]


@functools.cache
def opcode(name: str) -> int:
    """The FNV-1a hash of a name, as in ``operations.h``."""
    code = 2166136261
    for letter in name.encode():
        code = (code ^ letter) * 16777619 % 2**32
    return code >> 1


def assemble(program: Program, types: Mapping[Buffer, Any], *, reverse: bool) -> Assembled:
    """Schedules and encodes a program. ``types`` has the folded shape and type of each buffer."""
    return _Assembler(program, types).assemble(reverse)


class _Assembler:
    def __init__(self, program: Program, types: Mapping[Buffer, Any]) -> None:
        self._program, self._types = program, types
        stores = [store._replace(value=self._unrounded(store)) for store in program.stores]
        self._schedule = Schedule(
            program._replace(stores=stores), lambda node: self._level(node.param[0])
        )
        self._buffers: dict[tuple[Buffer, bool], int] = {}
        self._matrices: dict[tuple[int, ...], int] = {}
        self._gradients: dict[tuple[int, ...], int] = {}
        self._data: list[np.ndarray] = []
        self._data_size = 0
        self._instructions: list[list[int]] = []
        self._time: tuple[int, ...] = ()  # the section and the phase being written
        self._last_time: tuple[int, ...] = ()

    def assemble(self, reverse: bool) -> Assembled:
        schedule = self._schedule
        states = [state for state in self._program.states if state.node.size]
        for section in Section:
            self._time = (section, 0)
            for state in states if section in (Section.START, Section.END) else ():
                (self._start if section == Section.START else self._end)(state)
            for node in schedule.order:
                if schedule.times[node].section == section:
                    self._time = schedule.times[node][:2]
                    self._node(node)

        buffers = []
        for buffer, written in self._buffers:
            shape, dtype = self._types[buffer].shape, str(self._types[buffer].dtype)
            extent = len(shape) - 2 + (buffer == SAVED)
            buffers.append([extent, _TYPES.index(_RAW.get(dtype, dtype)), shape[-1], written])
        data = [[word] for part in self._data for word in part.view(np.int32).tolist()]
        tables = (buffers, schedule.registers, self._matrices, self._gradients, data)
        words = [int(self._program.wide), int(reverse)]
        for table in (*tables, self._instructions):
            words += [len(table), *itertools.chain.from_iterable(table)]
        read, written = ([b for b, own in self._buffers if own == side] for side in (False, True))
        return Assembled(words, read, written)

    def _level(self, buffer: Buffer) -> int:
        return (SHARED, ROWS, STEPS)[len(self._types[buffer].shape) - 2]

    def _unrounded(self, store: Store) -> View:
        """A store rounds to its buffer's type by itself."""
        found = store.value.operands_of(f"round_{self._types[store.buffer].dtype}")
        return found[0] if found else store.value

    def _buffer(self, buffer: Buffer, *, written: bool) -> int:
        return self._buffers.setdefault((buffer, written), len(self._buffers))

    def _rounding(self, dtype: str) -> int:
        return _TYPES.index(dtype) if dtype else int(self._program.wide)

    def _emit(
        self,
        name: str,
        shape: Sequence[int],
        views: Sequence[View],
        index: int = 0,
        offset: int = 0,
    ) -> None:
        """Adds an instruction whose shape and views have three axes."""
        words = [self._time[0], opcode(name), *shape, index, offset, len(views)]
        for view in views:
            register, start = self._schedule.address(view.node)
            words += [register, start + view.offset, *view.strides]
        self._instructions.append([*words, self._time != self._last_time])
        self._last_time = self._time

    def _transfer(self, name: str, view: View, index: int, offset: int) -> None:
        self._emit(name, (1, 1, view.size), [view._replace(strides=(0, 0, 1))], index, offset)

    def _start(self, state: State) -> None:
        node = state.node
        if state.start:
            self._transfer("load", node.whole(), self._buffer(state.start, written=False), 0)
        else:  # the bits of a value, each taken twice, cancel
            flat = View(node, 0, (node.size,), (1,))
            self._sweep("xor.vv", "vvv", [flat] * 3, 1)

    def _end(self, state: State) -> None:
        if state.end:
            self._transfer("store", state.node.whole(), self._buffer(state.end, written=True), 0)

    def _node(self, node: Node) -> None:
        op, operands = self._schedule.work[node]
        if op == "input":
            buffer, offset = node.param
            self._transfer("load", node.whole(), self._buffer(buffer, written=False), offset)
        elif op == "constant":
            self._transfer(op, node.whole(), 0, self._data_size)
            self._data.append(node.param.ravel())
            self._data_size += node.size
        elif op == "store":
            self._transfer(
                op, operands[0], self._buffer(node.param.buffer, written=True), node.param.offset
            )
        elif op == "update":
            state = node.param.node.whole().reshaped(operands[0].shape)
            self._copy(state, operands[0])
        elif op in ("concat", "copy"):
            for spot, part in zip(
                spots(node) if op == "concat" else [node.whole()], operands, strict=True
            ):
                self._copy(spot, part)
        elif op == "sum":
            self._sum(node.param, operands)
        elif op.startswith("product"):
            self._product(node, op.removeprefix("product."), *operands)
        elif op != "state":
            self._operation(node, op, operands)

    def _copy(self, to: View, source: View) -> None:
        homes = [self._schedule.address(view.node) for view in (to, source)]
        spans = [
            (n, at + v.offset, v.strides) for (n, at), v in zip(homes, (to, source), strict=True)
        ]
        if spans[0] == spans[1]:
            return
        shape, strides = collapse(to.shape, [to.strides, source.strides])
        views = [
            View(v.node, v.offset, shape, s) for v, s in zip((to, source), strides, strict=True)
        ]
        last = (strides[0][-1], strides[1][-1]) if shape else (1, 1)
        form = {(1, 1): "v", (1, 0): "s"}.get(last, "a")
        self._sweep(f"copy.{form}", "aa" if form == "a" else f"v{form}", views, 1)

    def _operation(self, node: Node, op: str, operands: Sequence[View]) -> None:
        name, forms = op.split(".")
        shape, rank = operands[0].shape, len(operands[0].shape)
        if name.endswith("_inner"):
            self._sweep(op, f"s{forms}", [node.whole().broadcast(shape), *operands], 1)
        elif name.endswith("_outer"):
            result = node.whole().broadcast(shape, [*range(rank - 2), rank - 1])
            self._sweep(op, f"v{forms}", [result, *operands], 2)
        else:
            result = View(node, 0, shape, dense_strides(shape))
            self._sweep(op, ("a" if forms == "a" else "v") + forms, [result, *operands], 1)

    def _sweep(self, op: str, forms: str, views: Sequence[View], own: int) -> None:
        """Adds an operation that gives a meaning to the last ``own`` axes of its views."""
        views = [view if view.shape else view.broadcast((1,)) for view in views]
        shape, result = views[0].shape, views[0]
        outer, strides = collapse(shape[:-own], [view.strides[:-own] for view in views])
        spare = not outer and result.size >= result.node.size and own == 1
        spare = spare and self._schedule.ends_its_register(result.node)
        missing = max(0, 3 - own - len(outer))
        shape = (*[1] * missing, *outer, *shape[-own:])
        full = []
        for view, leading, form in zip(views, strides, forms, strict=True):
            last = view.strides[-1] if form == "a" else int(form == "v")
            full.append((*[0] * missing, *leading, *view.strides[-own:-1], last))
        for index in np.ndindex(*shape[:-3]):  # an instruction has only three axes
            parts = [
                View(
                    v.node, v.offset + sum(map(math.prod, zip(index, s, strict=False))), (), s[-3:]
                )
                for v, s in zip(views, full, strict=True)
            ]
            self._emit(op, shape[-3:], parts, int(spare))

    def _product(self, node: Node, dtype: str, left: View, matrix: View, *base: View) -> None:
        (heads, count, terms), columns = left.shape, matrix.shape[2]
        width = node.size // (heads * count)
        buffer = self._buffer(matrix.node.param[0], written=False)
        for head in range(heads):
            offset = matrix.offset + head * matrix.strides[0]
            pairs = zip(matrix.strides[1:], (terms, columns), strict=True)
            strides = [stride if size > 1 else 1 for stride, size in pairs]
            key = (buffer, offset, terms, columns, *strides, self._rounding(dtype))
            views = [
                View(node, head * width, (), (0, heads * width * (count > 1), 1)),
                _lines(left.cut(0, head, 1).select([1, 2])),
                *(view._replace(strides=(0, 0, 1)) for view in base),
            ]
            index = self._matrices.setdefault(key, len(self._matrices))
            self._emit("product", (1, count, 1), views, index)

    def _sum(self, total: Sum, operands: Sequence[View]) -> None:
        (count, columns), terms = total.right.shape, total.left.shape[1] if total.left else 1
        buffer = self._buffer(total.buffer, written=True)
        key = (buffer, total.offset, terms, columns, self._rounding(total.dtype))
        index = self._gradients.setdefault(key, len(self._gradients))
        self._emit("sum", (1, count, 1), [*map(_lines, operands)], index)


def _lines(view: View) -> View:
    return view._replace(strides=(0, view.strides[0], 1))
