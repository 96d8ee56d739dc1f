"""What a :class:`Stack` does around its cells: dropout, weight dropout, zoneout, residuals."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrnn.backends._padding import where
from jaxrnn.cells import Cell
from jaxrnn.cells._carry import show_shapes
from jaxrnn.recurrence._arguments import Settings
from jaxrnn.recurrence._noise import Zoneout, draw_masks, is_inexact


def check_rate(name: str, rate: Any) -> None:
    """Raises unless ``rate`` is a probability."""
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {rate!r}.")


class LayerKeys(NamedTuple):
    """The keys of one layer. The pairs have one for each direction."""

    steps: tuple[Any, Any] = (None, None)
    weights: tuple[Any, Any] = (None, None)
    inputs: Any = None


def layer_keys(key: PRNGKeyArray | None, index: int | Array) -> LayerKeys:
    """Derives a layer's keys, so that no draw depends on the schedule or on another option."""
    if key is None:
        return LayerKeys()
    keys = jax.random.split(jax.random.fold_in(key, index), 5)
    return LayerKeys((keys[0], keys[1]), (keys[3], keys[4]), keys[2])


@dataclasses.dataclass(frozen=True)
class Regularisers:
    """The :class:`Stack` fields of these names. Given no key, a method changes nothing."""

    dropout: float
    dropout_per_sequence: bool
    weight_dropout: float
    zoneout: float
    residual: bool

    def input_masks(self, features: PyTree, key: Any, settings: Settings) -> PyTree:
        """Marks the inputs that dropout zeroes, for one step if all steps share a mask."""
        if key is None or not self.dropout:
            return None
        # Drawn batch-major, so that a key means the same in either layout.
        steps = (*settings.batch_shape, 1 if self.dropout_per_sequence else settings.time)
        masks = draw_masks(key, self.dropout, features, steps)
        return jax.tree.map(lambda v: jnp.moveaxis(v, len(steps) - 1, settings.time_axis), masks)

    def drop_inputs(self, xs: PyTree, masks: PyTree) -> PyTree:
        """Applies :meth:`input_masks`."""
        return xs if masks is None else apply_dropout(xs, masks, self.dropout)

    def check_weights(self, params: PyTree, name: str) -> None:
        """Raises if there is weight dropout and nothing for it to act on."""
        if self.weight_dropout and not (
            isinstance(params, Mapping) and "recurrent_kernel" in params
        ):
            raise ValueError(
                f"weight_dropout={self.weight_dropout} needs a cell with a 'recurrent_kernel' "
                f"among its parameters, but {name} is {show_shapes(params)}."
            )

    def drop_weights(self, params: PyTree, key: Any) -> PyTree:
        """Returns one cell's parameters as this call uses them."""
        if key is None or not self.weight_dropout:
            return params
        kernel = params["recurrent_kernel"]
        masks = draw_masks(key, self.weight_dropout, kernel)
        return {**params, "recurrent_kernel": apply_dropout(kernel, masks, self.weight_dropout)}

    def zone(self, cell: Cell, key: Any) -> Cell:
        """Returns the cell to run, which without zoneout is ``cell``."""
        return cell if key is None or not self.zoneout else Zoneout(cell, self.zoneout)

    def connect(self, xs: PyTree, ys: PyTree, real: Array | None) -> PyTree:
        """Adds a layer's inputs to its outputs at the real steps, if their shapes agree."""
        if not self.residual or jax.tree.map(jnp.shape, xs) != jax.tree.map(jnp.shape, ys):
            return ys

        def add(x: Array, y: Array) -> Array:
            if not (is_inexact(x) and is_inexact(y)):
                return y
            return (where(real, x, 0) + y).astype(y.dtype)

        return jax.tree.map(add, xs, ys)


def apply_dropout(tree: PyTree, masks: PyTree, rate: float) -> PyTree:
    """Zeroes the marked floats, and scales the others to keep the mean."""
    scale = 1 / (1 - float(rate)) if rate < 1 else 0

    def drop(x: Array, mask: Array) -> Array:
        if not is_inexact(x):
            return x
        # Scaled in full precision: a scale rounded to half precision would bias every value.
        scaled = x.astype(jnp.promote_types(x.dtype, jnp.float32)) * scale
        return jnp.where(mask, 0, scaled.astype(x.dtype))

    return jax.tree.map(drop, tree, masks)
