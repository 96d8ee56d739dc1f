"""The sequence operations on one (L, D) sequence, as NumPy loops, and a batch to try them on."""

import numpy as np

from jaxrnn import sequence

MODES = ("max", "mean", "sum", "sqrt", "first", "last")


def pool(x, mode):
    if len(x) == 0:
        return np.zeros(x.shape[1:])
    if mode in ("max", "first", "last"):
        return {"max": x.max(0), "first": x[0], "last": x[-1]}[mode]
    return x.sum(0) / {"sum": 1, "mean": len(x), "sqrt": np.sqrt(len(x))}[mode]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(0)


def row_conv(x, kernel):
    y = np.zeros(x.shape)
    for t in range(len(x)):
        for k in range(min(len(kernel), len(x) - t)):
            y[t] += kernel[k] * x[t + k]
    return y


def context_projection(x, start, length, padding):
    before = max(0, -start)
    extended = np.concatenate([padding[:before], x, padding[before:]])
    rows = [extended[before + t + start :][:length] for t in range(len(x))]
    return np.reshape(rows, (len(x), length * x.shape[1]))


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def as_padded(sequences, time, fill=np.nan):
    xs = np.full((len(sequences), time, *sequences[0].shape[1:]), fill, np.float32)
    for row, x in zip(xs, sequences, strict=True):
        row[: len(x)] = x
    return xs


def as_rows(sequences, spare, fill=np.nan):
    spare_rows = np.full((spare, *sequences[0].shape[1:]), fill)
    return np.concatenate([*sequences, spare_rows]).astype(np.float32)


def as_ragged(sequences, spare):
    return sequence.Ragged(as_rows(sequences, spare), np.cumsum([0, *map(len, sequences)]))


def every_operation(x, kernel, padding, **steps):
    """Returns the pooled results and the per-step ones; `padding` suits a window of -2..1."""
    pooled = {mode: sequence.pool(x, mode, **steps) for mode in MODES}
    per_step = {
        "softmax": sequence.softmax(x, **steps),
        "row_conv": sequence.row_conv(x, kernel, **steps),
        "context": sequence.context_projection(x, -2, 4, padding=padding, **steps),
    }
    if isinstance(x, sequence.Ragged):
        per_step = {name: r.values for name, r in per_step.items()}
    return pooled, per_step


def assert_close(got, want, name=""):
    assert np.shape(got) == np.shape(want), name
    # Float32 sums of at most a few hundred terms of size 1.
    np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5, equal_nan=False, err_msg=name)
