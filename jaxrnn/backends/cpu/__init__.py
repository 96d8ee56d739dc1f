"""C++ kernels for the CPU."""

from jaxrnn.backends.cpu._kernel import CpuKernel, instruction_sets

__all__ = ["CpuKernel", "instruction_sets"]
