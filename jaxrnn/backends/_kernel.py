"""What the native backends share: which cells they know, and the way to the primitive."""

import abc
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxrnn.backends._layer import Backend, Direction, Layer, Operands, Outcome
from jaxrnn.backends._primitive import bind_kernel
from jaxrnn.backends._varying import mesh_axes, vary_alike
from jaxrnn.backends.xla._loop import move_axis
from jaxrnn.cells import Cell, GRUCell, LSTMCell, SimpleCell
from jaxrnn.cells._activations import standard_name
from jaxrnn.cells._precision import carry_dtype, cast_floats, product_dtype


def native_cell(cell: Cell) -> str | None:
    """The cell's name in ``pointwise.h``, if it is there. A subclass may compute anything."""
    if type(cell) is SimpleCell and cell.clip is None:
        return name if (name := standard_name(cell.activation)) in ("tanh", "relu") else None
    if type(cell) is not LSTMCell and type(cell) is not GRUCell:
        return None
    names = (standard_name(cell.gate_activation), standard_name(cell.candidate_activation))
    if names != ("sigmoid", "tanh") or cell.clip is not None:
        return None
    if isinstance(cell, GRUCell):
        return "gru_reset_after" if cell.reset_after else "gru_reset_before"
    if cell.coupled or standard_name(cell.cell_activation) != "tanh":
        return None
    return "lstm" + "_peephole" * bool(cell.peephole) + "_projection" * bool(cell.projection)


def saved_width(cell: Any) -> int:
    """How many values a step of one row saves: h, and ``CellShape::saved`` for each unit."""
    if isinstance(cell, GRUCell):
        return cell.features * (5 if cell.reset_after else 4)
    return cell.out_features + cell.features * (5 if isinstance(cell, LSTMCell) else 1)


def call_by_name(
    target: str, arguments: Mapping[str, Any], results: Mapping[str, Any], **attributes: Any
) -> dict[str, Array]:
    """Makes a custom call with the buffers that are not ``None``; see ``buffers.h``."""
    arguments, results = (
        {name: v for name, v in buffers.items() if v is not None}
        for buffers in (arguments, results)
    )
    call = jax.ffi.ffi_call(target, list(results.values()))
    values = call(*arguments.values(), names=" ".join([*arguments, *results]), **attributes)
    return dict(zip(results, values, strict=True))


class Kernel(Backend):
    """A native backend. A subclass also implements :class:`~jaxrnn.backends._primitive.Native`."""

    @abc.abstractmethod
    def unavailable(self) -> str | None:
        """Why this kernel cannot run at all here, or ``None`` if it can."""

    def declines(self, layer: Layer, operands: Operands) -> str | None:
        if native_cell(layer.cell) is None:
            return (
                "the kernels run exactly LSTMCell, GRUCell and SimpleCell (tanh or relu), with "
                f"JAX's default activations and no clip or coupling, got {_describe(layer.cell)}"
            )
        dtypes = {
            (product_dtype(d.params, operands.xs), carry_dtype(d.params, operands.xs))
            for d in operands.directions
        }
        if len(dtypes) > 1 or any(p.itemsize == 2 and c.itemsize == 8 for p, c in dtypes):
            return "float64 parameters need a float32 or float64 input, and both directions alike"
        return self.unavailable()

    def run(self, layer: Layer, operands: Operands) -> tuple[Outcome, ...]:
        params = operands.directions[0].params
        dtype = carry_dtype(params, operands.xs)
        operands = operands._replace(
            xs=operands.xs.astype(product_dtype(params, operands.xs)),
            directions=tuple(
                d._replace(params=cast_floats(dict(d.params), dtype)) for d in operands.directions
            ),
        )
        local = functools.partial(self._run_local, layer)
        axes = mesh_axes(jax.typeof(operands.xs).sharding.spec)
        if not axes:
            return local(operands)
        # Rows are independent, so each device runs the kernel on its own.
        specs = jax.tree.map(lambda v: jax.typeof(v).sharding.spec, operands)
        rows = jax.tree.leaves(specs.directions[0].initial)[0]
        results = (Outcome(rows, specs.xs, specs.xs if layer.every_carry else None),)
        return jax.shard_map(
            lambda operands: local(vary_alike(operands)),
            in_specs=(specs,),
            out_specs=results * len(layer.reverse),
            axis_names=axes,
        )(operands)

    def _run_local(self, layer: Layer, operands: Operands) -> tuple[Outcome, ...]:
        """Gives the arrays the primitive's axes, and takes them off its results."""
        rank = layer.batch_rank
        batch = jax.tree.leaves(operands.directions[0].initial)[0].shape[:rank]
        rows, time = math.prod(batch), operands.xs.shape[layer.time_axis]

        def reshape(tree: PyTree, leading: int, shape: tuple[int, ...]) -> PyTree:
            return jax.tree.map(lambda v: v.reshape(*shape, *v.shape[leading:]), tree)

        # The kernel swaps time-major arrays back, and XLA cancels two swaps only side by side.
        def fold_steps(tree: PyTree) -> PyTree:
            if layer.time_major:
                return move_axis(reshape(tree, rank + 1, (1, time, rows)), 1, 2)
            return fold_rows(tree)

        def unfold_steps(tree: PyTree) -> PyTree:
            if layer.time_major:
                return reshape(move_axis(tree, 2, 1), 3, (time, *batch))
            return reshape(tree, 2, batch)

        def fold_rows(tree: PyTree) -> PyTree:
            return reshape(tree, rank, (1, rows))

        directions = tuple(
            Direction(
                jax.tree.map(lambda v: jnp.expand_dims(v, 0), d.params),
                fold_rows(d.initial),
                fold_steps(d.resets),
                fold_rows(d.reset_carry),
            )
            for d in operands.directions
        )
        folded = Operands(
            fold_steps(operands.xs),
            directions,
            fold_rows(operands.lengths),
            fold_steps(operands.mask),
        )
        outcomes = bind_kernel(self, dataclasses.replace(layer, batch_rank=1), folded)  # pyright: ignore[reportArgumentType]
        return tuple(
            Outcome(reshape(carry, 2, batch), *unfold_steps(steps)) for carry, *steps in outcomes
        )


def _describe(cell: Cell) -> str:
    """Names a cell with the options that a kernel looks at."""
    options = [
        f"{name}={getattr(value, '__name__', value)}"
        for name, value in getattr(cell, "__dict__", {}).items()
        if value and (name in ("clip", "coupled") or name.endswith("activation"))
    ]
    return f"{type(cell).__name__}({', '.join(options)})"
