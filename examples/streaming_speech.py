"""Trains an NNX speech model on whole utterances, then feeds it one frame at a time.

The model sees ``PAST`` frames back through a context projection, everything earlier through a
forward GRU, and ``AHEAD`` frames forward through a row convolution. Streamed, it gives the same
scores, ``AHEAD`` frames late.
"""

import argparse
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import vowels
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int
from tqdm import tqdm

import jaxrnn
from jaxrnn import sequence

PAST, AHEAD, WIDTH = 2, 3, 64


class Stream(NamedTuple):
    """What is kept between frames."""

    past: Float[Array, "batch past features"]
    carry: Any
    tail: Any


class SpeechModel(nnx.Module):
    """Scores the speakers at every frame."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.context = jaxrnn.nnx.ContextProjection(
            vowels.FEATURES, -PAST, PAST + 1, trainable_padding=True, rngs=rngs
        )
        self.gru = jaxrnn.nnx.GRU((PAST + 1) * vowels.FEATURES, WIDTH, rngs=rngs)
        self.lookahead = jaxrnn.nnx.RowConv(WIDTH, AHEAD + 1, activation=jax.nn.relu, rngs=rngs)
        self.head = nnx.Linear(WIDTH, vowels.SPEAKERS, rngs=rngs)

    def __call__(
        self, frames: Float[ArrayLike, "batch time features"], lengths: Int[ArrayLike, " batch"]
    ) -> Float[Array, "batch time speakers"]:
        _, ys = self.gru(self.context(frames, seq_lengths=lengths), seq_lengths=lengths)
        return self.head(self.lookahead(ys, seq_lengths=lengths))

    def open(self, batch: int) -> Stream:
        """Starts a stream, whose past is the learned padding."""
        assert self.context.padding is not None
        past = jnp.broadcast_to(self.context.padding[...], (batch, PAST, vowels.FEATURES))
        tail, _ = self.lookahead.stream(jnp.zeros((batch, 0, WIDTH)))
        return Stream(past, self.gru.initial_carry((batch,)), tail)

    def feed(
        self, stream: Stream, frame: Float[Array, "batch features"], real: Bool[Array, " batch"]
    ) -> tuple[Stream, Float[Array, "batch speakers"]]:
        """Takes a frame, or none where not ``real``, and scores the one ``AHEAD`` before it."""
        window = jnp.concatenate([stream.past, frame[:, None]], axis=1)
        carry, y = self.gru.step(stream.carry, self.context(window)[:, -1], mask=real)
        tail, ys = self.lookahead.stream(y[:, None], stream.tail, seq_lengths=real.astype(int))
        return Stream(window[:, 1:], carry, tail), self.head(ys[:, 0])


def train(model: SpeechModel, data: vowels.Utterances, steps: int, seed: int) -> None:
    """Fits the mean of each utterance's scores to its speaker."""
    adam = optax.adam(optax.cosine_decay_schedule(1e-2, steps))
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)

    def loss(model: SpeechModel, batch: vowels.Utterances) -> Array:
        scores = sequence.pool(model(*batch[:2]), "mean", seq_lengths=batch.lengths)
        return optax.softmax_cross_entropy_with_integer_labels(scores, batch.speakers).mean()

    @nnx.jit
    def update(model: SpeechModel, optimizer: nnx.Optimizer, batch: vowels.Utterances) -> None:
        optimizer.update(model, nnx.grad(loss)(model, batch))

    batches = vowels.batches(data, size=32, noise=0.5, seed=seed)
    for batch in tqdm(itertools.islice(batches, steps), "training", steps):
        update(model, optimizer, batch)


def frame_by_frame(
    model: SpeechModel, data: vowels.Utterances
) -> Float[np.ndarray, "batch time speakers"]:
    """Returns the streamed scores, moved back into line with their frames."""
    feed, stream, scores = nnx.jit(SpeechModel.feed), model.open(len(data.frames)), []
    # AHEAD more frames, which are not real, push the last scores out.
    frames, lengths = jnp.pad(data.frames, ((0, 0), (0, AHEAD), (0, 0))), jnp.asarray(data.lengths)
    for time in range(frames.shape[1]):
        stream, score = feed(model, stream, frames[:, time], time < lengths)
        scores.append(score)
    return np.stack(scores[AHEAD:], axis=1)


def main(steps: int, seed: int) -> None:
    training, test = vowels.load()
    model = nnx.jit(SpeechModel)(nnx.Rngs(seed))
    train(model, training, steps, seed)

    whole = np.asarray(nnx.jit(SpeechModel.__call__)(model, test.frames, test.lengths))
    streamed = frame_by_frame(model, test)
    guesses = np.argmax(np.asarray(sequence.pool(streamed, "mean", seq_lengths=test.lengths)), -1)
    print(f"streamed test accuracy: {np.mean(guesses == test.speakers):.1%}")
    print(f"largest difference from whole utterances: {np.abs(streamed - whole).max():.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
