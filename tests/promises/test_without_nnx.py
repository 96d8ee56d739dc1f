"""Flax's NNX cannot be imported on every JAX. Only ``jaxrnn.nnx`` may depend on it."""

import subprocess
import sys

PROGRAM = """
import sys

class Mismatch:
    def find_spec(self, name, path=None, target=None):
        if name == "flax.nnx":
            print("asked for NNX")
            raise AttributeError("module 'jax' has lost a name")

sys.meta_path.insert(0, Mismatch())
import flax.linen as nn, jax, numpy as np, jaxrnn

key, xs, cell = jax.random.key(0), np.ones((2, 1, 3), np.float32), nn.GRUCell(4)
variables = jax.eval_shape(jaxrnn.linen.RNN(cell).init, key, xs)
weights = jax.tree.map(lambda v: np.ones(v.shape, v.dtype), variables["params"]["cell"])
net, params = jaxrnn.interop.from_flax(cell, weights)
jax.eval_shape(net.apply, params, xs)
jax.eval_shape(jaxrnn.linen.LSTM(4).init, key, xs)
print("all ran")
try:
    jaxrnn.nnx
except ImportError as error:
    print(error)
"""


def test_the_rest_runs_without_nnx_and_nnx_names_versions_that_fit():
    lines = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).splitlines()
    assert lines[:2] == ["all ran", "asked for NNX"]
    assert "has lost a name" in lines[-1] and "Flax 0.12.8 fits JAX 0.10.2" in lines[-1]
