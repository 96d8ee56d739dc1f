"""Makes a :class:`Stack`'s parameters, finding what each layer reads from the one below."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from jaxrnn.cells import Cell
from jaxrnn.cells._carry import fit_carry, show_shapes
from jaxrnn.cells._dense import DenseCell
from jaxrnn.cells._precision import carry_dtype, cast_floats
from jaxrnn.cells._stored import StoredCell
from jaxrnn.recurrence._contract import as_in_features, check_step, features_of, with_batch
from jaxrnn.recurrence._merge import merge_directions


def check_readable(cell: Cell, xs: PyTree, ys: PyTree) -> None:
    """Raises unless outputs ``ys`` are built like inputs ``xs``, as the next layer needs."""
    if jax.tree.map(jnp.ndim, xs) != jax.tree.map(jnp.ndim, ys):
        raise ValueError(
            f"num_layers > 1 needs a cell that can read its own output, but "
            f"{type(cell).__name__} reads {show_shapes(xs)} and gives {show_shapes(ys)}. "
            "Use one Stack per layer."
        )


def init_cell(cell: Cell, key: PRNGKeyArray, in_features: Any, dtype: Any) -> PyTree:
    """Calls ``cell.init``. Only built-in cells take ``dtype``; other cells' floats are cast."""
    if isinstance(cell, StoredCell) and type(cell).init is StoredCell.init:
        return cell.init(key, in_features, dtype=dtype)
    return cast_floats(cell.init(key, in_features), dtype)


def layer_inputs(
    cells: Mapping[str, Cell],
    num_layers: int,
    in_features: Any,
    dtype: Any,
    context: PyTree,
    batch_shape: tuple[int, ...],
    unbox: Callable[[PyTree], PyTree] = lambda params: params,
) -> list[Any]:
    """Returns each layer's ``in_features``, in the form that the first one's was given.

    ``context`` is as for a batch of shape ``batch_shape``. ``unbox`` strips whatever metadata
    the cells' initialisers wrap around their arrays.
    """
    described = any(isinstance(v, jax.ShapeDtypeStruct) for v in jax.tree.leaves(in_features))
    lead = (*batch_shape, 1)

    def output(given: Any) -> PyTree:
        shape = tuple(given) if isinstance(given, tuple | list) else (given,)
        features = given if described else jax.ShapeDtypeStruct(shape, dtype)

        def run(xs: PyTree, context: PyTree) -> PyTree:
            outputs = []
            for cell in cells.values():
                params = unbox(init_cell(cell, jax.random.key(0), given, dtype))
                carry = fit_carry("carry", None, cell, batch_shape, carry_dtype(params, xs))
                ys = with_batch(check_step(cell, params, carry, xs, batch_shape, context), lead)
                outputs.append(jax.tree.map(lambda v: jnp.zeros(v.shape, v.dtype), ys))
            return merge_directions("concat", outputs, len(lead))

        ys = features_of(jax.eval_shape(run, with_batch(features, lead), context), len(lead))
        check_readable(cells["forward"], features, ys)
        if described:
            return ys
        return ys.shape if isinstance(in_features, tuple | list) else as_in_features(ys)

    inputs = [in_features]
    if all(type(cell).step is DenseCell.step for cell in cells.values()):
        width = sum(cell.out_features for cell in cells.values())  # pyright: ignore[reportAttributeAccessIssue]
        return inputs + [width] * (num_layers - 1)
    # One layer more is traced than feeds another, to see that the top one can read its input.
    while num_layers > 1 and len(inputs) <= num_layers:
        repeats = len(inputs) > 1 and inputs[-1] == inputs[-2]
        try:
            inputs.append(inputs[-1] if repeats else output(inputs[-1]))
        except ValueError as error:
            if len(inputs) == 1:
                if not described:
                    error.add_note(
                        f"in_features={in_features!r} was taken as floats. For integer input, "
                        "pass a jax.ShapeDtypeStruct."
                    )
                raise
            raise ValueError(
                f"num_layers={num_layers} needs a cell that can read its own output: {error}"
            ) from error
    return inputs[:num_layers]
