"""Loads the CPU kernels, and hands them a call's arrays under the names of ``binding.cc``."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrnn._native import LOAD_ERRORS, cpu_library, register
from jaxrnn.backends._kernel import Kernel, call_by_name, native_cell, saved_width
from jaxrnn.backends._layer import Direction, Layer, Operands, Outcome
from jaxrnn.backends._names import name_carry, name_outcomes, read_carry, read_outcomes


@dataclasses.dataclass(frozen=True)
class CpuKernel(Kernel):
    """The CPU kernels. Users get the defaults; tests reach each build and division of work.

    Attributes:
        library: The build to run, if not the fastest installed one.
        workers: How many threads to plan for, if not the size of XLA's pool.
        slices: If set, all workers are used whether they pay or not, this many to a row.
    """

    platform: ClassVar[str] = "cpu"
    gathers: bool = True
    library: Path | None = None
    workers: int = 0
    slices: int = 0

    def _target(self) -> str:
        return register(self.library or cpu_library(), "cpu")

    def unavailable(self) -> str | None:
        try:
            self._target()
        except LOAD_ERRORS as error:
            return (
                f"the CPU kernels did not load ({error}); they are compiled when jaxrnn is "
                "installed, so install a C++17 compiler and then jaxrnn again, with --no-cache-dir"
            )
        return None

    def saved_types(self, layer: Layer, operands: Operands) -> list[jax.ShapeDtypeStruct]:
        # Integers, since padding is left unwritten and jax_debug_nans would look at floats.
        bits = np.uint64 if operands.xs.dtype == np.float64 else np.uint32
        shape = (*operands.xs.shape[:3], saved_width(layer.cell))
        return [jax.ShapeDtypeStruct(shape, bits)] * len(layer.reverse)

    def forward(
        self, layer: Layer, operands: Operands, wanted: tuple[Outcome, ...], save: bool
    ) -> tuple[tuple[Outcome, ...], list[Array]]:
        saved = _name_saved(self.saved_types(layer, operands) if save else [])
        arguments = _name_operands(operands, "")
        got = self._call(layer, arguments, name_outcomes(wanted, "") | saved, backward=False)
        return read_outcomes(layer, got), [got[name] for name in saved]

    def backward(
        self,
        layer: Layer,
        operands: Operands,
        saved: Sequence[Array],
        cotangents: tuple[Outcome, ...],
        wanted: Operands,
    ) -> Operands:
        carriless = tuple(d._replace(initial=None, reset_carry=None) for d in operands.directions)
        arguments = _name_operands(operands._replace(directions=carriless), "")
        arguments |= _name_saved(saved) | name_outcomes(cotangents, "d_")
        shares = {f"{i}.d_xs": wanted.xs for i in range(len(cotangents))}
        results = _name_operands(wanted._replace(xs=None), "d_") | shares
        got = self._call(layer, arguments, results, backward=True)
        directions = tuple(
            Direction(
                {name: got.get(f"{i}.d_{name}") for name in d.params},
                read_carry(layer, got, f"{i}.d_initial"),
                reset_carry=read_carry(layer, got, f"{i}.d_reset"),
            )
            for i, d in enumerate(operands.directions)
        )
        d_xs = (
            None if wanted.xs is None else functools.reduce(jnp.add, map(got.__getitem__, shares))
        )
        return Operands(d_xs, directions)

    def _call(
        self, layer: Layer, arguments: dict[str, Any], results: dict[str, Any], *, backward: bool
    ) -> dict[str, Array]:
        def swap(name: str, value: Any) -> Any:
            """Undoes the swap that made a time-major call batch-major, so neither is a copy."""
            steps = name.endswith(("xs", "ys", "mask", "resets", "every.c", "every.h"))
            if not (layer.time_major and steps) or value is None:
                return value
            if isinstance(value, jax.ShapeDtypeStruct):
                members, rows, time, *rest = value.shape
                return jax.ShapeDtypeStruct((members, time, rows, *rest), value.dtype)
            return jnp.swapaxes(value, 1, 2)

        def swapped(buffers: dict[str, Any]) -> dict[str, Any]:
            return {name: swap(name, value) for name, value in buffers.items()}

        return swapped(
            call_by_name(
                self._target(),
                swapped(arguments),
                swapped(results),
                cell=native_cell(layer.cell),
                reverse=np.array(layer.reverse, np.int32),
                backward=backward,
                time_major=layer.time_major,
                workers=np.int64(self.workers),
                slices=np.int64(self.slices),
            )
        )


def _name_saved(saved: Sequence[Any]) -> dict[str, Any]:
    return {f"{i}.saved": value for i, value in enumerate(saved)}


def _name_operands(operands: Operands, flow: str) -> dict[str, Any]:
    named = {"xs": operands.xs, "lengths": operands.lengths, "mask": operands.mask}
    for i, d in enumerate(operands.directions):
        named |= {f"{i}.{flow}{name}": value for name, value in d.params.items()}
        named |= {f"{i}.resets": d.resets} | name_carry(f"{i}.{flow}initial", d.initial)
        named |= name_carry(f"{i}.{flow}reset", d.reset_carry)
    return named
