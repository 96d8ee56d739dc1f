"""``lax.scan`` schedules, for every device and every cell."""

from jaxrnn.backends.xla._schedules import ACCELERATOR, Scan, for_cpu

__all__ = ["ACCELERATOR", "Scan", "for_cpu"]
