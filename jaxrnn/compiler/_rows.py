"""Proves which axes of a step's values hold the rows, by following them through the graph.

Rows are followed forward from the inputs that are known to have them. Where such a value meets
another one, such as a leaf of the context or a random draw, that use says where the other's rows
must be, and they are followed backward from there. Sizes alone never decide anything.
"""

import functools
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxrnn.compiler._axes import ELEMENTWISE, RULES, reshape_order, reshaped_place
from jaxrnn.compiler._graph import (
    CUSTOM_DERIVATIVES,
    CannotCompileError,
    Inliner,
    Place,
    Rows,
    Value,
    ancestors,
)

_Needs = dict[int, Place | None]  # by operand; one that the result does not read is absent


class Labelled(NamedTuple):
    """A copy of a graph whose values have their ``rows`` filled in."""

    outputs: list[Value]
    seeds: dict[Value, Value]  # the copy of each input whose rows were given
    mixed: dict[Value, CannotCompileError]  # the values in which a row may depend on another
    per_row: set[Value]  # the other values of the original graph that some use reads by rows


def leading_rows(batch: Sequence[int]) -> Rows:
    """The rows of an array that starts with the batch axes."""
    return tuple(Place(axis) for axis, size in enumerate(batch) if size != 1)


def has_rule(value: Value) -> bool:
    """Whether rows can be followed through the operation behind ``value``."""
    if value.op is not None and value.name in CUSTOM_DERIVATIVES:
        return all(v.op is None or has_rule(v) for v in ancestors(value.op.body[1]))
    return value.name in RULES


def label_rows(
    outputs: Sequence[Value],
    wanted: Sequence[Rows | None],
    seeds: Mapping[Value, Rows],
    sizes: Sequence[int],
    recurrent: Container[Value] | None = None,
) -> Labelled:
    """Labels a graph with its rows.

    Args:
        outputs: The graph.
        wanted: Where each output must have its rows, or ``None`` if it may have them anywhere.
        seeds: The inputs whose rows are known.
        sizes: The length of each batch axis that is longer than 1.
        recurrent: The values that depend on the carry, by default all. An unknown operation on
            other values is computed for the whole batch, and its uses say where its rows are.
    """
    order = ancestors(outputs)
    known, failures = dict(seeds), {}
    reads: dict[tuple[Value, Rows | None], list[Rows | None]] = {}
    for value in order:
        if culprits := [failures[v] for v in value.operands if v in failures]:
            failures[value] = culprits[0]
        elif not any(v in known for v in value.operands):
            continue
        elif not sizes:
            known[value], reads[value, ()] = (), [known.get(v) for v in value.operands]
        elif not has_rule(value):
            if recurrent is None or value in recurrent:
                failures[value] = CannotCompileError("is not an operation that compiles", value)
        elif found := _follow_forward(value, [known.get(v) for v in value.operands], sizes):
            known[value], reads[value, found[0]] = found
        else:
            failures[value] = CannotCompileError("mixes the rows of the batch", value)

    # Each value is copied once for every way in which it is read.
    uses: dict[Value, dict[Rows | None, None]] = defaultdict(dict)
    for value, rows in zip(outputs, wanted, strict=True):
        if value not in known and value not in failures:
            uses[value][rows] = None
    for value in reversed(order):
        # A custom_vjp rule must see the sum of all uses' cotangents, so it is never copied.
        may_copy = value.name != "custom_vjp_call" or len(uses[value]) == 1
        for rows in [known[value]] if value in known else [*uses[value]]:
            follows = value not in known and rows and may_copy
            if follows and (found := _follow_backward(value, rows, sizes)):  # pyright: ignore
                reads[value, rows] = found[1]
            needs = reads.get((value, rows), [None] * len(value.operands))
            for operand, need in zip(value.operands, needs, strict=True):
                uses[operand][need] = None
        for operand in value.operands if value in failures else ():
            uses[operand][None] = None

    copies: dict[tuple[Value, Rows | None], Value] = {}
    mixed = {}
    for value in order:
        operands = tuple(copies[v, None] for v in value.operands)
        whole = value if operands == value.operands else value.replace(operands=operands)
        copies[value, None] = whole
        if value in failures:
            mixed[whole] = failures[value]
        for rows in [known[value]] if value in known else [r for r in uses[value] if r is not None]:
            if value in seeds:
                copy = value.replace(rows=rows)
            elif (value, rows) in reads:
                pairs = zip(value.operands, reads[value, rows], strict=True)
                copy = _with_rows(value, rows, [copies[pair] for pair in pairs])
            else:
                copy = Value(value.aval, operands=(whole,), rows=rows)
            copies[value, rows] = copy
            if value in known:
                copies[value, None] = copy

    results = []
    for value, rows in zip(outputs, wanted, strict=True):
        copy = copies[value, None if value in known or value in failures else rows]
        if value in known and rows not in (None, known[value]):
            copy = Value(value.aval, operands=(copy,))
            mixed[copy] = CannotCompileError("moves the rows of the batch to another axis", value)
        results.append(copy)
    inputs = {v: copies.get((v, None)) or v.replace(rows=rows) for v, rows in seeds.items()}
    per_row = {value for value, ways in uses.items() if value not in known and any(ways)}
    return Labelled(results, inputs, mixed, per_row)


