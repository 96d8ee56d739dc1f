"""Indexing, number types and sharding, as the sequence operations share them."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32


def sum_dtypes(*arrays: Array) -> tuple[jnp.dtype, jnp.dtype]:
    """Returns the type in which to add up ``arrays``, and the type of the result."""
    dtype = jnp.result_type(*arrays)
    if jnp.issubdtype(dtype, jnp.inexact):
        return (dtype if dtype.itemsize >= 4 else jnp.dtype("float32")), dtype
    dtype = dtype if dtype.itemsize >= 4 else jnp.dtype("int32")
    return dtype, dtype


def keep(condition: Bool[Array, "..."], x: Array) -> Array:
    """Returns ``x`` where ``condition`` holds and zero elsewhere, even in place of NaN."""
    return jnp.where(condition, x, jnp.zeros((), x.dtype))


def is_symbolic(size: Any) -> bool:
    """Whether a size is one that ``jax.export`` leaves open, which Python cannot compare."""
    return jax.export.is_symbolic_dim(size)


def at_most(size: int, bound: int) -> int:
    """The smaller of two sizes, either of which may be symbolic under ``jax.export``."""
    return jax.core.min_dim(size, bound)


def nearest_index(index: Int32[Array, "..."], size: int) -> Int32[Array, "..."]:
    """Clamps indices to an axis. ``checkify`` reports one outside it, whatever the mode."""
    return jnp.clip(index, 0, jnp.asarray(size - 1, jnp.int32))


def take_rows(values: Array, index: Int32[Array, "..."], real: Bool[Array, "..."]) -> Array:
    """Returns ``values[index]`` where ``real``, and zero, with no gradient, elsewhere."""
    rows = values.shape[0]
    if rows == 0:
        return jnp.zeros(index.shape + values.shape[1:], values.dtype)
    taken = jnp.take(unsharded(values), nearest_index(index, rows), axis=0, mode="clip")
    return keep(jnp.expand_dims(real, range(real.ndim, taken.ndim)), taken)


def take_steps(x: Array, steps: Int32[Array, "..."]) -> Array:
    """Returns ``x[..., steps, :]``, reading the nearest step for one that lies outside ``x``.

    Unlike padding and slicing, this has no branch, so a loop fused around it stays vectorised.
    """
    return jnp.take(x, nearest_index(steps, x.shape[-2]), axis=-2, mode="clip")


def sum_segments(x: Array, segment: Int32[Array, " rows"], count: int) -> Array:
    """Adds up the rows of each of ``count`` segments. Those of segment ``count`` are dropped."""
    return jax.ops.segment_sum(x, segment, count + 1)[:count]


def spec_of(x: Array) -> tuple[Any, ...]:
    """Returns the Explicit mesh axis, or None, that each axis of ``x`` is sharded over."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def with_spec(x: Array, spec: tuple[Any, ...], like: Array) -> Array:
    """Shards ``x`` by ``spec`` on the Explicit mesh of ``like``; otherwise changes nothing."""
    mesh = jax.typeof(like).sharding.mesh
    if spec == spec_of(x) or mesh.empty:
        return x
    # Outside jit, only the array itself knows the mesh's devices.
    return jax.jit(_reshard, static_argnums=2, keep_unused=True)(x, like, spec)


def _reshard(x: Array, like: Array, spec: tuple[Any, ...]) -> Array:
    return jax.sharding.reshard(x, jax.NamedSharding(jax.typeof(like).sharding.mesh, jax.P(*spec)))


def unsharded(x: Array) -> Array:
    """Gathers ``x``. Rows move between devices, which an Explicit mesh wants spelled out."""
    return with_spec(x, (None,) * x.ndim, x)
