"""Cells that are linear in their carry, and so can run parallel in time."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxrnn.cells._base import Cell
from jaxrnn.cells._carry import fit_carry, show_shapes
from jaxrnn.cells._precision import carry_dtype
from jaxrnn.cells._stored import Params, StoredCell


class Coefficients(NamedTuple):
    """All that a linear step takes from its input. ``a`` and ``b`` are shaped like the state."""

    a: PyTree
    b: PyTree
    x: PyTree


class LinearCell(Cell):
    r"""A cell of the form :math:`h' = a(x) \odot h + b(x)`, with the output :math:`y(h', x)`.

    Two such steps make one of the same form, so ``implementation="parallel"`` runs T of them in
    about 2 log T rounds. A subclass writes :meth:`~Cell.init`, :meth:`~Cell.initial_carry` and
    :meth:`coefficients`, and :meth:`readout` unless the output is :math:`h'`. Both may be called
    with time as one more batch axis. The carry is a real or complex array, or a pytree of them.
    """

    @abc.abstractmethod
    def coefficients(self, params: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        """Returns ``(a, b)``. ``b`` is shaped like the carry, and ``a`` broadcasts to it."""

    def readout(self, params: PyTree, h: PyTree, x: PyTree) -> PyTree:
        """Returns the output for the new state ``h``, by default ``h`` itself.

        A cell that asks for ``context=`` or ``key=`` receives them here, and runs sequentially.
        """
        return h

    def step(self, params: PyTree, carry: PyTree, x: PyTree, **extras: Any) -> tuple[Any, Any]:
        """Returns ``(carry, y)`` after one step."""
        return self.step_projected(params, carry, self.project_input(params, x), **extras)

    def project_input(self, params: PyTree, x: PyTree) -> Coefficients:
        a, b = self.coefficients(params, x)

        def spread(a: Array, b: Array) -> Array:
            # Added to zeros like b, so that it also takes b's sharding.
            return jnp.broadcast_to(a, jnp.shape(b)) + jnp.zeros_like(b, jnp.result_type(a))

        try:
            return Coefficients(jax.tree.map(spread, a, b), b, x)
        except ValueError as error:
            raise ValueError(
                f"{type(self).__name__}.coefficients must return an a that broadcasts to b, got "
                f"{show_shapes(a)} and {show_shapes(b)}."
            ) from error

    def step_projected(
        self, params: PyTree, carry: PyTree, projected: Coefficients, **extras: Any
    ) -> tuple[PyTree, PyTree]:
        a, b, x = projected
        h = self._to_state(carry)
        if show_shapes(b) != show_shapes(h):
            raise ValueError(
                f"{type(self).__name__}.coefficients must return a b shaped like the carry, "
                f"{show_shapes(h)}, got {show_shapes(b)}."
            )
        h = affine(a, h, b)
        return self._to_carry(h), self.readout(params, h, x, **extras)

    def _to_state(self, carry: PyTree) -> PyTree:
        """The :math:`h` that a carry stands for, where the two are stored differently."""
        return carry

    def _to_carry(self, h: PyTree) -> PyTree:
        """Undoes :meth:`_to_state`."""
        return h


def affine(a: PyTree, h: PyTree, b: PyTree) -> PyTree:
    """``a * h + b`` on every leaf."""
    return jax.tree.map(lambda a, h, b: a * h + b, a, h, b)


@dataclasses.dataclass(frozen=True)
class StoredLinearCell(StoredCell, LinearCell):
    """A built-in linear cell, whose step checks its arguments."""

    def step(
        self, params: Params, carry: Any, x: Float[Array, "*batch in"], **extras: Any
    ) -> tuple[Any, Array]:
        """Returns ``(carry, y)`` after one step."""
        x = jnp.asarray(x)
        self.check_input(params, x)
        carry = fit_carry("carry", carry, self, x.shape[:-1], carry_dtype(params, x))
        return super().step(params, carry, x, **extras)

    # Named beside `step`, which tells the schedules that the two still agree.
    step_projected = LinearCell.step_projected
