"""Gate pre-activations that were formed outside a cell."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrnn.cells import LSTMCarry, LSTMCell
from jaxrnn.cells._precision import carry_dtype, cast_floats
from jaxrnn.cells._stored import Params

LSTM_ORDER = "ifgo"
GRU_ORDER = "rzn"


def finish_lstm(
    cell: LSTMCell,
    params: Params,
    gates: Float[Array, "*batch 4*hidden"],
    c: Float[Array, "*batch hidden"],
) -> LSTMCarry:
    """Runs ``cell``'s step on pre-activations that already hold the recurrent product."""
    dtype = jnp.result_type(gates, c, *params.values())
    params, gates, c = cast_floats((params, gates, c), carry_dtype(params, gates, c))
    carry, _ = cell.update(params, (c, None), gates, lambda name, h: jnp.zeros_like(gates))
    return cast_floats(carry, dtype)
