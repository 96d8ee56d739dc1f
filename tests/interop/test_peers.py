"""No other framework is needed until an importer has to call it."""

import subprocess
import sys

import pytest

from jaxrnn import GRUCell, Stack, interop


def test_importing_loads_no_other_framework():
    code = (
        "import sys, jaxrnn.interop\n"
        "print(*{'torch', 'onnx', 'keras', 'haiku', 'flax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_a_linen_cell_is_imported_without_nnx():
    code = (
        "import sys, jax, flax.linen, numpy as np, jaxrnn.interop\n"
        "layer = {'kernel': np.ones((2, 2), 'f4')}\n"
        "params = {'i': layer | {'bias': np.ones(2, 'f4')}, 'h': layer}\n"
        "net, _ = jaxrnn.interop.from_flax(flax.linen.SimpleCell(2), params)\n"
        "print(type(net.cell).__name__, 'flax.nnx' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["SimpleCell", "False"]


@pytest.mark.parametrize(
    ("package", "call"),
    [
        ("onnx", lambda: interop.from_onnx("model.onnx")),
        ("onnx", lambda: interop.to_onnx(Stack(GRUCell(2)), {})),
        ("torch", lambda: interop.to_torch(Stack(GRUCell(2)), {})),
    ],
)
def test_missing_package_names_the_extra(package, call, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"install the extra jaxrnn\[{package}\]"):
        call()


def test_from_keras_needs_no_keras_to_refuse():
    with pytest.raises(ValueError, match=r"must be a Keras 3 layer, got builtins\.str"):
        interop.from_keras("model.keras")
