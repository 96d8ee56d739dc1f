"""Pins the released names and signatures. A new name or optional argument is the only change."""

import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from tests.optional import nnx

MODULES = ["", ".sequence", ".decode", ".linen", ".nnx", ".interop"]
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


def parse(line):
    """Returns a line's name, its positional arguments in order, and the set of the others."""
    name, _, arguments = line.removesuffix(")").partition("(")
    parts = arguments.split(", ") if arguments else []
    end = next((i for i, part in enumerate(parts) if part.startswith("*")), len(parts))
    return name, parts[:end], set(parts[end:]) - {"*"}


def keeps(promised, current):
    """Whether ``current`` differs from ``promised`` at most by new optional arguments."""
    (_, positional, named), (_, now_positional, now_named) = parse(promised), parse(current)
    added = [*now_positional[len(positional) :], *(now_named - named)]
    kept = now_positional[: len(positional)] == positional and named <= now_named
    return kept and all("=" in argument for argument in added)


def modules():
    assert nnx.Module  # which skips the test if NNX cannot be imported
    return [importlib.import_module(f"jaxrnn{name}") for name in MODULES]


def surface():
    for module in modules():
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
    current = {parse(line)[0]: line for line in surface()}
    for line in Path(__file__).with_name("surface.txt").read_text().splitlines():
        assert keeps(line, current[parse(line)[0]])


def test_the_api_page_has_a_line_for_each_name():
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    for module in modules():
        names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
        assert [name for name in names if f"| `{name}` |" not in page] == []


@pytest.mark.parametrize(
    ("current", "allowed"),
    [
        ("f(a, b=1, *, c=None)", True),
        ("f(a, b=1, d=0, *, e=2, c=None)", True),
        ("f(a, d=0, b=1, *, c=None)", False),
        ("f(a, b=2, *, c=None)", False),
        ("f(a, *, b=1, c=None)", False),
        ("f(x, b=1, *, c=None)", False),
        ("f(a, b=1, *, c=None, d)", False),
        ("f(a, b=1, *, c=0)", False),
        ("f(a, b=1)", False),
    ],
)
def test_only_a_new_optional_argument_is_allowed(current, allowed):
    assert keeps("f(a, b=1, *, c=None)", current) == allowed


def test_the_import_needs_no_other_framework():
    program = "import sys, jaxrnn, jaxrnn.interop; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"flax", "torch", "onnx", "keras", "haiku"} & set(loaded)
