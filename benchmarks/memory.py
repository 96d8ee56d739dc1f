"""Training memory and time on long sequences, against Flax's ``OptimizedLSTMCell``.

The loss is on the final carry and the gradients are the weights'. Memory is the scratch of the
compiled program.
"""

import argparse
import functools
import resource
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from cases import Case, inputs, weights
from contenders import flax_cell, flax_params, stack
from harness import alternate, seconds_per_call


def compile_step(final: Callable[..., Any], params: Any, xs: Any) -> tuple[int, Callable[[], Any]]:
    """Returns the scratch bytes of the gradient of ``final``'s h, and a call of it."""
    arguments = jax.device_put((params, xs))
    step = jax.jit(jax.grad(lambda *a: (final(*a)[1] ** 2).sum())).lower(*arguments).compile()
    scratch = step.memory_analysis().temp_size_in_bytes
    return scratch, lambda: jax.block_until_ready(step(*arguments))


def ours(case: Case, **options: Any) -> tuple[int, Callable[[], Any]]:
    """jaxrnn's step."""
    net = stack(case, "lstm")
    return compile_step(
        lambda p, xs: net.apply(p, xs, **options)[0][0], weights(case, "lstm"), inputs(case)
    )


def main() -> None:
    """Prints a Markdown table, or with ``--million`` the cost of a million steps."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--million", action="store_true")
    if parser.parse_args().million:
        scratch, call = ours(Case("million", 1_000_000, 4, 16, 128), checkpoint_every=100)
        start = time.perf_counter()
        call()
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        print(f"{scratch / 1e6:.0f} MB of scratch, {time.perf_counter() - start:.0f} s; ", end="")
        return print(f"the process peaked at {resident:.0f} MB, its 256 MB of input included")

    case = Case("long", 10_000, 4, 16, 128)
    rnn = nn.RNN(flax_cell("lstm", case.features), return_carry=True)
    variables = {
        "params": {"cell": flax_params("lstm", weights(case, "lstm")["layer_0"]["forward"])}
    }
    theirs, _ = compile_step(lambda p, xs: rnn.apply(p, xs)[0], variables, inputs(case))
    print(f"Flax: {theirs / 1e6:.0f} MB\n")
    print("| path | memory over Flax's | with checkpoint_every=100 | its time over that without |")
    print("|---|--:|--:|--:|")
    for name, implementation in (("kernel", "cpu"), ("scan", "xla")):
        steps = [ours(case, implementation=implementation, checkpoint_every=k) for k in (None, 100)]
        timers = {str(i): functools.partial(seconds_per_call, s[1]) for i, s in enumerate(steps)}
        plain, checkpointed = alternate(timers, 5).values()
        shares = " | ".join(f"{scratch / theirs:.3f}" for scratch, _ in steps)
        print(f"| {name} | {shares} | {checkpointed / plain:.2f} |")


if __name__ == "__main__":
    main()
