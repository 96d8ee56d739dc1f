"""How compiled cells respond to size, type and schedule on a CPU. Run it on a quiet machine.

Every figure is a time or a memory divided by its baseline's, so lower is better.
"""

import argparse
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from harness import print_table, time_in_turns
from zoo import CELLS, MODES, SIZES, Size, ours, problem, timed

import jaxrnn

Rows = Iterator[list[str]]


def ratios(rounds: int, call: Callable[[], Any], *baselines: Callable[[], Any]) -> list[str]:
    """The time of a call over that of each baseline."""
    own, *others = time_in_turns([call, *baselines], rounds)
    return [f"{own / other:.2f}" for other in others]


def built_in_problem(cell: jaxrnn.Cell, size: Size, dtype: str = "float32") -> tuple[Any, ...]:
    """Seeded parameters and inputs for a built-in cell."""
    xs = jax.random.normal(jax.random.key(1), size[:3], dtype)
    return cell.init(jax.random.key(0), size[2]), xs, None


def textbook_lstm(rounds: int) -> Rows:
    """A user's LSTM over the built-in one."""
    yield ["B, T, D, H", *MODES]
    for size in SIZES:
        own, built_in = CELLS["LSTM"](size[3]), jaxrnn.LSTMCell(size[3])
        calls = [
            (ours(own, m, problem(own, size)), ours(built_in, m, built_in_problem(built_in, size)))
            for m in MODES
        ]
        yield [str(size), *(ratios(rounds, *pair)[0] for pair in calls)]


def bfloat16(rounds: int) -> Rows:
    """Training over 2,000 steps in bfloat16, over float32."""
    yield ["cell", "implementation", "without checkpoints", "with `checkpoint_every=50`"]
    ways = [(jaxrnn.LSTMCell(32), name) for name in ("cpu", "xla")]
    ways += [(jaxrnn.MinGRUCell(32), name) for name in ("cpu", "xla", "parallel")]
    for cell, implementation in ways:
        row = [type(cell).__name__, implementation]
        for every in (None, 50):
            options = {"implementation": implementation, "checkpoint_every": every}
            problems = (built_in_problem(cell, (8, 2000, 32, 32), t) for t in ("bfloat16", "f4"))
            row += ratios(rounds, *(ours(cell, "training", p, **options) for p in problems))
        yield row


def linear_cells(rounds: int) -> Rows:
    """Training a linear cell by default, over a scan with its coefficients first and "parallel"."""
    yield ["cell", "B, T, D, H", "over the hand-written scan", 'over `"parallel"`']
    sizes = [(1, 2048, 16, 16), (32, 256, 128, 128)]
    for make, size in itertools.product((jaxrnn.MinGRUCell, jaxrnn.LRUCell), sizes):
        cell = make(size[3])
        params, xs, _ = arguments = built_in_problem(cell, size)

        def by_hand(params: Any, xs: jax.Array, _: None, cell: Any = cell) -> jax.Array:
            a, b = cell.coefficients(params, xs)
            steps = jnp.broadcast_to(a, b.shape), b
            states = jax.lax.scan(lambda h, now: (now[0] * h + now[1],) * 2, 0 * b[0], steps)[1]
            return cell.readout(params, states, xs)

        calls = (
            ours(cell, "training", arguments),
            timed(by_hand, "training", params, xs.swapaxes(0, 1), None),
            ours(cell, "training", arguments, implementation="parallel"),
        )
        yield [make.__name__, str(size), *ratios(rounds, *calls)]


def growth(rounds: int) -> Rows:
    """Ten times the length or the batch, from B, T, D, H = 16, 200, 32, 64."""
    yield ["cell", "ten times the", *MODES, "memory in training"]
    larger = {"length": (16, 2000, 32, 64), "batch": (160, 200, 32, 64)}
    for name, (axis, size) in itertools.product(("LayerNormLSTM", "CfC"), larger.items()):
        cell = CELLS[name](64)
        problems = problem(cell, size), problem(cell, SIZES[1])
        times = [ratios(rounds, *(ours(cell, mode, p) for p in problems))[0] for mode in MODES]
        step = jax.jit(jax.grad(lambda *a, c=cell: (jaxrnn.unroll(c, *a)[1] ** 2).sum()))
        large, small = (step.lower(*p[:2]).compile().memory_analysis() for p in problems)
        yield [name, axis, *times, f"{large.temp_size_in_bytes / small.temp_size_in_bytes:.2f}"]


@dataclasses.dataclass(frozen=True)
class Deep(jaxrnn.Cell):
    """A step with four operations for each of its blocks."""

    blocks: int

    def init(self, key: jax.Array, in_features: int) -> jax.Array:
        return jnp.eye(in_features)

    def initial_carry(self, batch_shape: tuple[int, ...]) -> jax.Array:
        return jnp.zeros((*batch_shape, 16))

    def step(self, params: jax.Array, h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        for _ in range(self.blocks):
            h = jnp.tanh(h @ params + x) * 0.5
        return h, h


def first_call(_: int) -> Rows:
    """The first call of a training step, by the size of the cell's step."""
    yield ["operations", "seconds", "milliseconds per operation"]
    for blocks in (1, 10, 100, 500):
        call = ours(Deep(blocks), "training", (jnp.eye(16), jnp.ones((4, 8, 16)), None))
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        if blocks > 1:  # the first only warms JAX up
            yield [str(4 * blocks), f"{seconds:.2f}", f"{250 * seconds / blocks:.1f}"]


TABLES = {f.__name__: f for f in (textbook_lstm, bfloat16, linear_cells, growth, first_call)}


def main() -> None:
    """Prints Markdown tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for name in options.tables:
        print(TABLES[name].__doc__, end="\n\n")
        head, *rows = TABLES[name](options.rounds)
        print_table(head, rows)


if __name__ == "__main__":
    main()
