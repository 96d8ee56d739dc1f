"""Zoneout, as a cell around any other."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrnn.cells import Cell, LinearCell
from jaxrnn.cells._base import splits_input
from jaxrnn.cells._carry import show_shapes
from jaxrnn.cells._dense import DenseCell
from jaxrnn.recurrence._noise import Tick, Wrapper, draw_masks, is_inexact, select

Rates = tuple[float, ...]  # one for each leaf of a cell's carry


def zoneout_rates(zoneout: PyTree, cells: Sequence[Cell]) -> list[Rates]:
    """Reads a stack's ``zoneout``, and returns the rates of each of its cells."""
    carries = jax.eval_shape(lambda: tuple(cell.initial_carry(()) for cell in cells))
    if jax.tree_util.all_leaves([zoneout]):
        return [(float(zoneout),) * len(jax.tree.leaves(carry)) for carry in carries]
    for trees in ([zoneout] * len(cells), zoneout):
        if _fits(trees, carries):
            return [tuple(map(float, jax.tree.leaves(tree))) for tree in trees]
    raise ValueError(
        "zoneout must be one rate, or a pytree of rates built like every cell's carry or like the "
        f"stack's, which is {show_shapes(carries)}, got {zoneout!r}."
    )


def _fits(rates: PyTree, carry: PyTree) -> bool:
    """Whether there is one rate for each leaf. A plain tuple may stand for a named one."""
    if isinstance(carry, Mapping):
        same = isinstance(rates, Mapping) and set(rates) == set(carry)
        return same and all(_fits(rates[name], carry[name]) for name in carry)
    if isinstance(carry, tuple | list):
        names = {getattr(tree, "_fields", None) for tree in (rates, carry)} - {None}
        same = isinstance(rates, tuple | list) and len(rates) == len(carry) and len(names) < 2
        return same and all(map(_fits, rates, carry))
    return jax.tree.structure(rates) == jax.tree.structure(carry)


@dataclasses.dataclass(frozen=True)
class Zoneout(Wrapper):
    r"""Zoneout (Krueger et al., 2017): :math:`h' = d h + (1 - d) \tilde h`.

    :math:`\tilde h` is the inner cell's new state. If ``draws`` is set, each unit of :math:`d` is
    1 with its leaf's rate, independently for every step and row. Otherwise :math:`d` is that rate.
    An output that is the state is the state after zoneout, as in the paper.
    """

    rates: Rates
    draws: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["uses_key"] |= self.draws

    def step(self, params: PyTree, carry: PyTree, x: PyTree, **extras: Any) -> tuple[Any, Any]:
        cell, key, splits = self.cell, extras.get("key"), splits_input(self.cell)
        if not cell.uses_key:  # a cell that does gets the key that it would get without zoneout
            extras.pop("key", None)
        projected = cell.project_input(params, x) if splits else x
        new, y = (cell.step_projected if splits else cell.step)(params, carry, projected, **extras)
        key = key.key if isinstance(key, Tick) else key

        if splits and isinstance(cell, LinearCell):
            if len(set(self.rates)) == 1:  # the halves of a complex unit share a mask
                h = self._mix(key, cell._to_state(carry), cell._to_state(new))
            else:
                h = cell._to_state(self._mix(key, carry, new))
            return cell._to_carry(h), cell.readout(params, h, projected.x, **extras)
        proposed = jax.tree.leaves(new)
        mixed = self._mix(key, jax.tree.leaves(carry), proposed)
        new = jax.tree.structure(new).unflatten(mixed)
        if splits and isinstance(cell, DenseCell):  # its output is h, perhaps in a narrower type
            return new, mixed[-1].astype(y.dtype)
        replaced = {id(before): after for before, after in zip(proposed, mixed, strict=True)}
        y = jax.tree.map(lambda v: jnp.asarray(replaced.get(id(v), v), jnp.result_type(v)), y)
        return new, y

    def _mix(self, key: PRNGKeyArray | None, old: PyTree, new: PyTree) -> PyTree:
        def mix(held: Any, old: Array, new: Array) -> Array:
            if not is_inexact(old):
                return new
            new = jnp.asarray(new, old.dtype)
            return select(held, old, new) if self.draws else held * old + (1 - held) * new

        structure = jax.tree.structure(old)
        rates = self.rates[: structure.num_leaves]
        if not self.draws or key is None:
            return jax.tree.map(mix, structure.unflatten(rates), old, new)
        key = jax.random.fold_in(key, 0x20E0)  # far from what the cell's own splits give
        return jax.tree.map(mix, draw_masks(key, rates, old), old, new)
