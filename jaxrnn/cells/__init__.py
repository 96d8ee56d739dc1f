"""Cells: the arithmetic of one time step, and nothing else."""

from jaxrnn.cells._base import Cell
from jaxrnn.cells._gru import GRUCell
from jaxrnn.cells._lstm import LSTMCarry, LSTMCell
from jaxrnn.cells._simple import SimpleCell

__all__ = ["Cell", "GRUCell", "LSTMCarry", "LSTMCell", "SimpleCell"]
