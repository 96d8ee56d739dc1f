"""Ten published cells, compiled by jaxrnn, against a plain ``lax.scan`` of the same step.

The scan is time-major and unmasked, and gets the better of ``unroll`` 1 and 4. Training is
``sum(y**2)`` with gradients for the weights and the input. Run it on a quiet machine.
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from harness import geometric_mean, time_in_turns
from tqdm import tqdm

import jaxrnn

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.zoo import CELLS

Size = tuple[int, int, int, int]  # B, T, D, H
Call = Callable[[], Any]
SIZES: list[Size] = [(1, 500, 16, 64), (16, 200, 32, 64), (32, 100, 128, 128)]
AWKWARD_SIZES: list[Size] = [(1, 500, 13, 52), (13, 200, 29, 76), (27, 100, 150, 148)]
MODES = ("forward", "training")


def timed(forward: Callable[..., Any], mode: str, *arguments: Any) -> Call:
    """A call of ``forward(params, xs, context) -> ys``, or of its training step."""

    def loss(*arguments: Any) -> jax.Array:
        return (forward(*arguments).astype(np.float32) ** 2).sum()

    step = jax.jit(jax.grad(loss, (0, 1)) if mode == "training" else forward)
    arguments = jax.device_put(arguments)
    return lambda: jax.block_until_ready(step(*arguments))


def problem(cell: Any, size: Size) -> tuple[Any, Any, Any]:
    """Seeded parameters, batch-major inputs and a context."""
    features, xs, context = cell.sample(jax.random.key(1), *size[:3])
    return cell.init(jax.random.key(0), features), xs, context


def ours(cell: Any, mode: str, arguments: tuple[Any, ...], **options: Any) -> Call:
    """The cell through ``unroll``."""

    def forward(params: Any, xs: Any, context: Any) -> Any:
        return jaxrnn.unroll(cell, params, xs, context=context, **options)[1]

    return timed(forward, mode, *arguments)


def plain(cell: Any, mode: str, arguments: tuple[Any, ...], unroll: int) -> Call:
    """The cell through ``lax.scan``."""

    def forward(params: Any, xs: Any, context: Any) -> Any:
        keywords = {"context": context} if cell.uses_context else {}
        step = functools.partial(cell.step, params, **keywords)
        start = cell.initial_carry(jax.tree.leaves(xs)[0].shape[1:2])
        return jax.lax.scan(step, start, xs, unroll=unroll)[1]

    params, xs, context = arguments
    return timed(forward, mode, params, jax.tree.map(lambda v: v.swapaxes(0, 1), xs), context)


def race(name: str, size: Size, mode: str, rounds: int) -> tuple[float, float]:
    """The seconds of jaxrnn and of the faster scan, once they agree."""
    cell = CELLS[name](size[3])
    arguments = problem(cell, size)
    calls = [ours(cell, mode, arguments), *(plain(cell, mode, arguments, n) for n in (1, 4))]
    got, want = calls[0](), calls[1]()
    pairs = (
        [(got.swapaxes(0, 1), want)]
        if mode == "forward"
        else zip(got[0].values(), want[0].values(), strict=True)
    )
    error = max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)
    if not error < 2e-3:
        raise SystemExit(f"{name} differs by {error:.1e} at {size}, {mode}")
    first, *others = time_in_turns(calls, rounds)
    return first, min(others)


def draw(speedups: dict[tuple[str, Size, str], float], path: Path) -> None:
    """Saves the speed-ups as bars, a panel per mode."""
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(2, 1, figsize=(10, 5.2), sharex=True, layout="constrained")
    names, sizes = (list(dict.fromkeys(key[at] for key in speedups)) for at in (0, 1))
    for panel, mode in zip(panels, MODES, strict=True):
        for at, (size, colour) in enumerate(
            zip(sizes, ("#92c5de", "#2166ac", "#e08214"), strict=True)
        ):
            places = np.arange(len(names)) + 0.28 * (at - 1)
            heights = [speedups[name, size, mode] for name in names]
            bars = panel.bar(places, heights, 0.28, color=colour, label=f"B, T, D, H = {size}")
            panel.bar_label(bars, fmt="%.1f", fontsize=7)
        panel.axhline(1, color="black", linewidth=1, linestyle="--")
        panel.set_xticks(range(len(names)), names, fontsize=8)
        panel.set_ylabel(f"{mode.capitalize()}: speed\nover lax.scan")
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *panels[0].get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=3
    )
    figure.savefig(path, dpi=110)


def main() -> None:
    """Prints a Markdown table of speed-ups with jaxrnn's milliseconds, then their means."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--off-grid", action="store_true", help="use awkward sizes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="where to save the chart")
    options = parser.parse_args()
    sizes = AWKWARD_SIZES if options.off_grid else SIZES
    keys = list(itertools.product(options.cells, sizes, MODES))
    times = {key: race(*key, options.rounds) for key in tqdm(keys, disable=None)}
    speedups = {key: theirs / own for key, (own, theirs) in times.items()}

    columns = [(size, mode) for mode in MODES for size in sizes]
    print(f"| cell | {' | '.join(f'{mode} {size}' for size, mode in columns)} |")
    print("|---" + "|--:" * len(columns) + "|")
    for name in options.cells:
        row = (f"{speedups[name, *c]:.2f} ({1e3 * times[name, *c][0]:.3g} ms)" for c in columns)
        print(f"| {name} | {' | '.join(row)} |")
    print()
    for mode in MODES:
        ratios = [ratio for (_, _, own), ratio in speedups.items() if own == mode]
        mean, worst = geometric_mean(ratios), min(ratios)
        print(f"{mode}: {mean:.2f}x the scan (geometric mean), {worst:.2f}x at worst")
    if options.chart:
        draw(speedups, options.chart)


if __name__ == "__main__":
    main()
