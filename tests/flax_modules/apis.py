"""One way to drive the modules of both APIs, and the cells that their tests share."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests.optional import nnx
from tests.suite import random_like

KEY = jax.random.key(0)
LENGTHS = np.array([5, 0, 3, 1])

both_apis = pytest.mark.parametrize("api", ["linen", "nnx"])


def inputs(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape or (4, 5, 3)).astype(np.float32)


def shapes(tree):
    return jax.tree.map(lambda v: (v.shape, v.dtype), tree)


def pure(module):
    return nnx.to_pure_dict(nnx.state(module, nnx.Param))


def build(api, name, *arguments, xs=None, in_features=3, init=None, **options):
    """Returns a random tree shaped like the module's own, and ``call(tree, *args, method=)``."""
    if api == "linen":
        module = getattr(jaxrnn.linen, name)(*arguments, **options)
        xs = inputs() if xs is None else xs
        tree = jax.eval_shape(lambda: module.init(KEY, xs, **(init or {}))).get("params", {})

        def call(tree, *args, **keywords):
            return module.apply({"params": tree}, *args, **keywords)

    else:
        cls = getattr(jaxrnn.nnx, name)
        module = nnx.eval_shape(lambda: cls(in_features, *arguments, rngs=nnx.Rngs(0), **options))
        tree = pure(module)

        def call(tree, *args, method="__call__", **keywords):
            loaded = nnx.clone(module)
            nnx.update(loaded, tree)
            return getattr(loaded, method)(*args, **keywords)

    return random_like(np.random.default_rng(1), tree), call


@dataclasses.dataclass(frozen=True)
class Total(jaxrnn.Cell):
    """No parameters, and an integer in the carry."""

    def init(self, key, in_features):
        return {}

    def initial_carry(self, batch_shape):
        return {"sum": jnp.zeros((*batch_shape, 3)), "steps": jnp.zeros(batch_shape, jnp.int32)}

    def step(self, params, carry, x):
        total = carry["sum"] + x
        return {"sum": total, "steps": carry["steps"] + 1}, total


@dataclasses.dataclass(frozen=True)
class Nested(jaxrnn.Cell):
    """Parameters in every kind of container, and a context."""

    kernel_init: object = nn.initializers.ones
    uses_context = True

    def init(self, key, in_features):
        kernel = self.kernel_init(key, (in_features, 4), jnp.float32)
        return {"values": {"kernel": kernel, "unused": {}}, "pair": (jnp.ones(()), [jnp.ones(())])}

    def initial_carry(self, batch_shape):
        return jnp.zeros((*batch_shape, 4))

    def step(self, params, h, x, context):
        a, (b,) = params["pair"]
        h = jnp.tanh(a * h + x @ params["values"]["kernel"] + b * context)
        return h, h
