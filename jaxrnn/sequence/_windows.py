"""Operations on a window of neighbouring steps: row convolution and context projection."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int32

from jaxrnn.sequence._arrays import is_symbolic, keep, spec_of, sum_dtypes, take_steps, with_spec
from jaxrnn.sequence._ragged import Ragged, check_integer
from jaxrnn.sequence._taps import weigh_ahead
from jaxrnn.sequence._view import Batch, View, as_numbers, feature_count, in_form_of, view_of

Activation = Callable[[Array], Array]


def row_conv(
    x: Batch,
    kernel: ArrayLike,
    *,
    seq_lengths: Any = None,
    activation: Activation | None = None,
    mask: Any = None,
) -> Batch:
    r"""Applies the row (lookahead) convolution of Deep Speech 2 (Amodei et al., 2016).

    .. math::
        y_t = f\Big(\sum_{k < K,\; t + k < L} w_k \odot x_{t + k}\Big)

    Row 0 of the kernel weighs the present step, and features are not mixed. The result is zero at
    padding, at masked steps and in spare rows.

    Args:
        x: A ``(*batch, time, features)`` array, or a :class:`Ragged` of ``(N, features)``.
        kernel: The weights :math:`w`, ``(K, features)``.
        seq_lengths: The lengths of a padded ``x``, shaped ``batch``.
        activation: The elementwise function :math:`f`, if any.
        mask: Which steps are real: ``(*batch, time)``, or ``(N,)`` for a :class:`Ragged`. A masked
            step adds nothing to the sums, like a step past the end.
    """
    view = view_of(x, seq_lengths, mask)
    kernel = _check_filter(kernel, feature_count(x, view), activation)
    if mask is None:
        y = _convolve(view.values, kernel, view.remaining)
    else:
        y = _convolve_masked(view, kernel)
    return in_form_of(x, _activate(y, view.real, activation, sum_dtypes(view.values, kernel)[1]))


class _Tail(NamedTuple):
    """The last K - 1 steps of a stream, whose outputs still wait for their lookahead."""

    values: Array
    real: Bool[Array, "*batch steps 1"]


jax.export.register_namedtuple_serialization(_Tail, serialized_name="jaxrnn.sequence.Tail")


def stream_row_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    tail: Any = None,
    *,
    seq_lengths: Any = None,
    activation: Activation | None = None,
) -> tuple[Any, Array]:
    """Applies :func:`row_conv` to a stream that arrives in chunks.

    An output needs the K - 1 steps after it, so the outputs come K - 1 steps late. Concatenated,
    they are K - 1 steps of zeros followed by what one call on the whole stream gives. To collect
    the last K - 1 outputs, feed K - 1 further steps with ``seq_lengths`` of zero.

    Args:
        x: The next ``(*batch, time, features)`` chunk, of any length. A chunk of zero steps
            returns a ``tail`` from which a ``lax.scan`` can start.
        kernel: The weights, ``(K, features)``.
        tail: What the previous call returned, or None at the start.
        seq_lengths: How many of this chunk's steps are real. The first padded step ends the
            sequence, and real steps in later chunks begin a new one.
        activation: An elementwise function applied to the sums, if any.

    Returns:
        ``(tail, y)``: a pytree whose leaves start with the batch axes, and an array like ``x``.
    """
    if isinstance(x, Ragged):
        raise ValueError("x must be a (*batch, time, features) chunk, got a Ragged: pad it first.")
    view = view_of(x, seq_lengths)
    *batch, _, features = view.values.shape
    kernel = _check_filter(kernel, features, activation)
    if tail is not None:
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(tail)]
        expected = [(*batch, len(kernel) - 1, width) for width in (features, 1)]
        if shapes != expected:
            raise ValueError(
                "tail must come from a call with the same batch and kernel: "
                f"expected arrays of shapes {expected}, got {shapes}."
            )
        tail = _Tail(*jax.tree.leaves(tail))
    tail, y, real = _convolve_chunk(view, kernel, tail)
    return tail, _activate(y, real, activation, sum_dtypes(view.values, kernel)[1])


def context_projection(
    x: Batch,
    start: int,
    length: int,
    *,
    seq_lengths: Any = None,
    padding: ArrayLike | None = None,
    mask: Any = None,
) -> Batch:
    """Joins each step's window of neighbours into one vector of ``length * features``.

    Block j of step t is step ``p = t + start + j`` of the same sequence. With
    ``before = max(0, -start)`` and a sequence of L steps, it is ``padding[before + p]`` if
    ``p < 0`` and ``padding[before + p - L]`` if ``p >= L``.

    Args:
        x: A ``(*batch, time, features)`` array, or a :class:`Ragged` of ``(N, features)``.
        start: The window's first step, relative to the present one. Static, of any sign.
        length: The number of steps in the window. Static.
        seq_lengths: The lengths of a padded ``x``, shaped ``batch``.
        padding: ``(before + max(0, start + length - 1), features)`` trainable rows that stand
            for the steps beyond either end. They are zero if it is None.
        mask: Which steps are real: ``(*batch, time)``, or ``(N,)`` for a :class:`Ragged`. A window
            reads a masked step like one beyond an end of the sequence. Earlier masked steps count
            as lying before the start, and later ones as lying after the end.
    """
    start, length = check_integer("start", start), check_integer("length", length, minimum=1)
    view = view_of(x, seq_lengths, mask)
    features = feature_count(x, view)
    if padding is not None:
        padding = as_numbers("padding", padding)
        before, after = max(0, -start), max(0, start + length - 1)
        if padding.shape != (before + after, features):
            raise ValueError(
                f"padding needs {before} rows for before a sequence and {after} for after it: "
                f"expected shape {(before + after, features)}, got {padding.shape}."
            )
    return in_form_of(x, _project(view, padding, start, length))


def _check_filter(kernel: Any, features: int, activation: Any) -> Array:
    kernel = as_numbers("kernel", kernel)
    if kernel.ndim != 2 or kernel.shape[0] == 0 or kernel.shape[1] != features:
        raise ValueError(
            f"kernel needs one weight per tap and feature: expected shape (K, {features}) "
            f"with K >= 1, got {kernel.shape}."
        )
    if activation is not None and not callable(activation):
        raise ValueError(
            f"activation must be a function, such as jax.nn.relu, or None, got {activation!r}."
        )
    return kernel


def _beside(weights: Array, x: Array) -> Array:
    """Shards (rows, features) weights as the features of ``x`` are."""
    return with_spec(weights, (None, spec_of(x)[-1]), x)


@jax.jit
def _convolve(x: Array, kernel: Array, remaining: Array) -> Array:
    wide, _ = sum_dtypes(x, kernel)
    if x.size == 0:
        return x.astype(wide)
    kernel, time = _beside(kernel, x), x.shape[-2]
    kernel = kernel if is_symbolic(time) else kernel[:time]
    return weigh_ahead(x.astype(wide), kernel.astype(wide), remaining)


@jax.jit
def _convolve_masked(view: View, kernel: Array) -> Array:
    return _convolve(keep(view.real, view.values), kernel, keep(view.real, view.remaining))


def _activate(y: Array, real: Array, activation: Activation | None, dtype: jnp.dtype) -> Array:
    if activation is not None:
        y = keep(real, activation(y))
    return y.astype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else y


@jax.jit
def _convolve_chunk(view: View, kernel: Array, tail: _Tail | None) -> tuple[_Tail, Array, Array]:
    # Inside shard_map, the flags must vary as the values do for a tail to be a scan's carry.
    real = view.real & jnp.ones_like(view.values, bool, shape=())
    chunk, time = _Tail(keep(real, view.values), real), view.values.shape[-2]

    def join(new: Array, old: Array | None = None) -> Array:
        if old is None:
            old = jnp.zeros((*new.shape[:-2], len(kernel) - 1, new.shape[-1]), new.dtype)
        return jnp.concatenate([with_spec(old, spec_of(new), new), new], axis=-2)

    x, real = map(join, chunk) if tail is None else map(join, chunk, tail)
    steps = jnp.expand_dims(jnp.arange(x.shape[-2], dtype=jnp.int32)[:, None], range(x.ndim - 2))
    end = jnp.asarray(x.shape[-2], jnp.int32)
    next_gap = jax.lax.cummin(jnp.where(real, end, steps), axis=x.ndim - 2, reverse=True)
    y = _convolve(x, kernel, next_gap - steps)
    return _Tail(x[..., time:, :], real[..., time:, :]), y[..., :time, :], real[..., :time, :]


@functools.partial(jax.jit, static_argnames=("start", "length"))
def _project(view: View, padding: Array | None, start: int, length: int) -> Array:
    x = view.values
    dtype = x.dtype if padding is None else jnp.result_type(x, padding)
    if x.size == 0:
        return jnp.tile(x.astype(dtype), (1,) * (x.ndim - 1) + (length,))
    # Nothing is added here, but the gradients are sums.
    wide = sum_dtypes(x.astype(dtype))[0] if jnp.issubdtype(dtype, jnp.inexact) else dtype
    offsets = jnp.arange(start, start + length, dtype=jnp.int32)
    blocks, inside = _window(x.astype(wide), offsets), _is_readable(view, offsets)[..., None]
    if padding is None or len(padding) == 0:
        blocks = keep(inside, blocks)
    else:
        row = _padding_rows(view, start, length)
        # Each padded sequence reads its own copy, which makes the look-up shard with the batch.
        table = jnp.expand_dims(_beside(padding, x).astype(wide), range(x.ndim - 2))
        table = keep(view.remaining[..., :1, :] >= 0, table)
        beyond = jnp.take_along_axis(table[..., None, :, :], row[..., None], axis=-2, mode="clip")
        blocks = jnp.where(inside, blocks, beyond)
    sharding = jax.typeof(x).sharding if any(spec_of(x)) else None
    y = jax.lax.reshape(blocks, (*x.shape[:-1], length * x.shape[-1]), out_sharding=sharding)
    return keep(view.real, y).astype(dtype)


def _window(x: Array, offsets: Int32[Array, " window"]) -> Array:
    """Gives each step the values at these offsets, as ``(..., steps, window, features)``."""
    return take_steps(x, jnp.arange(x.shape[-2], dtype=jnp.int32)[:, None] + offsets[None])


def _is_readable(view: View, offsets: Int32[Array, " window"]) -> Bool[Array, "... steps window"]:
    """Whether the step at each offset is a real step of the same sequence."""
    real = _window(view.real, offsets)[..., 0]
    offsets = jnp.expand_dims(offsets, range(view.values.ndim - 1))
    return real & (view.step + offsets >= 0) & (offsets < view.remaining)


def _padding_rows(view: View, start: int, length: int) -> Int32[Array, "... steps length"]:
    """The row of ``padding`` that stands for each step of a window, should it not be readable.

    The row follows from the distance to the nearest readable step on the way back to the present.
    """
    before, axis = max(0, -start), view.values.ndim - 1
    offsets = jnp.arange(-before, max(1, start + length), dtype=jnp.int32)
    readable, offsets = _is_readable(view, offsets), jnp.expand_dims(offsets, range(axis))
    reached = jnp.where(readable, offsets, 0)
    behind = offsets - jax.lax.cummin(reached, axis, reverse=True)
    ahead = offsets - jax.lax.cummax(reached, axis) - 1
    rows = jnp.where(readable, 0, before + jnp.where(offsets < 0, behind, ahead))
    return jnp.maximum(rows, 0)[..., before + start : before + start + length]
