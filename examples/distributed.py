"""Trains a character language model on Newton's Opticks, data-parallel over processes.

    python examples/distributed.py

starts two processes on this machine. On a cluster, run this on every machine, with I from 0:

    python examples/distributed.py --coordinator HOST:PORT --processes N --process-id I

Each row of the batch reads on through the text, a window at a time. The carry passes from window
to window, and gradients do not: truncated backpropagation through time. A run resumes from the
newest checkpoint in --checkpoints, which all machines must share.
"""

import argparse
import bz2
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jaxtyping import Array, Int
from matplotlib.figure import Figure
from tqdm import trange

import jaxrnn

WINDOW, EMBEDDING = 64, 32
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(5e-3))
TEXT = bz2.decompress((Path(__file__).parent / "data" / "opticks.txt.bz2").read_bytes()).decode()
ALPHABET, CHARACTERS = np.unique(list(TEXT), return_inverse=True)
TRAIN, HELD_OUT = np.split(CHARACTERS.astype(np.int32), [len(TEXT) * 19 // 20])


class State(NamedTuple):
    """Every device holds all of the first two, and its own rows of the carry."""

    params: Any
    optimizer_state: Any
    carry: Any


def read(text: np.ndarray, batch: int, position: int, length: int) -> Int[Array, "batch time"]:
    """The next ``length + 1`` characters of each row. A process reads only its devices' rows."""
    starts = np.arange(batch) * len(text) // batch + position
    places = (starts[:, None] + np.arange(length + 1)) % len(text)
    rows = jax.NamedSharding(jax.sharding.get_mesh(), jax.P("data"))
    return jax.make_array_from_callback(places.shape, rows, lambda index: text[places[index]])


def init(net: jaxrnn.Stack, batch: int) -> State:
    keys = jax.random.split(jax.random.key(0))
    params = {
        "embedding": jax.random.normal(keys[0], (len(ALPHABET), EMBEDDING)),
        "lstm": net.init(keys[1], EMBEDDING),
        "output": jnp.zeros((net.cell.features, len(ALPHABET))),
    }
    carry = jax.reshard(net.initial_carry((batch,)), jax.P("data"))
    return State(params, OPTIMIZER.init(params), carry)


def loss(net: jaxrnn.Stack, params: Any, carry: Any, window: Array) -> tuple[Array, Any]:
    """The bits per character of predicting each from those before it, and the next carry."""
    xs = params["embedding"].at[window[:, :-1]].get(out_sharding=jax.P("data"))
    carry, ys = net.apply(params["lstm"], xs, initial_carry=carry)
    targets = jax.nn.one_hot(window[:, 1:], len(ALPHABET))
    return optax.softmax_cross_entropy(ys @ params["output"], targets).mean() / np.log(2), carry


def update(net: jaxrnn.Stack, state: State, window: Array) -> tuple[State, Array]:
    """One step on the whole batch. The sum of gradients over devices follows from the shardings."""
    differentiate = jax.value_and_grad(loss, argnums=1, has_aux=True)
    (bits, carry), gradients = differentiate(net, state.params, state.carry, window)
    updates, optimizer_state = OPTIMIZER.update(gradients, state.optimizer_state)
    return State(optax.apply_updates(state.params, updates), optimizer_state, carry), bits


def train(options: argparse.Namespace) -> tuple[list[float], float]:
    """What every process runs. Returns the loss of each step, and that on the held-out text."""
    net, batch = jaxrnn.Stack(jaxrnn.LSTMCell(options.width), num_layers=2), options.batch
    first = options.process_id == 0
    sizes = {"batch": batch, "width": options.width}
    step_once = jax.jit(update, static_argnums=0)

    keep = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(options.checkpoints.resolve(), options=keep) as manager:
        done = manager.latest_step() or 0
        if done and (saved_sizes := manager.metadata(done).custom_metadata) != sizes:
            raise ValueError(
                f"{options.checkpoints} holds a run with {saved_sizes}, got {sizes}. "
                "Pass those sizes, or another --checkpoints."
            )
        state = jax.jit(init, static_argnums=(0, 1))(net, batch)
        progress = {"position": 0, "losses": []}
        if done:
            # The new state gives the shardings, so the number of devices may have changed.
            wanted = ocp.args.Composite(
                state=ocp.args.StandardRestore(state), progress=ocp.args.JsonRestore()
            )
            saved = manager.restore(done, args=wanted)
            state, progress = saved["state"], saved["progress"]
        if first:
            print(f"processes: {jax.process_count()}, starting after step {done}", flush=True)
        bar = trange(done + 1, options.steps + 1, desc="training", disable=not first)
        for step in bar:
            state, bits = step_once(net, state, read(TRAIN, batch, progress["position"], WINDOW))
            losses = [*progress["losses"], float(bits)]
            progress = {"position": progress["position"] + WINDOW, "losses": losses}
            bar.set_postfix(bits=f"{losses[-1]:.3f}", refresh=False)
            if step % options.save_every == 0 or step == options.steps:
                items = ocp.args.Composite(
                    state=ocp.args.StandardSave(state), progress=ocp.args.JsonSave(progress)
                )
                manager.save(step, args=items, custom_metadata=sizes)

    held_out = read(HELD_OUT, batch, 0, len(HELD_OUT) // batch)
    bits, _ = jax.jit(loss, static_argnums=0)(net, state.params, None, held_out)
    return progress["losses"], float(bits)


def join(processes: int, coordinator: str | None, process_id: int) -> list[subprocess.Popen]:
    """Joins the other processes. Without a coordinator, starts them here and returns them."""
    others, bind_address = [], None  # a cluster's coordinator listens on every interface
    if coordinator is None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            coordinator = bind_address = f"127.0.0.1:{free.getsockname()[1]}"
        command = [sys.executable, *sys.argv, "--coordinator", coordinator, "--process-id"]
        others = [subprocess.Popen([*command, str(index)]) for index in range(1, processes)]
    # When one process dies, JAX ends the others; the two timeouts bound how long that takes.
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=bind_address,
        heartbeat_timeout_seconds=30,
        shutdown_timeout_seconds=30,
    )
    return others


def main(options: argparse.Namespace) -> None:
    others = []
    if options.processes > 1:
        others = join(options.processes, options.coordinator, options.process_id)
    devices = jax.device_count()
    if options.batch % devices:
        raise ValueError(f"--batch must be a multiple of {devices} devices, got {options.batch}.")
    with jax.set_mesh(jax.make_mesh((devices,), ("data",))):
        losses, held_out = train(options)
    jax.distributed.shutdown()
    for process in others:
        process.wait()
    if options.process_id == 0:
        print(f"held-out bits per character: {held_out:.4f}")
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(losses, linewidth=0.7, label="training")
        axes.axhline(held_out, color="grey", linestyle="--", label="held out, at the end")
        axes.set(title="Opticks", xlabel="step", ylabel="bits per character")
        axes.legend()
        figure.savefig(options.plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--batch", type=int, default=32, help="rows over all devices")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    parser.add_argument("--save-every", type=int, default=200)
    parser.add_argument("--plot", type=Path, default=Path("distributed.png"))
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--coordinator", help="HOST:PORT of process 0, on a cluster")
    parser.add_argument("--process-id", type=int, default=0)
    options = parser.parse_args()
    if min(options.steps, options.batch, options.width, options.save_every, options.processes) < 1:
        parser.error("--steps, --batch, --width, --save-every and --processes must be at least 1")
    if not 0 <= options.process_id < (options.processes if options.coordinator else 1):
        parser.error("--process-id needs --coordinator, and must be from 0 to --processes - 1")
    main(options)
