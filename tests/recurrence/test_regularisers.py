"""Each regulariser against its paper's equations, with the masks read back from probe cells."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn.backends.cpu import CpuKernel
from jaxrnn.backends.xla import ACCELERATOR
from tests import oracle
from tests.suite import assert_close, random_params

KEY, RATE = jax.random.key(0), 0.25
XS = np.random.default_rng(0).standard_normal((6, 5, 4), np.float32)


@dataclasses.dataclass(frozen=True)
class Probe(jaxrnn.Cell):
    """Outputs its input, its weights, or its carry, which counts steps."""

    shows: str

    def init(self, key, in_features):
        return {"recurrent_kernel": jnp.ones(in_features), "other": jnp.ones(())}

    def initial_carry(self, batch_shape):
        zeros = jnp.zeros((*batch_shape, 100))
        return zeros, zeros, jnp.zeros(batch_shape, jnp.int32)

    def step(self, params, carry, x):
        carry = jax.tree.map(lambda v: v + 1, carry)
        weights = jnp.broadcast_to(params["recurrent_kernel"] * params["other"], x.shape)
        return carry, {"input": x, "weights": weights, "carry": carry[1]}[self.shows]


def probe(shows, width=100, every_carry=False, **fields):
    net = jaxrnn.Stack(Probe(shows), **fields)
    xs = np.ones((8, 10, width), np.float32)
    return jax.device_get(net.apply(net.init(KEY, width), xs, key=KEY, every_carry=every_carry))


def assert_rate(flags, rate):
    assert abs(flags.mean() - rate) < 4 * (rate * (1 - rate) / flags.size) ** 0.5


def assert_independent(flags, *axes):
    for axis in axes:
        moved = np.moveaxis(flags, axis, 0)
        assert_rate(moved[0::2] & moved[1::2], RATE**2)


def dropped(values):
    np.testing.assert_allclose(values[values != 0], 1 / (1 - RATE), rtol=1e-6)
    return values == 0


def test_dropout_has_a_mask_for_every_step_and_layer():
    mask = dropped(probe("input", num_layers=2, dropout=RATE)[1])
    assert_rate(mask, RATE)
    assert_independent(mask, 0, 1, 2)
    assert_rate(probe("input", num_layers=3, dropout=RATE)[1] != 0, (1 - RATE) ** 2)


def test_dropout_per_sequence_shares_its_mask_over_steps_alone():
    mask = dropped(probe("input", num_layers=2, dropout=RATE, dropout_per_sequence=True)[1])
    assert (mask == mask[:, :1]).all()
    assert_rate(mask[:, 0], RATE)
    assert_independent(mask[:, 0], 0, 1)


def test_weight_dropout_shares_its_mask_over_rows_and_steps_but_not_directions():
    mask = dropped(probe("weights", 2000, weight_dropout=RATE, bidirectional=True)[1])
    assert (mask == mask[0, 0]).all()
    assert_rate(mask[0, 0], RATE)
    assert_independent(mask[0, 0].reshape(2, -1), 0, 1)


def test_zoneout_has_a_mask_for_every_step_and_leaf_and_spares_integers():
    ((c, h, steps),), ys = probe("carry", every_carry=True, zoneout=RATE)
    change = np.diff([c, h], axis=2, prepend=0)
    assert set(change.flat) == {0, 1}
    assert_rate(change == 0, RATE)
    assert_independent(change == 0, 0, 1, 2, 3)
    assert (steps == np.arange(1, 11)).all()
    np.testing.assert_array_equal(ys, h)


@pytest.mark.parametrize("implementation", [None, ACCELERATOR])
def test_a_zoneout_lstm_follows_krueger_et_al(implementation):
    net = jaxrnn.Stack(jaxrnn.LSTMCell(20), zoneout=RATE)
    params = random_params(net, 4)
    (every,), ys = net.apply(params, XS, key=KEY, every_carry=True, implementation=implementation)
    after = np.stack(every, axis=2)
    before = np.concatenate([np.zeros_like(after[:, :1]), after[:, :-1]], axis=1)
    for at in np.ndindex(XS.shape[:2]):
        proposed, _ = oracle.lstm()(params["layer_0"]["forward"], before[at], XS[at])
        d = after[at] == before[at]
        assert_close(after[at], d * before[at] + (1 - d) * np.stack(proposed))
    assert_rate(after == before, RATE)
    np.testing.assert_array_equal(ys, every.h)


def test_zoneout_holds_an_lrus_complex_units_whole_and_reads_out_the_result():
    net = jaxrnn.Stack(jaxrnn.LRUCell(20), zoneout=RATE)
    params = random_params(net, 4)
    (every,), ys = net.apply(params, XS, key=KEY, every_carry=True)
    held, p = np.diff(every, axis=2) == 0, params["layer_0"]["forward"]
    np.testing.assert_array_equal(held[0], held[1])
    assert_rate(held[0], RATE)
    assert_close(ys, np.concatenate(every, -1) @ p["output_kernel"] + XS @ p["skip_kernel"])


def simple_layer(params, xs, real):
    zeros = np.zeros((len(xs), len(params["bias"])))
    return oracle.unroll(oracle.simple(), params, xs, real, ~real, zeros, zeros)[1]


def test_weight_dropout_follows_merity_et_al():
    net = jaxrnn.Stack(jaxrnn.SimpleCell(8), weight_dropout=RATE)
    params = random_params(net, 4)

    def loss(params):
        ys = net.apply(params, XS, key=KEY)[1]
        return ys.sum(), ys

    gradients, ys = jax.jit(jax.grad(loss, has_aux=True))(params)
    p, kept = params["layer_0"]["forward"], gradients["layer_0"]["forward"]["recurrent_kernel"] != 0
    assert 0 < kept.mean() < 1
    p = p | {"recurrent_kernel": p["recurrent_kernel"] * np.asarray(kept) / (1 - RATE)}
    assert_close(ys, simple_layer(p, XS, np.ones(XS.shape[:2], bool)))


@pytest.mark.parametrize("width", [4, 3])
def test_residual_paths_join_equal_widths_and_leave_padding_zero(width):
    net = jaxrnn.Stack(jaxrnn.SimpleCell(width), num_layers=2, residual=True)
    params, lengths = random_params(net, 4), np.arange(6)
    real = np.arange(5) < lengths[:, None]
    _, ys = net.apply(params, np.where(real[..., None], XS, np.nan), seq_lengths=lengths)

    middle = simple_layer(params["layer_0"]["forward"], XS, real)
    middle += XS * real[..., None] if width == 4 else 0
    assert_close(ys, middle + simple_layer(params["layer_1"]["forward"], middle, real))
    assert not np.asarray(ys)[~real].any()


def test_the_residual_path_is_not_dropped():
    _, ys = probe("input", num_layers=2, dropout=1.0, residual=True)
    np.testing.assert_array_equal(ys, 2)


@pytest.mark.parametrize("name", ["dropout", "recurrent_dropout", "weight_dropout", "zoneout"])
def test_without_a_key_the_program_is_the_plain_stacks(name):
    plain = jaxrnn.Stack(jaxrnn.GRUCell(4), num_layers=2, zoneout_mean=False)
    net, params = dataclasses.replace(plain, **{name: RATE}), random_params(plain, 4)
    assert str(jax.make_jaxpr(net.apply)(params, XS)) == str(
        jax.make_jaxpr(plain.apply)(params, XS)
    )


def test_steps_with_one_key_equal_one_call():
    net = jaxrnn.Stack(
        jaxrnn.SimpleCell(4),
        num_layers=2,
        dropout=RATE,
        dropout_per_sequence=True,
        recurrent_dropout=RATE,
        weight_dropout=RATE,
        residual=True,
    )
    params, xs = random_params(net, 4), XS.swapaxes(0, 1)
    stepped = jax.lax.scan(
        lambda carry, x: net.step(params, carry, x, key=KEY), net.initial_carry((6,)), xs
    )
    carry, ys = net.apply(params, XS, key=KEY)
    assert_close(stepped, (carry, ys.swapaxes(0, 1)))


def test_all_keep_the_kernel():
    if CpuKernel().unavailable():
        pytest.skip("the CPU kernels are not built")
    net = jaxrnn.Stack(
        jaxrnn.LSTMCell(4),
        num_layers=2,
        dropout=RATE,
        recurrent_dropout=RATE,
        weight_dropout=RATE,
        zoneout=RATE,
        residual=True,
    )
    params = random_params(net, 4)
    assert_close(*(net.apply(params, XS, key=KEY, implementation=way) for way in ("cpu", "xla")))


@pytest.mark.parametrize("name", ["dropout", "recurrent_dropout", "weight_dropout", "zoneout"])
@pytest.mark.parametrize("rate", [-0.1, 1.5, True, float("nan")])
def test_a_rate_must_be_a_probability(name, rate):
    with pytest.raises(ValueError, match=f"{name} must be a number from 0 to 1"):
        jaxrnn.Stack(jaxrnn.GRUCell(4), **{name: rate})


def test_weight_dropout_needs_a_recurrent_kernel():
    net = jaxrnn.Stack(jaxrnn.MinGRUCell(4), weight_dropout=RATE)
    with pytest.raises(ValueError, match=r"weight_dropout=0\.25 needs a cell with a 'recurrent_k"):
        net.apply(random_params(net, 4), XS)
