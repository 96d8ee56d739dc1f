"""For each JAX primitive, the axes along which it treats every position on its own.

A rule takes a result and the place of a batch axis in it. It returns the place of that axis in
each operand, with ``None`` for an operand that all rows share. It returns ``None`` instead of a
list if a row of the result reads other rows.
"""

import math
from collections.abc import Callable, Sequence

from jaxrnn.compiler._graph import Place, Value

Places = Sequence[Place | None] | None
Rule = Callable[[Value, Place, int], Places]

# These return their operand, and tell XLA or JAX something about it.
IDENTITIES = frozenset(
    {"copy", "mesh_cast", "name", "pvary", "reshard", "sharding_constraint", "stop_gradient"}
)
ELEMENTWISE = IDENTITIES | frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1
    floor fma fmuladd ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p log2
    logistic lt max min mul ne neg nextafter not one_minus_square or polygamma polynomial
    population_count pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan tanh threefry2x32
    xor zeta
    """.split()  # noqa: SIM905
)
REDUCTIONS = frozenset(
    {"argmax", "argmin"}
    | {f"reduce_{n}" for n in ("and", "max", "min", "or", "prod", "sum", "xor")}
)
KEY_OPERATIONS = frozenset(f"random_{n}" for n in ("bits", "fold_in", "split", "unwrap", "wrap"))
CUMULATIVE = frozenset(f"cum{name}" for name in ("logsumexp", "max", "min", "prod", "sum"))


def _elementwise(value: Value, place: Place, size: int) -> Places:
    return [place if v.shape and v.shape[place.axis] != 1 else None for v in value.operands]


def _moved(place: Place, axis: int) -> Place:
    return Place(int(axis), place.inner)


def other_axes(rank: int, *groups: Sequence[int]) -> list[int]:
    """The axes that are in none of the groups."""
    return [axis for axis in range(rank) if not any(axis in group for group in groups)]


def _dropping(axes: Callable[[Value], Sequence[int]]) -> Rule:
    def rule(value: Value, place: Place, size: int) -> Places:
        return [_moved(place, other_axes(len(value.operands[0].shape), axes(value))[place.axis])]

    return rule


def _along(parameter: str) -> Rule:
    """For an operation that works along one axis, and keeps the rank."""

    def rule(value: Value, place: Place, size: int) -> Places:
        worked = value.params.get(parameter, -1) % len(value.shape)
        return None if place.axis == worked else [place] * len(value.operands)

    return rule


def _broadcast(value: Value, place: Place, size: int) -> Places:
    pairs = zip(value.params["broadcast_dimensions"], value.operands[0].shape, strict=True)
    found = [axis for axis, (to, length) in enumerate(pairs) if to == place.axis and length != 1]
    return [_moved(place, found[0]) if found else None]


def reshaped_place(
    place: Place, size: int, source: Sequence[int], target: Sequence[int]
) -> Place | None:
    """Follows a batch axis of length ``size`` through a reshape, unless that cuts it in two."""
    if 0 in source:
        return place if tuple(source[: place.axis + 1]) == tuple(target[: place.axis + 1]) else None
    stride = place.inner * math.prod(source[place.axis + 1 :])
    for axis, length in enumerate(target):
        step = math.prod(target[axis + 1 :])
        if stride % step == 0 and step * length % (stride * size) == 0:
            return Place(axis, stride // step)
    return None


def split_batch_axes(
    shape: Sequence[int], places: Sequence[Place], sizes: Sequence[int]
) -> tuple[tuple[int, ...], list[int]]:
    """A shape for the same array in which each batch axis stands alone, and where those are."""
    split, spots = [], {}
    for axis, length in enumerate(shape):
        here = [at for at, place in enumerate(places) if place.axis == axis]
        for at in sorted(here, key=lambda at: -places[at].inner):
            outer, length = length // (sizes[at] * places[at].inner), places[at].inner
            split += [outer] * (outer != 1)
            spots[at] = len(split)
            split.append(sizes[at])
        split += [length] * (length != 1 or not here)
    return tuple(split), [spots[at] for at in range(len(places))]


def reshape_order(value: Value) -> Sequence[int]:
    """The order in which a reshape reads its operand's axes."""
    return value.params["dimensions"] or range(len(value.operands[0].shape))


def _reshape(value: Value, place: Place, size: int) -> Places:
    order, shape = reshape_order(value), value.operands[0].shape
    found = reshaped_place(place, size, value.shape, [shape[axis] for axis in order])
    return found and [_moved(found, order[found.axis])]


