"""Trains an LSTM to tell speakers apart, then runs it frame by frame in onnxruntime.

The exported model is run as it is, and again after onnxruntime has quantised its weights.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import optax
import vowels
from jaxtyping import Array, Float
from onnxruntime.quantization import quant_pre_process, quantize_dynamic
from tqdm import tqdm

from jaxrnn import LSTMCell, Stack, interop, sequence

FEATURES = 64
NET = Stack(LSTMCell(FEATURES), num_layers=2, dropout=0.1)


def scores(params: Any, ys: Any, lengths: Any) -> Float[Array, "batch speakers"]:
    """Scores the speakers from the mean of the LSTM's outputs over an utterance."""
    return sequence.pool(ys, "mean", seq_lengths=lengths) @ params["head"]


def train(data: vowels.Utterances, steps: int, seed: int) -> Any:
    """Returns the trained parameters of the LSTM and of the linear layer on top of it."""
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))
    init_key, dropout_key = jax.random.split(jax.random.key(seed))

    def loss(params: Any, batch: vowels.Utterances, key: Array) -> Array:
        _, ys = NET.apply(params["lstm"], batch.frames, seq_lengths=batch.lengths, key=key)
        logits = scores(params, ys, batch.lengths)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.speakers).mean()

    @jax.jit
    def update(params: Any, state: Any, batch: vowels.Utterances, step: int) -> tuple[Any, Any]:
        gradients = jax.grad(loss)(params, batch, jax.random.fold_in(dropout_key, step))
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state

    lstm = NET.init(init_key, vowels.FEATURES)
    params = {"lstm": lstm, "head": jnp.zeros((FEATURES, vowels.SPEAKERS))}
    state = jax.jit(optimizer.init)(params)
    batches = itertools.islice(vowels.batches(data, size=32, noise=0.5, seed=seed), steps)
    for step, batch in enumerate(tqdm(batches, "training", steps)):
        params, state = update(params, state, batch, step)
    return params


def stream(path: Path, data: vowels.Utterances) -> Float[np.ndarray, "batch time features"]:
    """Feeds each utterance to the model one frame at a time, as a microphone would."""
    session = onnxruntime.InferenceSession(path)
    carry_names = [value.name for value in session.get_inputs()[1:]]
    ys = np.zeros((*data.frames.shape[:2], FEATURES), np.float32)
    for row, (frames, length) in enumerate(zip(data.frames, data.lengths, strict=True)):
        carry = [np.zeros((1, FEATURES), np.float32) for _ in carry_names]
        for t in range(length):
            feed = {"xs": frames[None, t : t + 1]} | dict(zip(carry_names, carry, strict=True))
            y, *carry = session.run(None, feed)
            ys[row, t] = y[0, 0]
    return ys


def main(steps: int, seed: int, directory: Path | None) -> None:
    training, test = vowels.load()
    params = train(training, steps, seed)

    def accuracy(ys: Any) -> float:
        return float(np.mean(scores(params, ys, test.lengths).argmax(-1) == test.speakers))

    _, expected = NET.apply(params["lstm"], test.frames, seq_lengths=test.lengths)
    print(f"JAX: accuracy {accuracy(expected):.1%}")

    with tempfile.TemporaryDirectory() as scratch:
        directory = directory or Path(scratch)
        directory.mkdir(parents=True, exist_ok=True)
        exact, quantised = directory / "float32.onnx", directory / "int8.onnx"
        onnx.save(interop.to_onnx(NET, params["lstm"], carry=True), exact)
        quant_pre_process(exact, quantised, skip_optimization=True, skip_symbolic_shape=True)
        quantize_dynamic(quantised, quantised, per_channel=True, reduce_range=True)
        for path in (exact, quantised):
            ys = stream(path, test)
            print(
                f"{path.name}: accuracy {accuracy(ys):.1%}, {path.stat().st_size / 1000:.0f} kB, "
                f"largest difference from JAX {np.abs(ys - expected).max():.1e}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", type=Path, help="where to keep the two models")
    main(**vars(parser.parse_args()))
