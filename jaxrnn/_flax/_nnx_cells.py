"""Runs an NNX cell as a pure function of its state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx
from jaxtyping import PyTree

from jaxrnn._flax._shell import Shell
from jaxrnn._flax._wrapped import input_shape, walk_layers, zeros
from jaxrnn.recurrence._contract import as_in_features


def is_flax(cell: Any) -> bool:
    """Whether this is an NNX cell, or a function that makes one."""
    if isinstance(cell, type) and not issubclass(cell, nnx.RNNCellBase):
        return False
    return callable(cell) and not hasattr(cell, "initial_carry") and not hasattr(cell, "apply")


def draws(cell: Any) -> bool:
    """Whether the cell holds a stream of keys."""
    return bool(jax.tree.leaves(nnx.state(cell, nnx.RngKey)))


def first_carry(cell: Any, features: PyTree, batch_shape: tuple[int, ...]) -> PyTree:
    """Returns the carry that ``flax.nnx.RNN`` first starts the cell from."""
    return cell.initialize_carry(input_shape(features, batch_shape), nnx.RngStream(0, tag="carry"))


class Parts(NamedTuple):
    """A cell as a pytree. It includes the graph, which differs between layers."""

    graph: Any
    keys: Any
    counts: Any
    rest: Any

    def __repr__(self) -> str:  # for error messages, which the graph would fill
        return str(nnx.to_pure_dict(self.rest))


def split(cell: Any) -> Parts:
    """Returns what :func:`call` takes."""
    return Parts(*nnx.split(cell, nnx.RngKey, nnx.RngCount, ...))


def call(variables: Parts, carry: PyTree, x: PyTree, key: Any) -> Any:
    """Steps a cell. Its own streams restart from ``key``; without one its dropout is off."""
    graph, keys, counts, rest = variables
    streams, structure = jax.tree.flatten(keys)
    if key is not None:
        keys = structure.unflatten(jax.random.fold_in(key, i) for i in range(len(streams)))
    cell = nnx.merge(graph, keys, counts, rest, copy=True)
    if key is None and streams:
        cell.set_attributes(deterministic=True, raise_if_not_found=False)
    result = cell(carry, x)
    if [*map(id, jax.tree.leaves(split(cell).rest))] != [*map(id, jax.tree.leaves(rest))]:
        raise ValueError(
            f"{type(cell).__name__} changes its own variables in a step, and the change would be "
            "lost. Keep that state in the carry, or call eval() if it is a BatchNorm's."
        )
    return result


def make_cells(
    shell: Shell, cell: Any, backward_cell: Any, features: PyTree, rngs: nnx.Rngs
) -> list[Any]:
    """Returns a cell for each layer and direction."""
    given = [cell] if backward_cell is None else [cell, backward_cell]
    count = len(shell.places)
    if count > len(given) and any(isinstance(one, nnx.Module) for one in given):
        raise ValueError(
            f"num_layers={shell.stack.num_layers} and bidirectional={shell.stack.bidirectional} "
            f"need {count} NNX cells, each with its own weights, got {len(given)}. Pass a function "
            "(in_features, rngs=) -> cell, such as functools.partial(flax.nnx.GRUCell, "
            "hidden_features=8), or for one layer a backward_cell."
        )
    cells = []

    def visit(index: int, features: PyTree) -> PyTree:
        made: Callable[..., Any] = given[index % len(given)]
        if not isinstance(made, nnx.Module):
            made = made(as_in_features(features), rngs=rngs)
        if not isinstance(made, nnx.RNNCellBase):
            raise ValueError(
                "cell must be a jaxrnn.Cell, a flax.nnx.RNNCellBase or a function that returns "
                f"the latter, got {type(made).__name__}."
            )
        cells.append(made)
        if index >= count - len(shell.stack._cells):
            return ()  # nothing reads the top layer
        carry, x = first_carry(made, features, (1,)), zeros(features, (1,))
        return nnx.eval_shape(lambda cell: cell(carry, x)[1], made)

    walk_layers(shell, features, visit)
    return cells
