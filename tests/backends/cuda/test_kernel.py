"""The CUDA source through the common suite: on the host, and on a GPU if there is one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrnn import GRUCell, LSTMCell, unroll
from jaxrnn.backends import xla
from jaxrnn.backends.cuda import CudaKernel
from jaxrnn.backends.cuda._cells import native_cell
from tests.builtin import case_of
from tests.suite import assert_close, check, random_params

DENSE = {"lengths": False, "mask": False, "resets": False}
CALLS = {
    "lstm": case_of("lstm"),
    "peephole_every_carry": case_of("lstm_peephole", 7, every_carry=True, time_major=True),
    "gru": case_of("gru", batch=9),
    "gru_before": case_of("gru_before", 6),
    "dense_no_bias": case_of("gru", 8, use_bias=False, batch=4, reverse=(False,), **DENSE),
    "one_of_each": case_of("lstm", 1, batch=1, time=1, features=1, reverse=(False,), **DENSE),
    "checkpoints": case_of("gru", 5, mask=False, resets=False, checkpoint_every=4, reverse=(True,)),
    "lstm_bfloat16": case_of("lstm", dtype="bfloat16", reverse=(True,)),
    "gru_bfloat16": case_of("gru", 5, dtype="bfloat16", reverse=(False,)),
    "gru_before_bfloat16": case_of("gru_before", 5, dtype="bfloat16", reverse=(False,)),
}


@pytest.mark.parametrize("call", CALLS)
def test_call(call, kernel):
    check(CALLS[call], kernel)


# The last two leave a block with no units at all.
@pytest.mark.parametrize(
    ("cell", "units", "shared_bytes", "cluster"),
    [("gru", 19, 5000, 2), ("gru_before", 9, 1400, 4), ("lstm", 19, 4000, 8)],
)
def test_a_cluster_shares_weights_too_large_for_a_block(
    cell, units, shared_bytes, cluster, on_host, device
):
    device["shared_bytes"].value = shared_bytes
    check(case_of(cell, units, reverse=(True,)), on_host)
    assert device["last_cluster"].value == cluster


def test_the_widest_lstm_that_an_h100_accepts(on_host, device):
    units = on_host.most_units("lstm", False)
    check(case_of("lstm", units, batch=1, time=2, reverse=(False,), **DENSE), on_host)
    assert units >= 256 and device["last_cluster"].value == 8


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("cell", ["lstm", "gru", "gru_before"])
def test_the_widest_cell_accepted_on_gpu(cell, dtype, on_gpu):

    units = CudaKernel().most_units(native_cell(case_of(cell).cell), dtype == "bfloat16")
    check(case_of(cell, units, batch=9, time=20, dtype=dtype), on_gpu)


def test_members_have_their_own_weights_and_gradients(kernel):
    cell, rng = LSTMCell(5, peephole=True), np.random.default_rng(0)
    members = jax.tree.map(lambda *v: np.stack(v), *(random_params(cell, 2, s) for s in range(3)))
    xs, lengths = rng.standard_normal((3, 5, 4, 2), np.float32), rng.integers(0, 5, (3, 5))

    def gradients(implementation):
        def loss(params, xs, lengths):
            carry, _ = unroll(cell, params, xs, seq_lengths=lengths, implementation=implementation)
            return jnp.sum(carry.c**2)

        return jax.jit(jax.vmap(jax.value_and_grad(loss)))(members, xs, lengths)

    assert_close(gradients(kernel), gradients(xla.Scan()))


def test_nan_in_a_real_step_stays_in_its_row_and_segment(kernel):
    cell, xs, resets = GRUCell(3), np.ones((2, 5, 1), jnp.bfloat16), np.zeros((2, 5), bool)
    xs[0, 1], resets[0, 3] = np.nan, True
    _, ys = unroll(cell, random_params(cell, 1), xs, resets=resets, implementation=kernel)
    np.testing.assert_array_equal(jnp.isnan(ys).any(-1), [[0, 1, 1, 0, 0], [0, 0, 0, 0, 0]])


def test_bfloat16_outputs_are_the_float32_carry_rounded_to_nearest(kernel):
    cell = GRUCell(16)
    xs = np.random.default_rng(0).standard_normal((4, 8, 3)).astype(jnp.bfloat16)
    carries, ys = unroll(cell, random_params(cell, 3), xs, every_carry=True, implementation=kernel)
    assert carries.dtype == np.float32
    np.testing.assert_array_equal(ys, np.asarray(carries).astype(jnp.bfloat16))


def test_a_training_step_is_two_launches_and_no_loop(on_host):
    cell = LSTMCell(3)

    def loss(params):
        return unroll(cell, params, jnp.ones((2, 4, 1)), implementation=on_host)[1].sum()

    text = jax.jit(jax.grad(loss)).lower(random_params(cell, 1)).as_text()
    assert text.count("custom_call @jaxrnn") == 2 and "while" not in text