def _with_rows(value: Value, rows: Rows, operands: list[Value]) -> Value:
    """Copies a value. An elementwise operation gets explicit broadcasts of shared operands.

    A gradient is then summed over rows in only a few kinds of operation.
    """
    if value.name in ELEMENTWISE and rows:
        for at, operand in enumerate(operands):
            if operand.rows != rows and (operand.literal is None or operand.shape):
                (wide,) = Inliner().inline(_broadcast(operand.aval, value.aval), [operand])
                operands[at] = wide.replace(rows=rows)
    return value.replace(operands=tuple(operands), rows=rows)


@functools.lru_cache(maxsize=256)
def _broadcast(source: Any, target: Any) -> Any:
    sharding = target.sharding if target.sharding.mesh.explicit_axes else None
    axes = range(source.ndim)
    return jax.make_jaxpr(
        lambda v: jax.lax.broadcast_in_dim(v, target.shape, axes, out_sharding=sharding)
    )(source)


def _needs(value: Value, place: Place, size: int) -> _Needs | None:
    """The rule of ``_axes.py``, also for a function with a custom derivative."""
    if value.op is None or value.name not in CUSTOM_DERIVATIVES:
        places = RULES[value.name](value, place, size)
        return None if places is None else dict(enumerate(places))
    inputs, outputs = value.op.body
    found: dict[Value, Place | None] = {outputs[value.index]: place}
    for inner in reversed(ancestors([outputs[value.index]])):
        here = found[inner]
        if inner.op is None or here is None:
            needs = dict.fromkeys(range(len(inner.operands)))
        elif (needs := _needs(inner, here, size)) is None:
            return None
        for at, operand in enumerate(inner.operands):
            need = needs.get(at)
            if found.setdefault(operand, need) != need and operand.literal is None:
                return None
    return {at: found[v] for at, v in enumerate(inputs) if v in found}


def _candidates(value: Value, given: Sequence[Place | None], size: int) -> Iterator[Place]:
    place = next(p for p in given if p is not None)
    if value.name == "reshape":
        order, shape = [*reshape_order(value)], value.operands[0].shape
        place = Place(order.index(place.axis), place.inner)
        if found := reshaped_place(place, size, [shape[axis] for axis in order], value.shape):
            yield found
        return
    for axis, length in enumerate(value.shape):
        if length and length % (size * place.inner) == 0:
            yield Place(axis, place.inner)


def _follow_forward(
    value: Value, given: Sequence[Rows | None], sizes: Sequence[int]
) -> tuple[Rows, list[Rows | None]] | None:
    """Finds the rows of a result and of all its operands, from those of some operands."""
    assert value.op is not None
    results = [value]
    if value.name in CUSTOM_DERIVATIVES:  # its results must all read the operands alike
        variables = enumerate(value.op.equation.outvars)
        results = [value.replace(aval=v.aval, index=index) for index, v in variables]
    rows, columns = [], []
    for axis, size in enumerate(sizes):
        column: _Needs = {at: r[axis] for at, r in enumerate(given) if r is not None}
        for result in results:
            for place in _candidates(result, [*column.values()], size):
                needs = _needs(result, place, size)
                if needs is not None and all(column.get(at, p) == p for at, p in needs.items()):
                    break
            else:
                return None
            column |= needs
            if result.index == value.index:
                rows.append(place)
        columns.append(column)
    return tuple(rows), _by_operand(value, tuple(rows), columns)


def _follow_backward(
    value: Value, rows: Rows, sizes: Sequence[int]
) -> tuple[Rows, list[Rows | None]] | None:
    """Finds the rows of a result's operands. Without them it is computed for the whole batch."""
    if value.op is None or not has_rule(value):
        return None
    if value.name in CUSTOM_DERIVATIVES and len(value.op.equation.outvars) > 1:
        return None
    columns = []
    for place, size in zip(rows, sizes, strict=True):
        needs = _needs(value, place, size) if place else dict.fromkeys(range(len(value.operands)))
        if needs is None:
            return None
        columns.append(needs)
    return rows, _by_operand(value, rows, columns)


def _by_operand(value: Value, rows: Rows, columns: Sequence[_Needs]) -> list[Rows | None]:
    """Turns the needs of each batch axis into the rows of each operand.

    An operand that only a custom derivative reads is taken to be like the result if it has the
    result's shape. The proof of the backward program checks that.
    """
    found = []
    for at, operand in enumerate(value.operands):
        guess = rows if operand.shape == value.shape else (None,) * len(rows)
        places = tuple(c.get(at, default) for c, default in zip(columns, guess, strict=True))
        found.append(places if any(places) else None)
    return found
