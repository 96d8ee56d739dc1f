"""Layers and directions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from jaxrnn.backends._padding import mark_real
from jaxrnn.cells import Cell
from jaxrnn.cells._carry import show_shapes
from jaxrnn.cells._fields import batch_tuple, check_key, check_positive
from jaxrnn.cells._precision import cast_floats
from jaxrnn.recurrence._arguments import (
    Flags,
    Settings,
    answer_in_kind,
    check_cell,
    compiled,
    leading_shape,
    read_call,
)
from jaxrnn.recurrence._contract import features_of
from jaxrnn.recurrence._directions import Direction, run_layer
from jaxrnn.recurrence._learned_start import LEARNED, with_learned
from jaxrnn.recurrence._merge import MERGES, merge_directions
from jaxrnn.recurrence._regularisers import Regularisers, check_rate, layer_keys
from jaxrnn.recurrence._stack_init import check_readable, init_cell, layer_inputs
from jaxrnn.recurrence._wavefront import NoWavefrontError, check_call, run_wavefront
from jaxrnn.sequence._steps import check_flags

PerStep = ArrayLike | list[Any] | None


@dataclasses.dataclass(frozen=True)
class Stack:
    """Layers of one cell, each in one direction or both.

    The parameters are ``{"layer_0": {"forward": ..., "backward": ...}, "layer_1": ...}``, with
    ``"backward"`` only when bidirectional. The carry is a tuple of the cells' carries, indexed
    ``layer * directions + direction``. The parameters may also hold a learned start under
    ``"initial_carry"``, built like ``initial_carry(())``. It stands in for a call's
    ``initial_carry`` and for its ``reset_carry``, whenever that one is not given.

    Args:
        cell: The cell of every layer.
        num_layers: How many layers. Each reads both directions of the one below, forward first.
        bidirectional: Add a reversed pass to each layer. Read a summary from ``carry[-2:]``: the
            last output has seen only one step backward.
        backward_cell: The reversed pass's cell, if not ``cell``.
        merge: How the top layer's directions are joined: ``"concat"``, ``"sum"``, ``"mul"`` or
            ``"mean"``.
        reverse: Run the only direction backward.
        dropout: The rate of dropout between layers (Zaremba et al., 2014). Like the other two
            rates, it acts only when a ``key`` is given.
        dropout_per_sequence: Draw one ``dropout`` mask for all steps of a row (Gal and
            Ghahramani, 2016), not one per step.
        weight_dropout: The rate at which entries of each ``recurrent_kernel`` are dropped, with
            one mask for all rows and steps of a call (Merity et al., 2018).
        zoneout: The rate at which units of the carry keep their old value at a step (Krueger et
            al., 2017).
        residual: Add each layer's input, before dropout, to its output (Wu et al., 2016). A layer
            whose output is shaped unlike its input, as the first often is, has no such path.
        wavefront: Run all layers in one loop, each a step behind the one below, with the same
            results. ``True`` raises where that cannot be done, and ``None`` chooses.
    """

    cell: Cell
    _: dataclasses.KW_ONLY
    num_layers: int = 1
    bidirectional: bool = False
    backward_cell: Cell | None = None
    merge: str = "concat"
    reverse: bool = False
    dropout: float = 0.0
    dropout_per_sequence: bool = False
    weight_dropout: float = 0.0
    zoneout: float = 0.0
    residual: bool = False
    wavefront: bool | None = None

    def __post_init__(self) -> None:
        check_cell("cell", self.cell)
        check_positive("num_layers", self.num_layers)
        for name in ("dropout", "weight_dropout", "zoneout"):
            check_rate(name, getattr(self, name))
        if self.merge not in tuple(MERGES):
            raise ValueError(f"merge must be one of {tuple(MERGES)}, got {self.merge!r}.")
        if self.reverse and self.bidirectional:
            raise ValueError("reverse=True needs bidirectional=False: both directions run already.")
        if self.wavefront and self.bidirectional:
            raise NoWavefrontError("with bidirectional=True a layer needs all of the one below")
        if self.backward_cell is not None:
            check_cell("backward_cell", self.backward_cell)
            if not self.bidirectional:
                raise ValueError("backward_cell needs bidirectional=True, got bidirectional=False.")

    @property
    def _cells(self) -> dict[str, Cell]:
        backward = self.cell if self.backward_cell is None else self.backward_cell
        return {"forward": self.cell} | ({"backward": backward} if self.bidirectional else {})

    @property
    def _regularisers(self) -> Regularisers:
        return Regularisers(*(getattr(self, f.name) for f in dataclasses.fields(Regularisers)))

    @property
    def _is_random(self) -> bool:
        """Whether a regulariser would use a key. A cell's own ``uses_key`` does not count."""
        return bool((self.dropout and self.num_layers > 1) or self.weight_dropout or self.zoneout)

    def init(
        self,
        key: PRNGKeyArray,
        in_features: Any,
        *,
        dtype: Any = jnp.float32,
        context: PyTree = None,
    ) -> dict[str, Any]:
        """Returns new parameters.

        Args:
            key: The source of all randomness.
            in_features: The input without batch and time axes, as for :meth:`Cell.init`.
            dtype: The parameters' floating type.
            context: For several layers of a cell that uses one: the context of a single row,
                without batch axes. Only its shapes are read.
        """
        check_key(key, required=True)
        batch_shape = (1,) if context is None else ()
        inputs = layer_inputs(
            self._cells, self.num_layers, in_features, dtype, context, batch_shape
        )
        return {
            f"layer_{index}": self._init_layer(jax.random.fold_in(key, index), features, dtype)
            for index, features in enumerate(inputs)
        }

    def _init_layer(self, key: PRNGKeyArray, in_features: Any, dtype: Any) -> dict[str, PyTree]:
        return {
            name: init_cell(cell, jax.random.fold_in(key, index), in_features, dtype)
            for index, (name, cell) in enumerate(self._cells.items())
        }

    def initial_carry(
        self, batch_shape: tuple[int, ...], *, dtype: Any = jnp.float32
    ) -> tuple[PyTree, ...]:
        """Returns each cell's initial carry, with floats in ``dtype``."""
        cells = [*self._cells.values()] * self.num_layers
        return tuple(cast_floats(c.initial_carry(batch_tuple(batch_shape)), dtype) for c in cells)

    def apply(
        self,
        params: Mapping[str, Any],
        xs: Any,
        *,
        seq_lengths: PerStep = None,
        mask: PerStep = None,
        resets: PerStep = None,
        initial_carry: PyTree = None,
        reset_carry: PyTree = None,
        time_major: bool = False,
        checkpoint_every: int | None = None,
        implementation: str | None = None,
        every_carry: bool = False,
        context: PyTree = None,
        key: PRNGKeyArray | None = None,
    ) -> tuple[tuple[PyTree, ...], Any]:
        """Runs all layers over ``xs``, and returns their carries and the top layer's outputs.

        The keywords are :func:`unroll`'s. Without a ``key`` the regularisers are off.
        """
        check_key(key)
        padded, flags, settings = read_call(
            self.cell,
            xs,
            seq_lengths,
            mask,
            resets,
            time_major=bool(time_major),
            every_carry=bool(every_carry),
            checkpoint_every=checkpoint_every,
            implementation=implementation,
        )
        context = context if any(cell.uses_context for cell in self._cells.values()) else None
        carry, ys = _apply(
            self, settings, params, padded, flags, initial_carry, reset_carry, context, key
        )
        return answer_in_kind(xs, settings, carry, ys)

    def step(
        self,
        params: Mapping[str, Any],
        carry: PyTree,
        x: PyTree,
        *,
        mask: PerStep = None,
        resets: PerStep = None,
        reset_carry: PyTree = None,
        context: PyTree = None,
        key: PRNGKeyArray | None = None,
    ) -> tuple[tuple[PyTree, ...], PyTree]:
        """Advances a forward stack by one step, for decoding and acting.

        ``x`` is ``(*batch, features)``, and ``mask`` and ``resets`` are ``(*batch,)``. Returns
        ``(carry, y)``. Each call draws its masks from ``key``: pass a new one at every step, or
        the same one to keep the masks of ``weight_dropout`` and ``dropout_per_sequence``.
        """
        if self.bidirectional or self.reverse:
            option = "bidirectional" if self.bidirectional else "reverse"
            raise ValueError(
                f"step needs a forward stack, got {option}=True, which reads the future. Use apply."
            )
        batch = leading_shape(self.cell, x, "x")
        check_key(key)
        given = [
            None if value is None else check_flags(name, value, batch)
            for name, value in (("mask", mask), ("resets", resets))
        ]
        xs, flags = jax.tree.map(lambda v: jnp.asarray(v)[None], (x, Flags(None, *given)))
        settings = Settings(batch, 1, time_major=True, stepping=True)
        context = context if self.cell.uses_context else None
        carry, ys = _apply(self, settings, params, xs, flags, carry, reset_carry, context, key)
        return carry, jax.tree.map(lambda v: v[0], ys)


