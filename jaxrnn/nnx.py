"""Modules for ``flax.nnx``. A recurrent one's ``Param``s are its :class:`jaxrnn.Stack`'s tree."""

from typing import Any, Self

from flax import nnx
from jaxtyping import PyTree

from jaxrnn._flax._nnx import Recurrent
from jaxrnn._flax._options import documents_options, make_cell, options_of, takes_options
from jaxrnn._flax._shell import Shell
from jaxrnn.cells import GRUCell, LSTMCell, SimpleCell
from jaxrnn.recurrence import Stack

__all__ = ["GRU", "LSTM", "RNN", "SimpleRNN"]


@documents_options(Stack, Shell)
class RNN(Recurrent):
    """Layers of any cell: ``carry, ys = RNN(in_features, cell, rngs=rngs)(xs)``.

    Args:
        in_features: The input without batch and time axes, as for :meth:`jaxrnn.Cell.init`.
        cell: A :class:`jaxrnn.Cell`, or a ``flax.nnx.RNNCellBase``, which is kept as ``cell`` as
            in ``flax.nnx.RNN``. For several layers of the latter, a function
            ``(in_features, rngs=) -> cell``.
        rngs: The ``params`` stream, and ``dropout`` if anything is random.
        deterministic: Turns everything random off. ``train()`` and ``eval()`` set it.
        context: For several layers of a cell that uses one, as for :meth:`jaxrnn.Stack.init`.
    """

    @takes_options(Stack, Shell)
    def __init__(
        self,
        in_features: Any,
        cell: Any,
        *,
        rngs: nnx.Rngs,
        deterministic: bool | None = False,
        context: PyTree = None,
        **options: Any,
    ) -> None:
        super().__init__(in_features, cell, options, deterministic, rngs, context)

    @classmethod
    def from_stack(
        cls, in_features: Any, net: Stack, params: PyTree = None, *, rngs: nnx.Rngs, **options: Any
    ) -> Self:
        """Returns the module that computes what ``net`` does, with ``params`` if they are given."""
        options = options_of(net) | options
        module = cls(in_features, net.cell, rngs=rngs, **options)
        if params is not None:
            module._assign(params)
        return module


@documents_options(LSTMCell, Stack, Shell)
class LSTM(Recurrent):
    """Layers of :class:`jaxrnn.LSTMCell`.

    Args:
        in_features: The width of the input.
        features: The width of the state.
        rngs: As for :class:`RNN`.
        deterministic: As for :class:`RNN`.
    """

    @takes_options(LSTMCell, Stack, Shell)
    def __init__(
        self,
        in_features: int,
        features: int,
        *,
        rngs: nnx.Rngs,
        deterministic: bool | None = False,
        **options: Any,
    ) -> None:
        self.features = features
        super().__init__(
            in_features, make_cell(LSTMCell, features, options), options, deterministic, rngs
        )


@documents_options(GRUCell, Stack, Shell)
class GRU(Recurrent):
    """Layers of :class:`jaxrnn.GRUCell`.

    Args:
        in_features: The width of the input.
        features: The width of the state.
        rngs: As for :class:`RNN`.
        deterministic: As for :class:`RNN`.
    """

    @takes_options(GRUCell, Stack, Shell)
    def __init__(
        self,
        in_features: int,
        features: int,
        *,
        rngs: nnx.Rngs,
        deterministic: bool | None = False,
        **options: Any,
    ) -> None:
        self.features = features
        super().__init__(
            in_features, make_cell(GRUCell, features, options), options, deterministic, rngs
        )


@documents_options(SimpleCell, Stack, Shell)
class SimpleRNN(Recurrent):
    """Layers of :class:`jaxrnn.SimpleCell`.

    Args:
        in_features: The width of the input.
        features: The width of the state.
        rngs: As for :class:`RNN`.
        deterministic: As for :class:`RNN`.
    """

    @takes_options(SimpleCell, Stack, Shell)
    def __init__(
        self,
        in_features: int,
        features: int,
        *,
        rngs: nnx.Rngs,
        deterministic: bool | None = False,
        **options: Any,
    ) -> None:
        self.features = features
        super().__init__(
            in_features, make_cell(SimpleCell, features, options), options, deterministic, rngs
        )
