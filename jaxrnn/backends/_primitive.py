"""The JAX primitive behind every kernel.

``custom_vjp`` would forbid ``jvp``, and ``custom_jvp`` fails at second order inside a scan. So a
kernel's layer is one primitive, of three kinds:

========== ================================== ============================= ==========
kind       operands after the call's arrays   results                       runs on
========== ================================== ============================= ==========
primal                                        outputs, then saved values    the kernel
tangent    saved values, tangents of inputs   tangents of outputs           the scan
cotangent  saved values, outputs' cotangents  cotangents of inputs          the kernel
========== ================================== ============================= ==========

The tangent and cotangent kinds are each other's transposes. Saved values are opaque and have no
derivative: every higher order differentiates the scan with respect to the call's own arrays, which
accounts for them already.

Every array starts with an axis of M *members*, which have weights of their own. All but the
weights go on with one axis of B rows, and then time. ``vmap`` folds into one axis or the other.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array

from jaxrnn.backends import xla
from jaxrnn.backends._derivatives import restrict, scatter, select
from jaxrnn.backends._layer import Layer, Operands, Outcome
from jaxrnn.backends._varying import mesh_axes, vary_alike

Flags = tuple[bool, ...]


class Native(Protocol):
    """A kernel, as the primitive sees it. ``layer.time_major`` says only how xs lies in memory."""

    @property
    def platform(self) -> str: ...

    @property
    def gathers(self) -> bool:
        """Whether it runs even in a program that an Auto mesh partitions, on gathered arrays."""
        ...

    def saved_types(self, layer: Layer, operands: Operands) -> list[jax.ShapeDtypeStruct]:
        """What the forward pass keeps for the backward pass. Each starts with (M, B)."""
        ...

    def forward(
        self, layer: Layer, operands: Operands, wanted: tuple[Outcome, ...], save: bool
    ) -> tuple[tuple[Outcome, ...], list[Array]]:
        """Returns the outcomes and saved values. ``wanted`` has a type or ``None`` per leaf."""
        ...

    def backward(
        self,
        layer: Layer,
        operands: Operands,
        saved: Sequence[Array],
        cotangents: tuple[Outcome, ...],
        wanted: Operands,
    ) -> Operands:
        """Returns the cotangents that have a type in ``wanted``. A ``None`` cotangent is zero."""
        ...


@dataclasses.dataclass(frozen=True, repr=False)
class _Call:
    kernel: Native
    layer: Layer
    structure: Any  # of the Operands
    kind: Literal["primal", "tangent", "cotangent"]
    outputs: Flags  # the leaves of the outcomes that are results, or have a (co)tangent
    inputs: Flags = ()  # the leaves of the operands that have one
    saved: int = 0

    def __repr__(self) -> str:
        return f"{self.kind} of {type(self.layer.cell).__name__} on {self.kernel.platform}"

    def but(self, **changes: Any) -> "_Call":
        return dataclasses.replace(self, **changes)

    def split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """The call's arrays, the saved values, and the tangents or cotangents."""
        first = self.structure.num_leaves
        second = first if self.kind == "primal" else first + self.saved
        return arguments[:first], arguments[first:second], arguments[second:]


layer_p = Primitive("rnn_layer")
layer_p.multiple_results = True


def bind_kernel(kernel: Native, layer: Layer, operands: Operands) -> tuple[Outcome, ...]:
    """Runs a kernel on arrays that have the members' and the rows' axes."""
    leaves, structure = jax.tree.flatten(operands)
    results = jax.tree.structure(_outcome_types(layer, operands))
    call = _Call(kernel, layer, structure, "primal", (True,) * results.num_leaves)
    return results.unflatten(layer_p.bind(*leaves, call=call))


def _outcome_types(layer: Layer, operands: Operands) -> tuple[Outcome, ...]:
    steps = operands.xs.shape[:3]

    def types(initial: Any) -> Outcome:
        carry = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype), initial)
        every = jax.tree.map(lambda v: jax.ShapeDtypeStruct((*steps, v.shape[2]), v.dtype), carry)
        ys = jax.ShapeDtypeStruct(jax.tree.leaves(every)[-1].shape, operands.xs.dtype)
        return Outcome(carry, ys, every if layer.every_carry else None)

    return tuple(types(direction.initial) for direction in operands.directions)


def _result_types(*arguments: Any, call: _Call) -> list[Any]:
    primals = call.split(arguments)[0]
    operands = call.structure.unflatten(primals)
    if call.kind == "cotangent":
        return [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in select(primals, call.inputs)]
    types = select(jax.tree.leaves(_outcome_types(call.layer, operands)), call.outputs)
    saves = call.kind == "primal" and call.saved
    return types + (call.kernel.saved_types(call.layer, operands) if saves else [])


