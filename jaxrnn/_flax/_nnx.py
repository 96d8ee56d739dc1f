"""The methods of NNX's recurrent modules."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.core import unfreeze
from jaxtyping import PyTree

from jaxrnn._flax import _nnx_cells
from jaxrnn._flax._options import make_shell
from jaxrnn._flax._shell import Carry, Shell
from jaxrnn._flax._wrapped import Shapes, Wrapped, as_features, assemble, is_wrapped
from jaxrnn.cells._carry import show_shapes
from jaxrnn.cells._fields import batch_tuple
from jaxrnn.cells._precision import cast_floats
from jaxrnn.recurrence import Stack
from jaxrnn.recurrence._learned_start import LEARNED, with_learned
from jaxrnn.recurrence._stack import PerStep

Keys = nnx.Rngs | nnx.RngStream | jax.Array | None


class _MethodAndVariable:
    """Lets ``initial_carry`` name both a method and a variable.

    NNX reads state from the instance's dict, and a descriptor with ``__set__`` keeps that entry
    from hiding the method.
    """

    def __init__(self, method: Callable[..., Carry]) -> None:
        self._method = method
        functools.update_wrapper(self, method)

    def __call__(self, module: Any, batch_shape: tuple[int, ...]) -> Carry:
        return self._method(module, batch_shape)

    def __get__(self, module: Any, owner: Any = None) -> Callable[..., Carry]:
        # Not the bare function, which nnx.tabulate would put on the class in this one's place.
        return self if module is None else types.MethodType(self._method, module)

    def __set__(self, module: Any, variable: Any) -> None:
        vars(module)[LEARNED] = variable

    def __delete__(self, module: Any) -> None:
        del vars(module)[LEARNED]


class Recurrent(nnx.Module):
    """A :class:`jaxrnn.Stack` whose tree is the module's ``Param`` state."""

    def __init__(
        self,
        in_features: Any,
        cell: Any,
        options: Mapping[str, Any],
        deterministic: bool | None,
        rngs: nnx.Rngs,
        context: PyTree = None,
    ) -> None:
        check_rngs(rngs)
        self.deterministic = deterministic
        self._in_features = nnx.static(Shapes.of(in_features))
        self._wraps = is_wrapped(cell, options.get("backward_cell"), _nnx_cells.is_flax)
        if self._wraps:
            shell = self._adopt(cell, options, rngs)
        else:
            shell, batch = make_shell(cell, options), (1,) if context is None else ()
            tree = shell.init(rngs.params(), in_features, context, batch, _unbox)
            for name, layer in tree.items():
                setattr(self, name, nnx.data(_as_params(layer, shell.param_dtype)))
        self._shell = shell.without_initializers()
        if shell.learn_initial_carry:
            start = self._own_start(as_features(in_features), ())
            setattr(self, LEARNED, nnx.Param(shell.learnable(start)))
        stream = None
        if shell.is_random:
            with contextlib.suppress(KeyError):  # a call may bring its own
                stream = rngs["dropout"].fork()
        self.rngs = nnx.data(stream)

    @property
    def in_features(self) -> Any:
        """As given to the constructor."""
        return self._in_features.tree()

    @property
    def stack(self) -> Stack:
        """The functional form of this module, with the default initialisers."""
        if self._wraps:
            raise ValueError("stack needs a jaxrnn cell, but this module wraps a Flax cell.")
        return self._shell.stack

    def __call__(
        self,
        xs: Any,
        *,
        seq_lengths: PerStep = None,
        mask: PerStep = None,
        resets: PerStep = None,
        initial_carry: PyTree = None,
        reset_carry: PyTree = None,
        context: PyTree = None,
        deterministic: bool | None = None,
        rngs: Keys = None,
    ) -> tuple[Carry, Any]:
        """Returns ``(carry, ys)``, as :meth:`jaxrnn.Stack.apply` does.

        As for ``flax.nnx.Dropout``, ``deterministic`` and ``rngs`` override the module's own.
        """
        shell, params, start = self._load(xs, has_time=True)
        return shell.apply(
            params,
            start,
            xs,
            seq_lengths=seq_lengths,
            mask=mask,
            resets=resets,
            initial_carry=initial_carry,
            reset_carry=reset_carry,
            context=context,
            key=self._key(deterministic, rngs),
        )

    def step(
        self,
        carry: Carry,
        x: PyTree,
        *,
        mask: PerStep = None,
        resets: PerStep = None,
        reset_carry: PyTree = None,
        context: PyTree = None,
        deterministic: bool | None = None,
        rngs: Keys = None,
    ) -> tuple[Carry, PyTree]:
        """Returns ``(carry, y)`` after one step, as :meth:`jaxrnn.Stack.step` does."""
        shell, params, start = self._load(x, has_time=False)
        return shell.step(
            params,
            start,
            carry,
            x,
            mask=mask,
            resets=resets,
            reset_carry=reset_carry,
            context=context,
            key=self._key(deterministic, rngs),
        )

    @_MethodAndVariable
    def initial_carry(self, batch_shape: tuple[int, ...]) -> Carry:
        """Returns the carry that a call starts from."""
        return self._start(as_features(self.in_features), batch_tuple(batch_shape))

    def set_view(self, deterministic: bool | None = None) -> None:
        """Called by ``flax.nnx.view``.

        Args:
            deterministic: If true, everything random is off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _adopt(self, cell: Any, options: Mapping[str, Any], rngs: nnx.Rngs) -> Shell:
        """Stores a Flax cell for each layer and direction."""
        backward = options.get("backward_cell")
        shell = make_shell(Wrapped(), {**options, "backward_cell": backward and Wrapped()})
        cells = _nnx_cells.make_cells(shell, cell, backward, as_features(self.in_features), rngs)
        names = ("cell",) if backward is None else ("cell", "backward_cell")
        copies: dict[str, Any] = {}
        for name, one in zip(names, cells, strict=False):
            setattr(self, name, one)
        for (layer, side), one in [*zip(shell.places, cells, strict=True)][len(names) :]:
            copies.setdefault(layer, {})[side] = one
        for layer, sides in copies.items():
            setattr(self, layer, nnx.data(sides))
        first = cells[: len(shell.stack._cells)]
        steps = [Wrapped(_nnx_cells.call, c.num_feature_axes, _nnx_cells.draws(c)) for c in first]
        return shell.with_cells(steps[0], steps[-1])

    def _flax_cells(self) -> list[Any]:
        given = [vars(self)[name] for name in ("cell", "backward_cell") if name in vars(self)]
        return given + [vars(self)[layer][side] for layer, side in self._shell.places[len(given) :]]

    def _key(self, deterministic: bool | None, rngs: Keys) -> jax.Array | None:
        if not self._shell.is_random:
            return None
        deterministic = self.deterministic if deterministic is None else deterministic
        if deterministic is None:
            raise ValueError(
                f"{type(self).__name__} has something random, and deterministic is None. Pass "
                "deterministic to the constructor or the call, or use train(), eval() or nnx.view."
            )
        if deterministic:
            return None
        source = self.rngs if rngs is None else rngs
        if source is None:
            raise ValueError(
                f"{type(self).__name__} is not deterministic, and has no 'dropout' stream. Pass "
                "rngs=nnx.Rngs(params=0, dropout=1) to the constructor or the call, or use eval()."
            )
        source = source["dropout"] if isinstance(source, nnx.Rngs) else source
        return source() if isinstance(source, nnx.RngStream) else source

    def _own_start(self, features: PyTree, batch_shape: tuple[int, ...]) -> Carry:
        if not self._wraps:
            return self._shell.stack.initial_carry(batch_shape)
        return tuple(_nnx_cells.first_carry(c, features, batch_shape) for c in self._flax_cells())

    def _start(self, features: PyTree, batch_shape: tuple[int, ...]) -> Carry:
        start, learned = self._own_start(features, batch_shape), _values(vars(self).get(LEARNED))
        return self._shell.initial_carry(start, learned, batch_shape)

    def _layers(self) -> dict[str, Any]:
        return {layer: vars(self)[layer] for layer, _ in self._shell.places}

    def _load(self, xs: Any, *, has_time: bool) -> tuple[Shell, PyTree, Carry | None]:
        """Returns what runs the call, its parameters and its default carry."""
        shell = self._shell
        if not self._wraps:
            start = self._start(None, ()) if shell.learn_initial_carry else None
            return shell, _values(self._layers()), start
        batch, features = shell.describe(xs, has_time=has_time)
        start, steps = self._start(features, batch), [*shell.stack._cells.values()]
        variables = [_nnx_cells.split(cell) for cell in self._flax_cells()]
        return *assemble(shell, steps, variables, start, batch), start

    def _assign(self, params: PyTree) -> None:
        """Loads a stack's tree, after checking it against the one that the module has."""
        params, learned = unfreeze(params), None
        if self._shell.learn_initial_carry and isinstance(params, Mapping) and LEARNED in params:
            params = dict(params)
            learned = with_learned(_values(vars(self)[LEARNED]), params.pop(LEARNED))
        wanted, got = show_shapes(_values(self._layers())), show_shapes(params)
        if got != wanted:
            raise ValueError(
                f"params must be built like {wanted} for in_features={self.in_features}, got {got}."
            )
        jax.tree.map(
            lambda variable, value: variable.set_value(jax.tree.map(jnp.asarray, value)),
            self._layers(),
            params,
            is_leaf=_is_variable,
        )
        if learned is not None:
            vars(self)[LEARNED].set_value(learned)


