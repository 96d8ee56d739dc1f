"""Random masks, and zoneout as a cell around any other."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrnn.cells import Cell, LinearCell
from jaxrnn.cells._base import splits_input
from jaxrnn.cells._dense import DenseCell


def is_inexact(leaf: Any) -> bool:
    """Whether a leaf is real or complex. Regularisers leave counters, flags and ids alone."""
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def draw_masks(key: PRNGKeyArray, rate: float, like: PyTree, lead: tuple[int, ...] = ()) -> PyTree:
    """Returns flags shaped ``(*lead, *leaf.shape)`` for each leaf, each set with ``rate``."""
    leaves, structure = jax.tree.flatten(like)
    return structure.unflatten(
        jax.random.bernoulli(own, jnp.float32(rate), (*lead, *leaf.shape))
        for leaf, own in zip(leaves, jax.random.split(key, len(leaves)), strict=True)
    )


@dataclasses.dataclass(frozen=True)
class Zoneout(Cell):
    r"""Zoneout (Krueger et al., 2017): :math:`h' = d h + (1 - d) \tilde h`.

    :math:`\tilde h` is the inner cell's new state, and each unit of :math:`d` is 1 with
    probability ``rate``, independently for every step, row and leaf. An output that is the state
    is the state after zoneout, as in the paper.
    """

    cell: Cell
    rate: float

    uses_key = True

    def __post_init__(self) -> None:
        for name in ("num_feature_axes", "uses_context"):
            object.__setattr__(self, name, getattr(self.cell, name))

    def init(self, key: PRNGKeyArray, in_features: Any) -> PyTree:
        return self.cell.init(key, in_features)

    def initial_carry(self, batch_shape: tuple[int, ...]) -> PyTree:
        return self.cell.initial_carry(batch_shape)

    def padding_input(self, x: PyTree) -> PyTree:
        return self.cell.padding_input(x)

    def step(self, params: PyTree, carry: PyTree, x: PyTree, **extras: Any) -> tuple[Any, Any]:
        return self.step_projected(params, carry, self.project_input(params, x), **extras)

    def project_input(self, params: PyTree, x: PyTree) -> PyTree:
        return self.cell.project_input(params, x) if splits_input(self.cell) else x

    def step_projected(
        self, params: PyTree, carry: PyTree, projected: PyTree, **extras: Any
    ) -> tuple[PyTree, PyTree]:
        cell, key, splits = self.cell, extras.pop("key"), splits_input(self.cell)
        if cell.uses_key:
            extras["key"] = key  # the one that it would get without zoneout
        new, y = (cell.step_projected if splits else cell.step)(params, carry, projected, **extras)
        key = jax.random.fold_in(key, 0x20E0)  # far from what the cell's own splits give

        if splits and isinstance(cell, LinearCell):
            h = self._mix(key, cell._to_state(carry), cell._to_state(new))
            return cell._to_carry(h), cell.readout(params, h, projected.x, **extras)
        proposed = jax.tree.leaves(new)
        mixed = self._mix(key, jax.tree.leaves(carry), proposed)
        if splits and isinstance(cell, DenseCell):  # its output is h, perhaps in a narrower type
            y = mixed[-1].astype(y.dtype)
        else:
            replaced = {id(before): after for before, after in zip(proposed, mixed, strict=True)}
            y = jax.tree.map(lambda v: jnp.asarray(replaced.get(id(v), v), jnp.result_type(v)), y)
        return jax.tree.structure(new).unflatten(mixed), y

    def _mix(self, key: PRNGKeyArray, old: PyTree, new: PyTree) -> PyTree:
        def mix(mask: Array, old: Array, new: Array) -> Array:
            if not is_inexact(old):
                return new
            # On an Explicit mesh, a selection needs its flags sharded as its values are.
            return jnp.where(mask | jnp.zeros_like(old, bool), old, new)

        return jax.tree.map(mix, draw_masks(key, self.rate, old), old, new)
