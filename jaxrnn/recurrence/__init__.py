"""Cells run over time, layers and directions."""

from jaxrnn.recurrence._stack import Stack
from jaxrnn.recurrence._unroll import unroll

__all__ = ["Stack", "unroll"]
