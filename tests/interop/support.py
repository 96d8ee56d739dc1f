"""What the importers' tests share, with or without a peer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests import recordings


def check_recording(recording, compute):
    """Compares ``compute(arrays by name) -> outputs by name``, and its recorded gradients."""
    arrays = recording.inputs | recording.params

    def loss(varied):
        outputs = compute(arrays | varied)
        return sum(jnp.vdot(outputs[k], cot) for k, cot in recording.cotangents.items()), outputs

    varied = {name: arrays[name] for name in recording.gradients}
    if varied:
        gradients, outputs = jax.jit(jax.grad(loss, has_aux=True))(varied)
    else:
        gradients, outputs = {}, jax.jit(lambda: compute(arrays))()
    assert set(outputs) == set(recording.outputs)
    for name, recorded in recording.outputs.items():
        recordings.assert_matches(outputs[name], recorded, name)
    for name, recorded in recording.gradients.items():
        recordings.assert_matches(gradients[name], recorded, f"gradient of {name}")


def carry_of(h, c=None):
    """A Stack's carry from arrays of shape (layers * directions, batch, features)."""
    return tuple(h) if c is None else tuple(zip(c, h, strict=True))


def states_of(carry):
    """Undoes ``carry_of``: ``[h]`` or ``[h, c]``."""
    return jax.tree.leaves(jax.tree.map(lambda *v: jnp.stack(v), *carry))[::-1]


def nest(flat):
    tree = {}
    for name, value in flat.items():
        *parents, leaf = name.split(".")
        level = tree
        for parent in parents:
            level = level.setdefault(parent, {})
        level[leaf] = value
    return tree


def normal(rng, *shape, scale=0.5):
    return (scale * rng.standard_normal(shape)).astype(np.float32)


def drawn(net, width=5, learned_start=False):
    """Parameters of which none is zero."""
    rng, shapes = (
        np.random.default_rng(0),
        jax.eval_shape(lambda: net.init(jax.random.key(0), width)),
    )
    if learned_start:
        shapes["initial_carry"] = jax.eval_shape(lambda: net.initial_carry(()))
    return jax.tree.map(lambda leaf: normal(rng, *leaf.shape), shapes)


def assert_close(got, want):
    """Two float32 computations, held to the float32 recordings' bound."""
    got, want = jax.tree.leaves(got), jax.tree.leaves(want)
    assert len(got) == len(want)
    for g, w in zip(got, want, strict=True):
        assert np.asarray(w).dtype == np.float32
        recordings.assert_matches(g, np.asarray(w))


def assert_same_import(got, want):
    assert got[0] == want[0] and hash(got[0]) == hash(want[0])
    assert jax.tree.structure(got[1]) == jax.tree.structure(want[1])
    for g, w in zip(jax.tree.leaves(got[1]), jax.tree.leaves(want[1]), strict=True):
        np.testing.assert_array_equal(g, w, strict=True)


def assert_within_rounding(got, want, levels):
    """Each weight is within half a step of a grid of ``levels`` steps over the largest range."""
    assert got[0] == want[0]
    bound = max(np.abs(leaf).max() for leaf in jax.tree.leaves(want[1])) / levels
    jax.tree.map(lambda g, w: np.testing.assert_allclose(g, w, rtol=0, atol=bound), got[1], want[1])


def assert_runs_on_the_kernel(net, params):
    xs = normal(np.random.default_rng(0), 2, 3, len(params["layer_0"]["forward"]["input_kernel"]))
    assert_close(
        *(
            jax.jit(functools.partial(net.apply, implementation=name))(params, xs)
            for name in ("cpu", "xla")
        )
    )
