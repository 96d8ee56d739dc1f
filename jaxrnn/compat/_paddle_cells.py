"""Cells for Paddle's operators, whose input has already been multiplied by its weights."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrnn.cells import GRUCell, LSTMCell
from jaxrnn.cells._dense import DenseCell, Product, Projected
from jaxrnn.cells._precision import carry_dtype, product_dtype
from jaxrnn.cells._stored import Layout, Params, add_bias
from jaxrnn.compat._paddle_kernels import take_candidate


class ProjectedInput(DenseCell):
    """Takes the place of ``input_kernel``, so that ``x`` only gains the bias."""

    def gate_layout(self, in_features: int, blocks: int) -> Layout:
        layout = super().gate_layout(in_features, blocks)
        del layout["input_kernel"]
        return layout

    def project_input(self, params: Params, x: Float[Array, "*batch gates"]) -> Projected:
        gates = add_bias(params, x.astype(carry_dtype(params, x)))
        return Projected(gates, jnp.zeros_like(x[..., :0], product_dtype(params, x)))


@dataclasses.dataclass(frozen=True)
class ProjectedLSTMCell(LSTMCell, ProjectedInput):
    """The cell of ``dynamic_lstm``."""


@dataclasses.dataclass(frozen=True)
class ProjectedGRUCell(GRUCell, ProjectedInput):
    """The cell of ``dynamic_gru`` in its ``origin_mode``."""


@dataclasses.dataclass(frozen=True)
class AdmittingGRUCell(ProjectedGRUCell):
    """The default cell of ``dynamic_gru``, whose update gate admits the candidate."""

    def update(
        self, params: Params, carry: Array, gates: Array, product: Product
    ) -> tuple[Array, Array]:
        a_rz, a_n = jnp.split(gates, [2 * self.features], axis=-1)
        r, z = jnp.split(self.gate_activation(a_rz + product("recurrent", carry)), 2, axis=-1)
        n = self.candidate_activation(a_n + product("candidate", r * carry))
        h = take_candidate(z, n, carry)
        return h, h
