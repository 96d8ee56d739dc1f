"""One cell over time."""

from typing import Any

from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from jaxrnn.cells import Cell
from jaxrnn.cells._fields import check_key
from jaxrnn.recurrence._arguments import (
    Flags,
    Settings,
    answer_in_kind,
    check_cell,
    compiled,
    read_call,
)
from jaxrnn.recurrence._directions import Direction, run_layer


def unroll(
    cell: Cell,
    params: PyTree,
    xs: Any,
    *,
    seq_lengths: ArrayLike | list[Any] | None = None,
    mask: ArrayLike | list[Any] | None = None,
    resets: ArrayLike | list[Any] | None = None,
    initial_carry: PyTree = None,
    reset_carry: PyTree = None,
    reverse: bool = False,
    time_major: bool = False,
    checkpoint_every: int | None = None,
    implementation: str | None = None,
    every_carry: bool = False,
    context: PyTree = None,
    key: PRNGKeyArray | None = None,
) -> tuple[PyTree, Any]:
    """Runs ``cell`` over the time axis of ``xs``.

    A step past ``seq_lengths`` or false in ``mask`` is *skipped*: it keeps the carry and outputs
    zero, and nothing that it holds, NaN included, reaches a value or a gradient.

    Args:
        cell: The step to repeat.
        params: Its parameters, from ``cell.init``.
        xs: ``(*batch, time, features)`` with any number of batch axes, a pytree of such arrays
            if the cell takes one, or a :class:`~jaxrnn.sequence.Ragged`.
        seq_lengths: ``(*batch,)`` numbers of steps. Values outside 0..time raise, or are clamped
            if traced.
        mask: True at real steps; shaped like ``xs`` without its feature axes.
        resets: Shaped like ``mask``, and true at the first step of each new segment. A flag on
            a skipped step is ignored.
        initial_carry: The state before the first step, with the batch axes or without them to be
            shared by all rows. Defaults to ``cell.initial_carry``.
        reset_carry: The state that each new segment starts from. It has the same forms and the
            same default, so pass a learned start as both.
        reverse: Run each sequence from its own end to its start, within the same segments.
            Outputs stay in input order.
        time_major: ``xs`` is ``(time, *batch, features)``, and so are the flags and ``ys``.
        checkpoint_every: Keep only every so many steps' carry for the backward pass, and
            recompute the rest. About the square root of the length needs the least memory.
        implementation: ``"xla"``, ``"cpu"``, ``"cuda"`` or ``"parallel"``; one that cannot take
            the call raises. ``None`` takes the fastest that can.
        every_carry: Return the carry after every step, with a time axis where ``ys`` has it.
        context: Given unchanged to every step of a cell with ``uses_context``.
        key: Split into one key per step for a cell with ``uses_key``.

    Returns:
        ``(carry, ys)``: each row's state after its last real step, and all outputs.
    """
    check_cell("cell", cell)
    check_key(key)
    padded, flags, settings = read_call(
        cell,
        xs,
        seq_lengths,
        mask,
        resets,
        time_major=bool(time_major),
        every_carry=bool(every_carry),
        checkpoint_every=checkpoint_every,
        implementation=implementation,
    )
    context = context if cell.uses_context else None
    carry, ys = _unroll(
        cell,
        (settings, bool(reverse)),
        params,
        padded,
        flags,
        initial_carry,
        reset_carry,
        context,
        key,
    )
    return answer_in_kind(xs, settings, carry, ys)


@compiled
def _unroll(
    cell: Cell,
    static: tuple[Settings, bool],
    params: PyTree,
    xs: PyTree,
    flags: Flags,
    initial_carry: PyTree,
    reset_carry: PyTree,
    context: PyTree,
    key: PRNGKeyArray | None,
) -> tuple[PyTree, PyTree]:
    settings, reverse = static
    one = Direction(cell, params, reverse, initial_carry, reset_carry, key)
    return run_layer([one], xs, flags, settings, context)[0]
