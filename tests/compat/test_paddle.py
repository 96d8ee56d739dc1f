"""Paddle's operators and jit kernels, against its recordings and a NumPy loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrnn.compat import paddle
from jaxrnn.sequence import Ragged
from tests import oracle, recordings
from tests.compat.helpers import (
    assert_close,
    assert_reproduces,
    normal,
)

FUSED = recordings.names("paddle_fusion_*")


def options(recording):
    return {"candidate_" * (k == "activation") + k: v for k, v in recording.attrs.items()}


@pytest.mark.parametrize(
    "name",
    recordings.names("paddle_lstm_*")
    + recordings.names("paddle_gru_*")
    + recordings.names("paddle_fusion_*_reverse"),  # the step kernels replay all the fused ones
)
@pytest.mark.sampled(one_in=3)
def test_operator_matches_recording(name):
    recording = recordings.load(name)

    def forward(v):
        rows, weight = (
            (v["X"] @ v["WeightX"], v["WeightH"]) if "X" in v else (v["Input"], v["Weight"])
        )
        arguments = Ragged(rows, recording.inputs["lod"]), weight, v["Bias"]
        keywords = options(recording) | {k.lower(): v[k] for k in ("H0", "C0") if k in v}
        if "gru" in name:
            return {"Hidden": paddle.dynamic_gru(*arguments, **keywords).values}
        hidden, cell = paddle.dynamic_lstm(*arguments, **keywords)
        return {"Hidden": hidden.values, "Cell": cell.values}

    assert_reproduces(recording, forward)


@pytest.mark.parametrize("name", FUSED)
def test_step_kernels_match_fused_recording(name):
    recording = recordings.load(name)
    v, names = recording.inputs | recording.params, options(recording)
    reverse, peepholes = names.pop("is_reverse"), names.pop("use_peepholes", False)
    weight, hidden = v["WeightH"], len(v["WeightH"])
    bias, peephole = np.split(v["Bias"][0], [weight.shape[1]])

    @jax.jit
    def lstm_step(gates, h, c):
        keywords = names | {"peephole": peephole if peepholes else None}
        if h is None:
            return paddle.lstm_c1h1(gates, **keywords)[::-1]
        return paddle.lstm_ctht(gates + h @ weight, c, **keywords)[::-1]

    @jax.jit
    def gru_step(gates, h, _):
        if h is None:
            return paddle.gru_h1(gates, **names), None
        u_zr, u_n = (u.reshape(hidden, -1) for u in np.split(weight.ravel(), [2 * hidden**2]))
        gates = gates.at[: 2 * hidden].add(h @ u_zr)
        gates = gates.at[2 * hidden :].add(paddle.gru_ht_part1(gates, h, **names) @ u_n)
        return paddle.gru_ht_part2(gates, h, **names), None

    gates, states = v["X"] @ v["WeightX"] + bias, {}
    with jax.enable_x64(gates.dtype == np.float64):
        for b in range(len(v["lod"]) - 1):
            state = [v[k][b] if k in v else None for k in ("H0", "C0")]
            for row in range(*v["lod"][b : b + 2])[:: -1 if reverse else 1]:
                states[row] = state = (gru_step if "gru" in name else lstm_step)(gates[row], *state)

    for key, recorded in recording.outputs.items():
        got = np.stack([states[row][key == "Cell"] for row in range(len(gates))])
        recordings.assert_matches(got, recorded, key)


@pytest.mark.parametrize("name", recordings.names("paddle_jit_*"))
def test_activation_matches_recording(name):
    # Paddle's float32 vtanh has no clamp. Ours has, and so stops 4.5e-6 short of its value.
    function = getattr(paddle, name.split("_")[2])
    assert_reproduces(recordings.load(name), lambda v: {"y": function(v["x"])})


def test_clamp_bounds_the_value_but_not_the_derivative(x64):
    x = np.array([-np.inf, -50, -40, 0.3, 13, 20, np.inf])
    y = 1 / (1 + np.exp(-np.array([-40, -40, -40, 0.3, 13, 13, 13])))
    first = jax.grad(paddle.vsigmoid)
    got = jax.jit(jax.vmap(lambda x: (paddle.vsigmoid(x), first(x), jax.grad(first)(x))))(x)
    np.testing.assert_allclose(got, [y, y * (1 - y), y * (1 - y) * (1 - 2 * y)], rtol=1e-9)
    assert np.isnan(paddle.vtanh(np.nan))


@pytest.mark.parametrize("name", recordings.names("paddle_softmax_*"))
def test_softmax_matches_recording(name):
    recording = recordings.load(name)
    assert_reproduces(recording, lambda v: {"Out": paddle.softmax(v["X"], **recording.attrs)})


def test_softmax_leaves_out_the_operators_floor(x64):
    recording = recordings.load("paddle_softmax_wide_range")
    x, recorded = recording.inputs["X"], recording.outputs["Out"]
    shifted = x - x.max(-1, keepdims=True)
    got, floored = np.asarray(jax.jit(paddle.softmax)(x)), shifted < -64
    assert floored.any() and (got[floored] < recorded[floored]).all()
    np.testing.assert_allclose(got[~floored], recorded[~floored], rtol=1e-11)
    exact = np.exp(shifted) / np.exp(shifted).sum(-1, keepdims=True)
    np.testing.assert_allclose(got, exact, rtol=1e-11, atol=np.finfo(float).tiny)


def test_first_step_reads_no_forget_gate():
    gates = np.array([0.5, -1, np.nan, 2], np.float32)
    c = oracle.sigmoid(-1) * np.tanh([0.5])
    assert_close(jax.jit(paddle.lstm_c1h1)(gates), (c, oracle.sigmoid(2) * np.tanh(c)))


STARTS = np.array([0, 0, 3, 3, 5])  # two empty sequences, and rows 5 and 6 are spare


def lstm_loop(rows, weight, bias, state, gate):
    def ifgo(v):
        return v[..., np.r_[2:6, 0:2, 6:8]]

    params = {"input_kernel": np.eye(8), "recurrent_kernel": ifgo(weight)}
    params |= {"bias": ifgo(bias[0]), "peephole": bias[0, 8:].reshape(3, 2)}
    carry = (state, 0 * state)
    for row in rows:
        carry, _ = oracle.lstm(gate=gate)(params, carry, ifgo(row))
        yield carry[::-1]


def gru_loop(rows, weight, bias, h, gate):
    u_zr, u_n = weight.ravel()[:8].reshape(2, 4), weight.ravel()[8:].reshape(2, 2)
    for row in rows + bias:
        z, r = gate(row[:4] + h @ u_zr).reshape(2, 2)
        h = z * h + (1 - z) * np.tanh(row[4:] + (r * h) @ u_n)
        yield (h,)


def operator(kind, gate):
    """Returns a function of rows, weight, bias and one state, and values for those."""

    def run(rows, weight, bias, state, starts=STARTS):
        r, keywords = Ragged(rows, starts, 3), {"gate_activation": gate, "is_reverse": True}
        if kind == "lstm":
            results = paddle.dynamic_lstm(r, weight, bias, c0=state, **keywords)
        else:
            results = [paddle.dynamic_gru(r, weight, bias, h0=state, origin_mode=True, **keywords)]
        return jnp.stack([result.values for result in results], axis=1)

    gates, biases = (8, 14) if kind == "lstm" else (6, 6)
    return run, normal(0, (7, gates), (2, gates), (1, biases), (4, 2))


@pytest.mark.parametrize(("kind", "gate"), [("lstm", "sigmoid"), ("gru", "tanh")])
def test_empty_sequences_and_spare_rows_under_vmap(kind, gate, x64):
    run, arrays = operator(kind, gate)
    arrays[0][5:] = np.nan
    (cotangent,) = normal(1, (7, 1 + (kind == "lstm"), 2))  # on the cell states too
    direction = normal(2, *(v.shape for v in arrays))
    loop = lstm_loop if kind == "lstm" else gru_loop
    function = oracle.sigmoid if gate == "sigmoid" else np.tanh

    def expected(arrays, starts):
        rows, weight, bias, state = arrays
        out = np.zeros(cotangent.shape, rows.dtype)
        for b in range(4):
            index = np.arange(*starts[b : b + 2])[::-1]
            for row, y in zip(
                index, loop(rows[index], weight, bias, state[b], function), strict=True
            ):
                out[row] = y
        return out

    def both(starts):
        out, pull_back = jax.vjp(lambda *v: run(*v, starts), *arrays)
        return out, sum(
            jnp.vdot(g, d) for g, d in zip(pull_back(cotangent), direction, strict=True)
        )

    layouts = np.stack([STARTS, [0, 1, 2, 4, 4]])
    for starts, out, slope in zip(layouts, *jax.jit(jax.vmap(both))(layouts), strict=True):
        wanted = oracle.directional_derivative(
            lambda v, starts=starts: (expected(v, starts) * cotangent).sum(), arrays, direction
        )
        assert_close((out, slope), (expected(arrays, starts), wanted))


def test_none_is_zeros():
    rows, weight = normal(0, (2, 4), (1, 4), dtype=np.float32)
    r = Ragged(rows, [0, 2])
    got = paddle.dynamic_lstm(r, weight, None)
    assert_close(
        [v.values for v in got], [v.values for v in paddle.dynamic_lstm(r, weight, np.zeros(7))]
    )


@pytest.mark.parametrize("rows", [0, 2])
def test_no_steps_give_zeros(rows):
    hidden = paddle.dynamic_gru(Ragged(np.full((rows, 3), np.nan), [0, 0]), np.ones((1, 3)), None)
    np.testing.assert_array_equal(hidden.values, np.zeros((rows, 1)), strict=False)


def test_half_precision_keeps_its_type():
    def run(gates):
        hidden, _ = paddle.dynamic_lstm(Ragged(gates, [0, 2]), gates[:1], None)
        return (
            hidden.values,
            paddle.lstm_c1h1(gates),
            paddle.gru_h1(gates[:, :3]),
            paddle.vtanh(gates),
        )

    shapes = jax.eval_shape(run, jax.ShapeDtypeStruct((2, 4), jnp.bfloat16))
    assert {v.dtype for v in jax.tree.leaves(shapes)} == {jnp.dtype(jnp.bfloat16)}


ROWS, WEIGHT, STATE = np.zeros((5, 12)), np.zeros((3, 12)), np.zeros((5, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ragged": ROWS}, "ragged must be a sequence.Ragged"),
        ({"rows": ROWS[:, :10]}, "ragged.values must hold 4 gates"),
        ({"rows": ROWS[0]}, "ragged.values must be a matrix"),
        ({"weight": WEIGHT.T}, r"weight must have shape \(3, 12\)"),
        ({"bias": ROWS[:1]}, r"bias must have shape \(1, 21\).*use_peepholes=True"),
        ({"bias": np.zeros(21), "use_peepholes": False}, r"bias must have shape \(1, 12\)"),
        ({"h0": STATE}, r"h0 must have shape \(2, 3\)"),
        ({"c0": STATE[0]}, r"c0 must have shape \(2, 3\)"),
        ({"cell_activation": "gelu"}, "cell_activation must be one of.*got 'gelu'"),
        ({"gate_activation": jnp.tanh}, "gate_activation must be one of"),
    ],
)
def test_operator_names_bad_input(change, message):
    arguments = {"weight": WEIGHT, "bias": None} | change
    arguments.setdefault("ragged", Ragged(arguments.pop("rows", ROWS), [0, 2, 5]))
    with pytest.raises(ValueError, match=message):
        paddle.dynamic_lstm(**arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: paddle.lstm_ctht(ROWS, STATE[:1]), r"c must have shape \(5, 3\)"),
        (lambda: paddle.lstm_ctht(ROWS, STATE, peephole=STATE), "peephole must have shape"),
        (lambda: paddle.lstm_c1h1(STATE), "gates must hold 4 gates"),
        (lambda: paddle.gru_h1(1.0), "gates must hold 3 gates"),
        (lambda: paddle.gru_h1(ROWS, gate_activation="elu"), "gate_activation must be one of"),
        (lambda: paddle.gru_ht_part1(ROWS, STATE), r"h must have shape \(5, 4\)"),
        (lambda: paddle.softmax(ROWS, axis=2), "axis must be one of the axes"),
        (lambda: paddle.vsigmoid("one"), "x must be an array"),
    ],
)
def test_kernel_names_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
