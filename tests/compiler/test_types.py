"""Steps that mix number types."""

import jax
import jax.numpy as jnp
from jax.numpy import tanh

from tests.compiler.reference import compare
from tests.compiler.written import call_of, compiles, may_fall_back, recurrence, refusal


@recurrence
def complex_product(p, h, x):
    z = jax.lax.complex(h, x) @ jax.lax.complex(p["u"], p["w"])
    return tanh(z.real * z.imag + p["b"])


COMPLEX_PRODUCT = call_of(complex_product)


@may_fall_back
def test_a_complex_product_has_gradients(implementation):
    compare(COMPLEX_PRODUCT, implementation)


@recurrence
def float32_noise(p, h, x, key):
    noise = 0.3 * jax.random.uniform(key, h.shape, jnp.float32)
    return tanh(x + h @ p["u"] + noise.astype(h.dtype))


FLOAT32_NOISE = call_of(float32_noise, dtype="float64", key=jax.random.key(0))


@compiles
def test_a_float32_value_in_a_float64_step_has_only_its_own_digits(implementation):
    compare(FLOAT32_NOISE, implementation)


def test_half_precision_in_a_float64_step_runs_on_the_scan():
    @recurrence
    def step(p, h, x):
        return tanh(x + h @ p["u"]) * (h > 0).astype(jnp.bfloat16).astype(h.dtype)

    call = call_of(step, dtype="float64")
    compare(call, None)
    with jax.enable_x64():
        refusal(call).match("both half-precision and 64-bit arrays")
