"""The JAX primitive behind every kernel.

``custom_vjp`` would forbid ``jvp``, and ``custom_jvp`` fails at second order inside a scan. So a
kernel's loops are one primitive, of three kinds:

========== ================================== ============================= ==========
kind       operands after the loops' arrays   results                       runs on
========== ================================== ============================= ==========
primal                                        outputs, then saved values    the kernel
tangent    saved values, tangents of inputs   tangents of outputs           the scan
cotangent  saved values, outputs' cotangents  cotangents of inputs          the kernel
========== ================================== ============================= ==========

The tangent and cotangent kinds are each other's transposes. Saved values are opaque and have no
derivative: every higher order differentiates the scan with respect to the loops' own arrays, which
accounts for them already.

``vmap`` only records itself in the call. Its axis becomes rows or members at lowering, when all
maps are known.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array

from jaxrnn.backends._derivatives import restrict, scatter, select
from jaxrnn.backends._kernel import Call, Flags, Kernel, Map
from jaxrnn.backends._launch import on_kernel, on_scan
from jaxrnn.backends._loop import Loop, Outcome

loops_p = Primitive("recurrence")
loops_p.multiple_results = True
loops_p.def_impl(on_kernel)
loops_p.def_abstract_eval(lambda *arguments, call: call.result_types())


def bind_kernel(kernel: Kernel, loops: Sequence[Loop]) -> list[Outcome]:
    """Runs the loops that ``kernel`` was made for."""
    call = Call(kernel, "primal", (True,) * len(kernel.outputs))
    results, outcomes = loops_p.bind(*jax.tree.leaves(list(loops)), call=call), []
    for loop, span in zip(loops, kernel.output_ranges, strict=True):
        middle = span.start + len(jax.tree.leaves(loop.initial))
        outcomes.append(Outcome(results[span.start : middle], results[middle : span.stop]))
    return outcomes


def _lower(context: Any, *arguments: Any, call: Call, platform: str | None) -> Any:
    # A custom call cannot be partitioned. Inside shard_map the context counts no devices, and on
    # an Explicit mesh the kernel is put inside one.
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    explicit = any(aval.sharding.mesh.explicit_axes for aval in context.avals_in)
    partitioned = devices > 1 and not explicit
    # An exported program has to run where the kernels are not installed.
    exported = context.module_context.lowering_parameters.for_export
    unwelcome = (partitioned or exported) and not call.kernel.insists
    native = platform == call.kernel.platform and not unwelcome
    function = on_kernel if native else functools.partial(on_scan, platform=platform)
    return mlir.lower_fun(function, multiple_results=True)(context, *arguments, call=call)


for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(loops_p, functools.partial(_lower, platform=_platform), _platform)


def _is_given(value: Any) -> bool:
    return type(value) is not ad.Zero


def _is_inexact(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    moving = tuple(
        _is_given(t) and _is_inexact(jax.typeof(p)) for p, t in zip(primals, tangents, strict=True)
    )
    if call.kind != "primal" or call.kernel.saved(moving) is None:
        function = restrict(functools.partial(on_scan, call=call), primals, moving)
        return jax.jvp(function, select(primals, moving), select(tangents, moving))
    count = sum(call.outputs)
    saving = call.replace(moving=moving)
    extra = [True] * len(saving.saved)
    saving = saving.remap(lambda m: m.operands, lambda m: [True] * count + extra)
    results = loops_p.bind(*primals, call=saving)
    outputs, saved = results[:count], results[count:]
    inexact = list(map(_is_inexact, map(jax.typeof, outputs)))
    tangent = saving.replace(kind="tangent", inputs=moving, outputs=_narrow(call.outputs, inexact))
    tangent = tangent.remap(
        lambda m: [*m.operands, *extra, *select(m.operands, moving)],
        lambda m: [True] * sum(inexact),
    )
    moved = loops_p.bind(*primals, *saved, *select(tangents, moving), call=tangent)
    if call.moving != moving:  # what an enclosing derivative saves is for its own inputs
        saved = loops_p.bind(*primals, call=call)[count:] if call.moving else []
    results = [*outputs, *saved]
    zeros = [ad.Zero(jax.typeof(v).to_tangent_aval()) for v in results]
    return results, scatter(moved, inexact + [False] * len(saved), zeros)


def _transpose(cotangents: Sequence[Any], *arguments: Any, call: Call) -> list[Any]:
    primals, saved, linear = call.split(arguments)
    given, wanted = list(map(_is_given, cotangents)), list(map(ad.is_undefined_primal, linear))
    if not any(given):
        return [None] * len(arguments)
    if call.kind == "tangent":
        inputs, outputs = _narrow(call.inputs, wanted), _narrow(call.outputs, given)
        transposed = call.replace(kind="cotangent", inputs=inputs, outputs=outputs)
    else:
        inputs, outputs = _narrow(call.inputs, given), _narrow(call.outputs, wanted)
        transposed = call.replace(kind="tangent", inputs=inputs, outputs=outputs)
    fixed = len(primals) + len(saved)
    transposed = transposed.remap(
        lambda m: [*m.operands[:fixed], *select(m.results, given)],
        lambda m: select(m.operands[fixed:], wanted),
    )
    results = loops_p.bind(*primals, *saved, *select(cotangents, given), call=transposed)
    return [None] * fixed + scatter(results, wanted, [None] * len(wanted))


def _narrow(flags: Flags, kept: Sequence[bool]) -> Flags:
    """Clears the set flags that are not kept. ``kept`` has one entry per set flag."""
    return tuple(scatter(kept, flags, flags))


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Drops the results that nothing reads, so that the kernel neither computes nor stores them."""
    equation: JaxprEqn = rest[-1]  # newer JAX passes more before it
    if not any(used):
        return [False] * len(equation.invars), None
    call: Call = equation.params["call"]
    if call.kind == "cotangent":
        call = call.replace(inputs=_narrow(call.inputs, used))
    else:
        count = sum(call.outputs)
        saves = any(used[count:])
        used = used[:count] + [saves] * (len(used) - count)
        moving = () if call.kind == "primal" and not saves else call.moving
        call = call.replace(outputs=_narrow(call.outputs, used[:count]), moving=moving)
    call = call.remap(lambda m: m.operands, lambda m: select(m.results, used))
    pruned = equation.replace(outvars=select(equation.outvars, used), params={"call": call})
    return [True] * len(equation.invars), pruned


def _batch(axis: Any, arguments: Sequence[Array], axes: Sequence[Any], *, call: Call) -> Any:
    count, mapped = len(call.slots()[1]), tuple(at is not None for at in axes)
    if not any(mapped):
        return loops_p.bind(*arguments, call=call), [None] * count
    arguments = [
        v if at is None else jnp.moveaxis(v, at, 0) for v, at in zip(arguments, axes, strict=True)
    ]
    mesh_axes = jax.typeof(select(arguments, mapped)[0]).sharding.spec[0]
    level = Map(axis.size, mesh_axes, mapped, (True,) * count)
    return loops_p.bind(*arguments, call=call.replace(maps=(level, *call.maps))), [0] * count


ad.primitive_jvps[loops_p] = _jvp
ad.primitive_transposes[loops_p] = _transpose
batching.fancy_primitive_batchers[loops_p] = _batch
partial_eval.dce_rules[loops_p] = _prune
