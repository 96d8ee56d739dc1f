"""Runs an NNX cell as a pure function of its state."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from jaxrnn._flax._nnx_import import nnx
from jaxrnn._flax._nnx_streams import streams_of
from jaxrnn._flax._shell import Shell
from jaxrnn._flax._wrapped import context_keywords, input_shape, walk_layers, zeros
from jaxrnn.recurrence._contract import as_in_features
from jaxrnn.recurrence._noise import Tick


def is_flax(cell: Any) -> bool:
    """Whether this is an NNX cell, or a function that makes one."""
    if isinstance(cell, type) and not issubclass(cell, nnx.RNNCellBase):
        return False
    return callable(cell) and not hasattr(cell, "initial_carry") and not hasattr(cell, "apply")


def first_carry(cell: Any, features: PyTree, batch_shape: tuple[int, ...]) -> PyTree:
    """Returns the carry that ``flax.nnx.RNN`` first starts the cell from."""
    return cell.initialize_carry(input_shape(features, batch_shape), nnx.RngStream(0, tag="carry"))


class Parts(NamedTuple):
    """A cell as a pytree. It includes the graph, which differs between layers.

    ``split`` and ``held`` are this call's keys, by the position of their stream in the cell.
    """

    graph: Any
    streams: Any
    rest: Any
    split: dict[int, Any]
    held: dict[int, Any]

    def __repr__(self) -> str:  # for error messages, which the graph would fill
        return str(nnx.to_pure_dict(self.rest))


def split(cell: Any) -> Parts:
    """Returns what :class:`Call` takes, with no keys yet."""
    graph, streams, rest = nnx.split(cell, nnx.RngState, ...)
    return Parts(graph, streams, rest, {}, {})


def _merge(parts: Parts, deterministic: bool) -> Any:
    cell = nnx.merge(parts.graph, parts.streams, parts.rest, copy=True)
    if deterministic:
        cell.set_attributes(deterministic=True, raise_if_not_found=False)
    return cell


@dataclasses.dataclass(frozen=True)
class Call:
    """Steps a cell. A stream that the call gave no key of its own restarts from the stack's."""

    deterministic: bool

    def __call__(self, parts: Parts, carry: PyTree, x: PyTree, tick: Tick, **extras: Any) -> Any:
        cell = _merge(parts, self.deterministic)
        for index, (_, stream) in enumerate(streams_of(cell)):
            if index in parts.held:
                stream.key.set_value(parts.held[index])
            elif index in parts.split:
                stream.key.set_value(jax.random.fold_in(parts.split[index], tick.step))
            elif tick.key is not None:
                stream.key.set_value(jax.random.fold_in(tick.key, index))
        result = cell(carry, x, **extras)
        if _identities(split(cell).rest) != _identities(parts.rest):
            raise ValueError(
                f"{type(cell).__name__} changes its own variables in a step, and the change would "
                "be lost. Keep that state in the carry, or call eval() if it is a BatchNorm's."
            )
        return result


def _identities(tree: PyTree) -> list[int]:
    return list(map(id, jax.tree.leaves(tree)))


def try_step(
    cell: Any, features: PyTree, batch_shape: tuple[int, ...], context: PyTree
) -> tuple[PyTree, set[int]]:
    """Traces one step in evaluation. Returns its output's shapes, and the streams it drew from."""
    drawn = set()

    def step(parts: Parts, context: PyTree) -> PyTree:
        cell = _merge(parts, deterministic=True)
        carry, x = first_carry(cell, features, batch_shape), zeros(features, batch_shape)
        counts = [(stream, stream.count.get_value()) for _, stream in streams_of(cell)]
        y = cell(carry, x, **context_keywords(cell, context))[1]
        drawn.update(i for i, (s, count) in enumerate(counts) if s.count.get_value() is not count)
        return y

    return jax.eval_shape(step, split(cell), context), drawn


def sampled_streams(
    shell: Shell, cells: Sequence[Any], features: PyTree, batch: tuple[int, ...], context: PyTree
) -> list[set[int]]:
    """For each cell, the positions of the streams that it draws from even in evaluation.

    Only these are advanced then. Advancing the others would be an error wherever the module
    cannot be changed, as when a jitted function closes over it.
    """
    sampled: list[set[int]] = [set() for _ in cells]

    def visit(index: int, features: PyTree) -> PyTree:
        y, sampled[index] = try_step(cells[index], features, batch, context)
        return y

    if any(map(streams_of, cells)):
        walk_layers(shell, features, batch, visit)
    return sampled


def make_cells(
    shell: Shell, dealt: Sequence[tuple[Any, bool]], features: PyTree, rngs: Any, context: PyTree
) -> list[Any]:
    """Returns a cell for each layer and direction. ``context`` is that of a single row."""
    if any(is_repeat and isinstance(cell, nnx.Module) for cell, is_repeat in dealt):
        raise ValueError(
            f"num_layers={shell.stack.num_layers} and bidirectional={shell.stack.bidirectional} "
            f"need {len(dealt)} NNX cells, each with its own weights, got "
            f"{sum(not is_repeat for _, is_repeat in dealt)}. Pass a function "
            "(in_features, rngs=) -> cell, such as functools.partial(flax.nnx.GRUCell, "
            "hidden_features=8), or pass every cell, in cell and backward_cell."
        )
    cells, rows = [], (1,) if context is None else ()

    def visit(index: int, features: PyTree) -> PyTree:
        made: Callable[..., Any] = dealt[index][0]
        if not isinstance(made, nnx.Module):
            made = made(as_in_features(features), rngs=rngs)
        if not isinstance(made, nnx.RNNCellBase):
            raise ValueError(
                "cell must be a jaxrnn.Cell, a flax.nnx.RNNCellBase or a function that returns "
                f"the latter, got {type(made).__name__}."
            )
        cells.append(made)
        # Only a function needs to know what the layers below it give.
        above = dealt[(index // shell.directions + 1) * shell.directions :]
        if all(isinstance(cell, nnx.Module) for cell, _ in above):
            return ()
        return try_step(made, features, rows, context)[0]

    walk_layers(shell, features, rows, visit)
    return cells
