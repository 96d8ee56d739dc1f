"""Every way that this machine can run a built-in cell."""

import pytest

from jaxrnn._native import instruction_sets, library_path
from jaxrnn.backends import xla
from jaxrnn.backends.cpu import CpuKernel

_MISSING = CpuKernel().unavailable()
needs_kernel = pytest.mark.skipif(bool(_MISSING), reason=str(_MISSING))

KERNEL = pytest.param("cpu", marks=needs_kernel, id="cpu")
SCAN = pytest.param(xla.Scan(), id="scan")
ACCELERATOR = pytest.param(xla.ACCELERATOR, id="accelerator")
BUILDS = [
    pytest.param(CpuKernel(library=library_path(f"cpu_{name}")), id=name)
    for name in (() if _MISSING else instruction_sets())
]
IMPLEMENTATIONS = [SCAN, ACCELERATOR, *BUILDS]
