"""What the CUDA kernel declines, and the widths that it takes."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from jaxrnn import GRUCell, LSTMCell
from jaxrnn.backends.cuda import CudaKernel
from jaxrnn.backends.cuda._runtime import Runtime
from tests import zoo
from tests.backends.cuda.emulation import A100, H100, RTX_4090, Emulated
from tests.backends.cuda.probes import launches_of, training_step
from tests.backends.cuda.selection import some, thorough
from tests.manual import ROOT

DEVICES = {"H100": H100, "A100": A100, "RTX 4090": RTX_4090}
COLUMNS = [(cell, dtype) for cell in (LSTMCell, GRUCell) for dtype in ("float32", "bfloat16")]
# The widest cells that the first release's kernel took.
RELEASED = {
    "H100": [305, 416, 360, 488],
    "A100": [93, 128, 109, 128],
    "RTX 4090": [71, 96, 83, 113],
}


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_without_a_gpu_it_says_so():
    with pytest.raises(ValueError, match=r"implementation='cuda' cannot .* sees no CUDA GPU"):
        training_step(LSTMCell(3), "cuda")


def test_without_nvrtc_it_says_so(host, monkeypatch):
    class WithRealCompiler(Emulated):
        why_no_compiler = Runtime.why_no_compiler

    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    with pytest.raises(ValueError, match=r"call: NVRTC did not load .*jaxrnn\[cuda\]"):
        training_step(LSTMCell(3), CudaKernel(WithRealCompiler()))


@thorough
def test_importing_jaxrnn_imports_nothing_of_cudas():
    script = "import sys, jaxrnn; sys.exit('cuda' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_without_the_launcher_it_says_how_to_build_it(host, tmp_path):
    runtime = Emulated()
    runtime.launcher = lambda: tmp_path / "absent.so"
    with pytest.raises(ValueError, match=r"install a C\+\+17 compiler"):
        training_step(LSTMCell(3), CudaKernel(runtime))


@pytest.mark.parametrize(
    ("driver", "reason"), [("absent.so", "No such file"), ("libm.so.6", "too old to have cuInit")]
)
def test_without_a_usable_driver_it_says_so(driver, reason, host):
    runtime = Emulated()
    runtime.driver = driver
    with pytest.raises(ValueError, match=f"the CUDA driver cannot be used .*{reason}"):
        training_step(LSTMCell(3), CudaKernel(runtime))


def test_it_declines_a_gpu_that_is_too_old(host):
    with pytest.raises(ValueError, match=r"compute capability is 7\.5, and the kernel needs 8\.0"):
        launches_of(GRUCell(3), A100._replace(capability=75))


def test_it_declines_weights_that_would_need_a_barrier_across_the_grid(host):
    with pytest.raises(ValueError, match=r"take 4608 KiB.* cluster of 8 blocks .* holds 1816 KiB"):
        launches_of(LSTMCell(768), dtype="bfloat16")


def test_it_takes_the_size_of_a_cluster_from_the_driver(host):
    with pytest.raises(ValueError, match="cluster of 2 blocks"):
        launches_of(LSTMCell(256), H100._replace(largest_cluster=3))


def test_it_declines_more_values_than_it_can_number(host):
    with pytest.raises(ValueError, match="more values than the kernel can number"):
        launches_of(zoo.RGLRU(2**16), batch=2**15, time=2)


def test_it_declines_a_step_that_does_not_compile_with_the_line(host):
    class Sorting(zoo.RGLRU):
        def step(self, p, h, x):
            return super().step(p, jnp.sort(h), x)

    with pytest.raises(ValueError, match=r"`sort` at .*test_limits\.py:\d+"):
        launches_of(Sorting(4))


@pytest.mark.parametrize("column", some([0], range(len(COLUMNS))))
@pytest.mark.parametrize("name", some(["H100"], DEVICES))
def test_the_documented_widths_are_the_widest_and_none_has_shrunk(name, column, host):
    (cell, dtype), device = COLUMNS[column], DEVICES[name]
    lines = (ROOT / "docs" / "gpu.md").read_text().splitlines()
    row = next(line for line in lines if line.startswith(f"| {name} |"))
    widest = int(row.split("|")[3 + column])
    assert widest >= RELEASED[name][column]
    options = {"peephole": True} if cell is LSTMCell else {"reset_after": False}
    for launch in launches_of(cell(widest, **options), device, dtype=dtype):
        assert launch.shared_bytes <= device.shared_bytes
    with pytest.raises(ValueError, match="the shared memory of"):
        launches_of(cell(widest + 1), device, dtype=dtype)
