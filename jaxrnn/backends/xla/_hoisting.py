"""Moves work out of the loop: the input's product before it, the weights' gradients after."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

from jaxrnn.backends._derivatives import graft, restrict, select
from jaxrnn.backends._layer import Layer, Operands, Outcome
from jaxrnn.backends.xla._loop import loop, move_axis, real_flags
from jaxrnn.backends.xla._step import fill_padding, step_keywords
from jaxrnn.cells._dense import DenseCell
from jaxrnn.cells._precision import matmul


def _project(layer: Layer, operands: Operands) -> tuple[Layer, Operands]:
    """The same call, time-major and on projected inputs."""
    (direction,) = operands.directions
    xs, real, resets = move_axis(
        (operands.xs, real_flags(layer, operands), direction.resets), layer.time_axis, 0
    )
    projected = layer.cell.project_input(direction.params, fill_padding(layer.cell, xs, real))
    directions = (direction._replace(resets=resets),)
    return dataclasses.replace(layer, time_major=True), Operands(
        projected, directions, mask=real, context=operands.context
    )


def _restore_layout(layer: Layer, outcome: Outcome) -> Outcome:
    return Outcome(outcome.carry, *move_axis(outcome[1:], 0, layer.time_axis))


def hoisted(layer: Layer, operands: Operands, unroll: int) -> Outcome:
    """Projects all inputs at once, then loops over the rest of the step."""
    cell, params = layer.cell, operands.directions[0].params

    def step(carry: PyTree, projected: PyTree, real: Any, key: Any) -> tuple[PyTree, PyTree]:
        keywords = step_keywords(cell, operands.context, key)
        return cell.step_projected(params, carry, projected, **keywords)

    return _restore_layout(layer, loop(step, *_project(layer, operands), unroll))


def deferred(
    plain: Callable[[Operands], Outcome],
    layer: Layer,
    operands: Operands,
    unroll: int,
    recompute: bool,
) -> Outcome:
    """Returns ``plain(operands)``, differentiated with each matrix's gradient as one product.

    In ``v @ U`` the tangent is ``dv @ U + v @ dU``. The loop holds ``U`` fixed and records every
    ``v``; the second term is then formed for all steps at once and fed in through a *tap* on the
    product. Transposed, the loop gives the taps' cotangents and ``dU`` follows after it.
    """
    cell = layer.cell
    assert isinstance(cell, DenseCell)
    leaves, structure = jax.tree.flatten(operands)

    @jax.custom_jvp
    def run(*leaves: Array) -> Outcome:
        return plain(structure.unflatten(leaves))

    def tapped(taps: dict[str, Array], matrices: dict[str, Array], call: Operands) -> Any:
        inner, call = _project(layer, call)
        params = call.directions[0].params

        def step(carry: PyTree, x: Any, real: Any, key: Any) -> tuple[PyTree, PyTree]:
            (projected, tap), seen = x, {}

            def product(name: str, operand: Array) -> Array:
                seen[name] = operand.astype(projected.like.dtype)
                value = matmul(operand, matrices[name], projected.like.dtype)
                return graft(value, tap[name].astype(value.dtype))

            carry, y = cell.step_projected(params, carry, projected, product)
            return carry, (y, seen)

        policy = jax.checkpoint_policies.dots_saveable
        body = jax.checkpoint(step, prevent_cse=False, policy=policy) if recompute else step
        carry, (ys, seen), carries = loop(body, inner, call._replace(xs=(call.xs, taps)), unroll)
        return _restore_layout(layer, Outcome(carry, ys, carries)), seen

    def run_jvp(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Outcome, Outcome]:
        call: Operands = structure.unflatten(primals)
        (direction,) = call.directions
        matrices = cell.matrices(direction.params)
        like = jnp.moveaxis(call.xs, layer.time_axis, 0)[..., :1]
        zero = jnp.zeros_like(like, jax.tree.leaves(direction.initial)[0].dtype)
        taps = {name: jnp.repeat(zero, m.shape[1], axis=-1) for name, m in matrices.items()}
        moving = [not isinstance(t, SymbolicZero) for t in tangents]
        rebuild = restrict(lambda *leaves: structure.unflatten(leaves), primals, moving)
        outcome, linear, seen = jax.linearize(
            lambda taps, *leaves: tapped(taps, matrices, rebuild(*leaves)),
            taps,
            *select(primals, moving),
            has_aux=True,
        )
        d_params = {
            name: jnp.zeros_like(direction.params[name]) if isinstance(t, SymbolicZero) else t
            for name, t in structure.unflatten(tangents).directions[0].params.items()
        }
        d_taps = {
            name: matmul(seen[name], d, seen[name].dtype).astype(zero.dtype)
            for name, d in cell.matrices(d_params).items()
        }
        return outcome, linear(d_taps, *select(tangents, moving))

    run.defjvp(run_jvp, symbolic_zeros=True)
    return run(*leaves)
