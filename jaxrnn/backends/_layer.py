"""What every backend is given, and what it returns."""

import abc
import dataclasses
from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Int32, PRNGKeyArray, PyTree

from jaxrnn.cells import Cell


@dataclasses.dataclass(frozen=True)
class Layer:
    """The static half of a call: one cell, run in one or two directions over the same input."""

    cell: Cell
    reverse: tuple[bool, ...]  # one per direction
    batch_rank: int
    time_major: bool = False
    every_carry: bool = False

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else self.batch_rank


class Direction(NamedTuple):
    """The arrays of one direction. Both carries have the batch axes and their final type."""

    params: PyTree
    initial: PyTree
    # A real step whose flag is set starts from `reset_carry`, whichever way time runs.
    resets: Bool[Array, "*steps"] | None = None
    reset_carry: PyTree = None
    keys: PRNGKeyArray | None = None  # (time,)


class Operands(NamedTuple):
    """The arrays of a call, already checked. ``*steps`` are the batch and time axes of ``xs``."""

    xs: PyTree
    directions: tuple[Direction, ...]
    lengths: Int32[Array, "*batch"] | None = None
    mask: Bool[Array, "*steps"] | None = None
    context: PyTree = None


class Outcome(NamedTuple):
    """The result of one direction. ``ys`` and ``carries`` are zero at skipped steps."""

    carry: PyTree
    ys: PyTree
    carries: PyTree = None  # the carry after each step, with `every_carry`


def count_steps(layer: Layer, operands: Operands) -> int:
    """The length of the time axis."""
    return jax.tree.leaves(operands.xs)[0].shape[layer.time_axis]


class Backend(abc.ABC):
    """One way to run a layer. Subclasses are frozen dataclasses, since ``jit`` keys on them."""

    def declines(self, layer: Layer, operands: Operands) -> str | None:
        """Why this backend cannot take the call, or ``None`` if it can."""
        return None

    @abc.abstractmethod
    def run(self, layer: Layer, operands: Operands) -> tuple[Outcome, ...]:
        """Runs each direction."""
