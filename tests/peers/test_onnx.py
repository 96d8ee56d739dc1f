"""The arithmetic of imported nodes: every attribute, against recordings and onnxruntime."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx.backend.test.case import node as node_cases

from jaxrnn import interop
from tests import recordings
from tests.interop import support
from tests.peers.onnx_support import GATES, INPUTS, run_ours, run_theirs, single_node, weights

# How many of alpha and beta each takes.
ACTIVATIONS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "Elu": 1}
ACTIVATIONS |= {
    "LeakyRelu": 1,
    "ThresholdedRelu": 1,
    "Affine": 2,
    "ScaledTanh": 2,
    "HardSigmoid": 2,
}


def assert_matches_onnxruntime(proto, feed):
    net, params = interop.from_onnx(proto)
    got = jax.jit(functools.partial(run_ours, net))(params, feed)
    support.assert_close(got, run_theirs(proto, feed))


@pytest.mark.parametrize("name", recordings.names("onnx_*"))
def test_recording(name):
    recording = recordings.load(name)
    op = recording.meta["op"].removeprefix("onnx.")
    imported = interop.from_onnx(
        single_node(op, recording.params, recording.inputs, **recording.attrs)
    )
    support.check_recording(recording, lambda arrays: run_ours(*imported, arrays))


@pytest.mark.parametrize("seed", range(36))
@pytest.mark.sampled(one_in=3)
def test_random_node(seed):
    rng, op = np.random.default_rng(seed), list(GATES)[seed % 3]
    direction = ["forward", "reverse", "bidirectional"][seed // 3 % 3]
    count, (width, hidden) = 1 + (direction == "bidirectional"), map(int, rng.integers(1, 10, 2))
    stored, attrs = weights(op, count, width, hidden, seed), {"hidden_size": hidden}
    if rng.random() < 0.3:
        del stored["B"]
    if rng.random() < 0.4:
        attrs["clip"] = rng.uniform(0.3, 2)
    if op == "GRU":
        attrs["linear_before_reset"] = int(rng.integers(2))
    if op == "LSTM":
        attrs["input_forget"] = int(rng.random() < 0.4)
        stored |= {"P": support.normal(rng, count, 3 * hidden)} if seed % 2 else {}
    if seed >= 9:
        names = []
        for _ in range(count):  # an unbounded gate would make the state explode
            names += [str(rng.choice(["Sigmoid", "HardSigmoid"]))] * (op != "RNN")
            names += rng.choice(list(ACTIVATIONS), 1 + (op == "LSTM")).tolist()
        attrs["activations"] = names
        for index, key in enumerate(["activation_alpha", "activation_beta"]):
            if values := [rng.uniform(0.2, 0.8) for name in names if ACTIVATIONS[name] > index]:
                attrs[key] = values
    feed = {"X": support.normal(rng, 5, 4, width), "sequence_lens": np.int32([2, 5, 0, 1])}
    for state in ["initial_h", "initial_c"][: 1 + (op == "LSTM")]:
        feed[state] = support.normal(rng, count, 4, hidden)
    assert_matches_onnxruntime(single_node(op, stored, feed, direction=direction, **attrs), feed)


def activation(name, **attrs):
    proto = single_node("RNN", weights("RNN"), activations=[name], **attrs)
    net = interop.from_onnx(proto)[0]
    assert net == interop.from_onnx(proto)[0] and hash(net) == hash(interop.from_onnx(proto)[0])
    return net.cell.activation


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_with_given_values(name):
    values = [("activation_alpha", [0.75]), ("activation_beta", [0.25])][: ACTIVATIONS[name]]
    identity = {"W": np.ones((1, 1, 1), "f4"), "R": np.ones((1, 1, 1), "f4")}
    proto = single_node("RNN", identity, hidden_size=1, activations=[name], **dict(values))
    assert_matches_onnxruntime(proto, {"X": np.arange(-6, 6, 0.125, "f4").reshape(1, -1, 1)})


@pytest.mark.parametrize(
    ("name", "want"),
    [
        ("Affine", [-1, 0.5, 2]),
        ("LeakyRelu", [-0.01, 0.5, 2]),
        ("ThresholdedRelu", [0, 0, 2]),
        ("ScaledTanh", np.tanh([-1, 0.5, 2])),
        ("HardSigmoid", [0.3, 0.6, 0.9]),
        ("Elu", [np.expm1(-1), 0.5, 2]),
    ],
)
def test_activation_with_default_values(name, want):
    got = activation(name)(jnp.array([-1, 0.5, 2, np.nan]))
    np.testing.assert_allclose(got, [*want, np.nan], rtol=1e-6)


def backend_cases():
    for module in ("lstm", "gru", "rnn"):  # collect_testcases would generate every operator's
        importlib.import_module(f"{node_cases.__name__}.{module}")
    cases = [
        case for case in node_cases._NodeTestCases if case.model.graph.node[0].op_type in GATES
    ]
    assert {case.model.graph.node[0].op_type for case in cases} == set(GATES)
    return cases


@pytest.mark.parametrize("case", backend_cases(), ids=lambda case: case.name)
def test_backend_case(case):
    ((inputs, outputs),), (node,) = case.data_sets, case.model.graph.node
    arrays = dict(zip([value.name for value in case.model.graph.input], inputs, strict=True))
    feed = {role: arrays[name] for role, name in zip(INPUTS, node.input, strict=False) if name}
    imported = interop.from_onnx(case.model, inputs=arrays)
    layout = any(attribute.name == "layout" and attribute.i for attribute in node.attribute)
    got = run_ours(*imported, feed, layout)
    roles = [role for role, name in zip(("Y", "Y_h", "Y_c"), node.output, strict=False) if name]
    support.assert_close([got[role] for role in roles], list(outputs))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float64])
def test_type_is_kept(dtype, x64):
    stored = {key: value.astype(dtype) for key, value in weights().items()}
    params = interop.from_onnx(single_node("GRU", stored, linear_before_reset=1))[1]
    assert all(leaf.dtype == dtype for leaf in jax.tree.leaves(params))
    kernel = params["layer_0"]["forward"]["input_kernel"]
    np.testing.assert_array_equal(kernel[:, 12:], stored["W"][0, 12:].T)


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("LSTM", {"activations": ["Sigmoid", "Tanh", "Tanh"]}),
        ("GRU", {"linear_before_reset": 1}),
        ("RNN", {"activations": ["Relu", "Tanh"]}),
    ],
)
def test_result_runs_on_the_kernel(op, attrs):
    support.assert_runs_on_the_kernel(*interop.from_onnx(single_node(op, weights(op), **attrs)))


@pytest.mark.parametrize(
    ("change", "attrs", "message"),
    [
        ({}, {"activations": ["Sigmoid", "Gelu"]}, "Unsupported activation 'Gelu' in GRU node 'Y'"),
        ({}, {"activations": ["Sigmoid"]}, "must name 2 functions"),
        ({}, {"direction": "sideways"}, "direction.*'sideways'"),
        ({}, {"direction": "bidirectional"}, r"'R'.*\(2, .*got \(1, 18, 6\)"),
        ({}, {"hidden_size": 7}, r"'R'.*\(1, 21, 7\), got \(1, 18, 6\)"),
        ({}, {"clip": -1.0}, "clip must be a positive"),
        ({}, {"input_forget": 1}, "lacks: 'input_forget'"),
        ({"W": None}, {}, "'W' of GRU node 'Y' is missing"),
        ({"B": np.ones((1, 18), "f4")}, {}, r"'B'.*\(1, 36\), got \(1, 18\)"),
        ({"W": np.ones((1, 18, 5), "i1")}, {}, "'W'.*int8"),
        ({"initial_h": np.ones((1, 2, 7), "f4")}, {}, r"initial_h.*\(1, 2, 7\)"),
        ({"sequence_lens": np.int32([3, 1])}, {}, r"sequence_lens.*stored.*\[3, 1\]"),
    ],
)
def test_refusals(change, attrs, message):
    stored = {key: value for key, value in (weights() | change).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        interop.from_onnx(single_node("GRU", stored, **attrs))
