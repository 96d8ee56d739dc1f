"""Imports Flax's NNX, which works with fewer releases of JAX than the rest of Flax does."""

from importlib import metadata

try:
    from flax import nnx
except (ImportError, AttributeError, TypeError) as error:
    raise ImportError(
        f"jaxrnn.nnx needs flax.nnx, which cannot be imported from Flax {metadata.version('flax')} "
        f"on JAX {metadata.version('jax')} ({error!r}). Flax 0.12.8 fits JAX 0.10.2, and Flax "
        "0.12.12 fits JAX 0.12.1: install one of those pairs, or a Flax that was released after "
        "your JAX. jaxrnn.linen and the functional API do not need NNX."
    ) from error

__all__ = ["nnx"]
