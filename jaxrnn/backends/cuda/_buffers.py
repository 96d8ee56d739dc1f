"""The names under which arrays cross the custom call; see ``buffers.h``."""

from collections.abc import Mapping
from typing import Any

import jax
from jaxtyping import Array

from jaxrnn.backends._loop import Loop
from jaxrnn.cells import LSTMCell


def call_by_name(
    target: str, arguments: Mapping[str, Any], results: Mapping[str, Any], **attributes: Any
) -> dict[str, Array]:
    """Makes a custom call with the buffers that are not ``None``."""
    arguments, results = (
        {name: v for name, v in buffers.items() if v is not None}
        for buffers in (arguments, results)
    )
    call = jax.ffi.ffi_call(target, list(results.values()))
    values = call(*arguments.values(), names=" ".join([*arguments, *results]), **attributes)
    return dict(zip(results, values, strict=True))


def _carry_names(loop: Loop, name: str) -> list[str]:
    return [f"{name}.{part}" for part in ("ch" if isinstance(loop.cell, LSTMCell) else "h")]


def input_names(loop: Loop) -> list[str]:
    """A name for each input of a loop's body."""
    resets = loop.xs.reset is not None
    return [
        *sorted(loop.consts.params),
        *(_carry_names(loop, "reset") if resets else ()),
        *_carry_names(loop, "initial"),
        *("xs", "resets")[: 1 + resets],
    ]


def output_names(loop: Loop) -> list[str]:
    """A name for each output of a loop's body."""
    every = _carry_names(loop, "every") if loop.every_carry else ()
    return [*_carry_names(loop, "final"), "ys", *every]
