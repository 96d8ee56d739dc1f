"""Activations, and how a kernel recognises the ones that it implements."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

Activation = Callable[[Array], Array]

sigmoid: Activation = jax.nn.sigmoid
tanh: Activation = jnp.tanh

_SPELLINGS = {
    "sigmoid": (jax.nn.sigmoid, jax.lax.logistic),
    "tanh": (jnp.tanh, jax.nn.tanh, jax.lax.tanh),
    "relu": (jax.nn.relu,),
}


def standard_name(activation: Activation) -> str | None:
    """Names JAX's own sigmoid, tanh and relu. Flax re-exports the same objects."""
    return next((name for name, forms in _SPELLINGS.items() if activation in forms), None)


def activate(activation: Activation, x: Array, clip: float | None) -> Array:
    """Applies ``activation`` to ``x`` bounded by ``clip``."""
    return activation(x if clip is None else jnp.clip(x, -float(clip), float(clip)))
