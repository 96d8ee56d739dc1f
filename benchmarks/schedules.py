"""Times a deep LSTM as a wavefront, and layer by layer.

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
from harness import print_table

import jaxrnn

# Layers, batch, steps and width.
DEPTHS = [(4, 1, 200, 16), (12, 4, 100, 32), (4, 32, 100, 128)]
# Each column's wavefront and implementation.
WAYS = {
    "Wavefront": (True, None),
    "Layer by layer, scan": (False, "xla"),
    "Layer by layer, default": (False, None),
}


def measure(function: Callable[..., Any], *arguments: Any) -> str:
    """Formats the steady time of a call, and the first call's."""
    compiled, times = jax.jit(function), []
    while len(times) < 4 or (sum(times[1:]) < 0.1 and len(times) < 50):
        start = time.perf_counter()
        jax.block_until_ready(compiled(*arguments))
        times.append(time.perf_counter() - start)
    return f"{1e3 * statistics.median(times[1:]):.2f} ({times[0]:.1f})"


def training(size: tuple[int, int, int, int], wavefront: bool, implementation: str | None) -> str:
    """Measures one training step."""
    layers, batch, steps, width = size
    net = jaxrnn.Stack(jaxrnn.LSTMCell(width), num_layers=layers, wavefront=wavefront)
    rng, shapes = (
        np.random.default_rng(0),
        jax.eval_shape(lambda: net.init(jax.random.key(0), width)),
    )
    params = jax.tree.map(lambda v: rng.standard_normal(v.shape, np.float32) / width**0.5, shapes)
    arguments = jax.device_put((params, rng.standard_normal((batch, steps, width), np.float32)))

    def loss(params: Any, xs: jax.Array) -> jax.Array:
        return (net.apply(params, xs, implementation=implementation)[1] ** 2).mean()

    return measure(jax.grad(loss), *arguments)


def main() -> None:
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only see that the script runs")
    sizes = [(2, 1, 3, 2)] if parser.parse_args().tiny else DEPTHS
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    rows = ([str(size), *(training(size, *way) for way in WAYS.values())] for size in sizes)
    print_table(["L, B, T, H", *WAYS], rows)


if __name__ == "__main__":
    main()
