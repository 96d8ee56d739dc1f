"""A jaxpr as a flat graph of values, which can be cut, rewritten and evaluated in parts."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Primitive

MOST_OPERATIONS = 5000  # in a step, after its inner loops are unrolled
LONGEST_INNER_LOOP = 32

CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_CALLS = ("jit", "closed_call", "core_call", "eval_jaxpr")
_CHECKPOINTS = ("checkpoint", "remat2")

# Primitives that are only a faster way to compute a function of their operands and parameters.
DEFINITIONS: dict[Primitive, Callable[..., Any]] = {}


class CannotCompileError(Exception):
    """Says why a step has to run on the scan."""

    def __init__(self, problem: str, value: "Value | None" = None) -> None:
        self.operation = None if value is None else value.name
        if value is not None and value.op is not None:
            problem = f"`{value.name}` at {value.op.line} {problem}"
        super().__init__(problem)


class Place(NamedTuple):
    """Where a batch axis lies in an array. A reshape can merge it with the axes beside it."""

    axis: int
    inner: int = 1  # how many consecutive positions along `axis` belong to one row


Rows = tuple[Place | None, ...]  # one entry for each batch axis that is longer than 1


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """One application of a JAX primitive. All of its results share it."""

    equation: JaxprEqn
    caller: "Op | None" = None  # the call that it was inlined from, or what it was rewritten from

    @property
    def line(self) -> str:
        """The file and line of the user's source."""
        own = source_info_util.summarize(self.equation.source_info)
        if self.caller and (not own or os.path.dirname(__file__) in own):
            return self.caller.line
        return own or "an unknown line"

    @functools.cached_property
    def body(self) -> tuple[list["Value"], list["Value"]]:
        """The inputs and outputs of a function that has a custom derivative."""
        inputs = [Value(v.aval) for v in self.equation.invars]
        return inputs, Inliner().inline(self.equation.params["call_jaxpr"], inputs, self)

    def bind(self, operands: Sequence[Any]) -> Sequence[Any]:
        """Applies the primitive to arrays, and returns all of its results."""
        primitive, info = self.equation.primitive, self.equation.source_info
        names = source_info_util.current_name_stack() + info.name_stack
        params = primitive.get_bind_params(self.equation.params)
        source = source_info_util.user_context(info.traceback, name_stack=names)
        with source, self.equation.ctx.manager:
            results = primitive.bind(*operands, **params)
        return results if primitive.multiple_results else [results]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Value:
    """An array in a step: an input, a literal, a result of an operation, or a label.

    A label has one operand and no operation. It is that operand, seen as having ``rows``.
    """

    aval: Any
    op: Op | None = None
    operands: tuple["Value", ...] = ()
    index: int = 0  # which of the operation's results this is
    literal: Any = None
    rows: Rows | None = None  # None if it is shared by all rows, or nothing is known

    @property
    def name(self) -> str:
        if self.op is not None:
            return self.op.equation.primitive.name
        return "label" if self.operands else "input" if self.literal is None else "literal"

    @property
    def params(self) -> Mapping[str, Any]:
        return {} if self.op is None else self.op.equation.params

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_inexact(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.inexact)

    def replace(self, **changes: Any) -> "Value":
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        return f"{self.name} {self.dtype}{list(self.shape)}"


_Vertex = TypeVar("_Vertex")


def topological(
    outputs: Iterable[_Vertex], operands: Callable[[_Vertex], Iterable[_Vertex]]
) -> list[_Vertex]:
    """Lists ``outputs`` and all that they read, each after its operands, without recursion."""
    listed, seen, stack = [], set(), [(None, iter(outputs))]
    while stack:
        for vertex in stack[-1][1]:
            if vertex not in seen:
                seen.add(vertex)
                stack.append((vertex, iter(operands(vertex))))  # pyright: ignore[reportArgumentType]
                break
        else:
            listed.append(stack.pop()[0])
    return listed[:-1]


