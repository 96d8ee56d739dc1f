"""Keeps bfloat16 out of the arrays that a scan stacks on a CPU.

XLA has no bfloat16 operations there. To write one step into such a stack it converts the whole
stack to float32 and back, so the loop would take quadratic time.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import subjaxprs
from jaxtyping import PyTree

from jaxrnn.backends.xla._saving import saves_all_but_bfloat16
from jaxrnn.compiler._body import Body
from jaxrnn.compiler._step import Step


def scan_for(body: Body | Step) -> Callable[..., Any]:
    """``lax.scan``, or its equal that takes linear time over this step."""
    if jax.default_backend() != "cpu":
        return jax.lax.scan
    if isinstance(body, Step):
        is_narrow = any(_is_bfloat16(value.aval) for value in body.values)
    else:
        is_narrow = _holds_bfloat16(body.jaxpr.jaxpr)
    return _scan_widened if is_narrow else jax.lax.scan


def _scan_widened(step: Callable[..., Any], carry: PyTree, xs: PyTree, **options: Any) -> Any:
    """``lax.scan``, whose outputs, inputs' cotangents and saved values are stacked in float32."""
    outputs: list[Any] = []

    def wide_step(carry: PyTree, now: PyTree) -> tuple[PyTree, PyTree]:
        carry, ys = step(carry, _narrow(now, xs))
        outputs[:] = [jax.tree.map(jax.typeof, ys)]
        return carry, _widen(ys)

    saving = jax.checkpoint(wide_step, prevent_cse=False, policy=saves_all_but_bfloat16)
    carry, ys = jax.lax.scan(saving, carry, _widen(xs), **options)
    return carry, _narrow(ys, outputs[0])


def _is_bfloat16(value: Any) -> bool:
    return getattr(value, "dtype", None) == jnp.bfloat16


def _holds_bfloat16(jaxpr: Any) -> bool:
    variables = [*jaxpr.invars, *(v for equation in jaxpr.eqns for v in equation.outvars)]
    own = any(_is_bfloat16(variable.aval) for variable in variables)
    return own or any(map(_holds_bfloat16, subjaxprs(jaxpr)))


def _widen(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda v: v.astype(jnp.float32) if _is_bfloat16(v) else v, tree)


def _narrow(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda v, w: v.astype(w.dtype) if _is_bfloat16(w) else v, tree, like)
