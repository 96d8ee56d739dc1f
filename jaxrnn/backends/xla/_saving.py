"""Policies that say which of a checkpointed step's values the backward pass finds saved."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

# These can give a complex result for real operands, though no parameter names its type.
_MAKE_COMPLEX = ("complex", "fft", "eig", "schur")


def saves_products(primitive: Any, *operands: Any, **params: Any) -> bool:
    is_product = jax.checkpoint_policies.dots_saveable(primitive, *operands, **params)
    return is_product and not _may_be_complex(primitive, operands, params)


def saves_all_but_bfloat16(primitive: Any, *operands: Any, **params: Any) -> bool:
    dtypes = _named_dtypes(params) or _dtypes(operands)
    is_narrow = any(dtype == jnp.bfloat16 for dtype in dtypes)
    return not is_narrow and not _may_be_complex(primitive, operands, params)


def _may_be_complex(primitive: Any, operands: Any, params: dict[str, Any]) -> bool:
    """JAX 0.10 fails when told to save a complex value, so such a value is computed again."""
    results = [v.aval for jaxpr in jaxprs_in_params(params) for v in jaxpr.outvars]
    dtypes = _named_dtypes(params) + _dtypes([*operands, *results])
    is_complex = any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes)
    return is_complex or primitive.name in _MAKE_COMPLEX


def _named_dtypes(params: dict[str, Any]) -> list[Any]:
    """The result's type, if a parameter gives it."""
    names = ("new_dtype", "preferred_element_type", "dtype")
    return [params[name] for name in names if params.get(name) is not None]


def _dtypes(avals: Any) -> list[Any]:
    return [aval.dtype for aval in avals if hasattr(aval, "dtype")]
