"""Times the sequence operations: row convolution against PyTorch's, and Ragged against padded.

Run ``python benchmarks/sequence.py`` on a quiet machine. It needs the ``bench`` extra.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from jaxrnn import sequence

# (batch, time, features, taps)
CONV_SHAPES = [(16, 200, 128, 3), (32, 500, 256, 5), (16, 300, 512, 20)]
FEATURES, TAPS = 16, 5


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def milliseconds(call: Callable[[], Any], repeats: int) -> float:
    """Returns the median time of a call, after one that warms it up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def compare_row_conv(shape: tuple[int, int, int, int], repeats: int) -> None:
    """Checks that both libraries agree, then times each in its own layout."""
    batch, steps, features, taps = shape
    x, kernel = normal(batch, steps, features), normal(taps, features)
    ours = jax.device_put((x, kernel))
    # PyTorch gets its input channels-first and already padded, at no cost.
    x_torch = np.pad(x.transpose(0, 2, 1), [(0, 0), (0, 0), (0, taps - 1)])
    theirs = [
        torch.tensor(np.ascontiguousarray(array), requires_grad=True)
        for array in (x_torch, kernel.T[:, None])
    ]

    forward = jax.jit(sequence.row_conv)
    training = jax.jit(jax.grad(lambda x, w: (sequence.row_conv(x, w) ** 2).sum(), (0, 1)))

    def conv1d() -> torch.Tensor:
        return torch.nn.functional.conv1d(*theirs, groups=features)

    def torch_training() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(conv1d().square().sum(), theirs)

    torch_forward = torch.no_grad()(conv1d)
    dx, dkernel = torch_training()
    wanted = torch_forward().mT, dx[..., :steps].mT, dkernel[:, 0].T
    for got, want in zip((forward(*ours), *training(*ours)), wanted, strict=True):
        np.testing.assert_allclose(got, want.numpy(), rtol=0, atol=1e-4 * float(want.abs().max()))

    for name, step, torch_step in (
        ("forward", forward, torch_forward),
        ("training", training, torch_training),
    ):
        a = milliseconds(functools.partial(step, *ours), repeats)
        b = milliseconds(torch_step, repeats)
        print(f"| {shape} | {name} | {a:.2f} | {b:.2f} | {a / b:.2f} |")


def compare_layouts(longest: int, short: int, repeats: int) -> None:
    """Times each operation on one long sequence among short ones, and on the same rows even."""
    rows = longest + 10 * short
    values, kernel = normal(rows, FEATURES), normal(TAPS, FEATURES)
    skewed = sequence.Ragged(values, np.cumsum([0, longest, *[10] * short]))
    even = sequence.Ragged(values, np.linspace(0, rows, short + 2).astype(int))
    layouts = [(skewed, None), (even, None), jax.jit(sequence.pad)(skewed)]
    operations = {
        "max pooling": functools.partial(sequence.pool, mode="max"),
        "mean pooling": functools.partial(sequence.pool, mode="mean"),
        "softmax": sequence.softmax,
        "row convolution": functools.partial(sequence.row_conv, kernel=kernel),
        "context projection": functools.partial(sequence.context_projection, start=-1, length=3),
    }
    for name, operation in operations.items():
        cells = []
        for x, lengths in layouts:
            compiled = jax.jit(operation).lower(x, seq_lengths=lengths).compile()
            memory = compiled.memory_analysis()
            size = sum(
                getattr(memory, f"{part}_size_in_bytes") for part in ("argument", "temp", "output")
            )
            taken = milliseconds(functools.partial(compiled, x, seq_lengths=lengths), repeats)
            cells.append(f"{taken:.2f} ms, {size / 1e6:.1f} MB")
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that the script runs")
    tiny = parser.parse_args().tiny
    longest, short = (20, 5) if tiny else (2000, 1000)

    print(f"Row convolution in float32: JAX {jax.__version__}, PyTorch {torch.__version__}\n")
    print("| (B, T, D, K) | Pass | jaxrnn, ms | conv1d, ms | Ratio |\n|---|---|---|---|---|")
    for shape in [(2, 9, 4, 3)] if tiny else CONV_SHAPES:
        compare_row_conv(shape, repeats=1 if tiny else 15)

    print(f"\nOne sequence of {longest} steps among {short} of 10, with {FEATURES} features.")
    print("Memory is the compiled program's input, scratch and output.\n")
    print("| Operation | Ragged | Ragged, equal lengths | Padded |\n|---|---|---|---|")
    compare_layouts(longest, short, repeats=1 if tiny else 5)


if __name__ == "__main__":
    main()
