"""The compiler's entrance: a traced step, and all that is derived from it when first needed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.core

from jaxrnn.compiler._graph import CannotCompileError, Inliner, Op, Value
from jaxrnn.compiler._normal_forms import normalise
from jaxrnn.compiler._partition import Partition, partition
from jaxrnn.compiler._products import improve_products, skip_round_trips
from jaxrnn.compiler._program import Programs
from jaxrnn.compiler._step import Step

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Body:
    """The body of a loop. Where something cannot be derived, the error stands in its place.

    Attributes:
        jaxpr: ``(*consts, *carry, *xs) -> (*carry, *ys)``, closed over no tracer.
        counts: How many constants and leaves of the carry there are.
        batch: The shape of the batch.
        seeds: The positions of the inputs that start with the batch axes.
        is_padded: Whether steps may be skipped. All outputs then start with the batch axes.
        repeats: Whether there is more than one step, so that preparing the weights can pay.
    """

    jaxpr: Any
    counts: tuple[int, int]
    batch: tuple[int, ...]
    seeds: frozenset[int]
    is_padded: bool = True
    repeats: bool = True

    @functools.cached_property
    def labelled(self) -> Step | CannotCompileError:
        """The step as it was written, with its rows."""
        return _attempt(lambda: self._prove(self._step())[0])

    @functools.cached_property
    def improved(self) -> Step | CannotCompileError:
        """The same, with its products rewritten for staging."""

        def improve() -> Step:
            step = normalise(self._step())
            if not self.repeats:
                return self._prove(skip_round_trips(step))[0]
            return self._prove(improve_products(step, self._prove(step)[1]))[0]

        return _attempt(improve)

    @functools.cached_property
    def compiled(self) -> tuple[Partition, Programs] | CannotCompileError:
        """What a kernel runs."""
        step = self.improved
        if isinstance(step, CannotCompileError):
            return step

        def compile_step() -> tuple[Partition, Programs]:
            parts = partition(step, may_finish_outside=not self.is_padded)
            return parts, Programs(parts)

        return _attempt(compile_step)

    def _step(self) -> Step:
        closed = self.jaxpr
        if closed.effects:
            culprit = next((Value(None, Op(e)) for e in closed.eqns if e.effects), None)
            raise CannotCompileError("has a side effect, or reads a named axis", culprit)
        shapes = [self.batch, *(aval.shape for aval in closed.in_avals)]
        if any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape):
            raise CannotCompileError("the step's shapes are symbolic")
        if 0 in self.batch:
            raise CannotCompileError("the batch is empty")
        inputs, inliner = [Value(aval) for aval in closed.in_avals], Inliner()
        outputs = inliner.inline(closed, inputs)
        first, second = self.counts[0], sum(self.counts)
        step = Step(inputs[:first], inputs[first:second], inputs[second:], (), (), self.batch)
        seeds = frozenset(inputs[index] for index in self.seeds)
        return step.with_outputs(outputs).replace(seeds=seeds, recomputes=inliner.met_checkpoint)

    def _prove(self, step: Step) -> tuple[Step, set[Value]]:
        return step.prove_rows(outputs_have_rows=self.is_padded)


def _attempt(derive: Callable[[], _Result]) -> _Result | CannotCompileError:
    try:
        return derive()
    except CannotCompileError as error:
        return error.with_traceback(None)  # whose frames would keep tracers alive


def trace(function: Callable[..., Any], *avals: Any) -> tuple[Any, list[Any], Any]:
    """Traces a function of pytrees.

    Returns a jaxpr, the tracers that the function closed over, which are that jaxpr's first
    inputs, and the shapes of the result.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*avals)
    if not any(isinstance(const, jax.core.Tracer) for const in closed.consts):
        return closed, [], shapes
    opened = jax.make_jaxpr(lambda consts, rest: jax.core.eval_jaxpr(closed.jaxpr, consts, *rest))
    return opened(closed.consts, closed.in_avals), list(closed.consts), shapes
