"""Puts row convolution's value on the CPU kernel, wherever lowering finds that it can go there."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxrnn import _native

Weigh = Callable[..., Array]

_taps_p = Primitive("row_conv")


def on_kernel(plain: Weigh) -> Weigh:
    """Returns ``plain(x, kernel, remaining)``, which stays the definition under every transform."""

    @functools.wraps(plain)
    def weigh(*arguments: Array) -> Array:
        on_mesh = any(not jax.typeof(v).sharding.mesh.empty for v in arguments)
        if on_mesh or arguments[0].dtype != jnp.float32:
            return plain(*arguments)
        return _taps_p.bind(*arguments, plain=plain)

    return weigh


@functools.cache
def _target() -> str | None:
    try:
        return _native.register(_native.cpu_library(), "cpu", "row_conv")
    except _native.LOAD_ERRORS:
        return None


def _lower(context: Any, *arguments: Any, plain: Weigh, cpu: bool) -> Any:
    # A custom call can be neither partitioned nor exported.
    module = context.module_context
    whole = getattr(module.axis_context, "num_devices", 0) == 1
    if cpu and whole and not module.lowering_parameters.for_export and (target := _target()):
        return jax.ffi.ffi_lowering(target)(context, *arguments)
    return mlir.lower_fun(plain, multiple_results=False)(context, *arguments)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, plain: Weigh) -> Any:
    return jax.jvp(plain, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _transpose(cotangent: Any, *arguments: Any, plain: Weigh) -> list[Any]:
    at = list(map(ad.is_undefined_primal, arguments)).index(True)
    transposed = jax.linear_transpose(
        lambda v: plain(*arguments[:at], v, *arguments[at + 1 :]), arguments[at].aval
    )
    (result,) = transposed(ad.instantiate_zeros(cotangent))
    return [result if index == at else None for index in range(len(arguments))]


def _batch(
    mapped: Any, arguments: Sequence[Array], axes: Sequence[Any], *, plain: Weigh
) -> tuple[Array, int | None]:
    (x, kernel, remaining), (x_axis, kernel_axis, remaining_axis) = arguments, axes
    if all(axis is None for axis in axes):
        return on_kernel(plain)(*arguments), None
    if x_axis is None or kernel_axis is not None:
        return jax.vmap(plain, tuple(axes))(*arguments), 0
    remaining = batching.bdim_at_front(remaining, remaining_axis, mapped.size)
    return on_kernel(plain)(jnp.moveaxis(x, x_axis, 0), kernel, remaining), 0


_taps_p.def_impl(lambda *arguments, plain: plain(*arguments))
_taps_p.def_abstract_eval(lambda x, *others, plain: x)
mlir.register_lowering(_taps_p, functools.partial(_lower, cpu=False))
mlir.register_lowering(_taps_p, functools.partial(_lower, cpu=True), "cpu")
ad.primitive_jvps[_taps_p] = _jvp
ad.primitive_transposes[_taps_p] = _transpose
batching.fancy_primitive_batchers[_taps_p] = _batch
