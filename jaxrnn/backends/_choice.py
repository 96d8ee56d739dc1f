"""Turns ``implementation=`` into a backend."""

import dataclasses
import functools
import warnings
from typing import Any

import jax

from jaxrnn.backends import xla
from jaxrnn.backends._kernel import native_cell
from jaxrnn.backends._layer import Backend, Layer, Operands, Outcome, count_steps
from jaxrnn.backends.cpu import CpuKernel
from jaxrnn.backends.cuda import CudaKernel
from jaxrnn.backends.xla._parallel import Parallel

NAMES = ("xla", "cpu", "cuda", "parallel")


@dataclasses.dataclass(frozen=True)
class PerPlatform(Backend):
    """Leaves the choice until the program is lowered, when its platform is known."""

    cpu: Backend
    default: Backend

    def run(self, layer: Layer, operands: Operands) -> tuple[Outcome, ...]:
        return jax.lax.platform_dependent(
            cpu=lambda: self.cpu.run(layer, operands),
            default=lambda: self.default.run(layer, operands),
        )


def check_implementation(implementation: Any) -> None:
    """Raises for an unknown name. A :class:`Backend` passes, so tests can reach every variant."""
    if not isinstance(implementation, Backend) and implementation not in (None, *NAMES):
        raise ValueError(f"implementation must be None or one of {NAMES}, got {implementation!r}.")


def choose(implementation: Any, layer: Layer, operands: Operands) -> Backend:
    """Returns the named backend, or for ``None`` the fastest proven one that takes the call."""
    if implementation in (None, "xla"):
        if count_steps(layer, operands) == 1:
            return xla.Scan()
        on_cpu, elsewhere = xla.for_cpu(layer, operands), xla.ACCELERATOR
        if implementation is None and _cpu_kernel_fits(layer, operands):
            on_cpu = CpuKernel(gathers=False)
        if implementation is None and not Parallel().declines(layer, operands):
            elsewhere = Parallel()
        return PerPlatform(on_cpu, elsewhere)
    named = {"cpu": CpuKernel(), "cuda": CudaKernel(), "parallel": Parallel()}
    backend = named.get(implementation, implementation)
    if reason := backend.declines(layer, operands):
        raise ValueError(
            f"implementation={implementation!r} cannot take this call: {reason}. "
            "Pass implementation=None to use the fastest one that can."
        )
    return backend


def _cpu_kernel_fits(layer: Layer, operands: Operands) -> bool:
    if native_cell(layer.cell) is None or not _cpu_kernel_loads():
        return False
    # Where an Auto mesh shows only at lowering, the primitive falls to the scan there, at the
    # price of running the forward pass twice.
    mesh = jax.typeof(operands.xs).sharding.mesh
    partitioned = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    return not partitioned and not CpuKernel().declines(layer, operands)


@functools.cache
def _cpu_kernel_loads() -> bool:
    reason = CpuKernel().unavailable()
    if reason and jax.default_backend() == "cpu":
        warnings.warn(f"jaxrnn is running on its slower scan: {reason}.", stacklevel=2)
    return not reason
