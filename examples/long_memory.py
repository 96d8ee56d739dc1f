"""An LSTM, a MinGRU and an LRU on the adding problem.

Each step holds a number from 0 to 1 and a mark. One step in each half of the sequence is marked,
and the answer, due at the end, is the sum of those two numbers. The best constant guess is 1,
with a mean squared error of 1/6.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from matplotlib.figure import Figure
from tqdm import trange

import jaxrnn

WIDTH, BATCH, TEST_BATCHES = 16, 32, 32


def problems(
    rng: np.random.Generator, length: int
) -> tuple[Float[np.ndarray, "batch time 2"], Float[np.ndarray, " batch"]]:
    """Draws a batch of sequences, and their sums."""
    values = rng.random((BATCH, length), np.float32)
    marks = np.zeros_like(values)
    for start, stop in ((0, length // 2), (length // 2, length)):
        marks[np.arange(BATCH), rng.integers(start, stop, BATCH)] = 1
    return np.stack([values, marks], -1), (values * marks).sum(-1)


def long_memory_cells(length: int) -> dict[str, jaxrnn.Cell]:
    """The three cells, each initialised to remember for about ``length`` steps.

    A gate with a bias of log n keeps a value for about n steps, and so does a radius of 1 - 1/n.
    """

    def gate_biases(*signs: int) -> jax.nn.initializers.Initializer:
        return nn.initializers.constant(np.repeat(signs, WIDTH) * math.log(length))

    return {
        "LSTM": jaxrnn.LSTMCell(WIDTH, bias_init=gate_biases(-1, 1, 0, 0)),
        "MinGRU": jaxrnn.MinGRUCell(WIDTH, bias_init=gate_biases(-1, 0)),
        "LRU": jaxrnn.LRUCell(
            WIDTH, min_radius=1 - 1 / length, max_radius=1 - 0.1 / length, max_phase=1 / length
        ),
    }


class Adder(nn.Module):
    """A cell between two dense layers. The first lets a linear cell combine number and mark."""

    cell: jaxrnn.Cell

    @nn.compact
    def __call__(self, xs: Float[Array, "batch time 2"]) -> Float[Array, " batch"]:
        _, ys = jaxrnn.linen.RNN(self.cell)(nn.relu(nn.Dense(WIDTH)(xs)))
        return nn.Dense(1, kernel_init=nn.initializers.zeros)(ys[:, -1])[:, 0]


def train(name: str, cell: jaxrnn.Cell, length: int, steps: int, seed: int) -> tuple[Any, list]:
    """Returns the trained model as a function, and the error of each step."""
    model, rng = Adder(cell), np.random.default_rng([seed, 0])
    rate = optax.cosine_decay_schedule(2e-2, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate, b2=0.99))

    @jax.jit
    def init(key: Array) -> tuple[Any, Any]:
        params = model.init(key, jnp.zeros((1, 1, 2)))
        return params, optimizer.init(params)

    def loss(params: Any, xs: Array, sums: Array) -> Array:
        return optax.squared_error(model.apply(params, xs), sums).mean()

    @jax.jit
    def update(params: Any, state: Any, xs: Array, sums: Array) -> tuple[Any, Any, Array]:
        error, gradients = jax.value_and_grad(loss)(params, xs, sums)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, error

    params, state = init(jax.random.key(seed))
    errors = []
    for _ in (bar := trange(steps, desc=name)):
        params, state, error = update(params, state, *problems(rng, length))
        errors.append(float(error))
        bar.set_postfix(error=f"{errors[-1]:.4f}", refresh=False)
    return jax.jit(lambda xs: model.apply(params, xs)), errors


def main(length: int, steps: int, seed: int, plot: Path) -> None:
    rng = np.random.default_rng([seed, 1])
    inputs, sums = zip(*(problems(rng, length) for _ in range(TEST_BATCHES)), strict=True)
    constant = np.var(sums)
    print(f"constant guess: test error {constant:.5f}")

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, cell in long_memory_cells(length).items():
        predict, errors = train(name, cell, length, steps, seed)
        error = np.mean(np.square(np.array([predict(xs) for xs in inputs]) - sums))
        print(f"{name}: test error {error:.5f}, {error / constant:.4f} of the constant guess's")
        axes.semilogy(errors, label=name, linewidth=0.7)
    axes.axhline(constant, color="grey", linestyle="--", label="constant guess")
    axes.set(title=f"Adding problem, T = {length}", xlabel="step", ylabel="mean squared error")
    axes.legend()
    figure.savefig(plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("long_memory.png"))
    arguments = parser.parse_args()
    if arguments.length < 2 or arguments.steps < 1:
        parser.error("--length must be at least 2, and --steps at least 1")
    main(**vars(arguments))
