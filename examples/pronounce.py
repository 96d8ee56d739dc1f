"""Learns to pronounce English words: an attention encoder-decoder trained on CMUdict.

A bidirectional LSTM reads the letters. The decoder is a cell of our own that attends to them
through ``context``: ``unroll`` trains it, and ``decode.beam_search`` calls its ``step``.
"""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lexicon
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float
from lexicon import END, LETTERS, PHONEMES
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxrnn

EMBEDDING, WIDTH, BATCH, LEARNING_RATE, MAX_NORM = 32, 128, 128, 8e-3, 1.0
STEPS, BEAMS = 2000, 4


class Memory(NamedTuple):
    """The encoded letters, and which of them are not padding."""

    letters: Float[Array, "*batch letters width"]
    real: Bool[Array, "*batch letters"]


@dataclasses.dataclass(frozen=True)
class AttentionCell(jaxrnn.Cell):
    """An LSTM that attends to a :class:`Memory`, and is fed what it read (Luong et al., 2015).

    Only what needs the carry is in here. Embeddings, the memory's projection and the output
    layers are applied to all steps at once, outside the loop.
    """

    lstm: jaxrnn.LSTMCell
    uses_context = True

    def init(self, key: Array, in_features: int) -> Any:
        return self.lstm.init(key, in_features + self.lstm.features)

    def initial_carry(self, batch_shape: tuple[int, ...]) -> Any:
        return self.lstm.initial_carry(batch_shape), jnp.zeros((*batch_shape, self.lstm.features))

    def step(self, params: Any, carry: Any, x: Array, *, context: Memory) -> tuple[Any, Any]:
        state, read = carry
        state, h = self.lstm.step(params, state, jnp.concatenate([x, read], -1))
        scores = jnp.einsum("...w,...lw->...l", h, context.letters)
        attention = jax.nn.softmax(jnp.where(context.real, scores, -jnp.inf))
        read = jnp.einsum("...l,...lw->...w", attention, context.letters)
        return (state, read), (jnp.concatenate([h, read], -1), attention)


ENCODER = jaxrnn.Stack(jaxrnn.LSTMCell(WIDTH), bidirectional=True)
DECODER = AttentionCell(jaxrnn.LSTMCell(WIDTH))


@jax.jit
def init(key: Array) -> dict[str, Any]:
    keys, kernel = jax.random.split(key, 7), jax.nn.initializers.lecun_normal()
    return {
        "letters": jax.random.normal(keys[0], (len(LETTERS), EMBEDDING)),
        "phonemes": jax.random.normal(keys[1], (len(PHONEMES), EMBEDDING)),
        "encoder": ENCODER.init(keys[2], EMBEDDING),
        "memory": kernel(keys[3], (2 * WIDTH, WIDTH)),
        "decoder": DECODER.init(keys[4], EMBEDDING),
        "hidden": kernel(keys[5], (2 * WIDTH, WIDTH)),
        "output": kernel(keys[6], (WIDTH, len(PHONEMES))),
    }


def encode(params: Any, letters: ArrayLike, counts: Any) -> tuple[Any, Memory]:
    """Returns the decoder's first carry, which is the backward LSTM's last, and its memory."""
    xs = params["letters"][letters]
    (_, state), ys = ENCODER.apply(params["encoder"], xs, seq_lengths=counts)
    real = jnp.arange(ys.shape[1])[None] < counts[:, None]
    return (state, jnp.zeros_like(state.h)), Memory(ys @ params["memory"], real)


def log_probs(params: Any, ys: Array) -> Float[Array, "*batch phonemes"]:
    return jax.nn.log_softmax(jnp.tanh(ys @ params["hidden"]) @ params["output"])


def follow(params: Any, batch: lexicon.Batch) -> tuple[Array, Array]:
    """Feeds the decoder the given phonemes. Returns their log-probabilities and its attention."""
    carry, memory = encode(params, batch.letters, batch.letter_counts)
    previous = jnp.pad(batch.phonemes[:, :-1], ((0, 0), (1, 0)), constant_values=END)
    _, (ys, attention) = jaxrnn.unroll(
        DECODER,
        params["decoder"],
        params["phonemes"][previous],
        initial_carry=carry,
        context=memory,
    )
    chosen = jnp.take_along_axis(log_probs(params, ys), batch.phonemes[..., None], -1)
    return jaxrnn.sequence.pool(chosen, "sum", seq_lengths=batch.phoneme_counts)[:, 0], attention


