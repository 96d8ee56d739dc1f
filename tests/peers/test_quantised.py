"""Quantised weights from onnxruntime and PyTorch are widened, with a warning."""

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node as node
from onnxruntime.quantization import quantize_dynamic
from torch import nn

from jaxrnn import interop
from tests.interop import support
from tests.peers.onnx_support import STORED, gru, model, run_ours, run_theirs, single_node, weights

XS = support.normal(np.random.default_rng(0), 4, 3, 5)


def widened(importer, *arguments, **options):
    with pytest.warns(UserWarning, match="activations are no longer quantised") as caught:
        imported = importer(*arguments, **options)
    assert {w.filename for w in caught if "no longer" in str(w.message)} == {__file__}
    return imported


@pytest.mark.parametrize("per_channel", [False, True])
def test_onnxruntimes_quantised_lstm(per_channel, tmp_path):
    stored = weights("LSTM", 2) | {"P": XS.ravel()[:36].reshape(2, 18)}
    proto = single_node("LSTM", stored, direction="bidirectional", hidden_size=6)
    want, path = interop.from_onnx(proto), tmp_path / "small.onnx"
    quantize_dynamic(proto, path, per_channel=per_channel, reduce_range=True)
    imported = widened(interop.from_onnx, path)
    support.assert_within_rounding(imported, want, 126)
    # onnxruntime also rounds each input and state, to within 1/510 of its range.
    theirs = run_theirs(onnx.load(path), {"X": XS})["Y"]
    np.testing.assert_allclose(run_ours(*imported, {"X": XS})["Y"], theirs, rtol=0, atol=0.01)


@pytest.mark.parametrize(("opset", "per_row"), [(10, False), (13, True), (21, True)])
def test_weights_behind_dequantize_linear(opset, per_row):
    rng, shape = np.random.default_rng(0), (18,) if per_row else ()
    stored = STORED | {
        "Q": rng.integers(0, 256, (1, 18, 5), np.uint8),
        "scale": np.float32(rng.uniform(0.002, 0.004, shape)),
        "zero": rng.integers(100, 150, shape, np.uint8),
    }
    proto = model([node("DequantizeLinear", ["Q", "scale", "zero"], ["V"]), gru("V")], stored)
    proto.opset_import[0].version = opset
    got = run_ours(*widened(interop.from_onnx, proto), {"X": XS})["Y"]
    support.assert_close(got, run_theirs(proto, {"X": XS}))


def quantised(module, dtype=torch.qint8):
    return torch.ao.quantization.quantize_dynamic(
        nn.ModuleDict({"rnn": module}), dtype=dtype, qconfig_spec={type(module)}
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dtype", "levels"), [(torch.qint8, 127), (torch.float16, 2**11)])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(5, 6, 2, bidirectional=True),
        lambda: nn.LSTM(5, 6, 2),
        lambda: nn.GRU(5, 6, bidirectional=True),
        lambda: nn.LSTMCell(5, 6),
        lambda: nn.GRUCell(5, 6),
        lambda: nn.RNNCell(5, 6, nonlinearity="relu"),
    ],
)
def test_pytorchs_dynamically_quantised_layers(make, dtype, levels):
    torch.manual_seed(0)
    small = quantised(module := make(), dtype)
    imported = widened(interop.from_torch, small, prefix="rnn")
    support.assert_within_rounding(imported, interop.from_torch(module), levels)
    options = {"prefix": "rnn", "nonlinearity": getattr(module, "nonlinearity", "tanh")}
    support.assert_same_import(widened(interop.from_torch, small.state_dict(), **options), imported)
    for source in (small, small.state_dict()):
        with pytest.raises(ValueError, match=r"would work: 'rnn\.'"):
            interop.from_torch(source)


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_state_dict_that_could_be_two_networks_is_refused():
    small = quantised(nn.GRU(6, 6, bidirectional=True))
    assert widened(interop.from_torch, small, prefix="rnn")[0].bidirectional
    with pytest.raises(ValueError, match=r"two layers or two directions.*Pass the module itself"):
        interop.from_torch(small.state_dict(), prefix="rnn")
