"""Reads the arrays that another system's call is given."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

Shape = tuple[int, ...]


def floats(name: str, value: Any) -> Array:
    """Returns ``value`` as a floating array. Integers become float32, which widens nothing."""
    try:
        array = value if isinstance(value, jax.Array) else jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array, got {type(value).__name__}.") from error
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise ValueError(f"{name} must be real, got {array.dtype}.")
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(np.float32)


def shaped(name: str, value: Any, shape: Shape, meaning: str, *others: Shape) -> Array:
    """Returns a floating array of ``shape``, which may also come in one of the ``others``."""
    array = floats(name, value)
    if array.shape not in (shape, *others):
        raise ValueError(f"{name} must have shape {shape}, {meaning}, got {array.shape}.")
    return array.reshape(shape)


def shaped_or_zeros(name: str, value: Any, shape: Shape, meaning: str, *others: Shape) -> Array:
    """As :func:`shaped`, with ``None`` for zeros."""
    if value is None:
        return jnp.zeros(shape, np.float32)
    return shaped(name, value, shape, meaning, *others)


def matrix(name: str, value: Any, layout: str) -> Array:
    """Returns a floating array of two axes, which ``layout`` names."""
    array = floats(name, value)
    if array.ndim != 2:
        raise ValueError(f"{name} must be a matrix {layout}, got shape {array.shape}.")
    return array


def block_width(name: str, gates: Array, blocks: int, axis: int = -1) -> int:
    """Returns the width of each of the gate blocks that lie along ``axis``."""
    width = gates.shape[axis] if -gates.ndim <= axis < gates.ndim else 0
    if width == 0 or width % blocks:
        raise ValueError(
            f"{name} must hold {blocks} gates of equal width along axis {axis}, "
            f"got shape {gates.shape}."
        )
    return width // blocks


def lookup(name: str, value: Any, choices: dict[str, Any]) -> Any:
    """Returns what the string ``value`` stands for."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}.")
    return choices[value]
