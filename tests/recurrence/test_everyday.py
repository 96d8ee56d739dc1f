"""Copying a model, scanning over its step on a mesh, and strict type promotion."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxrnn
from jaxrnn import GRUCell, LSTMCell, Stack
from tests import oracle
from tests.flax_modules.apis import KEY, inputs
from tests.optional import nnx
from tests.suite import assert_close, quick_jit, random_params

XS, NET = inputs(), Stack(LSTMCell(2))
PARAMS, ALL, ZEROS = random_params(NET, 3), np.ones((4, 5), bool), (np.zeros((4, 2)),) * 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_is_equal(duplicate):
    classes = [getattr(jaxrnn, name) for name in jaxrnn.__all__ if name.endswith("Cell")]
    cells = [cls(4) for cls in classes if cls not in (jaxrnn.Cell, jaxrnn.LinearCell)]
    cells.append(jaxrnn.SimpleCell(4, activation=jax.nn.relu, bias_init=jax.nn.initializers.ones))
    net = Stack(cells, bidirectional=True, backward_cell=GRUCell(2, gate_activation=jax.nn.gelu))
    twin = duplicate(net)
    assert twin == net and hash(twin) == hash(net)
    assert twin.cell[-1].activation is jax.nn.relu


@pytest.mark.parametrize("way", ["eager", "jit", "shard_map"])
def test_a_scan_over_step_starts_from_a_carry_like_its_input(way):
    def steps(xs):
        carry = NET.initial_carry(xs.shape[1:2], like=xs[0])
        return jax.lax.scan(lambda carry, x: NET.step(PARAMS, carry, x), carry, xs)[1]

    mesh, spec = jax.make_mesh((4,), ("data",), (AxisType.Explicit,)), jax.P(None, "data")
    run = jax.shard_map(steps, mesh=mesh, out_specs=spec) if way == "shard_map" else steps
    xs = jax.device_put(XS.swapaxes(0, 1), jax.NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        ys = (run if way == "eager" else quick_jit(run))(xs)
    want = oracle.unroll(oracle.lstm(), PARAMS["layer_0"]["forward"], XS, ALL, ~ALL, ZEROS, ZEROS)
    assert_close(ys, want[1].swapaxes(0, 1))


def test_the_modules_place_their_carry_too():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))
    x = jax.device_put(XS[:, 0], jax.NamedSharding(mesh, jax.P("data")))
    in_nnx = nnx.eval_shape(lambda: jaxrnn.nnx.GRU(3, 2, rngs=nnx.Rngs(0)))
    for module in (jaxrnn.linen.GRU(2), in_nnx):
        assert module.initial_carry((4,), like=x)[0].sharding.spec[0] == "data"


def test_strict_promotion_allows_resets_in_reverse():
    resets, own = XS[..., 0] > 0.5, PARAMS["layer_0"]["forward"]
    with jax.numpy_dtype_promotion("strict"):
        got = quick_jit(lambda: jaxrnn.unroll(NET.cell, own, XS, resets=resets, reverse=True))()
    assert_close(got, oracle.unroll(oracle.lstm(), own, XS, ALL, resets, ZEROS, ZEROS, True)[:2])


def test_strict_promotion_allows_bfloat16_with_every_regulariser():
    rates = dict.fromkeys(("dropout", "recurrent_dropout", "weight_dropout", "zoneout"), 0.25)
    net = Stack(jaxrnn.SimpleCell(3), num_layers=2, residual=True, **rates)
    params = random_params(net, 3)
    want = quick_jit(net.apply)(params, XS, key=KEY)
    with jax.numpy_dtype_promotion("strict"):
        got = quick_jit(net.apply)(params, XS.astype(jnp.bfloat16), key=KEY)
    assert got[1].dtype == jnp.bfloat16
    assert_close(got, want, "bfloat16")
