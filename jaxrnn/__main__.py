"""``python -m jaxrnn``: prints the versions, the devices and the kernels in use."""

import importlib.metadata
import platform

import jax

from jaxrnn._native import instruction_sets
from jaxrnn.backends.cpu import CpuKernel
from jaxrnn.backends.cuda import CudaKernel


def main() -> None:
    """Prints the report."""
    versions = [f"{n} {importlib.metadata.version(n)}" for n in ("jaxrnn", "jax", "jaxlib", "flax")]
    print(f"versions: {', '.join(versions)}, Python {platform.python_version()}")
    print(f"devices: {', '.join(f'{d.platform}:{d.id} ({d.device_kind})' for d in jax.devices())}")
    if reason := CpuKernel().unavailable():
        print(f"cpu kernels: none, so the scan runs: {reason}")
    else:
        best, *others = instruction_sets()
        print(
            f"cpu kernels: in use, {best}" + (f" (also runs {', '.join(others)})" if others else "")
        )
    reason = CudaKernel().unavailable()
    print("cuda kernels:", f"none: {reason}" if reason else 'loaded, for implementation="cuda"')


if __name__ == "__main__":
    main()
