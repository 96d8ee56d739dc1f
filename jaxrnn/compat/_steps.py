"""Chainer's lists of shrinking steps, to and from a padded time-major array.

The lengths follow from the shapes, so every index is a constant, and a traced list of any length
costs one concatenation or split and one gather.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxrnn.compat._arguments import matrix
from jaxrnn.sequence._arrays import take_rows


def read_steps(xs: Any) -> list[Array]:
    """Returns the checked steps."""
    if not isinstance(xs, Sequence) and getattr(xs, "ndim", None) != 3:
        got = f"shape {xs.shape}" if hasattr(xs, "shape") else type(xs).__name__
        raise ValueError(f"xs must be a list of (rows, features) steps, got {got}.")
    steps = [matrix(f"xs[{t}]", x, "(rows, features)") for t, x in enumerate(xs)]
    for t in range(1, len(steps)):
        (rows, width), (before, expected) = steps[t].shape, steps[t - 1].shape
        if width != expected:
            raise ValueError(f"xs[{t}] must have {expected} features, as xs[0] has, got {width}.")
        if rows > before:
            raise ValueError(
                f"The steps of xs must not grow: xs[{t - 1}] has {before} rows, but xs[{t}] has "
                f"{rows}. Sort the sequences longest first."
            )
    return steps


def real_steps(sizes: Sequence[int]) -> Bool[np.ndarray, "time batch"]:
    """Marks the first ``sizes[t]`` rows of each step."""
    return np.arange(sizes[0])[None] < np.array(sizes, int)[:, None]


@jax.jit
def pad_steps(steps: list[Array]) -> Float[Array, "time batch features"]:
    """Fills each step with zeros up to the first one's rows."""
    real = real_steps([len(x) for x in steps])
    index = np.cumsum(real, dtype=np.int32).reshape(real.shape) - 1
    return take_rows(jnp.concatenate(steps), jnp.asarray(index), jnp.asarray(real))


def unpad_steps(padded: Float[Array, "time batch features"], sizes: tuple[int, ...]) -> list[Array]:
    """Undoes :func:`pad_steps`."""
    if isinstance(padded, jax.core.Tracer):
        return _split_steps(padded, sizes)
    # XLA compiles each result of a split separately. Steps of one size can share their code.
    return [_take_step(padded, t, rows) for t, rows in enumerate(sizes)]


@functools.partial(jax.jit, static_argnums=1)
def _split_steps(padded: Array, sizes: tuple[int, ...]) -> list[Array]:
    return list(jax.lax.split(padded[np.nonzero(real_steps(sizes))], sizes))


@functools.partial(jax.jit, static_argnums=2)
def _take_step(padded: Array, t: int, rows: int) -> Array:
    return padded[t, :rows]
