"""Every JAX transform gives the scan's numbers through the primitive and the other schedules."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrnn import GRUCell, LSTMCell, SimpleCell, Stack, unroll
from jaxrnn.backends import xla
from tests import oracle
from tests.implementations import ACCELERATOR, KERNEL, SCAN, needs_kernel
from tests.suite import Case, assert_close, draw, expect, random_like, random_params, run, total

CELL = GRUCell(3)
PARAMS = random_params(CELL, 2)
ENSEMBLE = jax.tree.map(lambda *v: np.stack(v), *(random_params(CELL, 2, s) for s in range(3)))
LENGTHS = np.array([4, 2, 3])
XS = np.random.default_rng(0).standard_normal((3, 4, 2), np.float32)
XS[np.arange(4) >= LENGTHS[:, None]] = np.nan


def square(tree):
    return sum((v**2).sum() for v in jax.tree.leaves(tree))


def with_bias(bias):
    return PARAMS | {"candidate_bias": bias}


def inside_scan(loss):
    return lambda p: jax.lax.scan(lambda s, x: (s + loss(p, x), None), 0.0, np.stack([XS, -XS]))[0]


def transposed_twice(run, _):
    ys, pullback = jax.vjp(lambda p: run(p)[1], PARAMS)
    return jax.linear_transpose(pullback, ys)((PARAMS,))


TRANSFORMS = {
    "jvp": lambda run, _: jax.jvp(run, (PARAMS,), (PARAMS,)),
    "jacfwd": lambda run, _: jax.jacfwd(lambda b: run(with_bias(b)))(PARAMS["candidate_bias"]),
    "jacrev_of_inputs": lambda run, _: jax.jacrev(lambda x: run(PARAMS, x)[0])(XS),
    "hessian": lambda _, loss: jax.hessian(lambda b: loss(with_bias(b)))(PARAMS["candidate_bias"]),
    "gradient_penalty": lambda _, loss: jax.grad(lambda p: square(jax.grad(loss, 1)(p, XS)))(
        PARAMS
    ),
    "grad_of_jvp": lambda _, loss: jax.grad(lambda p: jax.jvp(loss, (p,), (PARAMS,))[1])(PARAMS),
    "per_example": lambda _, loss: jax.vmap(jax.grad(loss), (None, 0, 0))(PARAMS, XS, LENGTHS),
    "grad_of_vmap": lambda _, loss: jax.grad(
        lambda p: jax.vmap(loss, (None, 1, 0))(p, XS.swapaxes(0, 1), LENGTHS).sum()
    )(PARAMS),
    "ensemble": lambda _, loss: jax.vmap(jax.value_and_grad(loss, (0, 1)), (0, None))(ENSEMBLE, XS),
    "ensemble_of_rows": lambda run, _: jax.vmap(
        lambda p: jax.vmap(run, (None, 0, 0))(p, XS, LENGTHS)
    )(ENSEMBLE),
    "vmap_of_nothing": lambda run, _: jax.vmap(run, (None, 0, 0))(PARAMS, XS[:0], LENGTHS[:0]),
    "checkpoint": lambda _, loss: jax.grad(jax.checkpoint(loss))(PARAMS),
    "second_order_in_scan": lambda _, loss: jax.jvp(
        jax.grad(inside_scan(loss)), (PARAMS,), (PARAMS,)
    ),
    "transposed_twice": transposed_twice,
}


@functools.cache
def transformed(name, implementation):
    def run(params, xs=XS, lengths=LENGTHS):
        return unroll(CELL, params, xs, seq_lengths=lengths, implementation=implementation)

    return jax.jit(lambda: TRANSFORMS[name](run, lambda *a: square(run(*a))))()


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("implementation", [KERNEL, ACCELERATOR])
def test_transform_agrees_with_the_plain_scan(name, implementation):
    assert_close(transformed(name, implementation), transformed(name, xla.Scan()))


@pytest.mark.parametrize("name", ["hessian", "per_example", "ensemble", "transposed_twice"])
def test_transform_passes_through_the_choice_of_platform(name):
    assert_close(transformed(name, None), transformed(name, xla.Scan()))


@pytest.mark.parametrize("checkpoint_every", [None, 2])
@pytest.mark.parametrize("implementation", [SCAN, ACCELERATOR, KERNEL])
def test_second_derivatives_match_the_oracle(implementation, checkpoint_every, x64):
    case = Case(
        CELL, oracle.gru(), reverse=(True,), dtype="float64", checkpoint_every=checkpoint_every
    )
    point, flags, real = draw(case)
    rng = np.random.default_rng(1)
    u, v = random_like(rng, point, "float64"), random_like(rng, point, "float64")

    def slope(at):
        return total(jax.grad(lambda p: square(run(case, implementation, p, flags)))(at), u)

    def true_slope(step):
        at = jax.tree.map(lambda x, dx: x + step * dx, point, v)
        return oracle.directional_derivative(lambda p: square(expect(case, p, flags, real)), at, u)

    got = jax.jit(lambda: [jax.jvp(slope, (point,), (v,))[1], total(jax.grad(slope)(point), v)])()
    # A central difference over 1e-5 is off by about its square.
    np.testing.assert_allclose(got, (true_slope(1e-5) - true_slope(-1e-5)) / 2e-5, rtol=1e-7)


@needs_kernel
def test_it_runs_without_jit_and_under_debug_nans():
    def loss(params, implementation):
        xs = np.nan_to_num(XS)
        return square(unroll(CELL, params, xs, seq_lengths=LENGTHS, implementation=implementation))

    want = jax.grad(loss)(PARAMS, xla.Scan())
    for mode in (jax.disable_jit, lambda: jax.debug_nans(True)):
        with mode():
            assert_close(jax.grad(loss)(PARAMS, None), want)


def custom_calls(function, *arguments):
    text = jax.jit(function).lower(*arguments).compile().as_text()
    assert " while(" not in text
    return [line for line in text.splitlines() if 'custom_call_target="jaxrnn' in line]


@needs_kernel
@pytest.mark.parametrize(
    "cell",
    [LSTMCell(3), GRUCell(3), GRUCell(3, reset_after=False), SimpleCell(3, activation=jax.nn.relu)],
    ids=["lstm", "gru", "gru_before", "relu"],
)
def test_a_training_step_is_two_custom_calls_a_layer_and_no_loop(cell):
    net = Stack(cell, num_layers=2, bidirectional=True)
    step = jax.grad(lambda p: square(net.apply(p, XS, seq_lengths=LENGTHS, resets=XS[..., 0] > 0)))
    assert len(custom_calls(step, random_params(net, 2))) == 4


@needs_kernel
def test_vmap_over_weights_and_rows_is_one_call():
    run = jax.vmap(jax.vmap(lambda p, x: unroll(CELL, p, x), (None, 0)), (0, None))
    (call,) = custom_calls(run, ENSEMBLE, XS)
    assert "f32[3,3,4,2]" in call


@needs_kernel
def test_nothing_unasked_is_computed():
    def last(params, xs):
        return square(unroll(CELL, params, xs)[0])

    (alone,) = custom_calls(last, PARAMS, jnp.asarray(XS))
    assert "0.ys" not in alone and "0.saved" not in alone
    _, of_weights = custom_calls(jax.grad(last), PARAMS, jnp.asarray(XS))
    assert "d_input_kernel" in of_weights
    assert "d_xs" not in of_weights and "d_ys" not in of_weights
    _, of_inputs = custom_calls(jax.grad(last, 1), PARAMS, jnp.asarray(XS))
    assert "d_xs" in of_inputs and "d_input_kernel" not in of_inputs
