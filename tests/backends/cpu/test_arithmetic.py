"""The kernels' activations and half-precision conversions, seen through one step of a cell."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrnn import GRUCell, SimpleCell, unroll
from tests.implementations import BUILDS

pytestmark = pytest.mark.parametrize("kernel", BUILDS)

SPECIAL = [0, -0.0, np.inf, -np.inf, np.nan, 3.4e38, -3.4e38, -88.4, -88.7, -88.8, 87.4, 1e-45]
# Every 4099th float32, and the range where the functions bend.
POINTS = np.concatenate(
    [
        np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32),
        np.linspace(-20, 20, 10**6),
        SPECIAL,
    ],
    dtype=np.float32,
)


def one_step(cell, weights, xs, kernel, **options):
    params = {
        "input_kernel": np.float32([weights]),
        "recurrent_kernel": np.zeros((1, len(weights)), "f"),
    }
    return unroll(cell, params, xs[:, None, None], implementation=kernel, **options)


def test_tanh(kernel):
    got = np.asarray(one_step(SimpleCell(1, use_bias=False), [1], POINTS, kernel)[0][:, 0])
    with np.errstate(invalid="ignore"):
        want = np.tanh(POINTS.astype(np.float64))
    np.testing.assert_allclose(got, want, rtol=0, atol=1.5e-7)
    np.testing.assert_allclose(got, want, rtol=4e-7, atol=1e-37)
    np.testing.assert_array_equal(got[np.abs(want) == 1], want[np.abs(want) == 1])


def test_sigmoid(kernel):
    # From h = 1 with a candidate of 0, a GRU's new state is its update gate.
    def gate(z):
        zeros = jnp.zeros((64, 192))
        bias = jnp.concatenate([jnp.zeros(64), z, jnp.zeros(64)])
        params = {"input_kernel": zeros[:1], "recurrent_kernel": zeros, "bias": bias}
        params["candidate_bias"] = jnp.zeros(64)
        options = {"initial_carry": jnp.ones(64), "implementation": kernel}
        return unroll(GRUCell(64), params, jnp.zeros((1, 1)), **options)[0]

    points = POINTS[len(POINTS) % 64 :]
    got = np.asarray(jax.jit(lambda z: jax.lax.map(gate, z))(points.reshape(-1, 64))).ravel()
    with np.errstate(invalid="ignore", over="ignore"):
        want = 1 / (1 + np.exp(-points.astype(np.float64)))
    np.testing.assert_allclose(got, want, rtol=0, atol=1.5e-7)
    np.testing.assert_array_equal(got[np.isinf(points)], want[np.isinf(points)])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_read_exactly_and_written_to_nearest(kernel, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    cell = SimpleCell(1, use_bias=False, activation=jax.nn.relu)
    for scale in (1.5, -1.25):  # exact products, which need rounding to fit
        carry, ys = one_step(cell, [scale], every, kernel)
        with np.errstate(invalid="ignore", over="ignore"):
            wide = every.astype(np.float32)
            normal = ~(np.abs(wide) < 2.0**-126)  # XLA flushes float32's subnormals
            want = np.maximum(np.float32(scale) * wide, 0)
            rounded = want.astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(np.asarray(carry)[normal, 0], want[normal])
        np.testing.assert_array_equal(np.asarray(ys, np.float32)[normal, 0, 0], rounded[normal])
