"""Pins every public name and signature. Lines may be added to surface.txt, but never changed."""

import importlib
import inspect
import subprocess
import sys
from pathlib import Path

MODULES = ["", ".sequence", ".linen", ".nnx", ".interop"]
MODULES += [".compat.chainer", ".compat.paddle", ".compat.systemds"]
METHODS = ["__call__", "apply", "init", "initial_carry", "step", "padding_input", "project_input"]
METHODS += ["step_projected", "coefficients", "readout", "from_stack", "replace"]


def signature(function):
    parts = []
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        plain = isinstance(p.default, bool | int | float | str | None)
        default = "" if p.default is p.empty else f"={p.default!r}" if plain else "=..."
        parts.append("**" * (p.kind is p.VAR_KEYWORD) + p.name + default)
    return f"({', '.join(parts)})"


def surface():
    for module in (importlib.import_module(f"jaxrnn{name}") for name in MODULES):
        for name in sorted(module.__all__):
            thing = getattr(module, name)
            if inspect.ismodule(thing):
                continue
            yield f"{module.__name__}.{name}{signature(thing)}"
            for method in METHODS if inspect.isclass(thing) else ():
                owner = next((c for c in thing.__mro__ if method in vars(c)), object)
                if owner.__module__.startswith("jaxrnn"):
                    yield f"{module.__name__}.{name}.{method}{signature(getattr(thing, method))}"


def test_the_surface_is_as_promised():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_the_import_needs_no_other_framework():
    program = "import sys, jaxrnn, jaxrnn.interop; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"flax", "torch", "onnx", "keras", "haiku"} & set(loaded)
