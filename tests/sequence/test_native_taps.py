"""Row convolution's CPU kernel, and the ways around it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrnn import sequence
from tests.implementations import needs_kernel
from tests.sequence import oracles
from tests.sequence.oracles import assert_close, normal

X, KERNEL = normal(0, 2, 9, 3), normal(1, 4, 3)


@pytest.mark.parametrize(("taps", "features"), [(1, 1), (3, 21), (20, 151)])
def test_long_sequences_at_awkward_widths(taps, features):
    sequences = [normal(seed, n, features) for seed, n in enumerate([1500, 0, 1, 26, 19, 203])]
    kernel = normal(9, taps, features)

    got = sequence.row_conv(oracles.as_ragged(sequences, 7), kernel).values

    assert_close(got, oracles.as_rows([oracles.row_conv(x, kernel) for x in sequences], 7, 0))


@needs_kernel
def test_plain_and_vmapped_calls_take_the_kernel_and_exports_do_not():
    for function in (sequence.row_conv, jax.vmap(sequence.row_conv, (0, None))):
        assert "_row_conv" in jax.jit(function).lower(X, KERNEL).as_text()
        exported = jax.export.export(jax.jit(function), platforms=["cpu", "cuda"])(X, KERNEL)
        assert_close(exported.call(X, KERNEL), [oracles.row_conv(x, KERNEL) for x in X])


@pytest.mark.parametrize("axes", [(1, None, None), (None, 0, None), (None, None, 0), (1, None, 0)])
def test_vmap_over_each_argument(axes):
    xs, kernels, lengths = X.swapaxes(0, 1), normal(2, 2, 4, 3), np.array([9, 5])
    arguments = [
        v if axis is not None else v.take(0, own)
        for v, axis, own in zip((xs, kernels, lengths), axes, (1, 0, 0), strict=True)
    ]

    got = jax.vmap(lambda x, w, n: sequence.row_conv(x, w, seq_lengths=n), axes)(*arguments)

    for index, y in enumerate(got):
        x, w, n = (
            v if a is None else v.take(index, a) for v, a in zip(arguments, axes, strict=True)
        )
        assert_close(y, oracles.as_padded([oracles.row_conv(x[:n], w)], 9, 0)[0])


def dense(x, kernel):
    return jnp.einsum("kts,sd,kd->td", np.stack([np.eye(9, k=k) for k in range(4)]), x, kernel)


def test_second_derivatives_inside_a_scan():
    def hessian(conv):
        def loss(kernel):
            return jax.lax.scan(lambda x, _: (jnp.sin(conv(x, kernel)), None), X[0], length=2)[
                0
            ].sum()

        return jax.jit(jax.hessian(loss))(KERNEL / 4)

    assert_close(hessian(sequence.row_conv), hessian(dense))


def test_linear_transpose_in_either_argument():
    def transposes(conv):
        return [
            jax.linear_transpose(lambda x: conv(x, KERNEL), X[0])(X[1])[0],
            jax.linear_transpose(lambda w: conv(X[0], w), KERNEL)(X[1])[0],
        ]

    jax.tree.map(assert_close, transposes(sequence.row_conv), transposes(dense))
