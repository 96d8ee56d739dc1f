"""The contract between a cell and everything that runs it."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree


class Cell(abc.ABC):
    """One time step of a recurrence, written as pure functions.

    A subclass writes :meth:`init`, :meth:`initial_carry` and :meth:`step`. :func:`unroll` and
    :class:`Stack` then add padding, resets, reversal, layers, directions and checkpointing. They
    may run :meth:`step` under ``vmap``, so it must allow that.

    A cell holds no arrays. Make it a frozen dataclass: calls outside ``jit`` can then reuse their
    compiled code.

    Attributes:
        num_feature_axes: How many trailing axes of ``x`` are not batch: 3 for images, 0 for
            token ids. For a pytree ``x``, one number for all leaves or a pytree of numbers.
        uses_context: If true, :meth:`step` also receives ``context=``, the same pytree at every
            step.
        uses_key: If true, :meth:`step` also receives ``key=``: a fresh key at every step, or
            ``None`` when the caller gave none.
    """

    num_feature_axes: Any = 1
    uses_context: bool = False
    uses_key: bool = False
    _uses_index = False  # if true, `key=` is a Tick, which also holds the number of the step

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray, in_features: Any) -> PyTree:
        """Returns new parameters.

        Args:
            key: The source of all randomness.
            in_features: The input without its batch axes: a width, a shape, or a pytree of
                :class:`jax.ShapeDtypeStruct`.
        """

    @abc.abstractmethod
    def initial_carry(self, batch_shape: tuple[int, ...]) -> PyTree:
        """Returns the state before the first step. Every leaf starts with ``batch_shape``."""

    @abc.abstractmethod
    def step(self, params: PyTree, carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        """Returns ``(carry, y)`` for one input ``x``, which may have any number of batch axes."""

    def padding_input(self, x: PyTree) -> PyTree:
        """Returns what a skipped step is fed in place of ``x``.

        The result is thrown away, but a NaN in it or in its derivative would reach the
        gradients. Override this if the step is not finite at zero, the default.
        """
        return jax.tree.map(jnp.zeros_like, x)

    def project_input(self, params: PyTree, x: PyTree) -> PyTree:
        """Returns the part of :meth:`step` that does not need the carry.

        Speed does not depend on it: the compiler reads only :meth:`step`, and finds that part by
        itself. Override it together with :meth:`step_projected`, or not at all.
        """
        return x

    def step_projected(
        self, params: PyTree, carry: PyTree, projected: PyTree, **extras: Any
    ) -> tuple[PyTree, PyTree]:
        """Finishes :meth:`step` from :meth:`project_input`'s result and the step's keywords."""
        return self.step(params, carry, projected, **extras)

    def _feature_axes(self, x: PyTree) -> Any:
        """``num_feature_axes``, for a built-in cell that reads inputs of more than one form."""
        return self.num_feature_axes


def splits_input(cell: Cell) -> bool:
    """Whether ``step_projected`` may stand in for ``step``.

    It may not when a subclass has changed ``step`` alone: the inherited halves would then
    compute the parent's step.
    """
    for cls in type(cell).__mro__:
        if "step_projected" in vars(cls):
            return cls is not Cell
        if "step" in vars(cls):
            return False
    return False
