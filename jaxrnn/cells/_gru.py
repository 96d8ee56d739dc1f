"""The gated recurrent unit."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from jaxrnn.cells import _initializers
from jaxrnn.cells._activations import Activation, activate, sigmoid, tanh
from jaxrnn.cells._dense import DenseCell, Product
from jaxrnn.cells._initializers import Initializer
from jaxrnn.cells._stored import Layout, Params, per_unit


@dataclasses.dataclass(frozen=True, kw_only=True)
class GRUCell(DenseCell):
    r"""A GRU (Cho et al., 2014).

    With :math:`a = x W + b` in three blocks r, z, n:

    .. math::
        r = \sigma(a_r + h U_r), \quad z = \sigma(a_z + h U_z), \quad
        n = \tanh(a_n + r (h U_n + d)), \quad h' = z h + (1 - z) n

    The carry and the output are both :math:`h'`.

    Args:
        features: The width of ``h``.
        use_bias: Whether :math:`b` and :math:`d`, stored as ``candidate_bias``, exist.
        reset_after: True is the form above, which PyTorch and Flax use. False is the paper's,
            :math:`n = \tanh(a_n + (r h) U_n)`. Weights do not carry over between the two.
        clip: Bounds the argument of each gate and of the candidate.
        gate_activation: The function used in place of :math:`\sigma`.
        candidate_activation: The function used in place of tanh.
        kernel_init: Initialises ``input_kernel``.
        recurrent_kernel_init: Initialises ``recurrent_kernel``.
        bias_init: Initialises ``bias`` and ``candidate_bias``.
    """

    reset_after: bool = True
    gate_activation: Activation = sigmoid
    candidate_activation: Activation = tanh
    recurrent_kernel_init: Initializer = _initializers.BlockOrthogonal(3)  # noqa: RUF009

    def layout(self, in_features: int) -> Layout:
        layout = self.gate_layout(in_features, 3)
        if self.reset_after and self.use_bias:
            layout["candidate_bias"] = ((self.features,), self.bias_init)
        return layout

    def matrices(self, params: Params) -> dict[str, Array]:
        if self.reset_after:
            return super().matrices(params)
        gates, candidate = jnp.split(params["recurrent_kernel"], [2 * self.features], axis=1)
        return {"recurrent": gates, "candidate": candidate}

    def update(
        self, params: Params, carry: Array, gates: Array, product: Product
    ) -> tuple[Array, Array]:
        h = carry
        a_r, a_z, a_n = jnp.split(gates, 3, axis=-1)
        u = jnp.split(product("recurrent", h), 3 if self.reset_after else 2, axis=-1)
        r = activate(self.gate_activation, a_r + u[0], self.clip)
        z = activate(self.gate_activation, a_z + u[1], self.clip)
        if not self.reset_after:
            recalled = product("candidate", r * h)
        elif self.use_bias:
            recalled = r * (u[2] + per_unit(params["candidate_bias"], u[2]))
        else:
            recalled = r * u[2]
        h = z * h + (1 - z) * activate(self.candidate_activation, a_n + recalled, self.clip)
        return h, h
