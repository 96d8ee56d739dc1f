"""Rewrites a step's products with shared matrices, to leave fewer and smaller ones in the loop."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrnn.compiler._graph import Inliner, Value, rewrite
from jaxrnn.compiler._step import Step

_HALF, _FULL = (jnp.bfloat16, jnp.float16), (jnp.float32, jnp.float64)


class _Form(NamedTuple):
    """All of a product but its operands."""

    axis: int  # of the operand that varies, which the product sums over
    matrix_first: bool  # as in `W @ h`
    operand_dtype: Any
    result_dtype: Any
    precision: Any


class _Product(NamedTuple):
    """A product of a varying operand with a matrix that all rows and steps share."""

    operand: Value
    matrix: Value
    transposed: bool
    form: _Form


def improve_products(step: Step, per_row: Container[Value]) -> Step:
    """Splits, merges and reorders. ``per_row`` are the constants that are not shared."""
    for improve in (_split_joined_operands, _merge_shared_operands):
        step = improve(step, _find_products(step, per_row))
    return _add_carry_last(step)


def before_narrowing(matrix: Value) -> Value:
    """The matrix in the type in which its gradient should be summed."""
    return matrix.operands[0] if _converts(matrix, _FULL, _HALF) else matrix


def before_conversion(matrix: Value) -> Value:
    """The matrix as a kernel is given it. The kernel rounds or widens it as it reads."""
    return matrix.operands[0] if _converts(matrix, _HALF, _FULL[:1]) else before_narrowing(matrix)


def skip_round_trips(step: Step) -> Step:
    """Removes the conversions from half precision and back, which change no value."""

    def rule(old: Value, new: Value) -> Value:
        stored = before_conversion(before_narrowing(new))
        return stored if stored.aval == new.aval else new

    return step.with_outputs(rewrite(step.outputs, rule))


def _converts(value: Value, sources: Sequence[Any], targets: Sequence[Any]) -> bool:
    is_conversion = value.name == "convert_element_type"
    return is_conversion and value.operands[0].dtype in sources and value.dtype in targets


def _find_products(step: Step, per_row: Container[Value]) -> dict[Value, _Product]:
    found = {}
    for value in step.values:
        if value.name != "dot_general" or not value.is_inexact:
            continue
        summed, paired = value.params["dimension_numbers"]
        side = int(step.dependence[value.operands[0]] != 0)
        matrix, operand = value.operands[side], value.operands[1 - side]
        shared = not step.dependence[matrix] and matrix not in per_row
        plain = len(matrix.shape) == 2 and len(summed[0]) == 1 and not paired[0]
        if shared and plain and step.dependence[operand] and operand.dtype == matrix.dtype:
            precision = value.params["precision"]
            form = _Form(summed[1 - side][0], side == 0, matrix.dtype, value.dtype, precision)
            found[value] = _Product(operand, before_narrowing(matrix), summed[side][0] == 1, form)
    return found


def _multiply(form: _Form, operand: Array, matrix: Array, dtype: Any) -> Array:
    """Returns the product with the matrix's columns last."""
    return jax.lax.dot_general(
        operand.astype(form.operand_dtype),
        matrix.astype(form.operand_dtype),
        (((form.axis,), (0,)), ((), ())),
        form.precision,
        preferred_element_type=dtype,
    )


def _finish(form: _Form, result: Array) -> Array:
    result = jnp.moveaxis(result, -1, 0) if form.matrix_first else result
    return result.astype(form.result_dtype)


def _split_joined_operands(step: Step, products: dict[Value, _Product]) -> Step:
    """Turns ``concatenate([x, h]) @ W`` into ``x @ W[:d] + h @ W[d:]``."""
    inliner, rebuilt = Inliner(), {}

    def stage(part: Value) -> int:
        return step.reads_carry(part) + bool(step.dependence[part])

    def split(product: _Product, lengths: Sequence[int], matrix: Array, *parts: Array) -> Array:
        form, terms, start, rest = product.form, [], 0, iter(parts)
        matrix = matrix.T if product.transposed else matrix
        sums = jnp.float32 if form.result_dtype.itemsize == 2 else form.result_dtype
        for length in lengths:
            operand = jnp.concatenate([*itertools.islice(rest, length)], form.axis)
            end = start + operand.shape[form.axis]
            terms.append(_multiply(form, operand, matrix[start:end], sums))
            start = end
        return _finish(form, functools.reduce(jnp.add, terms))

    def rule(old: Value, new: Value) -> Value:
        if product := products.get(old):
            joined = before_narrowing(product.operand)
            if joined.name == "concatenate" and joined.params["dimension"] == product.form.axis:
                lengths = [len([*run]) for _, run in itertools.groupby(joined.operands, stage)]
                if len(lengths) > 1:
                    operands = (rebuilt[v] for v in (product.matrix, *joined.operands))
                    (new,) = inliner.apply(
                        functools.partial(split, product, lengths), *operands, source=old.op
                    )
        rebuilt[old] = new
        return new

    return step.with_outputs(rewrite(step.outputs, rule))


def _merge_shared_operands(step: Step, products: dict[Value, _Product]) -> Step:
    """Turns ``h @ U`` and ``h @ V`` into the two parts of ``h @ concatenate([U, V])``."""
    groups: dict[Any, list[Value]] = defaultdict(list)
    for value, product in products.items():
        groups[product.operand, product.form, product.matrix.dtype].append(value)
    inliner, rebuilt = Inliner(), {}

    def merge(group: Sequence[_Product], operand: Array, *matrices: Array) -> list[Array]:
        form = group[0].form
        blocks = [m.T if p.transposed else m for p, m in zip(group, matrices, strict=True)]
        result = _multiply(form, operand, jnp.concatenate(blocks, 1), form.result_dtype)
        parts = jax.lax.split(result, [block.shape[1] for block in blocks], result.ndim - 1)
        return [_finish(form, part) for part in parts]

    def rule(old: Value, new: Value) -> Value:
        if old not in rebuilt and (product := products.get(old)):
            values = groups[product.operand, product.form, product.matrix.dtype]
            if len(values) > 1:
                group = [products[value] for value in values]
                operands = (rebuilt[product.operand], *(p.matrix for p in group))
                parts = inliner.apply(functools.partial(merge, group), *operands, source=old.op)
                rebuilt.update(zip(values, parts, strict=True))
        return rebuilt.setdefault(old, new)

    return step.with_outputs(rewrite(step.outputs, rule))


def _add_carry_last(step: Step) -> Step:
    """Turns ``(x @ W + h @ U) + b`` into ``(x @ W + b) + h @ U``, so that ``b`` leaves the loop."""
    readers = Counter([*step.outputs, *(v for value in step.values for v in value.operands)])
    late: set[Value] = set()  # the rebuilt values that read the carry

    def rule(old: Value, new: Value) -> Value:
        if old.name == "add" and old.is_inexact:
            for side in (0, 1):
                inner, last = new.operands[side], new.operands[1 - side]
                if inner.name != "add" or readers[old.operands[side]] > 1 or last in late:
                    continue
                early, recurrent = sorted(inner.operands, key=late.__contains__)
                if recurrent in late and early not in late and early.aval == new.aval:
                    first = new.replace(operands=(early, last))
                    new = new.replace(op=inner.op, operands=(first, recurrent))
                    break
        if step.reads_carry(old):
            late.add(new)
        return new

    return step.with_outputs(rewrite(step.outputs, rule))
