import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrnn.sequence._steps import check_flags, check_lengths


@pytest.mark.parametrize(
    ("lengths", "want"),
    [
        (np.int8([-3, 127]), [0, 127]),
        (np.uint32([2**32 - 1, 1]), [300, 1]),
        ([2**40, -1], [300, 0]),
    ],
)
def test_traced_lengths_are_clamped_without_wrapping(lengths, want, x64):
    got = jax.jit(lambda lengths: check_lengths(lengths, (2,), 300))(lengths)
    assert (got.tolist(), got.dtype) == (want, np.int32)


@pytest.mark.parametrize("convert", [list, np.array, jnp.array])
def test_concrete_values_are_checked_even_under_jit(convert):
    values = convert([1, 4])
    with pytest.raises(ValueError, match=r"seq_lengths must lie in 0\.\.3.* got 4"):
        jax.jit(lambda: check_lengths(values, (2,), 3))()
    with pytest.raises(ValueError, match="mask must hold booleans or 0 and 1, got 4"):
        jax.jit(lambda: check_flags("mask", values, (2,)))()


@pytest.mark.parametrize("lengths", [[1.0, 2.0], [True, False], ["1", "2"], [[1], [1, 2]], [1]])
def test_lengths_of_a_wrong_type_or_shape_raise(lengths):
    with pytest.raises(ValueError, match="seq_lengths"):
        check_lengths(lengths, (2,), 3)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float64, jnp.bfloat16])
def test_flags_may_have_any_numeric_type(dtype):
    got = check_flags("resets", np.array([1, 0], dtype), (2,))
    assert (got.tolist(), got.dtype) == ([True, False], bool)
