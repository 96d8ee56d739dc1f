"""Tells nine speakers apart with a two-layer bidirectional LSTM, as a linen module."""

import argparse
import itertools
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import vowels
from jaxtyping import Array, Float
from tqdm import tqdm

from jaxrnn import explain, linen, sequence


class SpeakerModel(nn.Module):
    """Scores the speakers from the mean of the LSTM's outputs over an utterance."""

    @nn.compact
    def __call__(self, batch: vowels.Utterances) -> Float[Array, "batch speakers"]:
        lstm = linen.LSTM(64, num_layers=2, bidirectional=True)
        _, ys = lstm(batch.frames, seq_lengths=batch.lengths)
        return nn.Dense(vowels.SPEAKERS)(sequence.pool(ys, "mean", seq_lengths=batch.lengths))


def main(steps: int, seed: int) -> None:
    train, test = vowels.load()
    model, optimizer = SpeakerModel(), optax.adam(optax.cosine_decay_schedule(5e-3, steps))

    def loss(params: Any, batch: vowels.Utterances) -> Array:
        scores: Any = model.apply(params, batch)
        return optax.softmax_cross_entropy_with_integer_labels(scores, batch.speakers).mean()

    @jax.jit
    def update(params: Any, state: Any, batch: vowels.Utterances) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(params, batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    params = model.init(jax.random.key(seed), test)
    state = jax.jit(optimizer.init)(params)
    batches = vowels.batches(train, size=32, noise=0.5, seed=seed)
    with tqdm(itertools.islice(batches, steps), "training", steps) as bar:
        for batch in bar:
            params, state, value = update(params, state, batch)
            bar.set_postfix(loss=f"{value:.3f}", refresh=False)

    guesses = np.argmax(np.asarray(jax.jit(model.apply)(params, test)), -1)
    print(f"test accuracy: {np.mean(guesses == test.speakers):.1%}")
    print(f"implementation: {explain(model.apply, params, test)[0].implementation}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
