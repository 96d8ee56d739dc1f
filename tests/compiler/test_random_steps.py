"""Random steps against the reference. ``JAXRNN_RANDOM_STEPS=first:count`` chooses the seeds."""

import functools
import os

import jax
import pytest

from jaxrnn.backends import xla
from tests.compiler import random_steps, reference
from tests.compiler.reference import compare
from tests.implementations import needs_kernel

FIRST, COUNT = map(int, os.environ.get("JAXRNN_RANDOM_STEPS", "0:200").split(":"))
SEEDS = range(FIRST, FIRST + COUNT)
# The backward program is derived for the arguments that have derivatives, so some go without.
SUBSETS = [(), ("params",), ("xs",), ("initial_carry", "context")]


def cases():
    """A seed's cases are neighbours, so that they share the reference."""
    for seed in SEEDS:
        later = [pytest.mark.slow] * (seed >= FIRST + 60)
        yield pytest.param(seed, "kernel", marks=needs_kernel)
        if seed % 4 == 1:
            yield pytest.param(seed, "accelerator", marks=later)
        if seed % 4 == 2:
            yield pytest.param(seed, "drop_in", marks=[needs_kernel, *later])
        if seed % 10 == 4:
            yield pytest.param(seed, "some_gradients", marks=[needs_kernel, *later])


@functools.lru_cache(maxsize=1)
def make(seed):
    if seed % 50 == 0:
        jax.clear_caches()  # or a long run fills the memory with compiled code
    return random_steps.make(seed)


def dense(call):
    """The call without the options that a bare scan lacks."""
    absent = dict.fromkeys(("seq_lengths", "mask", "resets", "reset_carry", "checkpoint_every"))
    return call.replace(**absent, every_carry=False, poison_idle_rows=False)


@pytest.mark.parametrize(("seed", "variant"), list(cases()))
def test_random_step(seed, variant):
    step = make(seed)
    print(step)  # pytest shows it for a failure
    try:
        check(step, seed, variant)
    except reference.UnsteadyError as error:  # about one seed in a thousand
        pytest.skip(str(error))


def check(step, seed, variant):
    # The kernel declines a loop that holds both half-precision and 64-bit arrays.
    kernel = None if step.call.dtype == "float64" and "float16" in step.source else "cpu"
    if variant == "accelerator":
        compare(step.call, xla.ACCELERATOR)
    elif variant == "drop_in":
        compare(dense(step.call), reference.DropIn(None if step.mixes_rows else kernel))
    elif variant == "some_gradients":
        compare(step.call, kernel, wrt=SUBSETS[seed // 10 % len(SUBSETS)])
    elif step.mixes_rows:
        compare(step.call, None)
        with (
            jax.enable_x64(step.call.dtype == "float64"),
            jax.numpy_rank_promotion("allow"),
            pytest.raises(ValueError, match=f"random step {seed}"),  # the step's file
        ):
            reference.run(step.call, "cpu", step.call.arguments)
    else:
        compare(step.call, kernel)


def test_the_default_seeds_compile_every_template():
    assert len(random_steps.TEMPLATES) <= 2 * 180
