"""The recurrent modules among linen's own machinery."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors
from flax.core import freeze

import jaxrnn
from jaxrnn import linen
from tests.flax_modules.apis import KEY, Total, inputs, shapes
from tests.suite import assert_close, random_params


class Noisy(Total):
    uses_key = True

    def step(self, params, carry, x, key):
        return super().step(params, carry, x if key is None else jax.random.normal(key, x.shape))


def test_from_stack_applies_a_stacks_tree():
    cells = {"cell": jaxrnn.GRUCell(4), "backward_cell": jaxrnn.SimpleCell(2)}
    net = jaxrnn.Stack(**cells, bidirectional=True)
    module, tree = linen.RNN.from_stack(net, implementation="xla"), random_params(net, 3)
    assert module.stack == net
    want = net.apply(tree, inputs(), implementation="xla")
    assert_close(module.apply(freeze({"params": tree}), inputs()), want)


@pytest.mark.parametrize(
    "module",
    [linen.SimpleRNN(4, num_layers=2, dropout=0.5), linen.RNN(Noisy())],
    ids=["own", "cell"],
)
def test_randomness_follows_linens_dropout(module):
    xs, tree = inputs(), random_params(module.stack, 3)

    def run(module, seed=None, **keywords):
        rngs = {} if seed is None else {"dropout": jax.random.key(seed)}
        return module.apply({"params": tree}, xs, rngs=rngs, **keywords)[1]

    off = module.stack.apply(tree, xs)[1]
    assert_close(run(module, 0, deterministic=True), off)
    assert_close(run(module.copy(deterministic=True)), off)
    first, again, other = (run(module, seed, deterministic=False) for seed in (0, 0, 1))
    assert_close(first, again)
    assert not np.allclose(first, off)
    assert not np.allclose(first, other)
    with pytest.raises(ValueError, match='"deterministic" must be passed'):
        run(module)
    with pytest.raises(errors.InvalidRngError, match="dropout"):
        run(module, deterministic=False)


class Decoder(nn.Module):
    """Uses one layer first inside ``nn.scan``, and then twice more."""

    @nn.compact
    def __call__(self, xs):
        rnn = linen.GRU(4, learn_initial_carry=True, dropout=0.5, name="rnn")
        scan = nn.scan(
            lambda rnn, carry, x: rnn.step(carry, x),
            variable_broadcast="params",
            split_rngs={"params": False},
            in_axes=1,
            out_axes=1,
        )
        scanned = scan(rnn, rnn.initial_carry((4,)), xs)
        return scanned, rnn(xs), rnn.step(rnn.initial_carry((4,)), xs[:, 0])[1]


def test_step_and_initial_carry_work_under_init_and_scan():
    made, variables = jax.jit(Decoder().init_with_output)(KEY, inputs())
    assert set(variables["params"]["rnn"]) == {"layer_0", "initial_carry"}
    moved = jax.tree.map(lambda v: np.asarray(v) + 0.1, variables)
    for scanned, whole, first in (made, jax.jit(Decoder().apply)(moved, inputs())):
        assert_close((scanned, first), (whole, whole[1][:, 0]))


def test_init_by_step_gives_the_same_tree():
    module = linen.LSTM(4, num_layers=2, param_dtype=jnp.bfloat16)
    carry = module.initial_carry((4,))
    assert shapes(carry) == shapes(module.stack.initial_carry((4,)))
    by_step = jax.eval_shape(lambda: module.init(KEY, carry, inputs(4, 3), method="step"))
    want = jax.eval_shape(lambda: module.stack.init(KEY, 3, dtype=jnp.bfloat16))
    assert shapes(by_step) == {"params": shapes(want)}


def test_apply_neither_initialises_nor_traces_again():
    calls = []

    def activation(x):
        calls.append("traced")
        return x

    def fresh():
        return linen.SimpleRNN(4, activation=activation, bias_init=lambda *_: calls.append("init"))

    variables = {"params": random_params(jaxrnn.Stack(jaxrnn.SimpleCell(4)), 3)}
    fresh().apply(variables, inputs())
    assert set(calls) == {"traced"}
    calls.clear()
    fresh().apply(variables, inputs(), mutable=True)
    assert calls == []


def test_a_tree_that_does_not_fit_raises():
    plain, learned = linen.GRU(4), linen.GRU(4, learn_initial_carry=True)
    tree = random_params(plain.stack, 3)
    for module, params, message in [
        (plain, {}, "params must have the keys"),
        (plain, tree | {"layer_1": tree["layer_0"]}, "num_layers=1"),
        (plain, tree | {"initial_carry": (np.zeros(4),)}, "needs learn_initial_carry=True"),
        (learned, tree, r"needs params\['initial_carry'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            module.apply({"params": params}, inputs())
    with pytest.raises(ValueError, match="method='initial_carry'"):
        learned.initial_carry((4,))
