"""Records calls of the CPU kernel for ``fuzz.cc``: ``python -m tests.native.record_calls FILE``.

The file is a series of blobs, each a count of bytes in 64 bits and then the bytes. A call is its
name, its words, its four sizes with its counts of arguments and results, and then those buffers.
"""

import functools
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn import GRUCell, LRUCell, LSTMCell, SimpleCell, Stack
from tests import zoo
from tests.compiler import random_steps, reference
from tests.suite import quick_jit, random_like, random_params

# Rows, steps, inputs, type and options. A block has at most 64 rows, and a chunk 128.
BUILT_IN = {
    "lstm": (LSTMCell(19, peephole=True), 70, 5, 7, "float32", {"bidirectional": True}),
    "long gru": (GRUCell(5), 2, 150, 3, "float32", {}),
    "wide tanh": (SimpleCell(100), 7, 4, 530, "float32", {}),
    "bfloat16 lstm": (LSTMCell(33, projection=9), 9, 20, 5, "bfloat16", {}),
    "float16 tanh": (SimpleCell(17), 5, 6, 18, "float16", {}),
    "float64 gru": (GRUCell(21, reset_after=False), 11, 15, 9, "float64", {}),
    "one step": (LSTMCell(19), 3, 1, 11, "float32", {}),
    "one bfloat16 step": (GRUCell(21), 2, 1, 9, "bfloat16", {}),
    "lru": (LRUCell(9), 3, 7, 4, "float32", {}),
}
ZOO = ("LayerNormLSTM", "SLSTM", "EntityAwareLSTM", "GatedDelta")
RANDOM_SEEDS = range(6)


def as_bytes(array):
    if array.dtype == bool:
        return jnp.asarray(array, np.uint8)
    return jax.lax.bitcast_convert_type(array, np.uint8)


def recording(name, calls):
    """While this is active, each call of the kernel adds its blobs to ``calls`` when it runs."""
    ffi_call = jax.ffi.ffi_call

    def call(target, types, *arguments, program, sizes):
        results = ffi_call(target, types)(*arguments, program=program, sizes=sizes)
        head = [name.encode(), program, np.int64([*sizes[:4], len(arguments), len(results)])]

        def keep(*buffers):
            calls.append([np.asarray(blob).tobytes() for blob in (*head, *buffers)])
            return np.True_

        flag = jax.ShapeDtypeStruct((), bool)
        kept = jax.pure_callback(keep, flag, *map(as_bytes, (*arguments, *results)))
        return [jnp.where(kept, v, jnp.zeros_like(v)) for v in results]  # or it is dead code

    return mock.patch("jax.ffi.ffi_call", lambda *args: functools.partial(call, *args))


def differentiate(apply, *arguments):
    def both_passes(*arguments):
        result, pull_back = jax.vjp(apply, *arguments)
        return result, pull_back(jax.tree.map(jnp.cos, result))

    jax.block_until_ready(quick_jit(both_passes)(*arguments))


def run_built_in(cell, rows, time, inputs, dtype, options):
    rng, net = np.random.default_rng(0), Stack(cell, **options)
    lengths = np.append(time, rng.integers(0, time + 1, rows - 1))
    with jax.enable_x64(dtype == "float64"):
        params = random_params(net, inputs, dtype="float64" if dtype == "float64" else "float32")
        xs = rng.standard_normal((rows, time, inputs)).astype(jnp.dtype(dtype))
        apply = functools.partial(net.apply, seq_lengths=lengths, implementation="cpu")
        differentiate(apply, params, xs)


def run_members():
    """Three networks with weights of their own, which read the same input."""
    rng, net = np.random.default_rng(0), Stack(GRUCell(18))
    shapes = jax.tree.map(
        lambda v: jax.ShapeDtypeStruct((3, *v.shape), v.dtype), random_params(net, 4)
    )
    apply = functools.partial(net.apply, mask=rng.random((5, 6)) < 0.7, implementation="cpu")
    xs = rng.standard_normal((5, 6, 4), np.float32)
    differentiate(jax.vmap(apply, (0, None)), random_like(rng, shapes), xs)


def run_zoo(name):
    odd = ZOO.index(name) % 2 == 1
    call = reference.draw_call(zoo.CELLS[name](20), batch=9, time=8, reverse=odd, time_major=odd)
    differentiate(functools.partial(reference.run, call, "cpu"), call.arguments)


def run_random(seed):
    """The comparison moves the arguments away from ties, which rounding could break either way."""
    reference.compare(random_steps.make(seed).call, "cpu")


def main(path):
    jax.config.update("jax_disable_most_optimizations", True)
    runs = {name: functools.partial(run_built_in, *case) for name, case in BUILT_IN.items()}
    runs |= {"members": run_members} | {name: functools.partial(run_zoo, name) for name in ZOO}
    runs |= {f"random step {seed}": functools.partial(run_random, seed) for seed in RANDOM_SEEDS}
    blobs = []
    for name, run in runs.items():
        with recording(name, calls := []):
            run()
        assert calls, f"{name} did not reach the kernel"
        blobs += [blob for call in calls for blob in call]
    Path(path).write_bytes(b"".join(np.int64(len(blob)).tobytes() + blob for blob in blobs))


if __name__ == "__main__":
    main(sys.argv[1])
