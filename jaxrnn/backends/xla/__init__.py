"""``lax.scan`` schedules, for every device and every cell."""

from jaxrnn.backends.xla._scan import ACCELERATOR, Scan, for_cpu

__all__ = ["ACCELERATOR", "Scan", "for_cpu"]
