"""The built-in cells whose equations ``pointwise.h`` has."""

from typing import Any

from jaxrnn.cells import GRUCell, LSTMCell
from jaxrnn.cells._activations import standard_name

CELLS = ("lstm", "lstm_peephole", "gru_reset_after", "gru_reset_before")


def native_cell(cell: Any) -> str | None:
    """The cell's name in ``CELLS``, if it is there. A subclass may compute anything."""
    if type(cell) is not LSTMCell and type(cell) is not GRUCell:
        return None
    names = (standard_name(cell.gate_activation), standard_name(cell.candidate_activation))
    if names != ("sigmoid", "tanh") or cell.clip is not None:
        return None
    if isinstance(cell, GRUCell):
        return "gru_reset_after" if cell.reset_after else "gru_reset_before"
    if cell.coupled or cell.projection or standard_name(cell.cell_activation) != "tanh":
        return None
    return "lstm_peephole" if cell.peephole else "lstm"


def saved_width(cell: Any) -> int:
    """How many values a step of one row saves besides h: ``CellShape::saved`` for each unit."""
    if isinstance(cell, GRUCell):
        return cell.features * (4 if cell.reset_after else 3)
    return cell.features * 5


def describe(cell: Any) -> str:
    """Names a cell with the options that the kernel looks at."""
    options = [
        f"{name}={getattr(value, '__name__', value)}"
        for name, value in getattr(cell, "__dict__", {}).items()
        if value and (name in ("clip", "coupled", "projection") or name.endswith("activation"))
    ]
    return "a plain function" if cell is None else f"{type(cell).__name__}({', '.join(options)})"
