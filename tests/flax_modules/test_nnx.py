"""The recurrent modules among NNX's own machinery."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrnn
from tests.flax_modules.apis import inputs, pure, shapes
from tests.optional import nnx
from tests.suite import assert_close, random_params

# Cheaper to compile than the defaults.
NORMAL = dict.fromkeys(("kernel_init", "recurrent_kernel_init"), nnx.initializers.normal(0.5))


def gru(rngs=None, **options):
    return jaxrnn.nnx.GRU(3, 3, rngs=nnx.Rngs(0) if rngs is None else rngs, **NORMAL | options)


def test_three_ways_to_load_a_stacks_tree():
    net = gru().stack
    tree = random_params(net, 3)
    updated, (graph, state) = gru(), nnx.split(gru())
    nnx.update(updated, tree)
    nnx.replace_by_pure_dict(state, tree)
    made = jaxrnn.nnx.RNN.from_stack(3, net, tree, rngs=nnx.Rngs(0))
    for module in (updated, nnx.merge(graph, state), made):
        assert_close(module(inputs()), net.apply(tree, inputs()))
    with pytest.raises(ValueError, match=r"params must be built like .* for in_features=3"):
        jaxrnn.nnx.RNN.from_stack(3, net, random_params(net, 2), rngs=nnx.Rngs(0))


def test_equal_options_need_no_retrace():
    traces = []

    @nnx.jit
    def run(module):
        traces.append(None)
        return jax.tree.leaves(module.initial_carry((2,)))

    modules = [
        gru(bias_init=nnx.initializers.normal(), dtype=dtype, learn_initial_carry=True)
        for dtype in ("float32", jnp.float32)
    ]
    assert nnx.graphdef(modules[0]) == nnx.graphdef(modules[1])
    assert [run(module)[0].shape for module in modules] == [(2, 3)] * 2
    assert len(traces) == 1
    assert nnx.graphdef(gru()) != nnx.graphdef(gru(reverse=True))


def test_randomness_follows_nnxs_dropout():
    module, xs = gru(num_layers=2, dropout=0.5), inputs()
    off = module.stack.apply(pure(module), xs)[1]
    run = nnx.jit(lambda module: module(xs)[1])
    first, second = run(module), run(module)
    assert not np.allclose(first, second)
    assert not np.allclose(first, off)
    assert_close(module(xs, deterministic=True)[1], off)
    assert_close(nnx.view(module, deterministic=True)(xs)[1], off)
    module.eval()
    assert_close(module(xs)[1], off)
    module.train()
    key = nnx.Rngs(7).dropout()
    want = module.stack.apply(pure(module), xs, key=key)
    for rngs in (key, nnx.Rngs(7), nnx.Rngs(7).dropout):
        assert_close(module(xs, rngs=rngs), want)


def test_keys_and_flags_are_needed_only_when_something_is_random():
    quiet = gru(nnx.Rngs(params=0), dropout=0.5, deterministic=None)
    assert quiet(inputs())[1].shape == (4, 5, 3)
    assert not nnx.state(gru(), nnx.RngState)
    with pytest.raises(ValueError, match="no 'dropout' stream"):
        gru(nnx.Rngs(params=0), num_layers=2, dropout=0.5)(inputs())
    with pytest.raises(ValueError, match="deterministic is None"):
        gru(num_layers=2, dropout=0.5, deterministic=None)(inputs())
    with pytest.raises(ValueError, match=r"rngs must be such as nnx\.Rngs"):
        gru(jax.random.key(0))


def test_optimizer_trains_the_learned_carry():
    module = gru(learn_initial_carry=True)
    before, optimizer = pure(module), nnx.Optimizer(module, optax.sgd(1.0), wrt=nnx.Param)

    @nnx.jit
    def train(module, optimizer):
        gradients = nnx.grad(lambda module: module(inputs())[1].sum())(module)
        optimizer.update(module, gradients)
        return nnx.to_pure_dict(gradients)

    gradients = train(module, optimizer)
    assert_close(pure(module), jax.tree.map(np.subtract, before, gradients))
    assert np.all(gradients["initial_carry"][0] != 0)
    assert_close(module.initial_carry((2,))[0][1], -gradients["initial_carry"][0])
    passed = jax.jit(lambda module: module)(module)  # as a plain pytree
    assert_close(passed.initial_carry((2,)), module.initial_carry((2,)))


def test_ensembles_and_scans():
    @nnx.jit
    def run(keys, xs):
        ensemble = nnx.vmap(lambda key: gru(nnx.Rngs(key), learn_initial_carry=True))(keys)
        each = nnx.vmap(lambda module: module(xs))(ensemble)
        member = jax.tree.map(lambda v: v[1], ensemble)
        scan = nnx.scan(
            lambda module, carry, x: module.step(carry, x),
            in_axes=(None, nnx.Carry, 1),
            out_axes=(nnx.Carry, 1),
        )
        return each, member(xs), scan(member, member.initial_carry((4,)), xs)

    each, alone, by_steps = run(jax.random.split(jax.random.key(0), 2), inputs())
    assert_close(jax.tree.map(lambda v: v[1], each), alone)
    assert_close(by_steps, alone)
    assert not np.allclose(*each[1])


def test_param_dtype_sets_parameters_but_not_the_carry():
    module = gru(param_dtype=jnp.bfloat16, learn_initial_carry=True)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(pure(module))} == {"bfloat16"}
    assert shapes(module.initial_carry((4,))) == shapes(
        nnx.eval_shape(lambda m: m(inputs())[0], module)
    )


def test_initial_carry_stays_a_method_after_tabulate():
    module = gru(learn_initial_carry=True)
    assert "Total Parameters: 69 " in nnx.tabulate(module, inputs())
    assert nnx.clone(module).initial_carry((2,))[0].shape == (2, 3)
