"""Small tools for routing derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import Array


@jax.custom_jvp
def graft(value: Array, source: Array) -> Array:
    """Returns ``value``, with the derivative of ``value + source``.

    ``source`` is never read, so the compiler drops whatever would have computed it.
    """
    return value


@graft.defjvp
def _graft_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return graft(*primals), tangents[0] + tangents[1]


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
