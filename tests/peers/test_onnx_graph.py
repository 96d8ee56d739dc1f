"""Where models keep their nodes and weights."""

import pickle
import re

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node

from jaxrnn import interop
from tests.interop import support
from tests.peers.onnx_support import (
    SKIP,
    STORED,
    Tagger,
    assert_is_the_plain_gru,
    branches,
    constant,
    export,
    graph,
    gru,
    loop,
    model,
    run_theirs,
    single_node,
)

PLACES = {
    "constant": model([*(constant(k, v) for k, v in STORED.items()), gru()]),
    "overridable": model([gru()], STORED, inputs=["X", "W"]),
    "unsorted": model([gru("V"), node("Neg", ["U"], ["V"]), node("Neg", ["W"], ["U"])], STORED),
    "pieces": model(
        [
            node("Split", ["turned"], ["a", "b", "c"], num_outputs=3),
            node("Concat", ["c", "a", "b"], ["flat"], axis=0),
            constant("axes", [0]),
            node("Unsqueeze", ["flat", "axes"], ["V"]),
            gru("V"),
        ],
        STORED | {"turned": np.roll(STORED["W"][0], -6, axis=0)},
    ),
    "if": model(
        [
            node("Neg", ["W"], ["U"]),
            branches("Z", [branches("z", SKIP, [node("Neg", ["U"], ["V"]), gru("V")])], SKIP),
        ],
        STORED,
    ),
    "if chooses the weight": model(
        [branches("V", [node("Neg", ["W"], ["a"])], [node("Identity", ["W"], ["b"])]), gru("V")],
        STORED | {"flag": False},
    ),
    "hidden outer name": model(
        [
            node("Identity", ["W"], ["V"]),
            branches("Z", graph([gru("V")], {"W": -STORED["W"]}), SKIP),
        ],
        STORED,
    ),
    "loop": model([loop([gru(), node("Neg", ["state"], ["next"])], "X")], STORED),
    "loop state": model([loop([gru("state"), node("Identity", ["state"], ["next"])], "W")], STORED),
    "scan state": model(
        [
            node(
                "Scan",
                ["W", "chunks"],
                ["last", "all"],
                body=graph([gru("V")], inputs=["V", "X"], outputs=["V", "Y"]),
                num_scan_inputs=1,
            )
        ],
        STORED,
        inputs=["chunks"],
    ),
    "function": model(
        [node("Layer", ["X", "W", "R", "B"], ["out"], domain="local")],
        STORED,
        outputs=["out"],
        functions=[
            helper.make_function(
                "local", "Layer", "XWRB", ["Y"], [gru()], [helper.make_opsetid("", 18)]
            )
        ],
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_weights_are_found(place):
    before = PLACES[place].SerializeToString()
    assert_is_the_plain_gru(PLACES[place])
    assert PLACES[place].SerializeToString() == before


@pytest.mark.parametrize("flat", [True, False])
def test_sparse_initialiser(flat):
    proto = model([gru("V")], STORED)
    indices = np.arange(90) if flat else np.argwhere(STORED["W"])
    parts = numpy_helper.from_array(STORED["W"].ravel(), "V"), numpy_helper.from_array(indices)
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, STORED["W"].shape))
    assert_is_the_plain_gru(proto)


def test_weight_may_read_the_inputs_stated_width_but_not_its_batch():
    def reading(axis, shape):
        nodes = [
            node("Shape", ["X"], ["size"], start=axis, end=axis + 1),
            node("Slice", ["W", "zero", "size", "last"], ["cut"]),
            node("CastLike", ["cut", "X"], ["V"]),
        ]
        stated = helper.make_tensor_value_info("X", TensorProto.FLOAT, shape)
        return model([*nodes, gru("V")], STORED | {"zero": [0], "last": [2]}, [stated])

    assert_is_the_plain_gru(reading(2, ["time", "batch", 5]))
    for proto in (reading(1, ["time", "batch", 5]), reading(2, None)):
        with pytest.raises(ValueError, match="'W' of GRU node 'Y' is not stored"):
            interop.from_onnx(proto)


def test_external_data(tmp_path):
    path = tmp_path / "model.onnx"
    proto = model([branches("Z", graph([gru()], STORED), SKIP)])
    onnx.save(proto, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert_is_the_plain_gru(path)
    assert_is_the_plain_gru(str(path))
    with pytest.raises(ValueError, match=r"'W' is external data.*Pass the model's path"):
        interop.from_onnx(onnx.load(path, load_external_data=False))
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ValueError, match=r"weights\.bin"):
        interop.from_onnx(path)


