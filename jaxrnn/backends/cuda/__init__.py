"""Persistent kernels for NVIDIA GPUs."""

from jaxrnn.backends.cuda._backend import CudaKernel

__all__ = ["CudaKernel"]
