"""Checks that a program gives the same with ``jaxrnn.scan`` as with ``lax.scan``."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from tests.suite import assert_close, quick_jit


def square(tree):
    floats = [v for v in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(v), jnp.floating)]
    return sum(jnp.mean(v**2) for v in floats)


def gradient(run):
    return jax.grad(lambda *arguments: square(run(*arguments)), (0, 1))


def several(tree, count=4):
    return jax.tree.map(
        lambda v: jnp.stack([v * np.float32(1 - n / 8) for n in range(count)]), tree
    )


def on_each_device(run):
    def local(params, xs):
        return jax.lax.pmean(square(jax.vmap(run, (None, 0))(params, xs)), "data")

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    return jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())


TRANSFORMS = {
    "jit": lambda run, p, xs: run(p, xs),
    "grad": lambda run, p, xs: gradient(run)(p, xs),
    "jvp": lambda run, p, xs: jax.jvp(lambda *a: square(run(*a)), (p, xs), (p, xs)),
    "grad_of_vmap": lambda run, p, xs: gradient(jax.vmap(run, (None, 0)))(p, several(xs)),
    "vmap_of_grad": lambda run, p, xs: jax.vmap(gradient(run), (0, None))(several(p), xs),
    "checkpoint": lambda run, p, xs: gradient(jax.checkpoint(run))(p, xs),
    "shard_map": lambda run, p, xs: jax.grad(on_each_device(run), (0, 1))(p, several(xs)),
}


def check(program, transform):
    """``program(scan)`` returns ``(run, params, xs)``. Types must be equal, weak ones too."""

    def result(scan):
        types = []

        def transformed():
            result = TRANSFORMS[transform](run, *jax.tree.map(jnp.asarray, arguments))
            types.append(jax.tree.map(jax.typeof, result))
            return result

        with jax.numpy_rank_promotion("allow"):
            run, *arguments = program(scan)
            return jax.device_get(quick_jit(transformed)()), types

    (got, got_types), (want, want_types) = result(jaxrnn.scan), result(jax.lax.scan)
    assert got_types == want_types
    assert_close(got, want)


def implementations(program):
    """What runs each loop of a program's training step."""
    with jax.numpy_rank_promotion("allow"):
        run, *arguments = program(jaxrnn.scan)
        return [entry.implementation for entry in jaxrnn.explain(gradient(run), *arguments)]