def _stack(value: Value, place: Place, size: int) -> Places:
    new = value.params["axis"]
    source = _moved(place, place.axis - (place.axis > new))
    return None if place.axis == new else [source] * len(value.operands)


def _window(value: Value, place: Place, size: int) -> Places:
    """For an operation that cuts out or repeats: only an axis that it leaves whole passes."""
    if value.shape[place.axis] != value.operands[0].shape[place.axis]:
        return None
    return [place] + [None] * (len(value.operands) - 1)


def _pad(value: Value, place: Place, size: int) -> Places:
    return None if any(value.params["padding_config"][place.axis]) else [place, None]


def _update_slice(value: Value, place: Place, size: int) -> Places:
    if value.shape[place.axis] != value.operands[1].shape[place.axis]:
        return None
    return [place, place] + [None] * (len(value.operands) - 2)


def _dot(value: Value, place: Place, size: int) -> Places:
    summed, paired = value.params["dimension_numbers"]
    left, right = (
        other_axes(len(v.shape), summed[side], paired[side])
        for side, v in enumerate(value.operands)
    )
    sources = [*zip(*paired, strict=True), *((a, None) for a in left), *((None, a) for a in right)]
    return [None if axis is None else _moved(place, axis) for axis in sources[place.axis]]


def _convolution(value: Value, place: Place, size: int) -> Places:
    source, _, result = value.params["dimension_numbers"]
    whole = place.axis == result[0] and value.params["batch_group_count"] == 1
    return [_moved(place, source[0]), None] if whole else None


def _indexed(
    value: Value, place: Place, window: Sequence[int], dropped: Sequence[int], rank: int
) -> tuple[Place | None, Place | None]:
    """Follows an axis of a gather's result to its table and its indices."""
    numbers = value.params["dimension_numbers"]
    tables = numbers.operand_batching_dims
    if place.axis in window:
        kept = other_axes(len(value.operands[0].shape), dropped, tables)
        return _moved(place, kept[window.index(place.axis)]), None
    axis = other_axes(rank, window).index(place.axis)
    paired = dict(zip(numbers[-1], tables, strict=True))
    return _moved(place, paired[axis]) if axis in paired else None, _moved(place, axis)


def _gather(value: Value, place: Place, size: int) -> Places:
    numbers = value.params["dimension_numbers"]
    window, dropped = numbers.offset_dims, numbers.collapsed_slice_dims
    table, indices = _indexed(value, place, window, dropped, len(value.shape))
    cut = table is not None and value.operands[0].shape[table.axis] != value.shape[place.axis]
    return None if cut else [table, indices]


def _scatter(value: Value, place: Place, size: int) -> Places:
    numbers, updates = value.params["dimension_numbers"], value.operands[2]
    window, dropped = numbers.update_window_dims, numbers.inserted_window_dims
    for axis, length in enumerate(updates.shape):
        table, indices = _indexed(value, _moved(place, axis), window, dropped, len(updates.shape))
        if table == place and length == value.shape[place.axis]:
            return [place, indices, _moved(place, axis)]
    return None


def _pool(value: Value, place: Place, size: int) -> Places:
    alone = value.params["window_dimensions"][place.axis] == 1
    padded = any(value.params["padding"][place.axis])
    return _window(value, place, size) if alone and not padded else None


def _leading(value: Value, place: Place, size: int) -> Places:
    """For an operation that adds or removes trailing axes, as those on keys do."""
    if place.axis >= max(len(v.shape) for v in value.operands):
        return None
    return _elementwise(value, place, size)


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(REDUCTIONS, _dropping(lambda value: value.params["axes"])),
    **dict.fromkeys([*CUMULATIVE, "split", "top_k"], _along("axis")),
    **dict.fromkeys(["concatenate", "sort"], _along("dimension")),
    **dict.fromkeys(["slice", "dynamic_slice", "tile"], _window),
    **dict.fromkeys(["scatter", "scatter-add", "scatter_add"], _scatter),
    **dict.fromkeys(["reduce_window_max", "reduce_window_min", "reduce_window_sum"], _pool),
    **dict.fromkeys(KEY_OPERATIONS, _leading),
    "bitcast_convert_type": _leading,
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_update_slice": _update_slice,
    "gather": _gather,
    "iota": lambda value, place, _: None if place.axis == value.params["dimension"] else [],
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda value, place, _: None if place.axis in value.params["dimensions"] else [place],
    "squeeze": _dropping(lambda value: value.params["dimensions"]),
    "stack": _stack,
    "transpose": lambda value, place, _: [_moved(place, value.params["permutation"][place.axis])],
    "unstack": _dropping(lambda value: [value.params["axis"]]),
}
