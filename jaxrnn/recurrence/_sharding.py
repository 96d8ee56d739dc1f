"""On Explicit meshes, where shardings are part of types, gives a call's arrays agreeing ones."""

import contextlib
from typing import Any

import jax
from jaxtyping import Array, PyTree

from jaxrnn.backends._layer import Layer, Operands


def mesh_of(xs: PyTree) -> contextlib.AbstractContextManager[Any]:
    """Makes the input's Explicit mesh the current one, in case the caller has not."""
    mesh = jax.typeof(jax.tree.leaves(xs)[0]).sharding.mesh
    return jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext()


def follow_batch(layer: Layer, call: Operands) -> Operands:
    """Shards everything with batch axes as the input's are, and gathers the parameters once."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return call
    specs = [jax.typeof(leaf).sharding.spec for leaf in jax.tree.leaves(call.xs)]
    for spec in specs:
        if spec[layer.time_axis] is not None:
            raise ValueError(
                f"xs is sharded along time (axis {layer.time_axis} of {spec}), but each step "
                "needs the one before it. Shard the batch axes, or gather time with jax.reshard."
            )
    steps = max((tuple(spec)[: layer.batch_rank + 1] for spec in specs), key=any)
    batch = steps[1:] if layer.time_major else steps[:-1]

    def place(tree: PyTree, leading: tuple[Any, ...]) -> PyTree:
        def reshard(leaf: Array) -> Array:
            return jax.sharding.reshard(leaf, jax.P(*leading))

        return jax.tree.map(reshard, tree)

    directions = tuple(
        d._replace(
            params=place(d.params, ()),
            initial=place(d.initial, batch),
            resets=place(d.resets, steps),
            reset_carry=place(d.reset_carry, batch),
        )
        for d in call.directions
    )
    xs, mask = place((call.xs, call.mask), steps)
    return Operands(xs, directions, place(call.lengths, batch), mask, call.context)
