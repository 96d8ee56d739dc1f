"""The names under which carries and outcomes cross a custom call; see ``buffers.h``."""

from typing import Any

from jaxtyping import Array

from jaxrnn.backends._layer import Layer, Outcome
from jaxrnn.cells import LSTMCarry, LSTMCell


def name_carry(name: str, carry: Any) -> dict[str, Any]:
    """Names a carry's arrays ``name.c`` and ``name.h``."""
    parts = carry._asdict() if isinstance(carry, LSTMCarry) else {"h": carry}
    return {f"{name}.{part}": value for part, value in parts.items()}


def read_carry(layer: Layer, got: dict[str, Array], name: str) -> Any:
    """Undoes :func:`name_carry`, with ``None`` for an array that is not there."""
    h = got.get(f"{name}.h")
    return (got.get(f"{name}.c"), h) if isinstance(layer.cell, LSTMCell) else h


def name_outcomes(outcomes: tuple[Outcome, ...], flow: str) -> dict[str, Any]:
    """Names each direction's results; ``flow`` is ``"d_"`` for their cotangents."""
    named = {}
    for i, (carry, ys, carries) in enumerate(outcomes):
        named |= {f"{i}.{flow}ys": ys} | name_carry(f"{i}.{flow}final", carry)
        named |= name_carry(f"{i}.{flow}every", carries)
    return named


def read_outcomes(layer: Layer, got: dict[str, Array]) -> tuple[Outcome, ...]:
    """Undoes :func:`name_outcomes`."""
    return tuple(
        Outcome(
            read_carry(layer, got, f"{i}.final"),
            got.get(f"{i}.ys"),
            read_carry(layer, got, f"{i}.every"),
        )
        for i in range(len(layer.reverse))
    )
