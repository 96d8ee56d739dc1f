"""Cells that reach each way of laying out a kernel, and a way to see the launches of a call."""

import dataclasses
import re

import jax
import jax.numpy as jnp

import jaxrnn
from jaxrnn.backends.cuda import CudaKernel
from tests import zoo
from tests.backends.cuda.emulation import H100, Emulated


@dataclasses.dataclass(frozen=True)
class Heads(zoo.Plain):
    """An sLSTM with any number of heads."""

    heads: int = 4
    states = 4

    def shapes(self, d, n):
        return {"w": (d, 4 * n), "r": (self.heads, n // self.heads, 4 * n // self.heads)}

    def step(self, p, carry, x):
        c, n, m, h = (v.reshape(*v.shape[:-1], self.heads, -1) for v in carry)
        recalled = jnp.einsum("...ak,akj->...aj", h, 0.1 * p["r"])
        i, f, g, o = jnp.split((x @ p["w"]).reshape(recalled.shape) + recalled, 4, -1)
        f = jax.nn.log_sigmoid(f) + m
        m = jnp.logaddexp(f, i)
        i, f = jnp.exp(i - m), jnp.exp(f - m)
        c, n = f * c + i * jnp.tanh(g), f * n + i
        h = jax.nn.sigmoid(o) * c / (1 + n * n)
        return tuple(v.reshape(carry[0].shape) for v in (c, n, m, h)), h.reshape(carry[0].shape)


class Wave(zoo.Plain):
    """Each unit reads its neighbours and the mean, so the row cannot be split among blocks."""

    states = 2

    def shapes(self, d, n):
        return {"w": (d, n), "speed": (n,)}

    def step(self, p, carry, x):
        old, now = carry
        bend = jnp.roll(now, 1, -1) + jnp.roll(now, -1, -1) - 2 * now
        new = now - 0.5 * old + 0.3 * jnp.tanh(p["speed"]) * bend + x @ p["w"]
        return (now[..., ::-1], new - new.mean(-1, keepdims=True)), new


class Dry(Emulated):
    """Records the launches, and builds nothing."""

    def launch(self, launch, arguments, results):
        self.launches.append(launch)
        return [jnp.zeros_like(result) for result in results]


def training_step(cell, implementation, dtype="float32", batch=32, time=100, width=24):
    """Lowers the gradient of a ragged call with resets, without making any array."""
    found = {}

    def draw():
        sample = getattr(cell, "sample", zoo.GRU(0).sample)
        found["features"], xs, context = sample(jax.random.key(0), batch, time, width)
        xs = jax.tree.map(lambda v: v.astype(dtype), xs)
        flags = {"seq_lengths": jnp.zeros(batch, int), "resets": jnp.zeros((batch, time), bool)}
        return cell.init(jax.random.key(0), found["features"]), xs, flags | {"context": context}

    def loss(params, xs, options):
        _, ys = jaxrnn.unroll(cell, params, xs, implementation=implementation, **options)
        return ys.sum()

    with jax.numpy_rank_promotion("allow"), jax.enable_x64(dtype == "float64"):
        return jax.jit(jax.grad(loss, (0, 1))).lower(*jax.eval_shape(draw))


def launches_of(cell, device=H100, **sizes):
    """The forward and the backward launch of :func:`training_step`."""
    runtime = Dry(device)
    training_step(cell, CudaKernel(runtime), **sizes)
    forward, backward = runtime.launches
    return forward, backward


def constant(launches, name):
    """The values that one of ``Plan``'s constants has in these launches."""
    return {int(v) for launch in launches for v in re.findall(rf"{name} = (\d+);", launch.source)}
