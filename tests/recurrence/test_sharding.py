"""Batch-sharded inputs, in each of JAX's three ways."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxrnn import GRUCell, LSTMCell, Stack, unroll
from tests.implementations import ACCELERATOR, needs_kernel
from tests.suite import assert_close, random_params

NET = Stack(LSTMCell(3), bidirectional=True)
PARAMS = random_params(NET, 2)
RNG = np.random.default_rng(0)
BATCH = (
    RNG.standard_normal((8, 5, 2), np.float32),
    RNG.integers(0, 6, 8),
    RNG.random((8, 5)) < 0.3,
)


def mesh_of(kind):
    return jax.make_mesh((4,), ("data",), (AxisType.Auto if kind == "auto" else AxisType.Explicit,))


def shard(mesh, tree, *spec):
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P(*spec)))


def loss(params, batch, **options):
    xs, lengths, resets = batch
    result = NET.apply(params, xs, seq_lengths=lengths, resets=resets, **options)
    return sum((v**2).sum() for v in jax.tree.leaves(result))


@functools.cache
def on_one_device(**options):
    return jax.jit(jax.grad(functools.partial(loss, **options)))(PARAMS, BATCH)


def data_parallel(kind, **options):
    mesh, local = mesh_of(kind), functools.partial(loss, **options)
    whole = local
    if kind == "shard_map":
        whole = jax.shard_map(
            lambda *a: jax.lax.psum(local(*a), "data"),
            mesh=mesh,
            in_specs=(jax.P(), jax.P("data")),
            out_specs=jax.P(),
        )
    arguments = shard(mesh, PARAMS), shard(mesh, BATCH, "data")
    with jax.set_mesh(mesh) if kind == "set_mesh" else contextlib.nullcontext():
        step = jax.jit(jax.grad(whole)).lower(*arguments).compile()
    return step(*arguments), step.as_text()


@needs_kernel
@pytest.mark.parametrize("kind", ["auto", "explicit", "set_mesh", "shard_map"])
@pytest.mark.sampled(one_in=2)
def test_gradients_are_one_devices_and_nothing_is_gathered(kind):
    gradients, text = data_parallel(kind)
    assert_close(gradients, on_one_device())
    assert "all-gather" not in text
    assert ("jaxrnn_cpu" in text, " while(" in text) == (kind != "auto", kind == "auto")


@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
@pytest.mark.parametrize("implementation", ["xla", ACCELERATOR])
@pytest.mark.sampled(one_in=4)
def test_the_scan_is_sharded_alike(kind, implementation):
    gradients, text = data_parallel(kind, implementation=implementation)
    assert_close(gradients, on_one_device())
    assert "all-gather" not in text


@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
@pytest.mark.sampled(one_in=2)
def test_with_checkpoints_and_every_carry(kind):
    gradients, text = data_parallel(kind, every_carry=True, checkpoint_every=2)
    assert_close(gradients, on_one_device(every_carry=True))
    assert "all-gather" not in text


def test_an_auto_mesh_that_shows_only_inside_the_program():
    rows = jax.NamedSharding(mesh_of("auto"), jax.P("data"))
    step = jax.jit(jax.grad(lambda p, b: loss(p, jax.lax.with_sharding_constraint(b, rows))))
    assert_close(step(PARAMS, BATCH), on_one_device())
    step = jax.jit(jax.grad(loss), in_shardings=(None, rows)).lower(PARAMS, BATCH).compile()
    assert_close(step(PARAMS, BATCH), on_one_device())
    assert "all-gather" not in step.as_text()


@needs_kernel
@pytest.mark.parametrize("order", ["vmap_of_grad", "grad_of_vmap"])
def test_vmap_over_the_sharded_axis(order):
    def summed(function):
        each = jax.vmap(function, (None, 0))
        return lambda *a: jax.tree.map(lambda v: v.sum(0), each(*a))

    mesh = mesh_of("explicit")
    arguments = shard(mesh, PARAMS), shard(mesh, BATCH, "data")
    with jax.set_mesh(mesh):
        step = summed(jax.grad(loss)) if order == "vmap_of_grad" else jax.grad(summed(loss))
        step = jax.jit(step).lower(*arguments).compile()
    assert_close(step(*arguments), on_one_device())
    assert "jaxrnn_cpu" in step.as_text() and "all-gather" not in step.as_text()


@needs_kernel
@pytest.mark.parametrize("spec", [(), ("data",), (("data", "model"),)])
def test_a_mesh_with_an_axis_to_spare_keeps_the_kernel(spec):
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    arguments = shard(mesh, PARAMS), shard(mesh, BATCH, *spec)
    step = jax.jit(jax.grad(loss)).lower(*arguments).compile()
    assert_close(step(*arguments), on_one_device())
    assert "jaxrnn_cpu" in step.as_text() and "all-gather" not in step.as_text()


def test_outside_jit_with_unsharded_weights_and_flags():
    cell, (xs, lengths, _) = GRUCell(3), BATCH
    params = random_params(cell, 2)
    sharded = shard(mesh_of("explicit"), xs.swapaxes(0, 1), None, "data")
    carry, ys = unroll(cell, params, sharded, seq_lengths=lengths, time_major=True)
    assert (carry.sharding.spec[0], ys.sharding.spec[1]) == ("data", "data")
    assert_close((carry, np.swapaxes(ys, 0, 1)), unroll(cell, params, xs, seq_lengths=lengths))


def test_a_sharded_time_axis_is_refused():
    xs = shard(mesh_of("explicit"), np.zeros((3, 8, 2), np.float32), None, "data")
    with pytest.raises(ValueError, match="xs is sharded along time"):
        NET.apply(PARAMS, xs)