@layer_p.def_abstract_eval
def _abstract_eval(*arguments: Any, call: _Call) -> list[Any]:
    xs = arguments[0]  # lends its mesh and, inside shard_map, its varying axes
    whole = xs.sharding.update(spec=jax.P())
    return [
        xs.update(shape=t.shape, dtype=t.dtype, sharding=whole, weak_type=False)
        for t in _result_types(*arguments, call=call)
    ]


def _on_scan(*arguments: Array, call: _Call, scan: xla.Scan | None = None) -> list[Array]:
    """Any kind, computed by its definition."""
    layer = dataclasses.replace(call.layer, time_major=False)
    scan = scan or (xla.Scan() if call.kernel.platform == "cpu" else xla.ACCELERATOR)
    primals, _, linear = call.split(arguments)

    def reference(*leaves: Array) -> list[Array]:
        operands, run = call.structure.unflatten(leaves), functools.partial(scan.run, layer)
        if leaves[0].shape[0] == 1:  # a batched product is slower than a plain one
            outcomes = jax.tree.map(lambda v: v[None], run(jax.tree.map(lambda v: v[0], operands)))
        else:
            outcomes = jax.vmap(run)(operands)
        return select(jax.tree.leaves(outcomes), call.outputs)

    if call.kind == "primal":
        unread = _result_types(*arguments, call=call)[sum(call.outputs) :]
        return reference(*primals) + [jnp.zeros(t.shape, t.dtype) for t in unread]
    function, moving = restrict(reference, primals, call.inputs), select(primals, call.inputs)
    if call.kind == "tangent":
        return jax.jvp(function, moving, list(linear))[1]
    return list(jax.vjp(function, *moving)[1](list(linear)))


@layer_p.def_impl
def _on_kernel(*arguments: Array, call: _Call) -> list[Array]:
    if call.kind == "tangent" or arguments[0].size == 0:
        return _on_scan(*arguments, call=call)
    primals, saved, cotangents = call.split(arguments)
    operands = call.structure.unflatten(primals)
    types = _result_types(*arguments, call=call)
    outcomes = jax.tree.structure(_outcome_types(call.layer, operands))

    def tree(structure: Any, leaves: Sequence[Any], flags: Flags) -> Any:
        return structure.unflatten(scatter(leaves, flags, [None] * len(flags)))

    if call.kind == "primal":
        wanted = tree(outcomes, types, call.outputs)
        return jax.tree.leaves(call.kernel.forward(call.layer, operands, wanted, call.saved > 0))
    given, wanted = (
        tree(outcomes, cotangents, call.outputs),
        tree(call.structure, types, call.inputs),
    )
    return jax.tree.leaves(call.kernel.backward(call.layer, operands, saved, given, wanted))


def _lower(context: Any, *arguments: Any, call: _Call, platform: str | None) -> Any:
    # A custom call cannot be partitioned. Inside shard_map the context counts no devices, and on
    # an Explicit mesh whatever is sharded has been put inside one.
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    partitioned = devices > 1 and not context.avals_in[0].sharding.mesh.explicit_axes
    if platform != call.kernel.platform:
        function = functools.partial(
            _on_scan, scan=xla.Scan() if platform == "cpu" else xla.ACCELERATOR
        )
    else:
        function = _on_scan if partitioned and not call.kernel.gathers else _on_kernel
    return mlir.lower_fun(function, multiple_results=True)(context, *arguments, call=call)


for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(layer_p, functools.partial(_lower, platform=_platform), _platform)


def _is_given(value: Any) -> bool:
    return type(value) is not ad.Zero


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: _Call) -> tuple[Any, Any]:
    moving = tuple(
        _is_given(t) and jnp.issubdtype(p.dtype, jnp.floating)
        for p, t in zip(primals, tangents, strict=True)
    )
    if call.kind != "primal":
        function = restrict(functools.partial(_on_scan, call=call), primals, moving)
        return jax.jvp(function, select(primals, moving), select(tangents, moving))
    count = sum(call.outputs)
    saving = call.but(
        saved=len(call.kernel.saved_types(call.layer, call.structure.unflatten(primals)))
    )
    results = layer_p.bind(*primals, call=saving)
    tangent = saving.but(kind="tangent", inputs=moving)
    moved = layer_p.bind(*primals, *results[count:], *select(tangents, moving), call=tangent)
    results = results[: count + call.saved]
    return results, [*moved, *(ad.Zero(jax.typeof(v).to_tangent_aval()) for v in results[count:])]


