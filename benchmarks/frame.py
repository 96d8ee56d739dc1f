"""One frame through ``jit(net.step)`` at batch 1, against onnxruntime on one thread.

JAX's own cost of a call is left out: it is the time of a jitted function that takes the same
arguments, and only returns as many small arrays. Run it on a quiet machine.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cases import BLOCKS, Case, inputs, weights
from contenders import onnx_session, stack
from harness import print_table, time_in_turns

SIZES = [(1, 128), (1, 256), (2, 256), (1, 512), (2, 512)]  # layers, and the width of all
AWKWARD_SIZES = [(1, 150), (2, 203), (3, 330)]


def jitted(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """A call that waits for its last result."""
    compiled, arguments = jax.jit(function, keep_unused=True), jax.device_put(arguments)
    return lambda: compiled(*arguments)[1].block_until_ready()


def race(case: Case, cell: str, rounds: int) -> list[float]:
    """The seconds of onnxruntime, an empty call, and jaxrnn in float32 and two half precisions."""
    net, params, x = stack(case, cell), weights(case, cell), inputs(case)[:, 0]
    carry = jax.tree.map(lambda v: v + 0.1, net.initial_carry((1,)))
    states = itertools.product("hc" if cell == "lstm" else "h", range(case.layers))
    feed = {f"{s}{i}": np.full((1, 1, case.features), 0.1, np.float32) for s, i in states}
    half_x, half_params = jax.tree.map(lambda v: jnp.asarray(v, jnp.bfloat16), (x, params))
    calls = [
        onnx_session(case, cell, {"x0": x[None], **feed}, threads=1),
        jitted(lambda _, carry, x: jax.tree.map(jnp.negative, (carry, x)), params, carry, x),
        jitted(net.step, params, carry, x),
        jitted(net.step, params, carry, half_x),
        jitted(net.step, half_params, carry, half_x),
    ]
    np.testing.assert_allclose(calls[2](), calls[0]()[0][0, 0], atol=1e-5)
    return time_in_turns(calls, rounds)


def main() -> None:
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--off-grid", action="store_true", help="use awkward sizes")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    rows = []
    for cell, size in itertools.product(BLOCKS, AWKWARD_SIZES if options.off_grid else SIZES):
        case = Case("frame", 1, 1, size[1], size[1], size[0])
        peer, empty, *own = race(case, cell, options.rounds)
        microseconds = (f"{1e6 * seconds:.0f}" for seconds in (peer, empty, own[0]))
        ratios = ((own[0] - empty) / peer, own[1] / own[0], own[2] / own[0])
        rows.append([cell, "{} x {}".format(*size), *microseconds, *(f"{r:.2f}" for r in ratios)])
    times = ["onnxruntime, µs", "empty call, µs", "jaxrnn, µs"]
    ratios = ["less the empty call, over onnxruntime", "bfloat16 input", "and weights"]
    print_table(["cell", "layers x width", *times, *ratios], rows)


if __name__ == "__main__":
    main()
