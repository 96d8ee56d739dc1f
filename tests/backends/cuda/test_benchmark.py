"""benchmarks/gpu.py's dry run. It exits with an error if its contenders disagree."""

import re
import subprocess
import sys
from pathlib import Path


def dry_run(options):
    script = Path(__file__).parents[3] / "benchmarks" / "gpu.py"
    command = [sys.executable, script, "--dry-run", "--rounds", "1", *options.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_it_finds_the_suite_and_races_a_rollout_against_flax():
    done = dry_run("--cases rollout --cells gru --peers flax")
    assert re.search(r"test_suite\.py: \d+", done.stdout)
    assert "cuda/test_kernel.py" in done.stdout
    assert re.search(r"\| rollout \| gru \| training \| [\d.]+ \|  \| [\d.]+ \|", done.stdout)
    assert "training, over flax (all)" in done.stdout
    assert "sees no CUDA GPU" in done.stderr
