"""C++ kernels for the CPU."""

from jaxrnn.backends.cpu._backend import CpuKernel

__all__ = ["CpuKernel"]
