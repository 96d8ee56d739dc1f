"""What the CUDA kernel declines, and what nvcc makes of it."""

import re
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrnn import GRUCell, LSTMCell, SimpleCell, unroll
from jaxrnn.backends import cuda
from tests.suite import random_params


def trace(cell, implementation, dtype="float32"):
    def run(params, xs):
        return unroll(cell, params, xs, implementation=implementation)

    return jax.jit(run).trace(random_params(cell, 2), np.ones((1, 3, 2), jax.numpy.dtype(dtype)))


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_cuda_without_a_gpu_raises():
    with pytest.raises(ValueError, match=r"implementation='cuda' cannot .* sees no CUDA GPU"):
        trace(LSTMCell(3), "cuda")


def test_a_missing_library_says_how_to_build_it(tmp_path):
    with pytest.raises(ValueError, match="put nvcc on the PATH"):
        trace(LSTMCell(3), cuda.CudaKernel(library=tmp_path / "absent.so", platform="cpu"))


@pytest.mark.parametrize(
    ("cell", "dtype", "reason"),
    [
        (SimpleCell(3), "float32", "LSTMCell without a projection, and GRUCell"),
        (LSTMCell(3, projection=2), "float32", "without a projection"),
        (GRUCell(3, clip=1.0), "float32", "clip=1.0"),
        (GRUCell(3), "float16", "float32 or bfloat16, got float16"),
        (LSTMCell(768), "bfloat16", r"bfloat16 LSTMCell up to features=\d+, got 768"),
    ],
)
def test_it_declines_with_the_reason(cell, dtype, reason, on_host):
    with pytest.raises(ValueError, match=reason):
        trace(cell, on_host, dtype)


def test_it_declines_a_gpu_older_than_its_code(on_host, device):
    device["major"].value = 7
    with pytest.raises(ValueError, match=r"compute capability is below 8\.0"):
        trace(GRUCell(3), on_host)


@pytest.mark.parametrize(
    ("name", "major", "kib"), [("H100", 9, 227), ("A100", 8, 163), ("RTX 4090", 8, 99)]
)
def test_the_documented_widths(name, major, kib, on_host, device):
    device["major"].value, device["shared_bytes"].value = major, 1024 * kib
    widths = [
        on_host.most_units(cell, bfloat16)
        for cell in ("lstm", "gru_reset_after")
        for bfloat16 in (False, True)
    ]
    page = (Path(__file__).parents[3] / "docs" / "gpu.md").read_text()
    assert f"| {name} | {kib} KiB | {' | '.join(map(str, widths))} |" in page


def test_a_device_that_cannot_hold_a_compiled_call_is_an_error(on_host, device):
    cell = GRUCell(8)
    compiled = trace(cell, on_host).lower().compile()
    device["shared_bytes"].value = 64
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit in this GPU's shared memory"):
        jax.block_until_ready(compiled(random_params(cell, 2), np.ones((1, 3, 2), np.float32)))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_it_compiles_for_sm_80_and_sm_90_with_everything_in_registers(tmp_path):
    # Sizes are arguments, so these kernels are all there are.
    command = ["nvcc", "--options-file", "nvcc.options", "-Xptxas=-v", "launch.cu"]
    built = subprocess.run(
        [*command, "-o", tmp_path / "cuda.so"],
        cwd=Path(cuda.__file__).parent,
        capture_output=True,
        text=True,
    )
    assert built.returncode == 0, built.stderr
    targets = re.findall(r"Compiling entry function '\w+' for '(\w+)'", built.stderr)
    kernels = len(cuda._cells.CELLS) * 2 * 2  # types and passes
    assert sorted(targets) == ["sm_80"] * kernels + ["sm_90"] * kernels
    local = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", built.stderr)
    assert len(local) >= 3 * len(targets) and set(local) == {"0"}
