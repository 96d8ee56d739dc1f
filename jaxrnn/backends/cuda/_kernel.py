"""The CUDA kernels' side in JAX: the products over all steps, around one launch for the loop."""

import ctypes
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrnn._native import library_path, register
from jaxrnn.backends._kernel import (
    Kernel,
    call_by_name,
    native_cell,
    saved_width,
)
from jaxrnn.backends._layer import Direction, Layer, Operands, Outcome
from jaxrnn.backends._names import name_carry, name_outcomes, read_carry, read_outcomes
from jaxrnn.backends.xla._loop import real_flags
from jaxrnn.backends.xla._step import fill_padding
from jaxrnn.cells._precision import carry_dtype, matmul, product_dtype

CELLS = ("lstm", "lstm_peephole", "gru_reset_after", "gru_reset_before")

# The per-unit parameters of pointwise.h. A cell has at most one of them.
_VECTORS = ("peephole", "candidate_bias")


@dataclasses.dataclass(frozen=True)
class CudaKernel(Kernel):
    """The CUDA kernels. Users get the defaults; tests run a build of the same source on the CPU.

    Attributes:
        library: The build to run, if not the installed one.
        platform: The platform that it was built for.
    """

    library: Path | None = None
    platform: str = "cuda"
    gathers: bool = True

    def _path(self) -> Path:
        return self.library or library_path("cuda")

    def most_units(self, cell: str, bfloat16: bool) -> int:
        """The widest cell of that name in ``CELLS`` whose weights the first device holds."""
        device = jax.local_devices(backend=self.platform)[0].local_hardware_id or 0
        reason = ctypes.create_string_buffer(256)
        units = ctypes.CDLL(str(self._path())).jaxrnn_most_units(
            device, cell.encode(), bfloat16, reason, len(reason)
        )
        if units < 0:
            raise RuntimeError(reason.value.decode())
        return units

    def unavailable(self) -> str | None:
        try:
            jax.devices(self.platform)
        except RuntimeError:
            return "JAX sees no CUDA GPU"
        try:
            self.most_units(CELLS[0], False)
            register(self._path(), self.platform)
        except (ImportError, OSError) as error:
            return (
                f"the CUDA kernels did not load ({error}); they are compiled when jaxrnn is "
                "installed, so put nvcc on the PATH and install jaxrnn again, with --no-cache-dir"
            )
        except RuntimeError as error:
            return f"the CUDA kernels cannot use this GPU ({error})"
        return None

    def declines(self, layer: Layer, operands: Operands) -> str | None:
        if reason := self.unavailable() or super().declines(layer, operands):
            return reason
        cell: Any = layer.cell
        name, params = native_cell(cell), operands.directions[0].params
        if name not in CELLS:
            return "the CUDA kernels run LSTMCell without a projection, and GRUCell"
        dtype = product_dtype(params, operands.xs)
        if dtype not in (jnp.float32, jnp.bfloat16) or carry_dtype(params) != jnp.float32:
            return f"the CUDA kernels compute in float32 or bfloat16, got {dtype}"
        if cell.features > (most := self.most_units(name, dtype == jnp.bfloat16)):
            return (
                f"this GPU's shared memory holds the recurrent weights of a {dtype} "
                f"{type(cell).__name__} up to features={most}, got {cell.features}"
            )
        return None

    def saved_types(self, layer: Layer, operands: Operands) -> list[jax.ShapeDtypeStruct]:
        # h is an array of its own, since it is an operand of the recurrent kernel's gradient.
        cell: Any = layer.cell
        widths = (cell.features, saved_width(cell) - cell.features)
        return [_floats(*operands.xs.shape[:3], w) for w in widths] * len(layer.reverse)

    def forward(
        self, layer: Layer, operands: Operands, wanted: tuple[Outcome, ...], save: bool
    ) -> tuple[tuple[Outcome, ...], list[Array]]:
        cell: Any = layer.cell
        arguments = {}
        for i, d in enumerate(operands.directions):
            # Padding is projected too, since the kernel lets nothing of a skipped step through.
            arguments[f"{i}.gates"] = jax.vmap(cell.project_input)(d.params, operands.xs).gates
            arguments |= _name_starts(d, f"{i}.")
        saved = _name_saved(self.saved_types(layer, operands) if save else [])
        got = self._call(layer, operands, arguments, name_outcomes(wanted, "") | saved, False)
        return read_outcomes(layer, got), [got[name] for name in saved]

    def backward(
        self,
        layer: Layer,
        operands: Operands,
        saved: Sequence[Array],
        cotangents: tuple[Outcome, ...],
        wanted: Operands,
    ) -> Operands:
        arguments, results = _name_saved(saved) | name_outcomes(cotangents, "d_"), {}
        for i, d in enumerate(operands.directions):
            results |= _name_starts(wanted.directions[i], f"{i}.d_")
            for name, value in _factor_types(layer, operands.xs, d.params).items():
                results[f"{i}.{name}"] = value
        got = self._call(layer, operands, arguments, results, True)

        real = real_flags(dataclasses.replace(layer, time_major=False, batch_rank=2), operands)
        xs = fill_padding(layer.cell, operands.xs, real)
        directions, shares = [], []
        for i, d in enumerate(operands.directions):
            factors = {n[2:]: v for n, v in (arguments | got).items() if n.startswith(f"{i}.")}
            d_params = _parameter_gradients(d.params, xs, factors)
            asked = wanted.directions[i].params
            directions.append(
                Direction(
                    {name: None if t is None else d_params[name] for name, t in asked.items()},
                    read_carry(layer, got, f"{i}.d_initial"),
                    reset_carry=read_carry(layer, got, f"{i}.d_reset"),
                )
            )
            product = jax.vmap(functools.partial(matmul, dtype=xs.dtype))
            shares.append(product(factors["d_gates"], d.params["input_kernel"].mT))
        d_xs = None if wanted.xs is None else functools.reduce(jnp.add, shares).astype(xs.dtype)
        return Operands(d_xs, tuple(directions))

    def _call(
        self,
        layer: Layer,
        operands: Operands,
        arguments: dict[str, Any],
        results: dict[str, Any],
        backward: bool,
    ) -> dict[str, Array]:
        common = {"lengths": operands.lengths, "mask": operands.mask}
        for i, d in enumerate(operands.directions):
            common[f"{i}.recurrent_kernel"] = d.params["recurrent_kernel"]
            common[f"{i}.resets"] = d.resets
            for name in d.params.keys() & _VECTORS:
                common[f"{i}.vectors"] = d.params[name].reshape(len(operands.xs), -1)
        return call_by_name(
            register(self._path(), self.platform),
            common | arguments,
            results,
            cell=native_cell(layer.cell),
            reverse=np.array(layer.reverse, np.int32),
            backward=backward,
            bfloat16=bool(operands.xs.dtype == jnp.bfloat16),
        )


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _name_starts(d: Direction, prefix: str) -> dict[str, Any]:
    return name_carry(f"{prefix}initial", d.initial) | name_carry(f"{prefix}reset", d.reset_carry)


