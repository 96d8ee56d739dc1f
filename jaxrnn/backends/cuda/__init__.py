"""Persistent kernels for NVIDIA GPUs."""

from jaxrnn.backends.cuda._kernel import CudaKernel

__all__ = ["CudaKernel"]
