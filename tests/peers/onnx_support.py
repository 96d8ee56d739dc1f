"""Builds ONNX models, and runs an imported node with ONNX's own inputs and outputs."""

import jax.numpy as jnp
import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tests.interop import support

INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def value(name, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, None)


def graph(nodes, stored=None, inputs=(), outputs=("Y",)):
    """Inputs and outputs are float32 unless they are given as more than a name."""
    inputs, outputs = (
        [value(v) if isinstance(v, str) else v for v in vs] for vs in (inputs, outputs)
    )
    tensors = [numpy_helper.from_array(np.asarray(v), k) for k, v in (stored or {}).items()]
    return helper.make_graph(nodes, "graph", inputs, outputs, tensors)


def model(nodes, stored=None, inputs=("X",), outputs=("Y",), **options):
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    whole = graph(nodes, stored, inputs, outputs)
    return helper.make_model(whole, opset_imports=opsets, ir_version=9, **options)


def single_node(op, stored, fed=("X",), **attrs):
    names = [name if name in stored or name in fed else "" for name in INPUTS]
    outputs = ["Y", "Y_h", "Y_c"][: 3 if op == "LSTM" else 2]
    node = helper.make_node(op, names[: 8 if op == "LSTM" else 6], outputs, **attrs)
    fed = [value(name, TensorProto.INT32) if name == "sequence_lens" else name for name in fed]
    return model([node], stored, fed, outputs)


def weights(op="GRU", directions=1, width=5, hidden=6, seed=0):
    rng, rows = np.random.default_rng(seed), GATES[op] * hidden
    shapes = {"W": (rows, width), "R": (rows, hidden), "B": (2 * rows,)}
    return {k: support.normal(rng, directions, *shape, scale=0.3) for k, shape in shapes.items()}


def run_theirs(proto, feed):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return dict(zip([v.name for v in proto.graph.output], session.run(None, feed), strict=True))


def run_ours(net, params, feed, layout=0):
    def swap(v):
        return v.swapaxes(0, 1) if layout else v

    start, lengths = None, feed.get("sequence_lens")
    if "initial_h" in feed:
        start = support.carry_of(*(swap(feed[k]) for k in ("initial_h", "initial_c") if k in feed))
    carry, ys = net.apply(
        params, feed["X"], seq_lengths=lengths, initial_carry=start, time_major=not layout
    )
    ys, states = ys.reshape(*ys.shape[:2], len(carry), -1), support.states_of(carry)
    if lengths is not None:  # onnxruntime zeroes an empty row's state
        states = [jnp.where(lengths[None, :, None] > 0, state, 0) for state in states]
    states = dict(zip(("Y_h", "Y_c"), map(swap, states), strict=False))
    return {"Y": ys if layout else ys.swapaxes(1, 2)} | states