def _transpose(cotangents: Sequence[Any], *arguments: Any, call: _Call) -> list[Any]:
    primals, saved, linear = call.split(arguments)
    given, wanted = list(map(_is_given, cotangents)), list(map(ad.is_undefined_primal, linear))
    if not any(given):
        return [None] * len(arguments)
    if call.kind == "tangent":
        inputs, outputs = _narrow(call.inputs, wanted), _narrow(call.outputs, given)
        transposed = call.but(kind="cotangent", inputs=inputs, outputs=outputs)
    else:
        inputs, outputs = _narrow(call.inputs, given), _narrow(call.outputs, wanted)
        transposed = call.but(kind="tangent", inputs=inputs, outputs=outputs)
    results = layer_p.bind(*primals, *saved, *select(cotangents, given), call=transposed)
    return [None] * (len(primals) + len(saved)) + scatter(results, wanted, [None] * len(wanted))


def _narrow(flags: Flags, kept: Sequence[bool]) -> Flags:
    """Clears the set flags that are not kept. ``kept`` has one entry per set flag."""
    return tuple(scatter(kept, flags, flags))


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Drops the results that nothing reads, so that the kernel neither computes nor stores them."""
    equation: JaxprEqn = rest[-1]  # newer JAX passes more before it
    if not any(used):
        return [False] * len(equation.invars), None
    call: _Call = equation.params["call"]
    if call.kind == "cotangent":
        call = call.but(inputs=_narrow(call.inputs, used))
    else:
        count = sum(call.outputs)
        saves = any(used[count:])
        used = used[:count] + [saves] * (len(used) - count)
        saved = 0 if call.kind == "primal" and not saves else call.saved
        call = call.but(outputs=_narrow(call.outputs, used[:count]), saved=saved)
    pruned = equation.replace(outvars=select(equation.outvars, used), params={"call": call})
    return [True] * len(equation.invars), pruned


def _batch(arguments: Sequence[Array], axes: Sequence[Any], *, call: _Call) -> tuple[Any, Any]:
    size = next(v.shape[axis] for v, axis in zip(arguments, axes, strict=True) if axis is not None)
    mapped = [(jax.typeof(v).sharding, a) for v, a in zip(arguments, axes, strict=True)]
    for sharding, axis in mapped:
        if axis is not None and (names := mesh_axes([sharding.spec[axis]])):
            return _batch_on_devices(
                arguments, axes, call, sharding.mesh, sharding.spec[axis], names
            )
    weights = _weight_flags(call.structure.unflatten(range(call.structure.num_leaves)))
    moving = select(weights, call.inputs) if call.inputs else []
    flags = weights + ([False] * call.saved + moving if call.kind == "tangent" else [])
    # More rows do not do if the weights differ, or if each needs a gradient of its own.
    members = any(flag and axis is not None for flag, axis in zip(flags, axes, strict=False))
    at = 0 if members or (call.kind == "cotangent" and any(moving)) else 1

    def fold(index: int, value: Array, axis: int | None) -> Array:
        if at == 1 and index < len(flags) and flags[index]:
            return value
        value = jnp.moveaxis(batching.bdim_at_front(value, axis, size), 0, at)
        return value.reshape(*value.shape[:at], size * value.shape[at + 1], *value.shape[at + 2 :])

    inner = jnp.shape(batching.bdim_at_front(arguments[0], axes[0], size))[at + 1]
    results = layer_p.bind(*map(fold, range(len(axes)), arguments, axes), call=call)
    results = [v.reshape(*v.shape[:at], size, inner, *v.shape[at + 1 :]) for v in results]
    return results, [at] * len(results)


def _batch_on_devices(
    arguments: Sequence[Array],
    axes: Sequence[Any],
    call: _Call,
    mesh: Any,
    entry: Any,
    names: frozenset[str],
) -> tuple[Any, Any]:
    """Where an Explicit mesh shards the mapped axis, each device maps over its own part."""

    def local(*arguments: Array) -> list[Array]:
        return jax.vmap(functools.partial(layer_p.bind, call=call), tuple(axes))(
            *vary_alike(arguments)
        )

    specs = tuple(jax.P() if axis is None else jax.P(*[None] * axis, entry) for axis in axes)
    with jax.sharding.use_abstract_mesh(mesh):
        results = jax.shard_map(local, in_specs=specs, out_specs=jax.P(entry), axis_names=names)(
            *map(jax.sharding.reshard, arguments, specs)
        )
    return results, [0] * len(results)


def _weight_flags(operands: Operands) -> list[bool]:
    """Marks the leaves that are parameters."""
    marked = jax.tree.map(lambda _: False, operands)
    directions = [d._replace(params=dict.fromkeys(d.params, True)) for d in marked.directions]
    return jax.tree.leaves(marked._replace(directions=directions))


ad.primitive_jvps[layer_p] = _jvp
ad.primitive_transposes[layer_p] = _transpose
batching.primitive_batchers[layer_p] = _batch
partial_eval.dce_rules[layer_p] = _prune
