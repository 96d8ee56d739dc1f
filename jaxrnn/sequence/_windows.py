"""Operations on a window of neighbouring steps: row convolution and context projection."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from jaxrnn.sequence._arrays import keep, spec_of, sum_dtypes, take_steps, with_spec
from jaxrnn.sequence._ragged import Ragged, check_integer
from jaxrnn.sequence._taps import weigh_ahead
from jaxrnn.sequence._view import Batch, View, as_numbers, feature_count, in_form_of, view_of

Activation = Callable[[Array], Array]


def row_conv(
    x: Batch, kernel: ArrayLike, *, seq_lengths: Any = None, activation: Activation | None = None
) -> Batch:
    r"""Applies the row (lookahead) convolution of Deep Speech 2 (Amodei et al., 2016).

    .. math::
        y_t = f\Big(\sum_{k < K,\; t + k < L} w_k \odot x_{t + k}\Big)

    Tap 0 is the present step, and features are not mixed. Padding and spare rows give zero.

    Args:
        x: A ``(*batch, time, features)`` array, or a :class:`Ragged` of ``(N, features)``.
        kernel: The weights :math:`w`, ``(K, features)``.
        seq_lengths: The lengths of a padded ``x``, shaped ``batch``.
        activation: The elementwise function :math:`f`, if any.
    """
    view = view_of(x, seq_lengths)
    kernel = _check_filter(kernel, feature_count(x, view), activation)
    y = _convolve(view.values, kernel, view.remaining)
    return in_form_of(x, _activate(y, view.real, activation, sum_dtypes(view.values, kernel)[1]))


class _Tail(NamedTuple):
    """The last K - 1 steps of a stream, whose outputs still wait for their lookahead."""

    values: Array
    real: Bool[Array, "*batch steps 1"]


def stream_row_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    tail: Any = None,
    *,
    seq_lengths: Any = None,
    activation: Activation | None = None,
) -> tuple[Any, Array]:
    """Applies :func:`row_conv` chunk by chunk, K - 1 steps late.

    Joined up, the outputs are K - 1 steps of zeros and then those of one whole call. To collect
    the last K - 1, feed that many further steps with ``seq_lengths`` of zero.

    Args:
        x: The next ``(*batch, time, features)`` chunk, of any length. One of no steps gives a
            first ``tail`` for ``lax.scan``.
        kernel: The weights, ``(K, features)``.
        tail: What the previous call returned, or None at the start.
        seq_lengths: How many of this chunk's steps are real. A sequence ends at its first step
            that is not, and real steps in later chunks begin a new one.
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
    x: Batch, start: int, length: int, *, seq_lengths: Any = None, padding: ArrayLike | None = None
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
    """
    start, length = check_integer("start", start), check_integer("length", length, minimum=1)
    view = view_of(x, seq_lengths)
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
    kernel = _beside(kernel, x)[: x.shape[-2]]
    return weigh_ahead(x.astype(wide), kernel.astype(wide), remaining)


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
    next_gap = jax.lax.cummin(jnp.where(real, x.shape[-2], steps), axis=x.ndim - 2, reverse=True)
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
    offsets = jnp.arange(start, start + length, dtype=jnp.int32)[None]
    blocks = take_steps(x.astype(wide), jnp.arange(x.shape[-2], dtype=jnp.int32)[:, None] + offsets)
    offsets = jnp.expand_dims(offsets, range(x.ndim - 2))
    from_start, past_end = view.step + offsets, offsets - view.remaining
    inside = ((from_start >= 0) & (past_end < 0))[..., None]
    if padding is None or len(padding) == 0:
        blocks = keep(inside, blocks)
    else:
        row = max(0, -start) + jnp.where(from_start < 0, from_start, past_end)
        # Each padded sequence reads its own copy, which makes the look-up shard with the batch.
        table = jnp.expand_dims(_beside(padding, x).astype(wide), range(x.ndim - 2))
        table = keep(view.remaining[..., :1, :] >= 0, table)
        beyond = jnp.take_along_axis(table[..., None, :, :], row[..., None], axis=-2, mode="clip")
        blocks = jnp.where(inside, blocks, beyond)
    sharding = jax.typeof(x).sharding if any(spec_of(x)) else None
    y = jax.lax.reshape(blocks, (*x.shape[:-1], length * x.shape[-1]), out_sharding=sharding)
    return keep(view.real, y).astype(dtype)
