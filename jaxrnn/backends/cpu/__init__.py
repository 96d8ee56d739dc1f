"""C++ kernels for the CPU."""

from jaxrnn.backends.cpu._kernel import CpuKernel

__all__ = ["CpuKernel"]
