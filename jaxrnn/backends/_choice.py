"""Turns ``implementation=`` into a backend."""

import dataclasses
from typing import Any

import jax

from jaxrnn.backends import xla
from jaxrnn.backends._layer import Backend, Layer, Operands, Outcome, count_steps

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
        return PerPlatform(xla.for_cpu(layer, operands), xla.ACCELERATOR)
    backend = implementation
    if reason := backend.declines(layer, operands):
        raise ValueError(
            f"implementation={implementation!r} cannot take this call: {reason}. "
            "Pass implementation=None to use the fastest one that can."
        )
    return backend