def train(params: Any, batches: Iterable[lexicon.Batch], steps: int) -> tuple[Any, list[float]]:
    """Returns the trained parameters, and each step's loss per phoneme."""
    rate = optax.cosine_decay_schedule(LEARNING_RATE, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(MAX_NORM), optax.adam(rate))

    def loss(params: Any, batch: lexicon.Batch) -> Array:
        return -follow(params, batch)[0].sum() / batch.phoneme_counts.sum()

    @jax.jit
    def update(params: Any, state: Any, batch: lexicon.Batch) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(params, batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    state, losses = jax.jit(optimizer.init)(params), []
    for batch in (bar := tqdm(itertools.islice(batches, steps), "training", steps)):
        params, state, value = update(params, state, batch)
        losses.append(float(value))
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return params, losses


@functools.partial(jax.jit, static_argnames="beams")
def beam_search(params: Any, letters: Array, counts: Array, beams: int) -> Any:
    """Searches for pronunciations of at most as many steps as ``letters`` is wide."""
    batch, limit = letters.shape
    carry, memory = encode(params, letters, counts)

    def step(carry: Any, phonemes: Array) -> tuple[Any, Array]:
        x = params["phonemes"][phonemes]
        carry, (y, _) = DECODER.step(params["decoder"], carry, x, context=memory)
        return carry, log_probs(params, y)

    start = jnp.full(batch, END)
    return jaxrnn.decode.beam_search(step, carry, start, limit, beams=beams, eos=END)


def pronounce(params: Any, words: Iterable[str], beams: int) -> dict[str, tuple[int, ...]]:
    """Returns the likeliest pronunciation that the search finds for each word."""
    words, guesses = sorted(words, key=len), {}
    for start in range(0, len(words), BATCH):
        some = words[start : start + BATCH]
        filled = some + some[-1:] * (BATCH - len(some))
        found = beam_search(params, *lexicon.spell(filled, lexicon.LONGEST), beams)
        for word, (best, *_) in zip(some, found.tokens.tolist(), strict=False):
            guesses[word] = tuple(itertools.takewhile(lambda p: p != END, best))
    return guesses


def draw(params: Any, losses: list[float], word: str, guess: tuple[int, ...]) -> Figure:
    """Plots the loss, and where the decoder looked while it pronounced ``word``."""
    phonemes = np.array([[*guess, END]])
    batch = lexicon.Batch(*lexicon.spell([word], len(word)), phonemes, np.array([phonemes.size]))
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.semilogy(losses, linewidth=0.7)
    left.set(title="Training", xlabel="step", ylabel="loss per phoneme")
    right.imshow(jax.jit(follow)(params, batch)[1][0], cmap="Blues", vmin=0, vmax=1)
    right.set_title("Attention on a held-out word")
    right.set_xticks(range(len(word)), list(word))
    right.set_yticks(range(phonemes.size), [PHONEMES[p] for p in phonemes[0]])
    return figure


def main(steps: int, beams: int, test_words: int | None, seed: int, plot: Path) -> None:
    known, held_out = lexicon.load()
    params, losses = train(init(jax.random.key(seed)), lexicon.batches(known, BATCH, seed), steps)
    words = np.random.default_rng(0).permutation(list(held_out)).tolist()[:test_words]
    guesses = pronounce(params, words, beams)
    for word in words[:5]:
        print(f"{word:>20}", *(PHONEMES[p] for p in guesses[word]))
    phoneme_rate, word_rate = lexicon.error_rates(guesses, held_out)
    print(f"held-out words: {len(words)}")
    print(f"phoneme error rate: {phoneme_rate:.2%}\nword error rate: {word_rate:.2%}")
    longest = max(words[:20], key=len)
    draw(params, losses, longest, guesses[longest]).savefig(plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--beams", type=int, default=BEAMS)
    parser.add_argument("--test-words", type=int, help="how many held-out words (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("pronounce.png"))
    arguments = parser.parse_args()
    if any(
        n < 1 for n in (arguments.steps, arguments.beams, arguments.test_words) if n is not None
    ):
        parser.error("--steps, --beams and --test-words must be at least 1")
    main(**vars(arguments))
