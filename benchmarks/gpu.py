"""The common suite on a GPU, then jaxrnn against cuDNN and Flax there, in float32.

python benchmarks/gpu.py                                # the suite, then training
python benchmarks/gpu.py --no-suite --modes forward --tf32
python benchmarks/gpu.py --dry-run                      # the same code on a CPU, at tiny sizes
"""

import argparse
import dataclasses
import functools
import itertools
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import contenders
import numpy as np
from cases import BLOCKS, GRID, Case, inputs, weights
from contenders import Runner
from harness import geometric_mean, race, started

CASES = (
    *GRID,
    Case("long_256", 1024, 16, 256, 256),
    Case("long_768", 1024, 16, 768, 768),
    Case("rollout", 128, 256, 128, 128, rollout=True),
)
PEERS = ("flax", "cudnn", "jax_rnn")
Times = dict[tuple[Case, str, str], dict[str, float]]


def kernel(case: Case, cell: str, mode: str) -> Runner | None:
    """``implementation="cuda"``, where it takes the case."""
    runner = contenders.ours(case, cell, mode, implementation="cuda")
    try:
        runner.call()
    except ValueError as error:
        if "cannot take this call" not in str(error):
            raise
        print(f"{case.name} {cell}: {error}", file=sys.stderr)
        return None
    return runner


def flax(case: Case, cell: str, mode: str) -> Runner:
    """``flax.linen.RNN`` has no resets, so a rollout scans Flax's cell."""
    if (resets := case.resets()) is None:
        return contenders.flax(case, cell, mode)
    import jax
    import jax.numpy as jnp

    module = contenders.flax_cell(cell, case.features)
    params = contenders.flax_params(cell, weights(case, cell)["layer_0"]["forward"])

    def forward(params: Any, xs: Any, _: None) -> Any:
        def step(carry: Any, now: Any) -> Any:
            carry = jax.tree.map(lambda v: jnp.where(now[1][:, None], 0, v), carry)
            return module.apply({"params": params}, carry, now[0])

        start = module.initialize_carry(jax.random.key(0), xs.shape[1:])
        return jax.lax.scan(step, start, (xs, resets.T))[1]

    call, check = contenders.jitted(forward, params, inputs(case).swapaxes(0, 1).copy(), case, mode)
    return Runner(call, lambda: check().swapaxes(0, 1))


def cudnn(case: Case, cell: str, mode: str, *, device: str, tf32: bool) -> Runner:
    """cuDNN, through PyTorch."""
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    call, check = contenders.pytorch(case, cell, mode, device)
    return Runner(lambda: (call(), torch.get_device_module(device).synchronize()), check)


def jax_rnn(case: Case, cell: str, mode: str, *, device: str) -> Runner | None:
    """``jax.experimental.rnn``, an LSTM without resets. On a CPU its reference stands in."""
    if cell != "lstm" or case.rollout:
        return None
    from jax.experimental import rnn

    passes = [p for layer in weights(case, cell).values() for p in layer.values()]
    matrices = [p[name].T for p in passes for name in ("input_kernel", "recurrent_kernel")]
    biases = [bias for p in passes for bias in contenders.two_biases(p)]
    zeros = np.zeros((len(passes), case.batch, case.features), np.float32)
    sizes = (case.inputs, case.features, case.layers)

    def forward(flat: Any, xs: Any, lengths: Any) -> Any:
        lengths = np.full(case.batch, case.time, np.int32) if lengths is None else lengths
        lstm, parts = rnn.lstm, (flat,)
        if device == "cpu":
            lstm, parts = rnn.lstm_ref, rnn.unpack_lstm_weights(flat, *sizes, case.bidirectional)
        return lstm(xs, zeros, zeros, *parts, lengths, *sizes, 0.0, case.bidirectional)[0]

    flat = np.concatenate([v.ravel() for v in matrices + biases])
    return contenders.jitted(forward, flat, inputs(case), case, mode)


