"""Cells: the arithmetic of one time step, and nothing else."""

from jaxrnn.cells._base import Cell
from jaxrnn.cells._cfc import CfCCell
from jaxrnn.cells._gru import GRUCell
from jaxrnn.cells._layer_norm import LayerNormGRUCell, LayerNormLSTMCell
from jaxrnn.cells._linear import LinearCell
from jaxrnn.cells._lru import LRUCell
from jaxrnn.cells._lstm import LSTMCarry, LSTMCell
from jaxrnn.cells._min_gru import MinGRUCell
from jaxrnn.cells._rglru import RGLRUCell
from jaxrnn.cells._simple import SimpleCell
from jaxrnn.cells._slstm import SLSTMCell

__all__ = [
    "Cell",
    "CfCCell",
    "GRUCell",
    "LRUCell",
    "LSTMCarry",
    "LSTMCell",
    "LayerNormGRUCell",
    "LayerNormLSTMCell",
    "LinearCell",
    "MinGRUCell",
    "RGLRUCell",
    "SLSTMCell",
    "SimpleCell",
]
