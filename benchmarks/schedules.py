"""Times the wavefront against layer by layer, and linear cells parallel against sequential.

Run ``python benchmarks/schedules.py`` on a quiet machine. Each entry is the median time of a call
in milliseconds, with the first call's, which compiles, in seconds after it.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxrnn

# Layers, batch, steps and width.
DEPTHS = [(4, 1, 200, 16), (12, 4, 100, 32), (4, 32, 100, 128)]
LENGTHS = [(1, 1, 2048, 16), (1, 32, 256, 128)]


def measure(function: Callable[..., Any], *arguments: Any) -> str:
    """Formats the steady time of a call, and the first call's."""
    compiled, times = jax.jit(function), []
    while len(times) < 4 or (sum(times[1:]) < 0.1 and len(times) < 50):
        start = time.perf_counter()
        jax.block_until_ready(compiled(*arguments))
        times.append(time.perf_counter() - start)
    return f"{1e3 * statistics.median(times[1:]):.2f} ({times[0]:.1f})"


def compare(
    cell: Callable[[int], jaxrnn.Cell],
    size: tuple[int, int, int, int],
    ways: list[tuple[bool, str | None]],
) -> None:
    """Prints a forward row and a training row, with a column per (wavefront, implementation)."""
    layers, batch, steps, width = size
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(
        lambda: jaxrnn.Stack(cell(width), num_layers=layers).init(jax.random.key(0), width)
    )
    params = jax.tree.map(lambda v: rng.standard_normal(v.shape, np.float32) / width**0.5, shapes)
    arguments = jax.device_put((params, rng.standard_normal((batch, steps, width), np.float32)))

    def forward(wavefront: bool, implementation: str | None) -> Callable[..., Any]:
        net = jaxrnn.Stack(cell(width), num_layers=layers, wavefront=wavefront)
        return lambda params, xs: net.apply(params, xs, implementation=implementation)[1]

    def training(wavefront: bool, implementation: str | None) -> Callable[..., Any]:
        return jax.grad(lambda *given: (forward(wavefront, implementation)(*given) ** 2).mean())

    for mode in forward, training:
        entries = [measure(mode(*way), *arguments) for way in ways]
        print_row(type(cell(width)).__name__, ", ".join(map(str, size)), mode.__name__, *entries)


def print_row(*entries: str) -> None:
    """Prints a row of a Markdown table."""
    print("|", " | ".join(entries), "|", flush=True)


def print_head(*columns: str) -> None:
    """Starts a Markdown table."""
    print()
    print_row("Cell", "L, B, T, H", "Pass", *columns)
    print_row(*["---"] * (3 + len(columns)))


def main() -> None:
    """Prints both tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only see that the script runs")
    tiny = parser.parse_args().tiny
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")

    print_head("Wavefront", "Layer by layer, scan", "Layer by layer, default")
    for size in [(2, 1, 3, 2)] if tiny else DEPTHS:
        compare(jaxrnn.LSTMCell, size, [(True, None), (False, "xla"), (False, None)])
    print_head("Sequential", "Parallel")
    for cell in jaxrnn.MinGRUCell, jaxrnn.LRUCell:
        for size in [(1, 1, 3, 2)] if tiny else LENGTHS:
            compare(cell, size, [(False, "xla"), (False, "parallel")])


if __name__ == "__main__":
    main()
