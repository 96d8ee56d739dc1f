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
