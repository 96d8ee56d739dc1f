"""Chainer's functions, against its recordings and a NumPy loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrnn.compat import chainer
from tests import oracle, recordings
from tests.compat.helpers import (
    assert_close,
    assert_reproduces,
    assert_runs_on_kernel,
    normal,
)


def problem(gates, directions, layers, sizes, batch, width=3, hidden=5, dtype=np.float64):
    """Returns ``hx, ws, bs, xs``."""
    ws, bs = [], []
    for k in range(layers * directions):
        below = width if k < directions else directions * hidden
        ws.append(normal(k, *[(hidden, below)] * gates, *[(hidden, hidden)] * gates, dtype=dtype))
        bs.append(normal(50 + k, *[(hidden,)] * 2 * gates, dtype=dtype))
    hx, *xs = normal(99, (len(ws), batch, hidden), *[(n, width) for n in sizes], dtype=dtype)
    return hx, ws, bs, xs


@pytest.mark.parametrize("name", recordings.names("chainer_n_step_*"))
@pytest.mark.sampled(one_in=3)
def test_n_step_matches_recording(name):
    recording = recordings.load(name)
    function = getattr(chainer, "_".join(name.split("_")[1:4]))
    count, sizes = len(recording.inputs["hx"]), recording.inputs["batch_sizes"]

    def forward(arrays):
        ws, bs = (
            [[v for n, v in arrays.items() if n.startswith(f"{p}.{k}.")] for k in range(count)]
            for p in ("ws", "bs")
        )
        states = {name: arrays[name] for name in ("hx", "cx") if name in arrays}
        xs = jnp.split(arrays["xs"], np.cumsum(sizes)[:-1])
        *finals, ys = function(ws=ws, bs=bs, xs=xs, **states, **recording.attrs)
        assert [len(y) for y in ys] == sizes.tolist()
        return dict(zip(("hy", "cy"), finals, strict=False), ys=jnp.concatenate(ys))

    assert_reproduces(recording, forward)


@pytest.mark.parametrize("name", recordings.names("chainer_lstm_*"))
def test_lstm_matches_recording(name):
    assert_reproduces(
        recordings.load(name), lambda arrays: dict(zip("ch", chainer.lstm(**arrays), strict=True))
    )


def test_absent_rows_and_empty_steps_under_vmap():
    sizes = [3, 3, 1, 0]
    hx, ws, bs, xs = problem(1, 2, 1, sizes, batch=5, dtype=np.float32)
    hx[:, 4] = np.nan  # a row that never appears reaches nothing else

    def loop(xs):
        hy, ys = hx.astype(float), [np.zeros((n, 10)) for n in sizes]
        for k, times in enumerate([range(4), range(3, -1, -1)]):
            for t in times:
                h = hy[k, : sizes[t]]
                h[:] = np.tanh(xs[t] @ ws[k][0].T + h @ ws[k][1].T + sum(bs[k]))
                ys[t][:, 5 * k : 5 * k + 5] = h
        return hy[:, :4], ys

    def run(xs):
        hy, ys = chainer.n_step_birnn(1, 0.0, hx, ws, bs, xs)
        return hy[:, :4], ys

    got = jax.jit(jax.vmap(run))([np.stack([x, -x]) for x in xs])
    wanted = jax.tree.map(lambda *v: np.stack(v), loop(xs), loop([-x for x in xs]))
    assert got[0].dtype == np.float32
    assert_close(got, wanted)


def test_nan_in_the_state_of_an_absent_row_reaches_no_gradient():
    hx, ws, bs, xs = problem(1, 1, 1, [2, 1], batch=3, dtype=np.float32)
    hx[:, 2] = np.nan

    def loss(ws, hx):
        hy, ys = chainer.n_step_rnn(1, 0.0, hx, ws, bs, xs)
        return jnp.concatenate(ys).sum(), hy

    run = jax.jit(jax.grad(loss, has_aux=True))
    (got, hy), (wanted, _) = run(ws, hx), run(ws, np.nan_to_num(hx))
    assert np.isnan(hy[:, 2]).all()
    assert_close(got, wanted)


def test_none_is_zeros_outside_jit(x64):
    _, ws, _, xs = problem(4, 1, 1, [2, 1], batch=2)
    hy, cy, ys = chainer.n_step_lstm(1, 0.0, None, None, ws, None, xs)
    params = {"input_kernel": np.vstack(ws[0][:4]).T, "recurrent_kernel": np.vstack(ws[0][4:]).T}
    carry = np.zeros((2, 5))
    for x, y in zip(xs, ys, strict=True):
        carry, h = oracle.lstm()(params, carry, x[0])
        assert len(y) == len(x)
        assert_close(y[0], h)
    assert hy.dtype == np.float64
    assert_close((cy[0, 0], hy[0, 0]), carry)


@pytest.mark.parametrize("sizes", [[], [0, 0]])
def test_no_rows_returns_the_states(sizes):
    hx, ws, bs, xs = problem(3, 1, 1, sizes, batch=2, dtype=np.float32)
    hy, ys = chainer.n_step_gru(1, 0.0, hx, ws, bs, xs)
    np.testing.assert_array_equal(hy, hx)
    assert [y.shape for y in ys] == [(0, 5)] * len(sizes)


def test_dropout_draws_a_mask_per_step_and_direction_between_layers():
    # Layer 0 copies the ones in xs, and layer 1 copies the forward half of its dropped input.
    eye, zero = np.eye(16, dtype=np.float32), np.zeros((16, 16), np.float32)
    ws = [[eye, zero]] * 2 + [[np.hstack([eye, zero]), zero]] * 2
    xs = [np.ones((32, 16), np.float32)] * 4

    @jax.jit
    def run(key):
        hy, ys = chainer.n_step_birnn(2, 0.25, None, ws, None, xs, "relu", key=key)
        return hy, jnp.stack(ys)

    hy, ys = jax.tree.map(np.asarray, run(jax.random.key(0)))
    np.testing.assert_array_equal(hy[:2], 1)
    np.testing.assert_allclose(np.unique(ys), [0, 4 / 3], rtol=1e-6)
    kept = ys > 0
    assert kept.mean() == pytest.approx(0.75, abs=0.03)  # 4 standard deviations
    for a, b in [(kept[..., :16], kept[..., 16:]), (kept[:2], kept[2:])]:
        assert (a == b).mean() == pytest.approx(0.75**2 + 0.25**2, abs=0.045)
    np.testing.assert_array_equal(run(jax.random.key(0))[1], ys)
    assert not np.array_equal(run(jax.random.key(1))[1], ys)


def test_program_hardly_grows_with_the_steps():
    def count(jaxpr):
        inner = [e.params["jaxpr"] for e in jaxpr.eqns if "jaxpr" in e.params]
        return len(jaxpr.eqns) + sum(map(count, inner))

    def size(steps):
        hx, ws, bs, xs = problem(1, 1, 1, np.linspace(9, 1, steps, dtype=int), batch=9)
        return count(jax.make_jaxpr(lambda xs: chainer.n_step_rnn(1, 0.0, hx, ws, bs, xs))(xs))

    assert size(400) - size(16) < 40  # jnp.concatenate joins 16 arrays at a time


@pytest.mark.parametrize(("name", "gates"), [("lstm", 4), ("bigru", 3), ("rnn", 1)])
def test_n_step_runs_on_the_kernel(name, gates):
    hx, *rest = problem(gates, 1 + name.startswith("bi"), 1, [3, 2, 2], 3, dtype=np.float32)
    function, states = getattr(chainer, f"n_step_{name}"), [hx] * (1 + (gates == 4))
    assert_runs_on_kernel(lambda *arrays: function(1, 0.0, *arrays), *states, *rest)


HX, WS, BS, XS = problem(3, 1, 2, [3, 2], batch=3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"xs": XS[::-1]}, r"must not grow: xs\[0\] has 2 rows, but xs\[1\] has 3"),
        ({"xs": [XS[0], XS[1][:, :2]]}, r"xs\[1\] must have 3 features"),
        ({"xs": [XS[0][0]]}, r"xs\[0\] must be a matrix"),
        ({"xs": XS[0]}, "xs must be a list"),
        ({"xs": [XS[0] * 1j]}, r"xs\[0\] must be real"),
        ({"xs": [XS[0][:, :2]]}, r"ws\[0\]\[0\] must have shape \(5, 2\)"),
        ({"n_layers": 0}, "n_layers must be a positive"),
        ({"n_layers": 3}, "ws must be a list of 3 lists.*got 2"),
        ({"ws": None}, "ws must be a list"),
        ({"ws": [WS[0], WS[1][:5]]}, r"ws\[1\] must be a list of 6 arrays.*got 5"),
        ({"ws": [WS[0], WS[0]]}, r"ws\[1\]\[0\] must have shape \(5, 5\).*got \(5, 3\)"),
        ({"ws": [WS[0], [None] * 6]}, r"ws\[1\]\[0\] must be an array"),
        ({"bs": BS[:1]}, "bs must be a list of 2"),
        ({"bs": [BS[0], [b[:1] for b in BS[1]]]}, r"bs\[1\]\[0\] must have shape \(5,\)"),
        ({"hx": HX[:, :2]}, r"hx must have shape \(2, 3, 5\)"),
        ({"hx": HX[0]}, r"hx must have shape \(2, 3, 5\)"),
        ({"dropout_ratio": 0.5}, "needs a key"),
        ({"dropout_ratio": 1.0}, r"dropout_ratio must be .* \[0, 1\)"),
        ({"dropout_ratio": 0.5, "key": 0}, "key must be one JAX key"),
    ],
)
def test_bad_input_is_named(change, message):
    good = {"n_layers": 2, "dropout_ratio": 0.0, "hx": HX, "ws": WS, "bs": BS, "xs": XS}
    with pytest.raises(ValueError, match=message):
        chainer.n_step_gru(**good | change)


def test_unknown_activation_raises():
    with pytest.raises(ValueError, match=r"activation must be one of \('tanh', 'relu'\)"):
        chainer.n_step_rnn(2, 0.0, HX, WS, BS, XS, activation="sigmoid")


@pytest.mark.parametrize(
    ("c_prev", "x", "message"),
    [
        ((2, 3), (3, 12), r"c_prev must have shape \(3, 3\)"),
        ((3, 3, 2), (3, 12), r"c_prev must have shape \(3, 3\)"),
        ((3, 3), (3, 10), "x must hold 4 gates"),
        ((3,), (12,), "x must hold 4 gates"),
    ],
)
def test_lstm_checks_shapes(c_prev, x, message):
    with pytest.raises(ValueError, match=message):
        chainer.lstm(np.zeros(c_prev), np.zeros(x))
