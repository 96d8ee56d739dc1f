"""The common suite: any cell on any implementation, against the oracle."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from tests import oracle

# Relative to the largest expected value. Each is about 100 roundings of its type's unit, as a sum
# of that many terms fed back over tens of steps can collect; half precision gets 4, since only the
# operands of the products are rounded to it.
TOLERANCE = {"float64": 1e-13, "float32": 1.2e-5, "bfloat16": 3.2e-2, "float16": 4e-3}


@dataclasses.dataclass(frozen=True)
class Case:
    """One call. ``features`` describes a step's input, as a width or a pytree of shapes."""

    cell: jaxrnn.Cell
    step: Any  # the oracle's
    batch: int = 5
    time: int = 9
    features: Any = 3
    lengths: bool = True
    mask: bool = True
    resets: bool = True
    reverse: tuple = (False, True)  # (False, True) runs a bidirectional Stack
    time_major: bool = False
    every_carry: bool = False
    checkpoint_every: int | None = None
    dtype: str = "float32"
    seed: int = 0
    positive: bool = False  # draw inputs above zero


@functools.cache
def _quick_options():
    """Those that this XLA knows of two options that together compile four times as fast."""
    options = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
    for name, value in list(options.items()):
        try:
            jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
        except jax.errors.JaxRuntimeError:
            del options[name]
    return options


def quick_jit(function, **options):
    """``jax.jit`` for a program that runs once. Under the fixture ``optimised`` it is plain."""
    quick = jax.config.read("jax_disable_most_optimizations")
    return jax.jit(function, compiler_options=_quick_options() | options if quick else None)


def assert_close(got, want, dtype="float32"):
    got, want = jax.tree.leaves(got), jax.tree.leaves_with_path(want)
    assert len(got) == len(want)
    for g, (path, w) in zip(got, want, strict=True):
        g, w = np.asarray(g).astype(np.float64), np.asarray(w).astype(np.float64)
        assert g.shape == w.shape, jax.tree_util.keystr(path)
        bound = TOLERANCE[dtype] * max(1.0, np.abs(w).max(initial=0))
        np.testing.assert_allclose(
            g, w, rtol=0, atol=bound, equal_nan=False, err_msg=jax.tree_util.keystr(path)
        )


def random_like(rng, tree, dtype="float32"):
    """Random leaves shaped like ``tree``'s, matrices scaled by fan-in. Biases are not zero."""

    def draw(v):
        scale = v.shape[0] ** -0.5 if len(v.shape) == 2 else 0.5
        return (scale * rng.standard_normal(v.shape)).astype(dtype)

    return jax.tree.map(draw, tree)


def random_params(model, features, seed=0, dtype="float32"):
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), features))
    return random_like(np.random.default_rng(seed), shapes, dtype)


def draw(case):
    """Returns the differentiable arguments and the flags of a case, batch-major."""
    rng = np.random.default_rng(case.seed)
    steps = (case.batch, case.time)
    wide = "float64" if case.dtype == "float64" else "float32"
    lengths = rng.integers(0, case.time + 1, case.batch)
    lengths[:3] = [case.time, 0, 1][: case.batch]
    flags = {
        "seq_lengths": lengths if case.lengths else None,
        "mask": rng.random(steps) < 0.8 if case.mask else None,
        "resets": rng.random(steps) < 0.25 if case.resets else None,
    }
    real = np.ones(steps, bool) if flags["mask"] is None else flags["mask"].copy()
    if case.lengths:
        real &= np.arange(case.time) < lengths[:, None]

    def inputs(spec):
        x = rng.standard_normal(steps + spec.shape)
        x = np.abs(x) + 0.1 if case.positive else x
        x[~real] = np.nan  # padding that leaks cannot go unnoticed
        return x.astype(jnp.dtype(case.dtype))

    def carries():
        shapes = jax.eval_shape(lambda: case.cell.initial_carry((case.batch,)))
        return tuple(random_like(rng, shapes, wide) for _ in case.reverse)

    specs = case.features
    if isinstance(specs, int):
        specs = jax.ShapeDtypeStruct((specs,), wide)
    params = tuple(
        random_params(case.cell, case.features, rng.integers(2**31), wide) for _ in case.reverse
    )
    point = {"params": params, "xs": jax.tree.map(inputs, specs), "initial": carries()}
    return point | {"reset": carries()}, flags, real


