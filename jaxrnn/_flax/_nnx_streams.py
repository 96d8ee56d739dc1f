"""Finds NNX's random streams, and draws a call's keys from them."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from jaxrnn._flax._nnx_import import nnx

Keys = nnx.Rngs | nnx.RngStream | jax.Array | None


def streams_of(cell: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """The random streams that a cell holds, each with its path."""
    return [(path, node) for path, node in nnx.iter_graph(cell) if isinstance(node, nnx.RngStream)]


def held_streams(cells: Sequence[Any], broadcast_rngs: Any) -> tuple[frozenset[int], ...]:
    """For each cell, the positions of the streams that keep one key through time."""
    try:
        matches = nnx.filterlib.to_predicate(broadcast_rngs)
    except (TypeError, ValueError):
        raise ValueError(
            f"broadcast_rngs must be an NNX filter, such as 'dropout', got {broadcast_rngs!r}."
        ) from None
    streams = [streams_of(cell) for cell in cells]
    held = tuple(
        frozenset(i for i, (path, stream) in enumerate(own) if matches((*path, "key"), stream.key))
        for own in streams
    )
    if broadcast_rngs and not any(held):
        tags = sorted({stream.tag for own in streams for _, stream in own})
        warnings.warn(
            f"broadcast_rngs={broadcast_rngs!r} selects none of the cell's streams, whose tags are "
            f"{tags}. A stream is tagged with its name in nnx.Rngs.",
            stacklevel=2,
        )
    return held


def has_stream(source: Any, name: str) -> bool:
    """Whether :func:`draw` can give a key of this name."""
    return not isinstance(source, nnx.Rngs) or name in source or "default" in source


def draw(source: Any, name: str) -> jax.Array:
    """Returns a key from any of the things that ``flax.nnx.Dropout`` takes as ``rngs``."""
    source = source[name] if isinstance(source, nnx.Rngs) else source
    return source() if isinstance(source, nnx.RngStream) else source


def stream_key(stream: Any, rngs: Keys, place: int, index: int) -> jax.Array:
    """Draws a call's key for one of a cell's streams, from the call's ``rngs`` if they have one."""
    for name in () if rngs is None else (stream.tag, "dropout"):
        if has_stream(rngs, name):
            # One key may serve several streams and the stack, whose layers fold in small numbers.
            return functools.reduce(jax.random.fold_in, (0x57E4, place, index), draw(rngs, name))
    return stream()