def check_rngs(rngs: Any) -> nnx.Rngs:
    """Returns ``rngs`` if it is what NNX constructors take."""
    if not isinstance(rngs, nnx.Rngs):
        raise ValueError(f"rngs must be such as nnx.Rngs(0), got {type(rngs).__name__}.")
    return rngs


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _values(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda v: v.get_value() if _is_variable(v) else v, tree, is_leaf=_is_variable
    )


def _unbox(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda v: v.raw_value if isinstance(v, nnx.VariableMetadata) else v, tree)


def _as_params(tree: PyTree, dtype: Any) -> PyTree:
    """Wraps a tree so that its pure dict is the tree again.

    NNX would drop an empty dict and make dicts of other containers, so each of those is the value
    of one ``Param``, unless its arrays have metadata.
    """
    if isinstance(tree, dict) and tree:
        return {name: _as_params(part, dtype) for name, part in tree.items()}
    if isinstance(tree, nnx.VariableMetadata):
        return nnx.Param(dataclasses.replace(tree, raw_value=cast_floats(tree.raw_value, dtype)))
    if any(isinstance(leaf, nnx.VariableMetadata) for leaf in jax.tree.leaves(tree)):
        return jax.tree.map(lambda leaf: _as_params(leaf, dtype), tree)
    return nnx.Param(tree)
