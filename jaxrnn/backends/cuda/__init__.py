"""The kernel for NVIDIA GPUs: CUDA source that is generated from a step's programs."""

from jaxrnn.backends.cuda._backend import CudaKernel

__all__ = ["CudaKernel"]
