"""The CUDA kernels' side in JAX: the products over all steps, around one launch for the loop."""

import ctypes
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrnn._native import library_path, register
from jaxrnn.backends._folding import Geometry, Slot
from jaxrnn.backends._kernel import Flags, Kernel
from jaxrnn.backends._loop import Backend, Loop, Outcome
from jaxrnn.backends._padding import mark_real, zero_skipped
from jaxrnn.backends._primitive import bind_kernel
from jaxrnn.backends.cuda._buffers import call_by_name, input_names, output_names
from jaxrnn.backends.cuda._cells import CELLS, describe, native_cell, saved_width
from jaxrnn.backends.xla import Scan
from jaxrnn.cells._precision import carry_dtype, matmul, product_dtype
from jaxrnn.compiler._partition import Role
from jaxrnn.compiler._rows import leading_rows

# The per-unit parameters of pointwise.h. A cell has at most one of them.
_VECTORS = ("peephole", "candidate_bias")
_CARRIES = ("initial.", "reset.", "final.")
_SAVED = ("entered", "saved")


@dataclasses.dataclass(frozen=True)
class CudaKernel(Backend):
    """The CUDA kernels. Users get the defaults; tests run a build of the same source on the CPU.

    Attributes:
        library: The build to run, if not the installed one.
        platform: The platform that it was built for.
    """

    library: Path | None = None
    platform: str = "cuda"

    def path(self) -> Path:
        """The library to load."""
        return self.library or library_path("cuda")

    def most_units(self, cell: str, bfloat16: bool) -> int:
        """The widest cell of that name in ``CELLS`` whose weights the first device holds."""
        device = jax.local_devices(backend=self.platform)[0].local_hardware_id or 0
        reason = ctypes.create_string_buffer(256)
        units = ctypes.CDLL(str(self.path())).jaxrnn_most_units(
            device, cell.encode(), bfloat16, reason, len(reason)
        )
        if units < 0:
            raise RuntimeError(reason.value.decode())
        return units

    def unavailable(self) -> str | None:
        """Why the kernel cannot run at all here, or ``None`` if it can."""
        try:
            jax.devices(self.platform)
        except RuntimeError:
            return "JAX sees no CUDA GPU"
        try:
            self.most_units(CELLS[0], False)
            register(self.path(), self.platform)
        except (ImportError, OSError) as error:
            return (
                f"the CUDA kernels did not load ({error}); they are compiled when jaxrnn is "
                "installed, so put nvcc on the PATH and install jaxrnn again, with --no-cache-dir"
            )
        except RuntimeError as error:
            return f"the CUDA kernels cannot use this GPU ({error})"
        return None

    def declines(self, loops: Sequence[Loop]) -> str | None:
        if reason := self.unavailable():
            return reason
        cell, name = loops[0].cell, native_cell(loops[0].cell)
        if name is None:
            return (
                "the CUDA kernels run exactly LSTMCell without a projection, and GRUCell, with "
                f"JAX's default activations and no clip or coupling, got {describe(cell)}"
            )
        dtype = product_dtype([loop.consts.params for loop in loops], loops[0].xs.x)
        if dtype not in (jnp.float32, jnp.bfloat16) or carry_dtype(loops) != jnp.float32:
            return f"the CUDA kernels compute in float32 or bfloat16, got {dtype}"
        if cell.features > (most := self.most_units(name, dtype == jnp.bfloat16)):
            return (
                f"this GPU's shared memory holds the recurrent weights of a {dtype} "
                f"{type(cell).__name__} up to features={most}, got {cell.features}"
            )
        return None

    def run(self, loops: Sequence[Loop]) -> list[Outcome]:
        batch = loops[0].body.batch
        if 0 in batch:
            return Scan().run(loops)
        axis = loops[0].time_axis

        def move(tree: Any, source: int, target: int) -> Any:
            return jax.tree.map(lambda v: jnp.moveaxis(v, source, target), tree)

        moved = [move((loop.xs, loop.mask), axis, len(batch)) for loop in loops]
        loops = [
            loop.replace(xs=xs, mask=mask, time_axis=len(batch), padding=None)
            for loop, (xs, mask) in zip(loops, moved, strict=True)
        ]
        outcomes = bind_kernel(_Persistent(self, loops), loops)
        return [Outcome(carry, move(ys, len(batch), axis)) for carry, ys in outcomes]