def describe_gpu() -> str:
    """Names the GPU. Exits unless the CUDA kernel can run, so that its tests cannot just skip."""
    import jax

    from jaxrnn.backends.cuda import CudaKernel

    if reason := CudaKernel().unavailable():
        sys.exit(f"Cannot benchmark: {reason}. --dry-run needs no GPU.")
    return f"{jax.devices()[0].device_kind}, jax {jax.__version__}"


def run_suite(dry_run: bool) -> None:
    """Runs the common suite on all that can run on a GPU, and exits if it fails."""
    files = ["tests/backends/test_suite.py", "tests/backends/cuda/test_kernel.py"]
    chosen = ["-k", "scan or accelerator or on_gpu"]
    how = ["--collect-only", "-q"] if dry_run else ["-n", "4"]
    command = [sys.executable, "-m", "pytest", "-q", *files, *chosen, *how]
    environment = os.environ | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    if subprocess.run(command, cwd=Path(__file__).parents[1], env=environment).returncode:
        sys.exit("The common suite failed, so nothing was timed.")


def summarise(results: Times, mode: str) -> None:
    """Prints the geometric means of the speed-ups."""
    for peer, kind in (
        ("flax", "all"),
        ("cudnn", "dense"),
        ("cudnn", "ragged"),
        ("jax_rnn", "all"),
    ):
        races = [
            times
            for (case, _, m), times in results.items()
            if m == mode
            and peer in times
            and kind in ("all", "ragged" if case.ragged or case.rollout else "dense")
        ]
        if races:
            scan = geometric_mean(t[peer] / t["scan"] for t in races)
            best = geometric_mean(t[peer] / min(t["scan"], t.get("cuda", np.inf)) for t in races)
            print(f"{mode}, over {peer} ({kind}): scan {scan:.2f}x, best of ours {best:.2f}x")


def main() -> None:
    """Prints a Markdown table of milliseconds, then the means of the ratios."""
    parser = argparse.ArgumentParser(description=__doc__)
    names = [case.name for case in CASES]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--cells", nargs="+", choices=BLOCKS, default=BLOCKS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--modes", nargs="+", choices=("forward", "training"), default=["training"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tf32", action="store_true", help="allow TF32 in every contender")
    parser.add_argument("--no-suite", action="store_true")
    parser.add_argument("--dry-run", action="store_true")
    options = parser.parse_args()

    # The workers inherit these. They share the GPU, so none may reserve it.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "high" if options.tf32 else "highest"
    cases, device = [case for case in CASES if case.name in options.cases], "cuda"
    if options.dry_run:
        os.environ["JAX_PLATFORMS"] = device = "cpu"
        cases = [dataclasses.replace(c, time=12, batch=5, inputs=2, features=3) for c in cases]
    machine = "Dry run on a CPU" if options.dry_run else describe_gpu()
    if not options.no_suite:
        run_suite(options.dry_run)

    builders = {
        "scan": functools.partial(contenders.ours, implementation="xla"),
        "cuda": kernel,
        "flax": flax,
        "cudnn": functools.partial(cudnn, device=device, tf32=options.tf32),
        "jax_rnn": functools.partial(jax_rnn, device=device),
    }
    columns, results = ("scan", "cuda", *options.peers), {}
    tolerance = 1e-2 if options.tf32 else 1e-4  # TF32 keeps 10 bits of each operand
    print(f"{machine}; TF32 {'on' if options.tf32 else 'off'}. Times are in ms.\n")
    print(f"| case | cell | mode | {' | '.join(columns)} |")
    print("|---" * 3 + "|--:" * len(columns) + "|")
    with started({name: builders[name] for name in columns}) as workers:
        for mode, cell, case in itertools.product(options.modes, options.cells, cases):
            times = race(workers, (case, cell, mode), options.rounds, tolerance)
            results[case, cell, mode] = times
            shown = [f"{1e3 * times[name]:.3g}" if name in times else "" for name in columns]
            print(f"| {' | '.join([case.name, cell, mode, *shown])} |", flush=True)
    print()
    for mode in options.modes:
        summarise(results, mode)


if __name__ == "__main__":
    main()
