import jax
import numpy as np
import pytest

from jaxrnn import sequence
from tests.sequence import oracles
from tests.sequence.oracles import assert_close

INF, NAN = np.inf, np.nan


def in_form(ragged, xs, mask):
    if not ragged:
        return xs, mask
    batch, time = mask.shape
    return sequence.Ragged(xs.reshape(batch * time, -1), time * np.arange(batch + 1)), mask.ravel()


@pytest.mark.parametrize("ragged", [False, True])
def test_mask_picks_the_real_steps(ragged):
    mask = np.array([[0, 1, 0, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 0, 1]])
    xs = np.where(mask[..., None], oracles.normal(0, 3, 5, 2), NAN)

    @jax.jit
    def run(x, mask):
        pooled = [sequence.pool(x, mode, mask=mask) for mode in oracles.MODES]
        return pooled, jax.tree.leaves(sequence.softmax(x, mask=mask))[0].reshape(xs.shape)

    pooled, weights = run(*in_form(ragged, xs, mask))

    kept = [x[real == 1] for x, real in zip(xs, mask, strict=True)]
    for mode, got in zip(oracles.MODES, pooled, strict=True):
        assert_close(got, [oracles.pool(x, mode) for x in kept], mode)
    want = np.zeros(xs.shape)
    want[mask == 1] = np.concatenate([oracles.softmax(x) for x in kept])
    assert_close(weights, want)


def test_mask_and_lengths_combine():
    x = np.array([[1.0], [2.0], [4.0], [8.0]])
    assert sequence.pool(x, "sum", seq_lengths=3, mask=[0, 1, 1, 1]).item() == 6


@pytest.mark.parametrize("ragged", [False, True])
def test_ties_infinities_and_nan(ragged):
    xs = np.array([[1, 3, 3], [9, -INF, -INF], [5, NAN, NAN], [9, 9, 9], [-INF, -1e30, -1e30]])
    mask = np.array([[1, 1, 1], [0, 1, 1], [1, 1, 1], [0, 0, 0], [1, 1, 1]])

    @jax.jit
    def run(xs):
        x, flags = in_form(ragged, xs[..., None], mask)
        values, index = sequence.max_pool(x, mask=flags)
        weights = jax.tree.leaves(sequence.softmax(x, mask=flags))[0]
        return values.sum(), (values[:, 0], index[:, 0], weights.reshape(xs.shape))

    gradient, (values, index, weights) = jax.grad(run, has_aux=True)(xs)

    np.testing.assert_array_equal(values, np.float32([3, -INF, NAN, 0, -1e30]))
    assert index.tolist() == ([1, 4, 7, -1, 13] if ragged else [1, 1, 1, -1, 1])
    assert gradient.tolist() == [[0, 1, 0]] * 3 + [[0, 0, 0], [0, 1, 0]]
    np.testing.assert_array_equal(weights[1:], [[0, 0, 0], [NAN] * 3, [0, 0, 0], [0, 0.5, 0.5]])


def test_a_ragged_may_have_any_trailing_shape():
    scores, flags = oracles.normal(0, 3), np.arange(12).reshape(3, 2, 2) % 3 == 0

    weights = jax.jit(sequence.softmax)(sequence.Ragged(scores, [0, 2, 3]))
    any_flag, _ = jax.jit(sequence.max_pool)(sequence.Ragged(flags, [0, 2, 3]))

    assert_close(weights.values, [*oracles.softmax(scores[:2]), 1])
    assert any_flag.dtype == bool
    np.testing.assert_array_equal(any_flag, [flags[:2].any(0), flags[2]])


def test_a_long_ragged_sum_keeps_its_digits():
    # Added in order in float32, 200,000 tenths are off by 0.2%.
    r = sequence.Ragged(np.full(201_000, 0.1, np.float32), [0, 3, 3, 200_003, 200_700])
    got = jax.jit(lambda r: sequence.pool(r, "sum"))(r)
    assert_close(got, [0.3, 0, 20_000, 69.7])
