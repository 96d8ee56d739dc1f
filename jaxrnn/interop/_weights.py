"""Reads named weights so that none is missing, misshapen or left over."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrnn.interop._peers import comes_from


def listing(names: Iterable[str], limit: int = 40) -> str:
    """Quotes names for an error message."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest if quoted else "none"


def flatten(tree: Mapping[Any, Any], separator: str = ".") -> dict[str, Any]:
    """Names each leaf of nested mappings by its path."""
    leaves = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            leaves |= {f"{key}{separator}{k}": v for k, v in flatten(value, separator).items()}
        else:
            leaves[str(key)] = value
    return leaves


def to_numpy(name: str, value: Any) -> np.ndarray:
    """Copies any framework's array."""
    if comes_from("torch", value) and hasattr(value, "detach"):
        return _from_tensor(name, value)
    if not hasattr(value, "__array__"):
        raise ValueError(f"{name} must be an array, got {type(value).__name__}.")
    return np.asarray(value).copy()


def as_array(name: str, value: Any) -> Array:
    """Makes a JAX array of the same floating type, sharing no memory with a mutable ``value``."""
    if not isinstance(value, jax.Array):
        value = to_numpy(name, value)
    if not jnp.issubdtype(value.dtype, jnp.floating) or value.dtype.itemsize < 2:
        raise ValueError(
            f"{name} must be float16, bfloat16, float32 or float64, got {value.dtype}. "
            "Quantised weights cannot be widened without their scales."
        )
    return jnp.asarray(value)


def differ(name: str, first: Any, second: Any) -> bool:
    """Whether two copies of one weight are known to hold different values."""
    pair = as_array(repr(name), first), as_array(repr(name), second)
    traced = any(isinstance(array, jax.core.Tracer) for array in pair)  # pyright: ignore[reportAttributeAccessIssue]
    return not traced and not np.array_equal(*pair, equal_nan=True)


def _from_tensor(name: str, tensor: Any) -> np.ndarray:
    if tensor.is_quantized or tensor.element_size() < 2:
        raise ValueError(
            f"{name} is quantised ({tensor.dtype}), and cannot be widened without its scale. "
            "Import the floating model."
        )
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device and holds no values; load them first.")
    tensor = tensor.detach().cpu().to_dense()
    if str(tensor.dtype) == "torch.bfloat16":  # which Tensor.numpy does not know
        return tensor.float().numpy().astype(jnp.bfloat16)
    return tensor.numpy().copy()


class Weights:
    """Another system's weights by name, with a record of those that have been taken.

    Args:
        values: The weights.
        owner: What they belong to, for messages.
        prefix: What their names begin with in the caller's own tree.
    """

    def __init__(self, values: Mapping[str, Any], owner: str, prefix: str = "") -> None:
        self._values, self._owner, self._prefix = values, owner, prefix
        self._taken: dict[str, Array] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def describe(self, name: str) -> str:
        """Names a weight as the caller knows it."""
        return f"{self._prefix + name!r} of {self._owner}"

    def take(self, name: str, *shape: int | str) -> Array:
        """Returns a weight of the given shape, in which a word stands for any positive size."""
        if name not in self._values:
            present = listing(self._prefix + key for key in self._values)
            raise ValueError(f"The weight {self.describe(name)} is missing; it has {present}.")
        if name not in self._taken:
            self._taken[name] = as_array(self.describe(name), self._values[name])
        value = self._taken[name]
        if len(shape) != value.ndim or not all(
            got > 0 if isinstance(want, str) else got == want
            for got, want in zip(value.shape, shape, strict=True)
        ):
            wanted = str(shape).replace("'", "")
            raise ValueError(f"{self.describe(name)} must have shape {wanted}, got {value.shape}.")
        return value

    def finish(self, hint: str = "") -> None:
        """Raises if any weight has not been taken."""
        if left := [self._prefix + name for name in self._values if name not in self._taken]:
            raise ValueError(
                f"Left-over weights of {self._owner} have no place in the imported network: "
                f"{listing(left)}.{hint}"
            )
