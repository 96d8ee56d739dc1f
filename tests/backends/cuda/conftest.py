"""Where the CUDA kernel runs in a test: on the host, and on a GPU if there is one."""

import jax
import pytest

from jaxrnn.backends.cuda import CudaKernel
from tests.backends.cuda.emulation import emulated_kernel, why_no_emulation
from tests.backends.cuda.selection import WHOLE


@pytest.fixture
def host():
    """Computes on the CPU, with products in full precision as the tolerances assume."""
    if reason := why_no_emulation():
        (pytest.fail if WHOLE else pytest.skip)(reason)
    with jax.default_device(jax.devices("cpu")[0]), jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def on_host(host):
    return emulated_kernel()


@pytest.fixture
def on_gpu():
    if reason := CudaKernel().unavailable():
        pytest.skip(reason)
    with jax.default_matmul_precision("highest"):
        yield "cuda"


@pytest.fixture(params=["on_host", "on_gpu"])
def kernel(request):
    return request.getfixturevalue(request.param)
