"""How jaxrnn's time on a CPU responds to padding, vmap, size and type. Run it on a quiet machine.

Every figure is a time divided by its baseline's, so lower is better.
"""

import argparse
import dataclasses
import functools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from cases import BLOCKS, GRID, OFF_GRID, Case, inputs, weights
from contenders import CONTENDERS, flax_cell, flax_params, jitted, ours, stack
from harness import alternate, seconds_per_call

Call = Callable[[], Any]
Comparison = tuple[str, Call, Call]


def comparisons(cases: dict[str, Case], cell: str, mode: str) -> Iterator[Comparison]:
    """Yields a description, the call in question and its baseline."""

    def run(case: Case, dtype: str = "float32") -> Call:
        return ours(case, cell, mode, dtype=dtype).call

    ragged, medium = cases["ragged"], cases["medium"]
    dense = dataclasses.replace(ragged, ragged=False, time=ragged.real_steps() // ragged.batch)
    yield "ragged over dense with as many real steps", run(ragged), run(dense)

    rows = dataclasses.replace(medium, batch=32)
    net, params = stack(rows, cell), weights(rows, cell)
    by_row = jax.vmap(lambda p, xs, _: net.apply(p, xs)[1], in_axes=(None, 0, None))
    yield (
        "vmap of 32 rows over a batch",
        jitted(by_row, params, inputs(rows), rows, mode).call,
        run(rows),
    )

    for name in ("small", "medium"):
        for axis in ("time", "batch"):
            larger = dataclasses.replace(cases[name], **{axis: 10 * getattr(cases[name], axis)})
            yield f"`{name}`, ten times the {axis}", run(larger), run(cases[name])
        for dtype in ("bfloat16", "float16"):
            yield f"`{name}`, {dtype} over float32", run(cases[name], dtype), run(cases[name])

    if mode == "forward":
        yield "one step of one row in a loop, over Flax's cell", *decoding(cases["stream"], cell)


def decoding(case: Case, cell: str) -> tuple[Call, Call]:
    """A jitted loop that feeds each output back in, on jaxrnn and on Flax."""
    case = dataclasses.replace(case, inputs=case.features)
    net, theirs, params = stack(case, cell), flax_cell(cell, case.features), weights(case, cell)
    start = inputs(case)[:, 0]

    def loop(step: Callable[..., Any], params: Any, carry: Any) -> Call:
        @jax.jit
        def run(params: Any, state: Any) -> Any:
            return jax.lax.fori_loop(0, case.time, lambda _, state: step(params, *state), state)

        arguments = jax.device_put((params, (carry, start)))
        return lambda: jax.block_until_ready(run(*arguments))

    variables = {"params": flax_params(cell, params["layer_0"]["forward"])}
    carry = theirs.initialize_carry(jax.random.key(0), start.shape)
    return loop(net.step, params, net.initial_carry((1,))), loop(theirs.apply, variables, carry)


def first_call(contender: str, cell: str) -> float:
    """Seconds to trace, compile and run a training step, in a new process."""
    return float(subprocess.check_output([sys.executable, __file__, "--first", contender, cell]))


def main() -> None:
    """Prints a Markdown table of ratios."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--off-grid", action="store_true", help="use awkward sizes")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--first", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    cases = {case.name: case for case in (OFF_GRID if options.off_grid else GRID)}
    if options.first:
        runner = CONTENDERS[options.first[0]](cases["medium"], options.first[1], "training")
        assert runner is not None
        start = time.perf_counter()
        runner.call()
        return print(time.perf_counter() - start)

    columns = [(cell, mode) for cell in BLOCKS for mode in ("forward", "training")]
    table: dict[str, dict[tuple[str, str], float]] = {}
    for column in columns:
        for name, *calls in comparisons(cases, *column):
            timers = {str(i): functools.partial(seconds_per_call, c) for i, c in enumerate(calls)}
            table.setdefault(name, {})[column] = np.divide(
                *alternate(timers, options.rounds).values()
            )
    for cell in BLOCKS:
        timers = {who: functools.partial(first_call, who, cell) for who in ("jaxrnn", "flax")}
        ratio = np.divide(*alternate(timers, 3).values())
        table.setdefault("first call, over Flax's", {})[cell, "training"] = ratio

    print(f"| time of | {' | '.join(map(' '.join, columns))} |\n|---{'|--:' * len(columns)}|")
    for name, row in table.items():
        print(f"| {name} | {' | '.join(f'{row[c]:.2f}' if c in row else '' for c in columns)} |")


if __name__ == "__main__":
    main()
