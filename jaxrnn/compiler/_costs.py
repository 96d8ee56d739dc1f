"""Rough estimates of what a compiled step costs, for choosing whether and how to compile it."""

import math

import jax

from jaxrnn.compiler._body import Body
from jaxrnn.compiler._graph import CannotCompileError, topological
from jaxrnn.compiler._nodes import Node, sources
from jaxrnn.compiler._partition import Partition, Role
from jaxrnn.compiler._program import Programs
from jaxrnn.compiler._step import CARRY, INPUT

_LANES = 8
_LINE_CYCLES = 4  # to start on one contiguous stretch of values
_FEWEST_WEIGHTS = 64  # XLA compiles a loop with fewer into one small function, which is faster
_FEWEST_WEIGHTS_ONCE = 1 << 16  # for a single step to repay the fixed cost of a kernel's call


def _nodes(programs: Programs) -> list[Node]:
    program = programs.forward(range(len(programs.step.outputs)))
    views = [*(state.update for state in program.states), *(s.value for s in program.stores)]
    return topological([view.node for view in views], sources)


def _cycles(node: Node) -> float:
    """Of one row."""
    if node.op == "product":
        left, matrix = node.operands
        return left.size * math.ceil(matrix.shape[2] / _LANES) / 2
    shape = node.operands[0].shape if node.operands and node.op != "concat" else (node.size,)
    width, lines = (shape[-1], math.prod(shape[:-1])) if shape else (1, 1)
    strided = any(view.strides[-1] not in (0, 1) for view in node.operands if view.shape)
    return lines * (_LINE_CYCLES + (width if strided else math.ceil(width / _LANES)))


def cycles_per_step(parts: Partition, programs: Programs) -> float:
    """Of all rows. Rows that threads can share count for less than one long row."""
    roles = zip(parts.core.inputs, parts.roles, strict=True)
    fixed = {index for index, (_, role) in enumerate(roles) if role is not Role.STEPS}
    nodes = [n for n in _nodes(programs) if n.op != "input" or n.param[0].index not in fixed]
    rows = math.prod(parts.core.batch)
    return sum(map(_cycles, nodes)) * rows / min(rows, 4)


def why_not_worthwhile(parts: Partition, programs: Programs) -> str | None:
    """Why ``lax.scan`` is likely to be as fast as a kernel, whatever ``vmap`` adds later."""
    core, nodes = parts.core, _nodes(programs)
    weights = sum(matrix.size for matrix in parts.layouts)
    if not weights:
        return "the step multiplies by no shared matrix, so a kernel would not speed it up"
    if weights < _FEWEST_WEIGHTS:
        return f"the step has only {weights} weights, so a kernel would not speed it up"
    inputs = sum(x.size for x in core.xs) // math.prod(core.batch)
    if inputs > weights:
        return (
            "each step reads more new values than it has weights, so a kernel would not speed it up"
        )

    reads = [core.dependence[value] for value in core.new_carry]
    for _ in core.carry:  # what each part of the carry reads through the others
        reads = [
            own | INPUT * any(own & CARRY << i and other & INPUT for i, other in enumerate(reads))
            for own in reads
        ]
    fed = [bool(own & INPUT) for own in reads]
    alone = sum(leaf.size for leaf, flag in zip(core.carry, fed, strict=True) if not flag)
    if any(fed) and 2 * alone > sum(leaf.size for leaf in core.carry):
        return "most of the carry ignores the inputs, and under vmap a kernel would repeat its work"
    products = sum(_cycles(node) for node in nodes if node.op == "product")
    narrow = sum(_cycles(n) for n in nodes if n.op not in ("product", "input") and _is_narrow(n))
    if narrow > 4 * products + 500:
        return "the step works on short stretches of values, so a kernel would not speed it up"
    return None


def why_not_for_one_step(body: Body) -> str | None:
    """Why XLA's own operations are likely to be as fast as a kernel for a single step."""
    small = "a single step of so few weights is faster without a kernel"
    # Small steps are common, and need not be compiled to be recognised.
    sizes = [math.prod(aval.shape) for aval in body.jaxpr.in_avals[: body.counts[0]]]
    if any(map(jax.export.is_symbolic_dim, sizes)) or sum(sizes) < _FEWEST_WEIGHTS_ONCE:
        return small
    if isinstance(body.compiled, CannotCompileError):
        return str(body.compiled)
    parts = body.compiled[0]
    sources = dict(zip(parts.core.inputs, parts.sources, strict=True))
    if sum(matrix.size for matrix in parts.layouts) < _FEWEST_WEIGHTS_ONCE:
        return small
    if any(sources[v].op or order != tuple(sorted(order)) for v, order in parts.layouts.items()):
        return "a kernel would have to copy the weights for a single step"
    return None


def _is_narrow(node: Node) -> bool:
    size = node.operands[0].size if node.operands else node.size
    return _cycles(node) > size
