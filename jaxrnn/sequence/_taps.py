"""The arithmetic of row convolution, and of its derivative, in forms that XLA fuses.

XLA's CPU backend runs a grouped convolution as a dense one, and the automatic derivative of a
sum of shifted products writes one copy of the input per tap. Here the value and the input's
gradient are each one vectorised pass, and the kernel's gradient is one pass and a small sum.
The rule is a JVP, left to JAX to transpose, so that forward mode and higher orders work.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Int32, Num

from jaxrnn.sequence._arrays import is_symbolic, keep, nearest_index, take_steps
from jaxrnn.sequence._native_taps import on_kernel

# Steps whose products are added in registers before the kernel's gradient is reduced.
_BLOCK = 16

# The windows hold K copies of x; recomputing keeps them from being saved for the transpose.
_recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


def _fenced(function: Callable[..., Array]) -> Callable[..., Array]:
    """Keeps XLA's CPU backend from fusing a function, or its transpose, with its neighbours.

    Fused, a sum over K taps is recomputed for each tap of whatever reads it. In JAX 0.10 an
    optimisation barrier is dropped before fusion, but a conditional on its result stays.
    """

    def fenced(*arguments: Array) -> Array:
        always = jax.lax.platform_dependent(
            cpu=lambda: jax.lax.optimization_barrier(jnp.array(True)),
            default=lambda: jnp.array(True),
        )
        return jax.lax.cond(always, _recomputed(function), _recomputed(never), *arguments)

    def never(x: Array, kernel: Array, remaining: Array) -> Array:
        # Uses every argument, so as to have the result's type inside shard_map.
        return keep(remaining > 0, x * jnp.expand_dims(kernel[0], range(x.ndim - 1)))

    return functools.wraps(function)(fenced)


@jax.custom_jvp
@on_kernel
@_fenced
def weigh_ahead(
    x: Num[Array, "*batch time features"],
    kernel: Num[Array, "taps features"],
    remaining: Int32[Array, "*batch time 1"],
) -> Num[Array, "*batch time features"]:
    """Returns ``y[t]``, the sum of ``kernel[k] * x[t + k]`` over ``k < remaining[t]``."""
    steps = jnp.arange(x.shape[-2], dtype=jnp.int32)
    taps = jnp.expand_dims(kernel, range(1, x.ndim))
    terms = [keep(remaining > k, take_steps(x, steps + k) * tap) for k, tap in enumerate(taps)]
    return functools.reduce(jnp.add, terms)


@functools.partial(weigh_ahead.defjvp, symbolic_zeros=True)
def _weigh_ahead_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, kernel, remaining), (dx, dkernel, _) = primals, tangents
    terms = []
    if not isinstance(dx, SymbolicZero):
        terms.append(_weigh_by_taps(dx, kernel, remaining))
    if not isinstance(dkernel, SymbolicZero):
        terms.append(_weigh_by_blocks(x, dkernel, remaining))
    return weigh_ahead(x, kernel, remaining), functools.reduce(jnp.add, terms)


@_fenced
def _weigh_by_taps(x: Array, kernel: Array, remaining: Array) -> Array:
    """The same sum, written so that its transpose in ``x`` is one pass of gathers."""
    steps = jnp.arange(x.shape[-2], dtype=jnp.int32)
    present, *later = jnp.expand_dims(kernel, range(1, x.ndim))
    y = keep(remaining > 0, keep(remaining > 0, x) * present)
    for k, tap in enumerate(later, start=1):
        has_reader = jnp.expand_dims(steps >= k, (*range(x.ndim - 2), -1))
        is_read = has_reader & (take_steps(remaining, steps - k) > k)
        y = _add_steps(y, steps - k, keep(is_read, keep(is_read, x) * tap))
    return y


@_fenced
def _weigh_by_blocks(x: Array, kernel: Array, remaining: Array) -> Array:
    """The same sum, written so that its transpose in ``kernel`` reduces block by block."""
    time, batch_axes = x.shape[-2], tuple(range(x.ndim - 2))
    ahead = jnp.arange(len(kernel), dtype=jnp.int32)[None]
    firsts = _BLOCK * jnp.arange(-(-time // _BLOCK), dtype=jnp.int32)[:, None]
    width = _BLOCK if is_symbolic(time) else min(_BLOCK, time)
    lanes = [firsts + j for j in range(width)]
    # The last block may run past the end, where no step has `time` more to read.
    reads = [
        take_steps(remaining, steps)
        > jnp.expand_dims(jnp.where(steps < time, ahead, time), (*batch_axes, -1))
        for steps in lanes
    ]
    # Transposed, this select ends the fusion that adds a block's products. Without it, the
    # reduction takes in those additions, and each of their operands is written to memory.
    kernel = jnp.expand_dims(kernel, (*batch_axes, -3))
    kernel = keep(functools.reduce(jnp.logical_or, reads), kernel)
    y = keep(remaining < 0, x)  # zeros; newer JAX's zeros_like loses sharding without set_mesh
    for steps, is_read in zip(lanes, reads, strict=True):
        window = keep(is_read, take_steps(x, steps + ahead))
        y = _add_steps(y, steps[:, 0], keep(is_read, window * kernel).sum(-2))
    return y


@jax.jit  # checkify fails on a scatter that lies directly under jax.checkpoint
def _add_steps(y: Array, steps: Array, updates: Array) -> Array:
    """The transpose of :func:`take_steps`, added to ``y``."""
    steps = nearest_index(steps, y.shape[-2])
    return y.at[..., steps, :].add(updates, mode="clip", wrap_negative_indices=False)