def ancestors(outputs: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
    """Lists ``outputs`` and what they are computed from, not looking past values in ``stop``."""
    return topological(outputs, lambda value: () if value in stop else value.operands)


def frontier(outputs: Iterable[Value], inside: Container[Value]) -> list[Value]:
    """The values of ``inside`` that must be given for ``outputs`` to be computed outside it."""
    return [value for value in ancestors(outputs, inside) if value in inside]


def rewrite(
    outputs: Sequence[Value], rule: Callable[[Value, Value], Value], stop: Container[Value] = ()
) -> list[Value]:
    """Rebuilds a graph with ``rule(old, new)`` for each value. ``new`` has rebuilt operands."""
    rebuilt: dict[Value, Value] = {}
    for value in ancestors(outputs, stop):
        operands = value.operands if value in stop else tuple(map(rebuilt.get, value.operands))
        same = operands == value.operands
        rebuilt[value] = rule(value, value if same else value.replace(operands=operands))
    return [rebuilt[value] for value in outputs]


def open_custom_derivatives(outputs: Sequence[Value]) -> list[Value]:
    """Inlines the functions that have custom derivatives, and removes all labels and rows."""
    inliner, opened = Inliner(8 * MOST_OPERATIONS, opens_custom=True), {}

    def rule(old: Value, new: Value) -> Value:
        if new.name in CUSTOM_DERIVATIVES:
            if (new.op, new.operands) not in opened:
                body = new.params["call_jaxpr"]
                opened[new.op, new.operands] = inliner.inline(body, new.operands, new.op)
            return opened[new.op, new.operands][new.index]
        if new.name == "label":
            return new.operands[0]
        return new if new.op is None or new.rows is None else new.replace(rows=None)

    return rewrite(outputs, rule)


Compute = Callable[[Value, list[Any]], Sequence[Any]]


def bind(value: Value, operands: list[Any]) -> Sequence[Any]:
    """All results of the operation behind ``value``."""
    return operands if value.op is None else value.op.bind(operands)


def evaluate(
    outputs: Sequence[Value], given: Mapping[Value, Any], compute: Compute = bind
) -> list[Any]:
    """Computes ``outputs`` with JAX, from the arrays that are ``given`` for some values."""
    arrays, results = {}, {}
    for value in ancestors(outputs, given):
        if value in given or value.literal is not None:
            arrays[value] = given.get(value, value.literal)
            continue
        call = (value.op or value, value.operands)
        if call not in results:
            results[call] = compute(value, [arrays[operand] for operand in value.operands])
        arrays[value] = results[call][value.index]
    return [arrays[value] for value in outputs]


class Inliner:
    """Turns jaxprs into values. Calls are inlined, short loops unrolled, and repeats merged.

    A function with a custom derivative stays one operation, or its rule would be lost. Once the
    derivatives have been taken, ``opens_custom`` inlines it too.
    """

    def __init__(self, limit: int = MOST_OPERATIONS, *, opens_custom: bool = False) -> None:
        self.met_checkpoint = False
        self._calls = (*_CALLS, *_CHECKPOINTS, *(CUSTOM_DERIVATIVES if opens_custom else ()))
        self._limit, self._count = limit, 0
        self._known: dict[Any, list[Value]] = {}

    def apply(
        self, function: Callable[..., Any], *operands: Value, source: Op | None = None
    ) -> list[Value]:
        """Traces a JAX function of ``operands``, and returns the leaves of its result."""
        return self.inline(jax.make_jaxpr(function)(*(v.aval for v in operands)), operands, source)

    def inline(
        self, closed: Any, operands: Sequence[Value], caller: Op | None = None
    ) -> list[Value]:
        """Returns a jaxpr's outputs. Its constants become literals."""
        jaxpr = getattr(closed, "jaxpr", closed)
        pairs = zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)
        consts = [Value(variable.aval, literal=array) for variable, array in pairs]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True))

        def read(atom: Any) -> Value:
            return Value(atom.aval, literal=atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._equation(Op(equation, caller), tuple(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, op: Op, operands: tuple[Value, ...]) -> list[Value]:
        equation = op.equation
        name, params = equation.primitive.name, equation.params
        if name in self._calls:
            self.met_checkpoint |= name in _CHECKPOINTS
            return self.inline(params.get("jaxpr") or params["call_jaxpr"], operands, op)
        if define := DEFINITIONS.get(equation.primitive):
            return self.apply(functools.partial(define, **params), *operands, source=op)
        length = params.get("length")
        if name == "scan" and isinstance(length, int) and 0 < length <= LONGEST_INNER_LOOP:
            return self._unroll(op, operands)
        self._count += 1
        if self._count > self._limit:
            raise CannotCompileError(f"the step has more than {self._limit} operations")
        results = [Value(v.aval, op, operands, i) for i, v in enumerate(equation.outvars)]
        # A custom_vjp rule need not be linear, so two calls of it are not one call used twice.
        if name == "custom_vjp_call" or name == "rng_uniform":
            return results
        try:
            return self._known.setdefault((name, operands, *params.items()), results)
        except TypeError:  # a parameter cannot be hashed
            return results

    def _unroll(self, op: Op, operands: tuple[Value, ...]) -> list[Value]:
        equation = op.equation
        body, length = equation.params["jaxpr"], equation.params["length"]
        consts, carry, xs = split_scan_operands(equation, operands)
        slices = [self.apply(lambda v: list(v), x, source=op) for x in xs]
        steps: list[list[Value]] = [[]] * length
        for t in range(length)[:: -1 if equation.params["reverse"] else 1]:
            results = self.inline(body, [*consts, *carry, *(x[t] for x in slices)], op)
            carry, steps[t] = results[: len(carry)], results[len(carry) :]
        stacked = [self.apply(lambda *v: jnp.stack(v), *y)[0] for y in zip(*steps, strict=True)]
        return [*carry, *stacked]


def split_scan_operands(equation: JaxprEqn, operands: Sequence[Any]) -> tuple[list[Any], ...]:
    """Divides the operands of a ``scan`` equation into its constants, its carry and its inputs."""
    body = equation.params["jaxpr"]

    def count_stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(v.aval.ndim > aval.ndim for v, aval in zip(outer, inner, strict=True))

    end = len(operands) - count_stacked(equation.invars, body.in_avals)
    start = end - len(equation.outvars) + count_stacked(equation.outvars, body.out_avals)
    return list(operands[:start]), list(operands[start:end]), list(operands[end:])
