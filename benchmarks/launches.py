"""Counts the kernel launches per time step of the scan and of Flax, compiled for an H100.

It needs no GPU, only XLA's CUDA compiler; docs/gpu.md says what to install. It exits with an error
unless the scan has fewer launches than Flax in every loop and no weight gradient inside one.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.experimental import topologies

import jaxrnn
from jaxrnn.backends.xla import ACCELERATOR

# No other size is a multiple of the batch, so a product that sums over it shows in its shape.
TIME, BATCH, INPUTS, UNITS = 64, 40, 128, 256

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 80000000000 memory_bandwidth: 3350000000000
}
"""

# These launch nothing. An asynchronous operation is counted at its start.
FREE = re.compile(r"parameter|constant|tuple|get-tuple-element|bitcast|.*-done")
INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?%\S+ = (?P<type>.*?) (?P<op>[a-z][a-z-]*)\((?P<rest>.*)$", re.M
)


class Loop(NamedTuple):
    """What one time step of a compiled loop does."""

    launches: float
    weight_gradients: float


def compile_for_h100(function: Callable[..., Any], *arguments: Any) -> str:
    """The optimised HLO of a function of arrays shaped like ``arguments``."""
    jax.devices()  # loads the plugin
    devices = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    mesh = jax.sharding.Mesh(devices.devices, ("device",))
    sharding = jax.NamedSharding(mesh, jax.P())
    types = jax.tree.map(
        lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding), arguments
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = jax.jit(function).lower(*types).compile({"xla_gpu_autotune_level": 0})
    return compiled.as_text()


def loops(hlo: str) -> list[Loop]:
    """The loops of a scheduled module, in the order they run."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))

    def walk(name: str, into: set[str]) -> Iterator[re.Match[str]]:
        for line in INSTRUCTION.finditer(bodies[name]):
            if line["op"] in into:
                yield from walk(re.findall(r"(?:calls|to_apply)=%([\w.-]+)", line["rest"])[0], into)
            else:
                yield line

    def is_weight_gradient(line: re.Match[str]) -> bool:
        product = line["op"] == "dot" or "__cublas" in line["rest"]
        sizes = re.findall(r"\d+", re.findall(r"\[(.*?)\]", line["type"])[0])
        return product and all(int(size) % BATCH for size in sizes)

    found = []
    for line in walk(re.findall(r"^ENTRY %(\S+)", hlo, re.M)[0], {"call"}):
        if line["op"] == "while":
            body = re.findall(r"body=%([\w.-]+)", line["rest"])[0]
            trips = int(re.findall(r'"known_trip_count":\{"n":"(\d+)"', line["rest"])[0])
            launches = sum(not FREE.fullmatch(inner["op"]) for inner in walk(body, {"call"}))
            gradients = sum(map(is_weight_gradient, walk(body, {"call", "fusion", "fusion-start"})))
            found.append(Loop(launches * trips / TIME, gradients * trips / TIME))
    return found


def count(apply: Callable[[Any, Any], Any], init: Callable[[], Any]) -> list[Loop]:
    """The loop of inference, and the forward and backward loops of training."""
    arguments = jax.eval_shape(init), jax.ShapeDtypeStruct((BATCH, TIME, INPUTS), jnp.float32)
    train = jax.grad(lambda params, xs: jnp.sum(apply(params, xs) ** 2), argnums=(0, 1))
    (inference,) = loops(compile_for_h100(apply, *arguments))
    forward, backward = loops(compile_for_h100(train, *arguments))
    return [inference, forward, backward]


def count_scan(cell: jaxrnn.Cell) -> list[Loop]:
    """jaxrnn's loops."""
    return count(
        lambda params, xs: jaxrnn.unroll(cell, params, xs, implementation="xla")[1],
        lambda: cell.init(jax.random.key(0), INPUTS),
    )


def count_flax(cell: nn.RNNCellBase, unroll: int) -> list[Loop]:
    """Flax's loops. Its default is not to unroll."""
    rnn = nn.RNN(cell, unroll=unroll)
    return count(rnn.apply, lambda: rnn.init(jax.random.key(0), jnp.zeros((1, 1, INPUTS))))


def main() -> None:
    """Prints the table of docs/gpu.md."""
    print(f"jax {jax.__version__}; T, B, D, H = {TIME}, {BATCH}, {INPUTS}, {UNITS}; float32\n")
    print("Launches per step, and in brackets the weight-gradient products among them.\n")
    print(f"| Cell | Loop | jaxrnn | Flax | Flax, `unroll={ACCELERATOR.unroll}` |")
    print("|---|---|--:|--:|--:|")
    holds = True
    for name, ours, theirs in (
        ("LSTM", jaxrnn.LSTMCell(UNITS), nn.OptimizedLSTMCell(UNITS)),
        ("GRU", jaxrnn.GRUCell(UNITS), nn.GRUCell(UNITS)),
    ):
        passes = ("inference", "training, forward", "training, backward")
        columns = count_scan(ours), count_flax(theirs, 1), count_flax(theirs, ACCELERATOR.unroll)
        for loop, scan, *flax in zip(passes, *columns, strict=True):
            shown = [f"{v.launches:g} ({v.weight_gradients:g})" for v in (scan, *flax)]
            print(f"| {name} | {loop} | {' | '.join(shown)} |", flush=True)
            holds &= scan.launches < min(v.launches for v in flax) and not scan.weight_gradients
    if not holds:
        sys.exit("The scan has as many launches as Flax, or a weight gradient in its loop.")


if __name__ == "__main__":
    main()
