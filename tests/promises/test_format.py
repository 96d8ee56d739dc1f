"""Checkpoints saved in format 1 load whole, and give the outputs recorded when they were saved.

The files in tests/data/format_1 are never made again: a new format gets a folder of its own.
"""

from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxrnn
from tests.optional import nnx
from tests.suite import assert_close

FOLDER = Path(__file__).parents[1] / "data" / "format_1"
MODELS = {
    "lstm": (jaxrnn.LSTMCell(3), {"num_layers": 2, "bidirectional": True}),
    "lstm_options": (jaxrnn.LSTMCell(3, peephole=True, projection=2, coupled=True), {}),
    "gru": (jaxrnn.GRUCell(3), {"learn_initial_carry": True}),
    "gru_before": (jaxrnn.GRUCell(3, reset_after=False, use_bias=False), {}),
    "simple": (jaxrnn.SimpleCell(3), {"reverse": True}),
    "min_gru": (jaxrnn.MinGRUCell(3), {}),
    "lru": (jaxrnn.LRUCell(3), {}),
    "layer_norm_lstm": (jaxrnn.LayerNormLSTMCell(3), {}),
    "layer_norm_gru": (jaxrnn.LayerNormGRUCell(3), {}),
}


def restore(api, abstract):
    place = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    target = jax.tree.map(
        lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=place), abstract
    )
    return ocp.StandardCheckpointer().restore(FOLDER / api, target)


def linen_models():
    return {name: jaxrnn.linen.RNN(cell, **options) for name, (cell, options) in MODELS.items()}


def nnx_models():
    return nnx.Dict(
        {
            name: jaxrnn.nnx.RNN(2, cell, **options, rngs=nnx.Rngs(0))
            for name, (cell, options) in MODELS.items()
        }
    )


@pytest.fixture(scope="module")
def recorded():
    with np.load(FOLDER / "outputs.npz") as file:
        return dict(file)


def test_linen(recorded):
    xs, models = recorded["xs"], linen_models()
    saved = restore(
        "linen", {n: jax.eval_shape(m.init, jax.random.key(0), xs) for n, m in models.items()}
    )
    for name, model in models.items():
        assert_close(model.apply(saved[name], xs)[1], recorded[name])


def test_nnx(recorded):
    graph, state = nnx.split(nnx.eval_shape(nnx_models))
    models = nnx.merge(graph, restore("nnx", state))
    for name in MODELS:
        assert_close(models[name](recorded["xs"])[1], recorded[name])
