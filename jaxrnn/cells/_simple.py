"""The ungated recurrent cell."""

import dataclasses

from jaxtyping import Array

from jaxrnn.cells._activations import Activation, activate, tanh
from jaxrnn.cells._dense import DenseCell, Product
from jaxrnn.cells._stored import Layout, Params


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimpleCell(DenseCell):
    r"""An Elman cell, :math:`h' = \tanh(x W + h U + b)`. The carry and output are :math:`h'`.

    Args:
        features: The width of ``h``.
        use_bias: Whether :math:`b` exists.
        clip: Bounds the argument of the activation.
        activation: The function used in place of tanh.
        kernel_init: Initialises ``input_kernel``.
        recurrent_kernel_init: Initialises ``recurrent_kernel``.
        bias_init: Initialises ``bias``.
    """

    activation: Activation = tanh

    def layout(self, in_features: int) -> Layout:
        return self.gate_layout(in_features, 1)

    def update(
        self, params: Params, carry: Array, gates: Array, product: Product
    ) -> tuple[Array, Array]:
        h = activate(self.activation, gates + product("recurrent", carry), self.clip)
        return h, h