def run(case, implementation, point, flags):
    """The library's (carries, ys), with the directions' outputs concatenated."""

    def layout(tree):
        return jax.tree.map(lambda v: jnp.swapaxes(v, 0, 1), tree) if case.time_major else tree

    options = {
        "seq_lengths": flags["seq_lengths"],
        "mask": layout(flags["mask"]),
        "resets": layout(flags["resets"]),
        "time_major": case.time_major,
        "every_carry": case.every_carry,
        "checkpoint_every": case.checkpoint_every,
        "implementation": implementation,
    }
    xs, params = layout(point["xs"]), point["params"]
    if len(case.reverse) == 2:
        tree = {"layer_0": {"forward": params[0], "backward": params[1]}}
        options |= {"initial_carry": point["initial"], "reset_carry": point["reset"]}
        carries, ys = jaxrnn.Stack(case.cell, bidirectional=True).apply(tree, xs, **options)
    else:
        options |= {"initial_carry": point["initial"][0], "reset_carry": point["reset"][0]}
        carry, ys = jaxrnn.unroll(case.cell, params[0], xs, reverse=case.reverse[0], **options)
        carries = (carry,)
    return layout(carries) if case.every_carry else carries, layout(ys)


def expect(case, point, flags, real):
    resets = np.zeros_like(real) if flags["resets"] is None else flags["resets"]
    passes = zip(point["params"], point["initial"], point["reset"], case.reverse, strict=True)
    final, ys, every = zip(
        *(
            oracle.unroll(case.step, params, point["xs"], real, resets, initial, reset, reverse)
            for params, initial, reset, reverse in passes
        ),
        strict=True,
    )
    return every if case.every_carry else final, jax.tree.map(
        lambda *v: np.concatenate(v, axis=-1), *ys
    )


def total(tree, weights):
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(weights), strict=True)
    return sum((v * w).sum() for v, w in pairs)


def check(case, implementation):
    """Compares the values, and the gradient of every argument, with the oracle's."""
    point, flags, real = draw(case)
    rng = np.random.default_rng(case.seed + 1)
    exact = oracle.widen(point)
    want = expect(case, exact, flags, real)
    weights = jax.tree.map(lambda v: rng.standard_normal(v.shape).astype(np.float32), want)

    def loss(point, flags):
        result = run(case, implementation, point, flags)
        return total(result, weights), result

    with jax.enable_x64(case.dtype == "float64"):
        gradients, got = quick_jit(jax.grad(loss, has_aux=True))(point, flags)
    assert_close(got, want, case.dtype)
    assert all(y.dtype == jnp.dtype(case.dtype) for y in jax.tree.leaves(got[1]))
    for leaf in jax.tree.leaves(got[1]) + jax.tree.leaves(gradients["xs"]):
        assert not np.asarray(leaf)[~real].any(), "a skipped step has an output or a gradient"

    leaves, structure = jax.tree.flatten(exact)

    def slope(index, direction):
        directions = [np.zeros_like(leaf) for leaf in leaves]
        directions[index] = direction
        return oracle.directional_derivative(
            lambda at: total(expect(case, at, flags, real), weights),
            exact,
            structure.unflatten(directions),
        )

    for index, (path, gradient) in enumerate(jax.tree.leaves_with_path(oracle.widen(gradients))):
        # An error of e in each entry of a gradient moves its product with a unit-variance
        # direction by about e * sqrt(size), which is how the norm grows too.
        bound = TOLERANCE[case.dtype] * max(1.0, np.linalg.norm(gradient))
        for direction in _directions(rng, gradient.shape):
            error = abs((gradient * direction).sum() - slope(index, direction))
            assert error <= 3 * bound, f"gradient of {jax.tree_util.keystr(path)} is off by {error}"


def _directions(rng, shape):
    """Three random directions; for a small array, one and then each entry alone.

    Each direction costs a run of the oracle.
    """
    size = math.prod(shape)
    if size > 6:
        return rng.standard_normal((3, *shape))
    return [rng.standard_normal(shape), *np.eye(size).reshape(size, *shape)]
