"""Flax's NNX, or on a JAX that it cannot be imported on, a stand-in that skips what uses it."""

import pytest

import jaxrnn

try:
    from jaxrnn._flax._nnx_import import nnx
except ImportError as error:
    reason = str(error)

    class Missing:
        def __getattr__(self, name):
            if name.startswith("_"):  # pytest looks for fixtures among a module's names
                raise AttributeError(name)
            pytest.skip(reason, allow_module_level=True)

    nnx = jaxrnn.nnx = Missing()