def _name_saved(saved: Sequence[Any]) -> dict[str, Any]:
    return {f"{i // 2}.{('entered', 'saved')[i % 2]}": value for i, value in enumerate(saved)}


def _factor_types(layer: Layer, xs: Array, params: dict[str, Array]) -> dict[str, Any]:
    """What the backward kernel writes for :func:`_parameter_gradients`; see ``problem.h``."""
    steps, (members, units, gates) = xs.shape[:3], params["recurrent_kernel"].shape
    types = {"d_gates": _floats(*steps, gates)}
    if native_cell(layer.cell) == "gru_reset_after":
        types["d_products"] = _floats(*steps, gates)
    if native_cell(layer.cell) == "gru_reset_before":
        types["emitted"] = _floats(*steps, units)
    for name in params.keys() & _VECTORS:
        types["d_vectors"] = _floats(*steps[:2], params[name].size // members)
    return types


def _parameter_gradients(
    params: dict[str, Array], xs: Float[Array, "members rows time in"], factors: dict[str, Array]
) -> dict[str, Array]:
    """Each matrix's gradient as one product. All the factors are zero at skipped steps."""

    def outer(operand: Array, cotangent: Array) -> Array:
        pair = operand.astype(xs.dtype), cotangent.astype(xs.dtype)
        return jnp.einsum("mbti,mbto->mio", *pair, preferred_element_type=jnp.float32)

    d_gates, h = factors["d_gates"], factors["entered"]
    if "emitted" in factors:
        d_first, d_second = jnp.split(d_gates, [2 * h.shape[-1]], axis=-1)
        d_recurrent = jnp.concatenate([outer(h, d_first), outer(factors["emitted"], d_second)], -1)
    else:
        d_recurrent = outer(h, factors.get("d_products", d_gates))
    return {
        "input_kernel": outer(xs, d_gates),
        "recurrent_kernel": d_recurrent,
        "bias": d_gates.sum((1, 2)),
    } | {
        name: factors["d_vectors"].sum(1).reshape(params[name].shape)
        for name in params.keys() & _VECTORS
    }