def _check_tree(net: Stack, params: Any) -> None:
    wanted = {f"layer_{index}": sorted(net._cells) for index in range(net.num_layers)}
    got: Any = type(params).__name__
    if isinstance(params, Mapping):
        got = {k: sorted(v) if isinstance(v, Mapping) else "..." for k, v in params.items()}
        got.pop(LEARNED, None)
    if got != wanted:
        hint = " Pass variables['params']." if "params" in got else ""
        raise ValueError(
            f"params must have the keys {wanted} for num_layers={net.num_layers} and "
            f"bidirectional={net.bidirectional}, got {got}.{hint}"
        )


def _split_carry(net: Stack, name: str, carry: PyTree) -> list[PyTree]:
    count = net.num_layers * len(net._cells)
    if carry is None:
        return [None] * count
    if type(carry) not in (tuple, list) or len(carry) != count:
        raise ValueError(
            f"{name} must be a tuple of {count} cells' carries, one per layer and direction, "
            f"got {show_shapes(carry)}.{' Wrap it as (carry,).' if count == 1 else ''}"
        )
    return list(carry)


@compiled
def _apply(
    net: Stack,
    settings: Settings,
    params: Mapping[str, Any],
    xs: PyTree,
    flags: Flags,
    initial_carry: PyTree,
    reset_carry: PyTree,
    context: PyTree,
    key: PRNGKeyArray | None,
) -> tuple[tuple[PyTree, ...], PyTree]:
    _check_tree(net, params)
    if LEARNED in params:
        start = with_learned(net.initial_carry(()), params[LEARNED])
        initial_carry, reset_carry = (
            start if given is None else given for given in (initial_carry, reset_carry)
        )
    initial = _split_carry(net, "carry" if settings.stepping else "initial_carry", initial_carry)
    layers = _deal_out(net, params, initial, _split_carry(net, "reset_carry", reset_carry))
    call = (net._regularisers, xs, flags, settings, context, key)
    # None goes layer by layer: the wavefront has beaten the kernel nowhere that was measured.
    if net.wavefront and not settings.stepping:
        check_call(settings, key)
        if net.num_layers > 1 and settings.time:
            return run_wavefront([one for (one,) in layers], *call)
    return _layer_by_layer(layers, net.merge, *call)


