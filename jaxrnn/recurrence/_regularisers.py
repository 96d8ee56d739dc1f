"""The random parts of a :class:`Stack`."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrnn.recurrence._arguments import Settings


def check_rate(name: str, rate: Any) -> None:
    """Raises unless ``rate`` is a probability."""
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {rate!r}.")


def drop(xs: PyTree, rate: float, key: PRNGKeyArray | None, settings: Settings) -> PyTree:
    """Zeroes each value with probability ``rate``, and scales the others to keep the mean."""
    if key is None or rate == 0:
        return xs
    leaves, structure = jax.tree.flatten(xs)
    rank = len(settings.batch_shape)

    def drop_leaf(x: Array, key: PRNGKeyArray) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        # Drawn batch-major, so that a key means the same in either layout.
        shape = (*settings.batch_shape, settings.time, *x.shape[rank + 1 :])
        keep = jax.random.bernoulli(key, jnp.float32(1 - rate), shape)
        scale = 1 / (1 - rate) if rate < 1 else 0
        return jnp.where(jnp.moveaxis(keep, rank, settings.time_axis), x * scale, 0)

    return structure.unflatten(map(drop_leaf, leaves, jax.random.split(key, len(leaves))))
