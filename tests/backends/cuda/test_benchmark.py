"""benchmarks/gpu.py's dry run. It exits with an error if its contenders disagree."""

import re
import subprocess
import sys
from pathlib import Path

from tests.backends.cuda.selection import thorough


def dry_run(options):
    script = Path(__file__).parents[3] / "benchmarks" / "gpu.py"
    command = [sys.executable, script, *options.split(), "--dry-run", "--rounds", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@thorough
def test_it_races_a_rollout_against_flax():
    done = dry_run("cudnn --cases rollout --cells gru --peers flax")
    assert re.search(r"\| rollout \| gru \| training \| [\d.]+ \|  \| [\d.]+ \|", done.stdout)
    assert "training, over flax (all): scan" in done.stdout
    assert "sees no CUDA GPU" in done.stderr


@thorough
def test_it_races_a_zoo_cell_against_a_plain_scan():
    done = dry_run("zoo --cells EntityAwareLSTM --modes forward training")
    for mode in ("forward", "training"):
        assert re.search(rf"\| {mode} \| [\d.]+ \|  \| [\d.]+ \| [\d.]+ \|", done.stdout)
        assert re.search(rf"{mode}, over lax.scan: scan [\d.]+x in 1 of 1 cases\n", done.stdout)
