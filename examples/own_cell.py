"""Trains a cell of your own on speech, and times it beside a plain ``lax.scan`` of the same step.

The cell is a light GRU (Ravanelli et al., 2018): it has no reset gate, and its candidate is a ReLU.
Here its input's product is normalised over the features, where the paper uses batch normalisation.
"""

import argparse
import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import vowels
from jaxtyping import Array

import jaxrnn


@dataclasses.dataclass(frozen=True)
class LightGRU(jaxrnn.Cell):
    """Plain ``jax.numpy``. jaxrnn derives the kernel and its backward pass from ``step``."""

    features: int

    def init(self, key: Array, in_features: int) -> dict[str, Array]:
        first, second = jax.random.split(key)
        return {
            "w": jax.nn.initializers.lecun_normal()(first, (in_features, 2 * self.features)),
            "u": jax.nn.initializers.orthogonal(0.5)(second, (self.features, 2 * self.features)),
        }

    def initial_carry(self, batch_shape: tuple[int, ...]) -> Array:
        return jnp.zeros((*batch_shape, self.features))

    def step(self, params: dict[str, Array], h: Array, x: Array) -> tuple[Array, Array]:
        gates = jax.nn.standardize(x @ params["w"]) + h @ params["u"]
        update, candidate = jnp.split(gates, 2, axis=-1)
        keep = jax.nn.sigmoid(update)
        h = keep * h + (1 - keep) * jax.nn.relu(candidate)
        return h, h


CELL = LightGRU(64)
LastState = Callable[[Any, vowels.Utterances], Array]


def with_jaxrnn(params: Any, batch: vowels.Utterances) -> Array:
    """The state at each utterance's own end."""
    return jaxrnn.unroll(CELL, params, batch.frames, seq_lengths=batch.lengths)[0]


def with_a_plain_scan(params: Any, batch: vowels.Utterances) -> Array:
    """The same, written by hand."""

    def step(h: Array, now: tuple[Array, Array]) -> tuple[Array, None]:
        t, x = now
        return jnp.where((t < batch.lengths)[:, None], CELL.step(params, h, x)[0], h), None

    steps = jnp.arange(vowels.LONGEST), batch.frames.swapaxes(0, 1)
    return jax.lax.scan(step, CELL.initial_carry(batch.lengths.shape), steps)[0]


def train(last_state: LastState, steps: int, seed: int) -> tuple[float, float]:
    """Returns the test accuracy, and the median seconds of a training step."""
    training, test = vowels.load()
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    def scores(params: Any, batch: vowels.Utterances) -> Array:
        return last_state(params["cell"], batch) @ params["head"]

    def loss(params: Any, batch: vowels.Utterances) -> Array:
        labels = batch.speakers
        return optax.softmax_cross_entropy_with_integer_labels(scores(params, batch), labels).mean()

    @jax.jit
    def update(params: Any, state: Any, batch: vowels.Utterances) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state)
        return optax.apply_updates(params, updates), state

    params = {
        "cell": CELL.init(jax.random.key(seed), vowels.FEATURES),
        "head": jnp.zeros((CELL.features, vowels.SPEAKERS)),
    }
    state, seconds = jax.jit(optimizer.init)(params), []
    for batch in itertools.islice(vowels.batches(training, size=32, noise=0.5, seed=seed), steps):
        start = time.perf_counter()
        params, state = jax.block_until_ready(update(params, state, batch))
        seconds.append(time.perf_counter() - start)
    guesses = np.argmax(np.asarray(jax.jit(scores)(params, test)), -1)
    return float(np.mean(guesses == test.speakers)), statistics.median(seconds)


def main(steps: int, seed: int) -> None:
    params = jax.eval_shape(lambda: CELL.init(jax.random.key(0), vowels.FEATURES))
    print(jaxrnn.explain(with_jaxrnn, params, vowels.load()[1]), end="\n\n")
    for name, last_state in (("jaxrnn", with_jaxrnn), ("lax.scan", with_a_plain_scan)):
        accuracy, seconds = train(last_state, steps, seed)
        print(f"{name}: test accuracy {accuracy:.1%}, {1e3 * seconds:.2f} ms per training step")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
