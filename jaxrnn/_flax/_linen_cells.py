"""Runs a bound linen cell as a pure function of its variables."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
from flax import serialization, traverse_util
from flax.core import unfreeze
from jaxtyping import PyTree

from jaxrnn._flax._wrapped import input_shape, zeros


class Directions(nn.Module):
    """Names the copies of a cell in one layer."""

    forward: Any = None
    backward: Any = None


@dataclasses.dataclass(frozen=True)
class Apply:
    """An unbound cell's step. Equal cells give equal functions, which reuse compiled code."""

    cell: nn.Module

    def __call__(self, variables: PyTree, carry: PyTree, x: PyTree, key: Any) -> Any:
        return self.cell.apply(variables, carry, x, rngs={} if key is None else {"dropout": key})


def first_carry(cell: Any, features: PyTree, batch_shape: tuple[int, ...]) -> PyTree:
    """Returns the carry that ``flax.linen.RNN`` starts the cell from."""
    return cell.initialize_carry(jax.random.key(0), input_shape(features, batch_shape))


def create_variables(cell: Any, features: PyTree) -> PyTree:
    """Steps a bound cell once, on one row, and returns its output."""
    return cell(first_carry(cell, features, (1,)), zeros(features, (1,)))[1]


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