def _deal_out(
    net: Stack, params: Mapping[str, Any], initial: list[PyTree], reset: list[PyTree]
) -> list[list[Direction]]:
    """Deals the parameters and carries out to each layer's directions."""

    def one(index: int, side: int, name: str) -> Direction:
        own, label = params[f"layer_{index}"][name], f"params['layer_{index}'][{name!r}]"
        net._regularisers.check_weights(own, label)
        at, reverse = index * len(net._cells) + side, bool(net.reverse) or name == "backward"
        return Direction(
            net._cells[name], own, reverse, initial[at], reset[at], None, label, f"[{at}]"
        )

    return [
        [one(index, side, name) for side, name in enumerate(net._cells)]
        for index in range(net.num_layers)
    ]


def _layer_by_layer(
    layers: list[list[Direction]],
    merge: str,
    regularisers: Regularisers,
    xs: PyTree,
    flags: Flags,
    settings: Settings,
    context: PyTree,
    key: PRNGKeyArray | None,
) -> tuple[tuple[PyTree, ...], PyTree]:
    carries, leading, real = [], len(settings.steps_shape), None
    if regularisers.residual:
        real = mark_real(flags.lengths, flags.mask, settings.time, settings.time_axis)
    for index, directions in enumerate(layers):
        keys, top = layer_keys(key, index), index == len(layers) - 1
        masks = regularisers.input_masks(
            features_of(xs, leading), keys.inputs if index else None, settings
        )
        directions = [
            one._replace(
                cell=regularisers.zone(one.cell, key),
                params=regularisers.drop_weights(one.params, keys.weights[side]),
                key=keys.steps[side],
            )
            for side, one in enumerate(directions)
        ]
        results = run_layer(
            directions, regularisers.drop_inputs(xs, masks), flags, settings, context
        )
        carries += [carry for carry, _ in results]
        ys = merge_directions(merge if top else "concat", [y for _, y in results], leading)
        if not top:
            check_readable(layers[0][0].cell, xs, ys)
        xs = regularisers.connect(xs, ys, real)
    return tuple(carries), xs
