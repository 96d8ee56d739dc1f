"""The distributed example, as real processes on loopback."""

import argparse
import contextlib
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "distributed.py"
SIZES = {"width": 16, "batch": 4, "save_every": 5}
PATIENCE = 400  # seconds: only there so that nothing can hang


@contextlib.contextmanager
def started(folder, steps):
    """Starts the example in a process group of its own, which does not outlive the block."""
    options = SIZES | {"steps": steps, "checkpoints": folder, "plot": folder / "loss.png"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "1",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # compiling is most of these runs' time
    }
    with subprocess.Popen(
        [sys.executable, SCRIPT, *flags],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(folder, steps):
    with started(folder, steps) as process:
        printed, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, printed
    return printed


def saved_steps(folder):
    return [int(path.name) for path in folder.iterdir() if path.name.isdigit()]


def losses(folder, step):
    return json.loads((folder / str(step) / "progress" / "metadata").read_text())["losses"]


def arrays(folder, step):
    path = folder / str(step) / "state"
    with ocp.PyTreeCheckpointer() as reader:
        tree = reader.metadata(path).item_metadata.tree
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        return reader.restore(path, restore_args=as_numpy)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run killed after its first checkpoint and resumed, and an unbroken one as long."""
    resumed, unbroken = (tmp_path_factory.mktemp(name) for name in ("resumed", "unbroken"))
    with started(resumed, steps=1_000_000) as process:
        deadline = time.monotonic() + PATIENCE
        while not saved_steps(resumed) and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        process.kill()
        # The pipe closes only once the second process has noticed, and ended too.
        printed, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == -signal.SIGKILL and saved_steps(resumed), printed
    last = max(saved_steps(resumed))
    steps = last + 22
    assert f"processes: 2, starting after step {last}\n" in run(resumed, steps)
    assert "processes: 2, starting after step 0\n" in run(unbroken, steps)
    return resumed, unbroken, steps


# One test, so that parallel test workers do not each repeat the runs.
@pytest.mark.slow
def test_two_processes_match_one_and_resume_exactly(runs, tmp_path):
    resumed, unbroken, steps = runs
    got, want = arrays(resumed, steps), arrays(unbroken, steps)
    assert set(want) == {"params", "optimizer_state", "carry"}
    assert all(np.any(leaf) for leaf in jax.tree.leaves(want))
    jax.tree.map(np.testing.assert_array_equal, got, want)
    assert losses(resumed, steps) == losses(unbroken, steps)
    assert (unbroken / "loss.png").stat().st_size

    options = argparse.Namespace(**SIZES, steps=steps, checkpoints=tmp_path, process_id=0)
    train = runpy.run_path(str(SCRIPT))["train"]
    with jax.set_mesh(jax.make_mesh((1,), ("data",), devices=jax.devices()[:1])):
        alone, held_out = train(options)
    assert len(alone) == steps and held_out < alone[0] - 1
    # Two devices add the rows' gradients in another order than one does.
    np.testing.assert_allclose(losses(unbroken, steps), alone, rtol=1e-4)

    options.width = 8
    with pytest.raises(ValueError, match=r"holds a run with .*'width': 16.*got .*'width': 8"):
        train(options)
