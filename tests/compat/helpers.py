"""What the tests of the three systems share."""

import jax
import numpy as np
import pytest

from jaxrnn.backends.cpu import CpuKernel
from tests import recordings


def normal(seed, *shapes, dtype=np.float64):
    rng = np.random.default_rng(seed)
    return [(0.5 * rng.normal(size=shape)).astype(dtype) for shape in shapes]


def assert_close(got, wanted):
    """Compares two pytrees, within the recordings' tolerance for the type of ``got``."""
    for g, w in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        recordings.assert_matches(g, np.asarray(w, g.dtype))


def assert_reproduces(recording, forward):
    """``forward`` maps the recording's floating arrays to its outputs, both by name."""
    given = recording.inputs | recording.params
    arrays = {name: v for name, v in given.items() if v.dtype.kind == "f"}

    def loss(arrays):
        outputs = forward(arrays)
        return sum((outputs[k] * v).sum() for k, v in recording.cotangents.items()), outputs

    @jax.jit
    def run(arrays):
        if not recording.gradients:
            return forward(arrays), {}
        return jax.grad(loss, has_aux=True)(arrays)[::-1]

    with jax.enable_x64(recording.meta["dtype"] == "float64"):
        outputs, gradients = run(arrays)

    for got, recorded in ((outputs, recording.outputs), (gradients, recording.gradients)):
        for name, value in recorded.items():
            assert got[name].dtype == value.dtype, name
            recordings.assert_matches(got[name], value, name)


def assert_runs_on_kernel(function, *arguments):
    """Neither ``function`` nor its gradient holds a loop, where the CPU kernel is built."""
    if reason := CpuKernel().unavailable():
        pytest.skip(reason)

    def loss(arguments):
        return sum((v**2).sum() for v in jax.tree.leaves(function(*arguments)))

    text = jax.jit(jax.value_and_grad(loss)).lower(arguments).compile().as_text()
    assert "custom-call" in text
    assert " while(" not in text
