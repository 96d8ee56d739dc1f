import functools

import haiku as hk
import jax
import numpy as np
import pytest

from jaxrnn import interop
from tests.interop import support

CORES = [hk.LSTM, hk.GRU, hk.VanillaRNN, functools.partial(hk.VanillaRNN, double_bias=False)]


class Model(hk.Module):
    def __init__(self, make):
        super().__init__()
        self.core = make()

    def __call__(self, xs):
        return hk.dynamic_unroll(self.core, xs, self.core.initial_state(xs.shape[1]))


@pytest.mark.parametrize("seed", range(8))
def test_random_core_inside_a_module(seed):
    rng = np.random.default_rng(seed)
    hidden, width = map(int, rng.integers(1, 12, 2))
    make = functools.partial(CORES[seed % 4], hidden, name=None if seed < 4 else "memory")
    model, xs = hk.transform(lambda xs: Model(make)(xs)), support.normal(rng, 6, 3, width)
    shapes = jax.eval_shape(model.init, jax.random.key(0), xs)
    weights = jax.tree.map(lambda leaf: support.normal(rng, *leaf.shape), shapes)
    want, state = model.apply(weights, None, xs)

    net, params = interop.from_haiku(weights)
    carry, ys = net.apply(params, xs, time_major=True)
    support.assert_close((ys, jax.tree.leaves(carry)[::-1]), (want, state))
