"""Runs, as ordinary JAX, the parts of a compiled step that come before and after its kernel."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxrnn.backends._folding import Slot
from jaxrnn.backends._loop import Loop, Outcome
from jaxrnn.backends.xla import Scan
from jaxrnn.backends.xla._staged import compute_once
from jaxrnn.compiler._body import Body
from jaxrnn.compiler._graph import Value
from jaxrnn.compiler._partition import Role
from jaxrnn.compiler._step import Step


class Surround:
    """A loop whose body compiles. Making this computes all that the kernel reads.

    Attributes:
        core: The loop that the kernel runs.
    """

    def __init__(self, loop: Loop) -> None:
        assert isinstance(loop.body, Body) and isinstance(loop.body.compiled, tuple)
        step, (parts, self.programs) = loop.body.improved, loop.body.compiled
        assert isinstance(step, Step)
        self._loop, self._step, self._parts, core = loop, step, parts, parts.core
        leaves = jax.tree.leaves((loop.initial, loop.xs))
        self._arrays: dict[Value, Any] = dict(zip([*step.carry, *step.xs], leaves, strict=True))
        self._final: dict[Value, Any] = {}

        first, second = len(core.consts), len(core.consts) + len(core.carry)
        # The kernel reads a broadcast vector from its first row, whether or not that row is real.
        # In a call with one row, what is computed from the context belongs to that row.
        by_row = [
            v
            for v, role in zip(parts.sources[:first], parts.roles, strict=False)
            if role is Role.ROWS or (v.rows == () and v.op is not None)
        ]
        shared = [v for v in parts.sources[:first] if v not in by_row]
        consts = compute_once(step, shared, loop.replace(lengths=None, mask=None))
        consts |= compute_once(step, by_row, loop)
        initial = [self._arrays[leaf] for leaf in parts.sources[first:second]]
        self._run(parts.before, loop)
        self.core = loop.replace(
            consts=[consts[source] for source in parts.sources[:first]],
            initial=initial,
            xs=[self._arrays[source] for source in parts.sources[second:]],
            body=core,
            padding=None,
            cell=None,
        )
        self.input_slots = [
            Slot(role, v.aval, v.rows, parts.layouts.get(v, ()))
            for role, v in zip(parts.roles, core.inputs, strict=True)
        ]
        self.output_slots = [Slot(Role.ROWS, v.aval, v.rows) for v in core.carry]
        self.output_slots += [Slot(Role.STEPS, v.aval, v.rows) for v in core.ys]

    def finish(self, outcome: Outcome) -> Outcome:
        """The outcome of the whole loop, from that of the core."""
        parts, step, count = self._parts, self._step, len(outcome.carry)
        leaves = parts.sources[len(parts.core.consts) :][:count]
        self._final |= zip(leaves, outcome.carry, strict=True)
        direct = dict(zip(parts.results[count:], outcome.ys, strict=True))
        after = parts.after.replace(ys=[y for y in step.ys if y not in direct])
        xs = [(self._arrays | direct)[value] for value in after.xs]
        ys = direct | self._run(after, self._loop.replace(xs=xs, padding=None))
        return Outcome([self._final[leaf] for leaf in step.carry], [ys[y] for y in step.ys])

    def _run(self, part: Step, loop: Loop) -> dict[Value, Any]:
        if not part.carry and not part.ys:
            return {}
        initial: Sequence[Any] = [self._arrays[leaf] for leaf in part.carry]
        ((carry, ys),) = Scan(hoist=True).run([loop.replace(initial=initial, body=part, cell=None)])
        self._final |= zip(part.carry, carry, strict=True)
        outputs = dict(zip(part.ys, ys, strict=True))
        self._arrays |= outputs
        return outputs
