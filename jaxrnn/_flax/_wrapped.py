"""Flax's own cells as :class:`jaxrnn.Cell`: what is the same for linen and NNX.

A module holds one Flax cell for each layer and direction. They make their own variables and first
carries, and the stack gets those as arguments.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from jaxrnn._flax._shell import Carry, Shell
from jaxrnn.cells import Cell
from jaxrnn.recurrence._contract import features_of
from jaxrnn.recurrence._merge import merge_directions


class Shapes(NamedTuple):
    """A pytree of shapes, in a form that can be hashed."""

    leaves: tuple[Any, ...]
    structure: Any

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        return cls(tuple(leaves), structure)

    def tree(self) -> PyTree:
        return self.structure.unflatten(self.leaves)


@dataclasses.dataclass(frozen=True)
class Wrapped(Cell):
    """A Flax cell, whose ``params`` are all of its variables.

    Attributes:
        call: The pure function ``(variables, carry, x, key) -> (carry, y)``.
        carry: One row's carry.
    """

    call: Any = None
    num_feature_axes: Any = 1
    uses_key: bool = False
    carry: Shapes = Shapes.of(())  # noqa: RUF009

    def init(self, key: PRNGKeyArray, in_features: Any) -> PyTree:
        raise TypeError("A Flax cell's variables are made by the module that holds it.")

    def initial_carry(self, batch_shape: tuple[int, ...]) -> PyTree:
        return zeros(self.carry.tree(), batch_shape)

    def step(self, params: PyTree, carry: PyTree, x: PyTree, key: Any = None) -> Any:
        return self.call(params, carry, x, key)


def zeros(features: PyTree, batch_shape: tuple[int, ...]) -> PyTree:
    """Returns a batch of zeros with the given shapes and types in each row."""
    return jax.tree.map(lambda v: jnp.zeros(batch_shape + v.shape, v.dtype), features)


def as_features(in_features: Any) -> PyTree:
    """Turns a width or a shape into the :class:`jax.ShapeDtypeStruct` that it stands for."""
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(in_features)):
        return in_features
    shape = in_features if isinstance(in_features, tuple | list) else (in_features,)
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def input_shape(features: PyTree, batch_shape: tuple[int, ...]) -> Any:
    """What a Flax cell's ``initialize_carry`` takes."""
    return jax.tree.map(lambda v: batch_shape + v.shape, features)


def is_wrapped(cell: Any, backward_cell: Any, is_flax: Callable[[Any], bool]) -> bool:
    """Whether the cells are Flax's. Both directions must be of one kind."""
    if backward_cell is not None and is_flax(backward_cell) != is_flax(cell):
        raise ValueError(
            "cell and backward_cell must both be Flax cells or both be jaxrnn cells, got "
            f"{type(cell).__name__} and {type(backward_cell).__name__}."
        )
    return is_flax(cell)


def walk_layers(shell: Shell, features: PyTree, visit: Callable[[int, PyTree], PyTree]) -> None:
    """Calls ``visit(index, features)`` for each cell, with the features that it will read.

    It returns its cell's output for a batch of one, of which only the shapes are used.
    """
    sides = len(shell.stack._cells)
    for first in range(0, len(shell.places), sides):
        outputs = [features_of(visit(first + side, features), 1) for side in range(sides)]
        if first + sides < len(shell.places):
            joined = merge_directions("concat", zeros(outputs, (1,)), 1)
            features = features_of(joined, 1)


def assemble(
    shell: Shell,
    cells: Sequence[Any],
    variables: Sequence[PyTree],
    start: Carry,
    batch_shape: tuple[int, ...],
) -> tuple[Shell, dict[str, Any]]:
    """Returns the shell that runs ``cells``, one for each direction, and its stack's tree."""
    cells = [
        dataclasses.replace(cell, carry=Shapes.of(features_of(carry, len(batch_shape))))
        for cell, carry in zip(cells, start, strict=False)
    ]
    params: dict[str, Any] = {}
    for (layer, side), tree in zip(shell.places, variables, strict=True):
        params.setdefault(layer, {})[side] = tree
    return shell.with_cells(cells[0], cells[-1]), params
