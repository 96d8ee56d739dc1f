"""Modules for ``flax.linen``. A recurrent one's ``params`` are its :class:`jaxrnn.Stack`'s tree."""

from typing import TYPE_CHECKING, Any, Self

import flax.linen as nn

from jaxrnn._flax._linen import Recurrent
from jaxrnn._flax._options import documents_options, make_cell, option_fields, options_of
from jaxrnn._flax._shell import Shell
from jaxrnn.cells import Cell, GRUCell, LSTMCell, SimpleCell
from jaxrnn.recurrence import Stack

__all__ = ["GRU", "LSTM", "RNN", "SimpleRNN"]


@documents_options(Stack, Shell)
class RNN(Recurrent):
    """Layers of any cell: ``carry, ys = RNN(cell).apply(variables, xs)``.

    Args:
        cell: A :class:`jaxrnn.Cell`, or a ``flax.linen.RNNCellBase``, which keeps its variables
            where ``flax.linen.RNN`` has them.
        deterministic: Turns everything random off. As for ``flax.linen.Dropout``, give it here
            or in the call.
    """

    cell: Cell | nn.RNNCellBase

    if TYPE_CHECKING:

        def __init__(self, cell: Cell | nn.RNNCellBase, **options: Any) -> None: ...

    @classmethod
    def from_stack(cls, net: Stack, **options: Any) -> Self:
        """Returns the module that applies ``{"params": tree}`` as ``net`` applies ``tree``."""
        options = options_of(net) | options
        return cls(net.cell, **options)

    @nn.nowrap
    def _cell(self) -> Any:
        return self.cell


@documents_options(LSTMCell, Stack, Shell)
class LSTM(Recurrent, option_fields(LSTMCell)):
    """Layers of :class:`jaxrnn.LSTMCell`.

    Args:
        features: The width of the state.
        deterministic: As for :class:`RNN`.
    """

    features: int

    if TYPE_CHECKING:

        def __init__(self, features: int, **options: Any) -> None: ...

    @nn.nowrap
    def _cell(self) -> Cell:
        return make_cell(LSTMCell, self.features, vars(self))


@documents_options(GRUCell, Stack, Shell)
class GRU(Recurrent, option_fields(GRUCell)):
    """Layers of :class:`jaxrnn.GRUCell`.

    Args:
        features: The width of the state.
        deterministic: As for :class:`RNN`.
    """

    features: int

    if TYPE_CHECKING:

        def __init__(self, features: int, **options: Any) -> None: ...

    @nn.nowrap
    def _cell(self) -> Cell:
        return make_cell(GRUCell, self.features, vars(self))


@documents_options(SimpleCell, Stack, Shell)
class SimpleRNN(Recurrent, option_fields(SimpleCell)):
    """Layers of :class:`jaxrnn.SimpleCell`.

    Args:
        features: The width of the state.
        deterministic: As for :class:`RNN`.
    """

    features: int

    if TYPE_CHECKING:

        def __init__(self, features: int, **options: Any) -> None: ...

    @nn.nowrap
    def _cell(self) -> Cell:
        return make_cell(SimpleCell, self.features, vars(self))
