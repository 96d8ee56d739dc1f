"""The primitives that only move data, as views and concatenations.

Each function takes the builder, the value, its shape for one row, and the operands.
"""

from collections.abc import Callable

from jaxrnn.compiler._axes import other_axes, reshape_order
from jaxrnn.compiler._builder import Builder
from jaxrnn.compiler._graph import Value
from jaxrnn.compiler._nodes import Shape, View


def _broadcast(builder: Builder, value: Value, shape: Shape, view: View) -> View:
    return view.broadcast(shape, value.params["broadcast_dimensions"])


def _reshape(builder: Builder, value: Value, shape: Shape, view: View) -> View:
    return builder.reshape(view.select(reshape_order(value)), shape)


def _squeeze(builder: Builder, value: Value, shape: Shape, view: View) -> View:
    return builder.reshape(view, shape)


def _slice(builder: Builder, value: Value, shape: Shape, view: View) -> View:
    steps = value.params["strides"] or [1] * len(shape)
    for axis, start in enumerate(value.params["start_indices"]):
        view = builder.cut(view, axis, int(start), shape[axis], int(steps[axis]))
    return view


def _split(builder: Builder, value: Value, shape: Shape, view: View) -> View:
    axis = int(value.params["axis"])
    return builder.cut(view, axis, int(sum(value.params["sizes"][: value.index])), shape[axis])


def _unstack(builder: Builder, value: Value, shape: Shape, view: View) -> View:
    return builder.reshape(builder.cut(view, value.params["axis"], value.index, 1), shape)


def _concatenate(builder: Builder, value: Value, shape: Shape, *views: View) -> View:
    return builder.join(views, value.params["dimension"])


def _stack(builder: Builder, value: Value, shape: Shape, *views: View) -> View:
    axis = value.params["axis"]
    one = (*shape[:axis], 1, *shape[axis + 1 :])
    return builder.join([builder.reshape(view, one) for view in views], axis)


def _reverse(builder: Builder, value: Value, shape: Shape, view: View) -> View:
    for axis in value.params["dimensions"]:
        view = view.flip(axis)
    return view


def _tile(builder: Builder, value: Value, shape: Shape, view: View) -> View:
    pairs = [n for pair in zip(value.params["reps"], view.shape, strict=True) for n in pair]
    return builder.reshape(view.broadcast(pairs, range(1, len(pairs), 2)), shape)


def _pad(builder: Builder, value: Value, shape: Shape, view: View, filler: View) -> View:
    if not view.size:
        return filler.broadcast(shape)
    for axis, config in enumerate(value.params["padding_config"]):
        low, high, between = map(int, config)
        before, length, after = view.shape[:axis], view.shape[axis], view.shape[axis + 1 :]
        if between:
            spaced = (*before, length, 1, *after)
            view = view.broadcast(spaced, other_axes(len(spaced), [axis + 1]))
            gaps = filler.broadcast((*before, length, between, *after))
            view = builder.join([view, gaps], axis + 1)
            view = builder.reshape(view, (*before, length * (between + 1), *after))
        ends = [filler.broadcast((*before, max(n, 0), *after)) for n in (low, high - between)]
        view = builder.join([ends[0], view, ends[1]], axis)
        view = builder.cut(view, axis, max(-low, 0), shape[axis])
    return view


MOVES: dict[str, Callable[..., View]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stack": _stack,
    "tile": _tile,
    "unstack": _unstack,
}
