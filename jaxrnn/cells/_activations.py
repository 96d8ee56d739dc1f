"""Activations, and the names by which exporters and ``pickle`` know those of JAX."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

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


class JaxFunction(NamedTuple):
    """Names one of JAX's public functions. Most cannot be pickled, or come back as others."""

    module: str
    name: str

    def find(self) -> Any:
        return getattr(importlib.import_module(self.module), self.name)


def by_name(value: Any) -> Any:
    """Returns the name of ``value`` if it is one of JAX's public functions, or else ``value``."""
    for module in (jax.nn, jnp, jax.lax) if callable(value) else ():
        for name, member in vars(module).items():
            if member is value:
                return JaxFunction(module.__name__, name)
    return value


def activate(activation: Activation, x: Array, clip: float | None) -> Array:
    """Applies ``activation`` to ``x`` bounded by ``clip``."""
    return activation(x if clip is None else jnp.clip(x, -float(clip), float(clip)))