def test_several_nodes_are_listed_and_chosen():
    nodes = [gru("V", output="a", name="twin"), gru(output="b", name="twin"), gru(output="c")]
    proto = model([*nodes, branches("Z", [gru(name="deep")], SKIP)], STORED | {"V": -STORED["W"]})
    listed = re.escape("'twin#0' (GRU), 'twin#1' (GRU), 'c' (GRU), 'deep' (GRU).")
    for name in (None, "twin", "absent", 0):
        with pytest.raises(ValueError, match=listed):
            interop.from_onnx(proto, node=name)
    for name in ("twin#1", "c", "deep"):
        assert_is_the_plain_gru(proto, node=name)


def test_weights_fed_at_run_time():
    proto = single_node("GRU", {"W": -STORED["W"]}, ["X", *STORED])
    assert_is_the_plain_gru(proto, inputs=STORED)
    with pytest.raises(ValueError, match=r"'R' of GRU node 'Y' is not stored.*inputs=\{name"):
        interop.from_onnx(proto)
    with pytest.raises(ValueError, match="inputs has 'w', but the graph's inputs are 'X', 'W'"):
        interop.from_onnx(proto, inputs={"w": STORED["W"]})
    with pytest.raises(ValueError, match=r"inputs must map the names.*got list"):
        interop.from_onnx(proto, inputs=[*STORED.values()])


def test_a_recurrence_written_as_a_loop_is_named():
    step = [node("MatMul", ["state", "R"], ["Y"]), node("Tanh", ["Y"], ["next"])]
    with pytest.raises(ValueError, match="inside the Loop node 'last', as tf2onnx") as error:
        interop.from_onnx(model([loop(step, "X")], STORED, producer_name="tf2onnx"))
    assert "PyTorch" not in str(error.value)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([gru("X")], "'W' of GRU node 'Y' is not stored.*needs 'X'"),
        ([gru("nowhere")], "not stored.*'nowhere'"),
        ([loop([gru("state"), node("Neg", ["state"], ["next"])], "W")], "not stored.*'state'"),
        ([node("Mystery", ["W"], ["V"], domain="local"), gru("V")], "cannot be computed.*Mystery"),
        ([node("Neg", ["V"], ["V"]), gru("V")], "cannot be computed.*cycle"),
        ([gru(domain="local")], "from domain 'local'"),
        ([node("GRU", ["X", "W", "R", "", "", "", "B"], ["Y"])], "left-over inputs.*'B'"),
        (SKIP, "no LSTM, GRU or RNN node"),
    ],
)
def test_refusals(nodes, message):
    with pytest.raises(ValueError, match=message):
        interop.from_onnx(model(nodes, STORED))


@pytest.mark.parametrize("content", [b"", b"some text", pickle.dumps(STORED)], ids=len)
def test_file_that_is_no_model(content, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=r"model\.onnx'.* an ONNX model"):
        interop.from_onnx(tmp_path / "model.onnx")


def test_other_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        interop.from_onnx(tmp_path / "absent.onnx")
    with pytest.raises(ValueError, match=r"onnx\.ModelProto or a path, got dict"):
        interop.from_onnx({})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "options", "exporter"),
    [
        ("LSTM", {"bidirectional": True}, {"dynamo": True}),
        ("GRU", {"bias": False}, {"dynamo": True, "optimize": False}),
        ("LSTM", {}, {"dynamo": False, "do_constant_folding": False}),
        ("LSTM", {"bias": False}, {"dynamo": False, "opset_version": 9}),
        ("GRU", {"bidirectional": True}, {"dynamo": False, "export_modules_as_functions": True}),
        ("RNN", {"bidirectional": True, "nonlinearity": "relu"}, {"dynamo": False}),
    ],
)
@pytest.mark.sampled(one_in=3)
def test_pytorch_export_layer_by_layer(kind, options, exporter, tmp_path):
    torch.manual_seed(0)
    module = Tagger(getattr(torch.nn, kind)(5, 16, num_layers=2, **options))
    path = export(module, tmp_path / "model.onnx", **exporter)
    with pytest.raises(ValueError, match="node must name") as error:
        interop.from_onnx(path)
    names = re.findall(rf"'([^']*)' \({kind}\)", str(error.value))
    assert len(names) == 2
    ys = xs = support.normal(np.random.default_rng(0), 4, 3, 5)
    for name in names:
        net, params = interop.from_onnx(path, node=name)
        _, ys = net.apply(params, ys, time_major=True)
    support.assert_close(ys, module(torch.from_numpy(xs)).detach())
    support.assert_close(ys, run_theirs(onnx.load(path), {"X": xs}))
