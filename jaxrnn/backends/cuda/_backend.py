"""Runs the core of a compiled step as a generated kernel, and the rest as ordinary JAX."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jaxtyping import Array

from jaxrnn.backends._folding import Geometry, Slot
from jaxrnn.backends._kernel import Flags, Kernel
from jaxrnn.backends._loop import Backend, Loop, Outcome
from jaxrnn.backends._primitive import bind_kernel
from jaxrnn.backends._surround import Surround
from jaxrnn.backends.cuda._call import Caller, Generated, Job, Name
from jaxrnn.backends.cuda._runtime import GPU, Runtime
from jaxrnn.backends.xla import Scan
from jaxrnn.compiler._body import Body
from jaxrnn.compiler._graph import CannotCompileError, ancestors, open_custom_derivatives
from jaxrnn.compiler._partition import Role
from jaxrnn.compiler._program import SAVED, Buffer, Programs


@dataclasses.dataclass(frozen=True)
class CudaKernel(Backend):
    """The CUDA kernel. Users get the default; tests give it a runtime that works on the host."""

    runtime: Runtime = GPU

    def unavailable(self) -> str | None:
        """Why the kernel cannot run at all here, or ``None`` if it can."""
        return self.runtime.unavailable()

    def declines(self, loops: Sequence[Loop]) -> str | None:
        if reason := self.unavailable():
            return reason
        if jax.export.is_symbolic_dim(loops[0].time):
            return "the number of steps is symbolic"
        for body in dict.fromkeys(loop.body for loop in loops if not _is_empty(loop)):
            assert isinstance(body, Body)
            if isinstance(body.compiled, CannotCompileError):
                return str(body.compiled)
            programs = body.compiled[1]
            try:
                program = programs.forward(range(len(programs.step.outputs)))
                Generated(program, _precision(programs)).plan(self.runtime.device)
            except CannotCompileError as error:
                return str(error)
        return None

    def run(self, loops: Sequence[Loop]) -> list[Outcome]:
        if _is_empty(loops[0]):
            return Scan().run(loops)
        parts = list(map(Surround, loops))
        if len({part.programs.wide for part in parts}) > 1:
            return [self.run([loop])[0] for loop in loops]
        outcomes = bind_kernel(_Launched(self.runtime, parts), [part.core for part in parts])
        return [part.finish(outcome) for part, outcome in zip(parts, outcomes, strict=True)]


def _is_empty(loop: Loop) -> bool:
    return 0 in (*loop.body.batch, loop.time)


def _precision(programs: Programs) -> jax.lax.Precision:
    """The default, which allows TF32, unless any product of the step asks for more."""
    values = ancestors(open_custom_derivatives(programs.step.outputs))
    asked = [value.params["precision"] for value in values if value.name == "dot_general"]
    lenient = (jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGH)
    exact = any(precision not in lenient for precision in jax.tree.leaves(asked))
    return jax.lax.Precision.HIGHEST if exact else jax.lax.Precision.DEFAULT


@contextlib.contextmanager
def _declining(what: str) -> Iterator[None]:
    """For what shows only after the call has been accepted."""
    try:
        yield
    except CannotCompileError as error:
        raise ValueError(
            f"implementation='cuda' cannot take {what}: {error}. "
            "Pass implementation=None to use the fastest one that can."
        ) from None


class _Launched(Kernel):
    """One launch for all directions, each with a program of its own."""

    insists = True

    def __init__(self, runtime: Runtime, parts: Sequence[Surround]) -> None:
        loops = [part.core for part in parts]
        super().__init__(loops, [p.input_slots for p in parts], [p.output_slots for p in parts])
        self.platform, self._runtime = runtime.platform, runtime
        self._programs: list[Programs] = [part.programs for part in parts]
        self._reverse = [loop.reverse for loop in loops]
        self._stretches = functools.cache(self._stretches)

    def saved(self, moving: Flags) -> list[Slot]:
        # Integers, since the values may be of any type and jax_debug_nans would look at floats.
        dtype = "uint64" if self._programs[0].wide else "uint32"
        return [self.row_slot(Role.STEPS, (size,), dtype) for *_, size in self._stretches(moving)]

    def forward(
        self,
        geometry: Geometry,
        operands: Sequence[Array],
        wanted: Mapping[int, Any],
        moving: Flags,
    ) -> list[Array]:
        jobs, stretches = [], self._stretches(moving) if moving else []
        types = [wanted[len(self.outputs) + at] for at in range(len(stretches))]
        with _declining("this call"):
            for at, programs in enumerate(self._programs):
                results = _own(wanted, self.output_ranges[at], "output")
                program = programs.forward(
                    [buffer.index for buffer, _ in results],
                    self._own_moving(at, moving) if moving else None,
                )
                given = _own(dict(enumerate(operands)), self.input_ranges[at], "input")
                results |= _own_saved(at, stretches, types)
                generated = Generated(program, _precision(programs))
                jobs.append(Job(generated, self._reverse[at], given, results))
            got = self._run(geometry, operands, jobs)
        outputs = [v for own in got for (buffer, _), v in own.items() if buffer != SAVED]
        return outputs + [got[at][SAVED, offset] for at, offset, _ in stretches]

    def backward(
        self,
        geometry: Geometry,
        operands: Sequence[Array],
        saved: Sequence[Array],
        cotangents: Mapping[int, Array],
        wanted: Mapping[int, Any],
        moving: Flags,
    ) -> list[Array]:
        jobs = []
        with _declining("this call's gradient"):
            for at, programs in enumerate(self._programs):
                given = _own(cotangents, self.output_ranges[at], "d_output")
                results = _own(wanted, self.input_ranges[at], "d_input")
                program = programs.backward(
                    self._own_moving(at, moving),
                    [buffer.index for buffer, _ in given],
                    [buffer.index for buffer, _ in results],
                    [buffer.index for (buffer, _), v in results.items() if v.ndim > 2],
                )
                given |= _own(dict(enumerate(operands)), self.input_ranges[at], "input")
                given |= _own_saved(at, self._stretches(moving), saved)
                generated = Generated(program, _precision(programs))
                jobs.append(Job(generated, not self._reverse[at], given, results))
            return [v for own in self._run(geometry, operands, jobs) for v in own.values()]

    def _stretches(self, moving: Flags) -> list[tuple[int, int, int]]:
        """The direction, the offset and the size of each stretch of saved values.

        Each is an array of its own, so that XLA can write some of them, and multiply by others.
        """
        with _declining("this call's gradient"):
            return [
                (at, stretch.offset, stretch.size)
                for at, programs in enumerate(self._programs)
                for stretch in programs.saved(self._own_moving(at, moving))
            ]

    def _own_moving(self, at: int, moving: Flags) -> frozenset[int]:
        span = self.input_ranges[at]
        return frozenset(index - span.start for index in span if moving[index])

    def _run(
        self, geometry: Geometry, operands: Sequence[Array], jobs: Sequence[Job]
    ) -> list[dict[Name, Array]]:
        first = self.structure.unflatten(operands)[0]
        return Caller(self._runtime, geometry, first.lengths, first.mask).run(jobs)


def _own(items: Mapping[int, Any], span: range, group: Any) -> dict[Name, Any]:
    """The items of one direction, under the names that its program knows them by."""
    return {(Buffer(group, at - span.start), 0): item for at, item in items.items() if at in span}


def _own_saved(
    direction: int, stretches: Sequence[tuple[int, int, int]], items: Sequence[Any]
) -> dict[Name, Any]:
    pairs = zip(stretches, items, strict=True)
    return {(SAVED, offset): item for (at, offset, _), item in pairs if at == direction}
