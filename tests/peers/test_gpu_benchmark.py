"""benchmarks/gpu.py's dry run with every peer. It exits with an error if they disagree."""

import pytest

from tests.backends.cuda.test_benchmark import dry_run


@pytest.mark.slow
def test_dense_ragged_and_rollout_cases_agree_with_every_peer():
    report = dry_run("cudnn --cases small ragged rollout --cells lstm").stdout
    for peer in ("flax (all)", "cudnn (dense)", "cudnn (ragged)", "jax_rnn (all)"):
        assert f"training, over {peer}" in report
