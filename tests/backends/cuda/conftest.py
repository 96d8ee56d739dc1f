"""Builds the CUDA sources for the host."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import jax
import pytest

from jaxrnn.backends import cuda

SOURCES = Path(cuda.__file__).parent


@pytest.fixture(scope="session")
def host_kernel(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("no C++ compiler")
    shim, library = Path(__file__).parent / "shim", tmp_path_factory.mktemp("shim") / "shim.so"
    includes = [f"-I{path}" for path in (shim, SOURCES, jax.ffi.include_dir())]
    options = ["-std=c++20", "-shared", "-fPIC", "-pthread", "-w"]
    subprocess.run(["c++", *options, *includes, shim / "library.cc", "-o", library], check=True)
    return cuda.CudaKernel(library=library, platform="cpu")


@pytest.fixture
def device(host_kernel):
    """The pretended GPU's properties, as ctypes integers. It is an H100 until a test changes it."""
    library = ctypes.CDLL(str(host_kernel.library))
    names = ("shared_bytes", "major", "last_cluster")
    properties = {name: ctypes.c_int.in_dll(library, f"shim_{name}") for name in names}
    before = {name: v.value for name, v in properties.items()}
    yield properties
    for name, value in before.items():
        properties[name].value = value


@pytest.fixture
def on_host(host_kernel):
    with jax.default_device(jax.devices("cpu")[0]):
        yield host_kernel


@pytest.fixture
def on_gpu():
    if reason := cuda.CudaKernel().unavailable():
        pytest.skip(reason)
    with jax.default_matmul_precision("highest"):
        yield "cuda"


@pytest.fixture(params=["on_host", "on_gpu"])
def kernel(request):
    return request.getfixturevalue(request.param)
