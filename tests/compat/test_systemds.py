"""SystemDS's LSTM, against its recordings, and Kahan summation against a NumPy loop."""

import jax
import numpy as np
import pytest

from jaxrnn.compat import systemds
from jaxrnn.compat._kahan import kahan_affine
from tests import oracle, recordings
from tests.compat.helpers import (
    assert_close,
    assert_reproduces,
    assert_runs_on_kernel,
    normal,
)

INPUTS = ("X", "W", "b", "out0", "c0")
OUTPUTS = ("out", "c", "cache_out", "cache_c", "cache_ifog")
SHAPES = (3, 8), (7, 20), (1, 20), (3, 5), (3, 5)  # N = 3, T = 4, D = 2, M = 5


@pytest.mark.parametrize("name", recordings.names("systemds_*"))
def test_forward_and_backward_match_recording(name, x64):
    recording = recordings.load(name)
    given, sequences = recording.inputs | recording.params, recording.attrs["return_sequences"]
    inputs = [given[k] if given[k].any() else None for k in INPUTS]

    @jax.jit
    def run(inputs, dout, dc):
        outputs = systemds.lstm(*inputs, sequences)
        return outputs, systemds.lstm_backward(*inputs, sequences, dout, dc, *outputs[2:])

    outputs, gradients = run(inputs, recording.cotangents["out"], recording.cotangents["c"])

    assert {v.dtype for v in outputs + gradients} == {np.dtype(np.float64)}
    assert_close(outputs, [recording.outputs[k] for k in OUTPUTS])
    assert_close(gradients, [recording.gradients[k] for k in INPUTS])


def test_kahan_matches_recording_with_the_plain_gradient():
    recording = recordings.load("systemds_lstm_partial_tiles")

    def forward(v):
        outputs = systemds.lstm(**v, return_sequences=True, kahan=True)
        return dict(zip(OUTPUTS, outputs, strict=True))

    assert_reproduces(recording, forward)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_compensation_survives_compilation(dtype, optimised):
    # Each small term is lost when added to the large bias, which the recurrent term then cancels.
    large, count = 2 / np.finfo(dtype).eps, 64
    X, out0 = np.ones((1, count), dtype), np.ones((1, 1), dtype)
    W = np.tile(np.array([[1 / 32]] * count + [[-large]], dtype), 4)
    b = np.full((1, 4), large, dtype)
    assert np.cumsum(np.r_[b[0, 0], W[:, 0]], dtype=dtype)[-1] == 0  # the true sum is 2

    def run(X, W, b, out0):
        return systemds.lstm(X, W, b, out0, None, False, kahan=True)

    with jax.enable_x64(dtype == np.float64):
        # As constants too, which the compiler is freer to rearrange.
        results = [jax.jit(run)(X, W, b, out0), jax.jit(lambda: run(X, W, b, out0))()]

    gate, candidate = oracle.sigmoid(2.0), np.tanh(2.0)
    for _, c, _, _, gates in results:
        assert_close(
            (c, gates), (np.array([[gate * candidate]]), np.array([[*[gate] * 3, candidate]]))
        )


def test_kahan_sum_has_the_bits_of_the_sequential_algorithm(optimised):
    x, matrix, bias = normal(0, (5, 200), (200, 19), (19,), dtype=np.float32)
    total, error = np.tile(bias, (5, 1)), np.float32(0)
    for column, row in zip(x.T, matrix, strict=True):
        term = np.outer(column, row) + error
        total, error = total + term, term - ((total + term) - total)
    np.testing.assert_array_equal(jax.jit(kahan_affine)(x, matrix, bias), total)


def test_kahan_keeps_the_latest_infinity():
    inf, nan = np.inf, np.nan
    terms = [[inf, 1, 2], [1, -inf, 2], [inf, -inf, 1], [-inf, 1, inf], [inf, nan, 1], [1, nan, 2]]
    W = np.vstack([np.ones((3, 4)), np.zeros((1, 4))])
    gates = systemds.lstm(np.array(terms), W, None, None, None, False, kahan=True)[4]
    np.testing.assert_array_equal(gates.reshape(6, 4)[:, 3], [1, -1, -1, 1, 1, nan])


@pytest.mark.parametrize("kahan", [False, True])
def test_float32_under_vmap(kahan):
    recording = recordings.load("systemds_lstm_sequences")
    given = recording.inputs | recording.params
    X, W, b, out0, c0 = (given[k].astype(np.float32) for k in INPUTS)

    def row(X, out0, c0):
        return systemds.lstm(X[None], W, b, out0[None], c0[None], True, kahan=kahan)

    out, c, *caches = jax.jit(jax.vmap(row))(X, out0, c0)
    got = [out[:, 0], c[:, 0], *(np.hstack(cache) for cache in caches)]
    assert {v.dtype for v in got} == {np.dtype(np.float32)}
    assert_close(got, [recording.outputs[k] for k in OUTPUTS])


def test_no_steps_pass_the_states_and_their_cotangents():
    X, W, _, out0, c0 = normal(0, (3, 0), *SHAPES[1:], dtype=np.float32)
    out, c, *caches = systemds.lstm(X, W, None, out0, c0, False)
    gradients = systemds.lstm_backward(X, W, None, out0, c0, False, c0, None, *caches)
    assert [v.shape for v in caches] == [(0, 15), (0, 15), (0, 60)]
    assert_close((out, c, *gradients), (out0, c0, X, 0 * W, np.zeros((1, 20)), c0, 0 * c0))


def test_recurrence_runs_on_the_kernel():
    assert_runs_on_kernel(lambda *v: systemds.lstm(*v, True), *normal(0, *SHAPES, dtype=np.float32))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("X", (3, 7), r"X must be \(N, T\*D\).*D = 2"),
        ("X", (3, 4, 2), "X must be a matrix"),
        ("W", (7, 18), "W must hold 4 gates"),
        ("W", (5, 20), "more than 5 rows"),
        ("b", (20, 1), r"b must have shape \(1, 20\)"),
        ("out0", (5,), r"out0 must have shape \(3, 5\)"),
        ("c0", (2, 5), r"c0 must have shape \(3, 5\)"),
        ("dout", (3, 5), r"dout must have shape \(3, 20\).*given_sequences=True"),
        ("dc", (3, 20), r"dc must have shape \(3, 5\)"),
        ("cache_out", (3, 20), r"cache_out must have shape \(4, 15\)"),
        ("cache_c", (4, 60), r"cache_c must have shape \(4, 15\)"),
        ("cache_ifog", (4, 15), r"cache_ifog must have shape \(4, 60\)"),
    ],
)
def test_bad_shape_is_named(name, shape, message):
    shapes = dict(zip(INPUTS, SHAPES, strict=True), dout=(3, 20), dc=(3, 5))
    shapes |= {"cache_out": (4, 15), "cache_c": (4, 15), "cache_ifog": (4, 60), name: shape}
    with pytest.raises(ValueError, match=message):
        systemds.lstm_backward(**{k: np.zeros(v) for k, v in shapes.items()}, given_sequences=True)