class _Persistent(Kernel):
    """One launch for all directions. Its arrays go by names such as ``0.initial.h``."""

    insists = True

    def __init__(self, backend: CudaKernel, loops: Sequence[Loop]) -> None:
        first: Any = loops[0]
        rows, params = leading_rows(first.body.batch), first.consts.params

        def slots(names: Sequence[str], avals: Sequence[Any]) -> list[Slot]:
            return [
                Slot(Role.MATRIX, aval, None)
                if name in params
                else Slot(Role.ROWS if name.startswith(_CARRIES) else Role.STEPS, aval, rows)
                for name, aval in zip(names, avals, strict=True)
            ]

        inputs, outputs = input_names(first), output_names(first)
        jaxprs = [loop.body.jaxpr for loop in loops]  # pyright: ignore[reportAttributeAccessIssue]
        super().__init__(
            loops,
            [slots(inputs, jaxpr.in_avals) for jaxpr in jaxprs],
            [slots(outputs, jaxpr.out_avals) for jaxpr in jaxprs],
        )
        self.platform, self._path, self._cell = backend.platform, backend.path(), first.cell
        self._reverse = [loop.reverse for loop in loops]
        self._dtype = product_dtype(params, first.xs.x)
        self._shapes = {name: value.shape for name, value in params.items()}
        self._input_names = {
            at: (i, name)
            for i, span in enumerate(self.input_ranges)
            for at, name in zip(span, inputs, strict=True)
        }
        directions = range(len(loops))
        self._output_names = [(i, name) for i in directions for name in outputs]
        self._output_names += [(i, name) for i in directions for name in _SAVED]

    def saved(self, moving: Flags) -> list[Slot]:
        # h is an array of its own, since it is an operand of the recurrent kernel's gradient.
        widths = (self._cell.features, saved_width(self._cell)) * len(self._reverse)
        return [self.row_slot(Role.STEPS, (width,), np.float32) for width in widths]

    def forward(
        self,
        geometry: Geometry,
        operands: Sequence[Array],
        wanted: Mapping[int, Any],
        moving: Flags,
    ) -> list[Array]:
        flags, directions = self._read(geometry, operands)
        arguments = {}
        for i, own in enumerate(directions):
            # Padding is projected too, since the kernel lets nothing of a skipped step through.
            params = {name: own[name] for name in self._shapes}
            arguments[f"{i}.gates"] = jax.vmap(self._cell.project_input)(params, own["xs"]).gates
            arguments |= {f"{i}.{n}": v for n, v in own.items() if n.startswith(_CARRIES)}
        results = {"{}.{}".format(*self._output_names[at]): t for at, t in wanted.items()}
        return list(self._call(flags, directions, arguments, results, False).values())

    def backward(
        self,
        geometry: Geometry,
        operands: Sequence[Array],
        saved: Sequence[Array],
        cotangents: Mapping[int, Array],
        wanted: Mapping[int, Any],
        moving: Flags,
    ) -> list[Array]:
        flags, directions = self._read(geometry, operands)
        names = self._output_names
        pairs = zip(names[len(self.outputs) :], saved, strict=True)
        arguments = {f"{i}.{name}": value for (i, name), value in pairs}
        arguments |= {"{}.d_{}".format(*names[at]): value for at, value in cotangents.items()}
        asked = {"{}.d_{}".format(*self._input_names[at]): t for at, t in wanted.items()}
        results = {n: t for n, t in asked.items() if n[len("0.d_") :].startswith(_CARRIES)}
        for i, own in enumerate(directions):
            results |= {f"{i}.{name}": t for name, t in _factor_types(self._cell, own).items()}
        got = self._call(flags, directions, arguments, results, True)

        real = mark_real(flags["lengths"], flags["mask"], self.time, 2)
        for i, own in enumerate(directions):
            factors = {n[2:]: v for n, v in (arguments | got).items() if n.startswith(f"{i}.")}
            params = {name: own[name] for name in self._shapes}
            gradients = _parameter_gradients(params, zero_skipped(real, own["xs"]), factors)
            product = jax.vmap(functools.partial(matmul, dtype=self._dtype))
            gradients["xs"] = product(factors["d_gates"], params["input_kernel"].mT)
            got |= {f"{i}.d_{name}": value for name, value in gradients.items()}
        return [got[name].reshape(t.shape) for name, t in asked.items()]

    def _read(
        self, geometry: Geometry, operands: Sequence[Array]
    ) -> tuple[dict[str, Any], list[dict[str, Array]]]:
        """The lengths and the mask, and each direction's arrays, in the kernel's shapes."""
        first = self.structure.unflatten(operands)[0]
        flags = jax.tree.map(lambda v: v[..., 0], {"lengths": first.lengths, "mask": first.mask})
        directions: list[dict[str, Array]] = [{} for _ in self._reverse]
        for at, (i, name) in self._input_names.items():
            value = operands[at]
            if name in self._shapes:
                value = jnp.broadcast_to(value, (geometry.members, value.shape[1]))
                value = value.reshape(-1, *self._shapes[name])
            if name in ("xs", "resets"):
                value = value.astype(self._dtype) if name == "xs" else value[..., 0]
            directions[i][name] = value
        return flags, directions

    def _call(
        self,
        flags: dict[str, Any],
        directions: Sequence[dict[str, Array]],
        arguments: dict[str, Any],
        results: dict[str, Any],
        backward: bool,
    ) -> dict[str, Array]:
        common = dict(flags)
        for i, own in enumerate(directions):
            common |= {f"{i}.{name}": own.get(name) for name in ("recurrent_kernel", "resets")}
            for name in own.keys() & _VECTORS:
                common[f"{i}.vectors"] = own[name].reshape(len(own[name]), -1)
        return call_by_name(
            register(self._path, self.platform),
            common | arguments,
            results,
            cell=native_cell(self._cell),
            reverse=np.array(self._reverse, np.int32),
            backward=backward,
            bfloat16=bool(self._dtype == jnp.bfloat16),
        )


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _factor_types(cell: Any, arrays: dict[str, Array]) -> dict[str, Any]:
    """What the backward kernel writes for :func:`_parameter_gradients`; see ``problem.h``."""
    steps, (members, units, gates) = arrays["xs"].shape[:3], arrays["recurrent_kernel"].shape
    types = {"d_gates": _floats(*steps, gates)}
    if native_cell(cell) == "gru_reset_after":
        types["d_products"] = _floats(*steps, gates)
    if native_cell(cell) == "gru_reset_before":
        types["emitted"] = _floats(*steps, units)
    for name in arrays.keys() & _VECTORS:
        types["d_vectors"] = _floats(*steps[:2], arrays[name].size // members)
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
