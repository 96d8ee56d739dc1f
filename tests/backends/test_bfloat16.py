"""bfloat16 takes linear time on a CPU, as the compiled program shows."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxrnn
from tests.implementations import KERNEL

TIME, CHUNK = 77, 7
pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a fault of XLA on a CPU")


class MixedPrecision(jaxrnn.Cell):
    """Computes wholly in bfloat16, whatever it is given."""

    def init(self, key, in_features):
        return {"w": jnp.ones((in_features + 5, 5))}

    def initial_carry(self, batch_shape):
        return jnp.zeros((*batch_shape, 5))

    def step(self, params, h, x):
        joined = jnp.concatenate([x.astype(jnp.bfloat16), h.astype(jnp.bfloat16)], -1)
        y = jnp.tanh(joined @ params["w"].astype(jnp.bfloat16))
        return y.astype(h.dtype), y


def narrowed_stacks(function, *arguments):
    """The conversions to bfloat16 that read a whole stack just after one step was written to it."""
    hlo = jax.jit(function).lower(*arguments).compile().as_text()
    updates = set(re.findall(r"(%\S+) = \S+ dynamic-update-slice\(", hlo))
    return [v for v in re.findall(r"= bf16\S+ convert\((%[^\s)]+)\)", hlo) if v in updates]


def test_a_plain_scan_has_the_fault():
    def run(xs):
        return jax.lax.scan(lambda h, x: (h + x,) * 2, xs[0], xs)[1]

    if not narrowed_stacks(run, jnp.ones((TIME, 3), jnp.bfloat16)):
        pytest.skip("this XLA stacks bfloat16 without converting it")
    assert not narrowed_stacks(run, jnp.ones((TIME, 3)))


@pytest.mark.parametrize("checkpoint_every", [None, CHUNK])
@pytest.mark.parametrize("implementation", ["xla", KERNEL])
@pytest.mark.parametrize(
    ("cell", "dtype"),
    [
        (jaxrnn.MinGRUCell(5), "bfloat16"),
        (jaxrnn.GRUCell(40), "bfloat16"),
        (MixedPrecision(), "f4"),
    ],
    ids=["min_gru", "gru", "own"],
)
@pytest.mark.sampled(one_in=3)
def test_no_loop_converts_a_whole_stack(cell, dtype, implementation, checkpoint_every):
    def loss(params, xs, lengths):
        options = {"implementation": implementation, "checkpoint_every": checkpoint_every}
        ys = jaxrnn.unroll(cell, params, xs, seq_lengths=lengths, **options)[1]
        return (ys.astype(jnp.float32) ** 2).sum()

    params = jax.eval_shape(lambda: cell.init(jax.random.key(0), 3))
    xs, lengths = jax.ShapeDtypeStruct((2, TIME, 3), dtype), jax.ShapeDtypeStruct((2,), "i4")
    assert not narrowed_stacks(jax.grad(loss, (0, 1)), params, xs, lengths)
