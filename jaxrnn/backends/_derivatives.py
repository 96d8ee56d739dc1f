"""Small tools for routing derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

# A custom_jvp would not do: differentiating a scan inlines it, so second derivatives lose the rule.
_graft_p = Primitive("graft")


def graft(value: Array, source: Array) -> Array:
    """Returns ``value``, with the derivative of ``value + source``.

    ``source`` is never read, so the compiler drops whatever would have computed it.
    """
    return _graft_p.bind(value, source)


def _batch_graft(axis: Any, arguments: Sequence[Array], axes: Sequence[Any]) -> tuple[Array, Any]:
    if all(at is None for at in axes):
        return graft(*arguments), None
    pairs = zip(arguments, axes, strict=True)
    return graft(
        *(batching.bdim_at_front(v, at, axis.size, axis.explicit_mesh_axis) for v, at in pairs)
    ), 0


_graft_p.def_impl(lambda value, source: value)
_graft_p.def_abstract_eval(lambda value, source: value)
mlir.register_lowering(_graft_p, lambda context, value, source: [value])
ad.defjvp(_graft_p, lambda tangent, *_: tangent, lambda tangent, *_: tangent)
batching.fancy_primitive_batchers[_graft_p] = _batch_graft


def select(values: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    """The values whose flag is set."""
    return [value for value, flag in zip(values, chosen, strict=True) if flag]


def scatter(values: Sequence[Any], chosen: Sequence[bool], others: Sequence[Any]) -> list[Any]:
    """Undoes :func:`select`, taking the unflagged places from ``others``."""
    rest = iter(values)
    return [next(rest) if flag else other for flag, other in zip(chosen, others, strict=True)]


def restrict(
    function: Callable[..., Any], values: Sequence[Any], chosen: Sequence[bool]
) -> Callable[..., Any]:
    """Makes ``function(*values)`` a function of the flagged values alone."""
    return lambda *moving: function(*scatter(moving, chosen, values))
