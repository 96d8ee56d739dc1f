"""Paddle's recurrent operators and jit kernels.

Its sequence operations are in :mod:`jaxrnn.sequence`. Under ``jit``, flags and the names of
activations are static.
"""

from jaxrnn.compat._paddle_kernels import (
    gru_h1,
    gru_ht_part1,
    gru_ht_part2,
    lstm_c1h1,
    lstm_ctht,
    softmax,
    vsigmoid,
    vtanh,
)
from jaxrnn.compat._paddle_operators import dynamic_gru, dynamic_lstm

__all__ = [
    "dynamic_gru",
    "dynamic_lstm",
    "gru_h1",
    "gru_ht_part1",
    "gru_ht_part2",
    "lstm_c1h1",
    "lstm_ctht",
    "softmax",
    "vsigmoid",
    "vtanh",
]
