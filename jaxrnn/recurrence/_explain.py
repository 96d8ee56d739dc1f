"""Finds out which implementation runs each recurrence of a function, and why."""

import contextlib
import dataclasses
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import subjaxprs

from jaxrnn.backends._loop import Backend, Loop
from jaxrnn.recurrence._report import Explanation, Recurrence, describe

_TAG = "jaxrnn_recurrence_"
_LIBRARIES = {"jax", "jaxrnn", "flax", "equinox", "haiku", "keras"}


@dataclasses.dataclass(eq=False)
class _Recorder:
    calls: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    count: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    depth: int = 0  # of the recurrences that are being traced


# Part of jit's cache key, so that functions which were traced before are traced again.
_recorder = jax.make_user_context()


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Sequence[Recurrence]:
    """Says how each recurrence in ``fn(*args, **kwargs)`` would run, without running it.

    It sees :func:`scan`, :func:`unroll`, :class:`Stack` and the Flax modules, also inside ``jit``
    and ``grad``. Each direction of each layer is one recurrence. An argument may be a
    :class:`jax.ShapeDtypeStruct` in place of an array.

    Returns:
        One entry for each recurrence, in the order in which they were traced. An entry's
        ``implementation`` names what runs on the default device. Its ``reason`` says why that is
        not a kernel, with the file and the line that cause it, and is ``None`` for a kernel.
        Printing the result, or an entry, also shows what left the loop and what is saved for the
        backward pass.
    """
    if not callable(fn):
        raise ValueError(
            f"fn must be a function to call on the other arguments, got {type(fn).__name__}."
        )
    leaves, structure = jax.tree.flatten((fn, args, kwargs))
    arrays = {
        index: leaf
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    }

    def call(arrays: dict[int, Any]) -> None:
        function, given, named = structure.unflatten(
            arrays.get(*each) for each in enumerate(leaves)
        )
        function(*given, **named)

    recorder = _Recorder()
    with _recorder(recorder):
        jaxpr = jax.make_jaxpr(call)(arrays).jaxpr
    # A function may be traced more often than it runs, for its shapes or its weak types.
    kept = set(_tags(jaxpr))
    return Explanation(
        describe(name, line, backend, loop, reason)
        for index, name, line, backend, loops, reason in sorted(recorder.calls, key=lambda c: c[0])
        if index in kept
        for loop in loops
    )


def is_explaining() -> bool:
    """Whether :func:`explain` is tracing, and so must see every call."""
    return _recorder.value is not None


@contextlib.contextmanager
def recorded(name: str) -> Iterator[Callable[[Backend, Sequence[Loop], str | None], None]]:
    """Surrounds a recurrence. Gives a function that takes its backend, its loops and the reason."""
    recorder: _Recorder | None = _recorder.value
    if recorder is None:
        yield lambda *_: None
        return
    index, inside, line = next(recorder.count), recorder.depth > 0, _calling_line()

    def record(backend: Backend, loops: Sequence[Loop], reason: str | None) -> None:
        if not (inside and loops[0].time == 1):  # that is a part of the enclosing step
            recorder.calls.append((index, name, line, backend, loops, reason))

    recorder.depth += 1
    try:
        with jax.named_scope(f"{_TAG}{index}"):
            yield record
    finally:
        recorder.depth -= 1


def _calling_line() -> str:
    for frame, line in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES and package not in sys.stdlib_module_names:
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown line"


def _tags(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        yield from map(int, re.findall(rf"{_TAG}(\d+)", str(equation.source_info.name_stack)))
    for inner in subjaxprs(jaxpr):
        yield from _tags(inner)
