"""``jaxrnn.scan`` against ``lax.scan``, on loops written for the latter. Run it on a quiet machine.

Training is the mean square of all results, with gradients for the parameters and the inputs.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from harness import print_table, time_in_turns

import jaxrnn

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import drop_in, loops

Scan = Callable[..., Any]
Program = tuple[Callable[..., Any], Any, Any]  # run, its parameters and its inputs
BATCH, TIME, INPUTS, FEATURES = 16, 200, 32, 64


def equinox(make: Any, scan: Scan, inputs: int = INPUTS, features: int = FEATURES) -> Program:
    """One of Equinox's cells, written for one row and mapped over the batch."""
    params, static = eqx.partition(make(inputs, features, key=jax.random.key(0)), eqx.is_array)

    def row(params: Any, xs: jax.Array) -> jax.Array:
        cell, zeros = eqx.combine(params, static), jnp.zeros(features)

        def step(state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
            state = cell(x, state)
            return state, jax.tree.leaves(state)[0]

        return scan(step, zeros if make is eqx.nn.GRUCell else (zeros, zeros), xs)[1]

    return jax.vmap(row, (None, 0)), params, loops.normal(0, BATCH, TIME, inputs)


def flax(make: Any, scan: Scan) -> Program:
    """One of Flax's cells, on a batch."""
    cell, xs, key = make(FEATURES), loops.normal(0, TIME, BATCH, INPUTS), jax.random.key(0)
    start = cell.initialize_carry(key, xs.shape[1:])

    def run(params: Any, xs: jax.Array) -> jax.Array:
        return scan(functools.partial(cell.apply, params), start, xs)[1]

    return run, cell.init(key, start, xs[0]), xs


PROGRAMS: dict[str, Callable[[Scan], Program]] = {
    "Equinox's `GRUCell` under `vmap`": functools.partial(equinox, eqx.nn.GRUCell),
    "Equinox's `LSTMCell` under `vmap`": functools.partial(equinox, eqx.nn.LSTMCell),
    "Equinox's `GRUCell` with 4 units": functools.partial(
        equinox, eqx.nn.GRUCell, inputs=2, features=4
    ),
    "Flax's `GRUCell`": functools.partial(flax, nn.GRUCell),
    "Flax's `LSTMCell`": functools.partial(flax, nn.LSTMCell),
    "12 units on one row, 7 steps": loops.one_row,
    "12 units with a key and a summed loss, 7 steps": loops.key_counter_and_loss,
    "12 units with no inputs, 6 steps": loops.free_running,
    "Kalman filter": functools.partial(loops.kalman_filter, time=TIME),
    "Runge-Kutta steps": functools.partial(loops.lorenz_ode, time=TIME),
    "Discounted returns": functools.partial(loops.discounted_returns, time=TIME, batch=256),
    "Layers' weights": functools.partial(loops.stacked_layers, time=12, batch=32, width=128),
}


def timed(program: Program, training: bool) -> Callable[[], Any]:
    """A call of a program, or of its training step."""
    run, *arguments = program
    step, arguments = jax.jit(drop_in.gradient(run) if training else run), jax.device_put(arguments)
    return lambda: jax.block_until_ready(step(*arguments))


def main() -> None:
    """Prints a Markdown table of speed-ups."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds, rows = parser.parse_args().rounds, []
    for name, make in PROGRAMS.items():
        rows.append([name, *drop_in.implementations(make)])
        for training in (False, True):
            calls = [timed(make(scan), training) for scan in (jaxrnn.scan, jax.lax.scan)]
            ours, theirs = time_in_turns(calls, rounds)
            rows[-1].append(f"{theirs / ours:.2f}")
    print_table(["loop", "runs on", "forward", "training"], rows)


if __name__ == "__main__":
    main()
