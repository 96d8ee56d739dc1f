"""Runs the core of a compiled step on the interpreter, and the rest as ordinary JAX around it."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrnn._native import LOAD_ERRORS, cpu_library, register
from jaxrnn.backends._folding import Geometry, Slot
from jaxrnn.backends._kernel import Flags, Kernel
from jaxrnn.backends._loop import Backend, Loop, Outcome
from jaxrnn.backends._primitive import bind_kernel
from jaxrnn.backends._surround import Surround
from jaxrnn.backends.cpu._bytecode import assemble
from jaxrnn.backends.xla import Scan
from jaxrnn.compiler._graph import CannotCompileError
from jaxrnn.compiler._partition import Role
from jaxrnn.compiler._program import SAVED, Buffer, Program, Programs


@dataclasses.dataclass(frozen=True)
class CpuKernel(Backend):
    """The CPU kernel. Users get the defaults; tests reach each build and division of work.

    Attributes:
        insists: Whether it was asked for by name. It then gathers the arrays that an Auto mesh
            shards, and raises for a backward pass that does not compile, instead of falling to
            the scan.
        library: The build to run, if not the fastest installed one.
        workers: How many threads to plan for, if not the size of XLA's pool.
        slices: If set, all workers are used whether they pay or not, this many to a row.
    """

    insists: bool = True
    library: Path | None = None
    workers: int = 0
    slices: int = 0

    def target(self) -> str:
        """The name of the custom call."""
        return register(self.library or cpu_library(), "cpu", "loops")

    def unavailable(self) -> str | None:
        """Why the kernel cannot run at all here, or ``None`` if it can."""
        try:
            self.target()
        except LOAD_ERRORS as error:
            return (
                f"the CPU kernels did not load ({error}); they are compiled when jaxrnn is "
                "installed, so install a C++17 compiler and then jaxrnn again, with --no-cache-dir"
            )
        return None

    def declines(self, loops: Sequence[Loop]) -> str | None:
        for body in (loop.body for loop in loops if 0 not in loop.body.batch):
            if isinstance(body.compiled, CannotCompileError):  # pyright: ignore[reportAttributeAccessIssue]
                return str(body.compiled)  # pyright: ignore[reportAttributeAccessIssue]
        if jax.export.is_symbolic_dim(loops[0].time):
            return "the number of steps is symbolic"
        return self.unavailable()

    def run(self, loops: Sequence[Loop]) -> list[Outcome]:
        if 0 in loops[0].body.batch:
            return Scan().run(loops)
        parts = list(map(Surround, loops))
        if len({part.programs.wide for part in parts}) > 1:
            return [self.run([loop])[0] for loop in loops]
        outcomes = bind_kernel(_Interpreted(self, parts), [part.core for part in parts])
        return [part.finish(outcome) for part, outcome in zip(parts, outcomes, strict=True)]


class _Interpreted(Kernel):
    """One custom call for all directions, each with a program of its own."""

    platform = "cpu"

    def __init__(self, backend: CpuKernel, parts: Sequence[Surround]) -> None:
        loops = [part.core for part in parts]
        super().__init__(loops, [p.input_slots for p in parts], [p.output_slots for p in parts])
        self.insists, self._backend = backend.insists, backend
        self._programs: list[Programs] = [part.programs for part in parts]
        self._reverse = [loop.reverse for loop in loops]
        self._dtype = np.dtype(np.float64 if self._programs[0].wide else np.float32)

    def saved(self, moving: Flags) -> list[Slot] | None:
        # Integers, since padding is left unwritten and jax_debug_nans would look at floats.
        try:
            widths = [
                sum(stretch.size for stretch in programs.saved(self._own_moving(at, moving)))
                for at, programs in enumerate(self._programs)
            ]
        except CannotCompileError as error:
            if not self._backend.insists:
                for programs in self._programs:
                    programs.backward_failure = error.with_traceback(None)
                return None
            raise ValueError(
                f"implementation='cpu' cannot take this call's gradient: {error}. "
                "Pass implementation=None to use the fastest one that can."
            ) from None
        return [self.row_slot(Role.STEPS, (n,), f"u{self._dtype.itemsize}") for n in widths]

    def forward(
        self,
        geometry: Geometry,
        operands: Sequence[Array],
        wanted: Mapping[int, Any],
        moving: Flags,
    ) -> list[Array]:
        calls = []
        for at, programs in enumerate(self._programs):
            results = _own(wanted, self.output_ranges[at], "output")
            program = programs.forward(
                [buffer.index for buffer in results],
                self._own_moving(at, moving) if moving else None,
            )
            if moving:
                results[SAVED] = wanted[len(self.outputs) + at]
            calls.append((program, self._own_operands(at, operands), results))
        results = self._call(geometry, operands, calls, backward=False)
        outputs = [v for own in results for buffer, v in own.items() if buffer != SAVED]
        return outputs + [own[SAVED] for own in results if moving]

    def backward(
        self,
        geometry: Geometry,
        operands: Sequence[Array],
        saved: Sequence[Array],
        cotangents: Mapping[int, Array],
        wanted: Mapping[int, Any],
        moving: Flags,
    ) -> list[Array]:
        calls = []
        for at, programs in enumerate(self._programs):
            given = _own(cotangents, self.output_ranges[at], "d_output")
            results = _own(wanted, self.input_ranges[at], "d_input")
            program = programs.backward(
                self._own_moving(at, moving),
                [buffer.index for buffer in given],
                [buffer.index for buffer in results],
                [buffer.index for buffer, v in results.items() if v.ndim > 2],
            )
            arguments = self._own_operands(at, operands) | given | {SAVED: saved[at]}
            calls.append((program, arguments, results))
        results = self._call(geometry, operands, calls, backward=True)
        return [v for own in results for v in own.values()]

    def _own_moving(self, at: int, moving: Flags) -> frozenset[int]:
        span = self.input_ranges[at]
        return frozenset(index - span.start for index in span if moving[index])

    def _own_operands(self, at: int, operands: Sequence[Array]) -> dict[Buffer, Array]:
        own = _own(dict(enumerate(operands)), self.input_ranges[at], "input")
        slots = self.inputs[self.input_ranges[at].start :]
        return {
            buffer: v.astype(self._dtype) if slots[buffer.index].role is Role.MATRIX else v
            for buffer, v in own.items()
        }

    def _call(
        self,
        geometry: Geometry,
        operands: Sequence[Array],
        calls: Sequence[tuple[Program, dict[Buffer, Array], dict[Buffer, Any]]],
        *,
        backward: bool,
    ) -> list[dict[Buffer, Array]]:
        """Runs each direction's program on its arguments. A result that it never writes is zero."""
        first = self.structure.unflatten(operands)[0]
        arguments = [np.zeros(0, bool) if v is None else v for v in (first.lengths, first.mask)]
        words, types, written = [len(calls)], [], []
        for (program, given, wanted), reverse in zip(calls, self._reverse, strict=True):
            # A sum over all rows is written in the type that it was summed in.
            wanted = {
                buffer: t if t.ndim > 2 else t.update(dtype=self._dtype)
                for buffer, t in wanted.items()
            }
            code = assemble(program, given | wanted, reverse=reverse != backward)
            words += code.words
            arguments += [given[buffer] for buffer in code.read]
            types += [wanted[buffer] for buffer in code.written]
            written.append(code.written)
        sizes = [geometry.members, geometry.rows, geometry.time, geometry.inner]
        sizes += [self._backend.workers, self._backend.slices]
        call = jax.ffi.ffi_call(self._backend.target(), types)
        attributes = {"program": np.array(words, np.int32), "sizes": np.array(sizes, np.int64)}
        values = iter(call(*arguments, **attributes) if types else ())
        results = []
        for (_, _, wanted), buffers in zip(calls, written, strict=True):
            got = dict(zip(buffers, itertools.islice(values, len(buffers)), strict=True))
            results.append(
                {b: got[b] if b in got else jnp.zeros_like(t) for b, t in wanted.items()}
            )
        return results


def _own(items: Mapping[int, Any], span: range, group: Any) -> dict[Buffer, Any]:
    """The items of one direction, under the names that its program knows them by."""
    return {Buffer(group, at - span.start): item for at, item in items.items() if at in span}
