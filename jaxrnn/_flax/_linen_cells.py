"""Runs a bound linen cell as a pure function of its variables."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import serialization, traverse_util
from flax.core import unfreeze
from flax.core.scope import in_filter
from jaxtyping import PyTree

from jaxrnn._flax._wrapped import context_keywords, input_shape, zeros
from jaxrnn.recurrence._noise import Tick


class Directions(nn.Module):
    """Names the copies of a cell in one layer."""

    forward: Any = None
    backward: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Streams:
    """Which of the streams in ``rngs`` give a Flax cell a new key at every step.

    Args:
        split_rngs: For a Flax cell, a dict from the name of a random stream to ``True`` for a new
            key at every step, or to ``False`` for one key through time. A stream that is not
            named gets a new key at every step, except for ``"params"``.
    """

    split_rngs: Mapping[Any, bool] | None = None

    def __post_init__(self) -> None:
        given = {} if self.split_rngs is None else self.split_rngs
        if not isinstance(given, Mapping) or not all(isinstance(v, bool) for v in given.values()):
            raise ValueError(
                "split_rngs must map the names of streams to True or False, such as "
                f"{{'dropout': False}}, got {given!r}."
            )

    def draw(self, cell: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns a bound cell's keys: those to split over time, and those to hold."""
        choices, split, held = self.split_rngs or {}, {}, {}
        names = set(cell.scope.rngs)
        if "params" in names:  # linen draws from it for any stream that is missing
            names |= {name for name in choices if isinstance(name, str)}
        for name in sorted(names):
            chosen = [value for names, value in choices.items() if in_filter(names, name)]
            if chosen or name != "dropout":  # otherwise the stack's key serves, in training only
                splits = chosen[0] if chosen else name != "params"
                (split if splits else held)[name] = cell.make_rng(name)
        return split, held


@dataclasses.dataclass(frozen=True)
class Apply:
    """An unbound cell's step. Equal cells give equal functions, which reuse compiled code."""

    cell: nn.Module

    def __call__(self, params: PyTree, carry: PyTree, x: PyTree, tick: Tick, **extras: Any) -> Any:
        variables, (split, held) = params
        rngs = {} if tick.key is None else {"dropout": tick.key}
        rngs |= held | {name: jax.random.fold_in(key, tick.step) for name, key in split.items()}
        return self.cell.apply(variables, carry, x, rngs=rngs, **extras)


def first_carry(cell: Any, features: PyTree, batch_shape: tuple[int, ...]) -> PyTree:
    """Returns the carry that ``flax.linen.RNN`` starts the cell from."""
    return cell.initialize_carry(jax.random.key(0), input_shape(features, batch_shape))


def create_variables(
    cell: Any, features: PyTree, batch_shape: tuple[int, ...], context: PyTree
) -> PyTree:
    """Steps a bound cell once, and returns its output."""
    carry, x = first_carry(cell, features, batch_shape), zeros(features, batch_shape)
    return cell(carry, x, **context_keywords(cell, context))[1]


def variables_of(module: nn.Module) -> dict[str, Any]:
    """Returns the variables that the unbound form of ``module`` needs.

    A module made in a compact method and passed as a field belongs to that method's module, so
    its variables are elsewhere in the tree. Unbound, it is named after the field.
    """
    variables = dict(unfreeze(module.variables))  # pyright: ignore[reportArgumentType]
    names = [f.name for f in dataclasses.fields(module) if f.init and f.name != "parent"]
    fields = serialization.to_state_dict({name: getattr(module, name) for name in names})
    for name, child in traverse_util.flatten_dict(fields, sep="_").items():
        if isinstance(child, nn.Module):
            for collection, tree in variables_of(child).items():
                variables[collection] = {**variables.get(collection, {}), name: tree}
    return variables
