"""JAX's elementwise primitives, in terms of the few that a kernel has.

A real, integer or boolean array is a view, and a complex one is a pair of views.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrnn.compiler._builder import Builder
from jaxrnn.compiler._nodes import View


class Pair(NamedTuple):
    """A complex array."""

    real: View
    imag: View


Lowered = View | Pair
Apply = Callable[..., View]  # Builder.map
Table = dict[str, Callable[..., Any]]  # each entry takes an Apply, and then the operands


@functools.cache
def kind_of(dtype: Any) -> str | None:
    """``"real"``, ``"complex"``, ``"int"`` or ``"bool"``, or ``None`` for a type no kernel has."""
    kinds = {
        "real": ("float32", "float64", "bfloat16", "float16"),
        "complex": ("complex64", "complex128"),
        "int": ("int32", "int64"),
        "bool": ("bool",),
    }
    return next((kind for kind, names in kinds.items() if str(dtype) in names), None)


def is_wide(dtype: Any) -> bool:
    """Whether a type needs values of 64 bits."""
    return str(dtype) in ("float64", "complex128", "int64")


def _direct(op: str) -> Callable[..., View]:
    return lambda f, *operands: f(op, *operands)


def _comparisons(suffix: str) -> Table:
    return {
        **{name: _direct(name + suffix) for name in ("eq", "ne", "lt", "le", "max", "min")},
        "gt": lambda f, a, b: f("lt" + suffix, b, a),
        "ge": lambda f, a, b: f("le" + suffix, b, a),
        "clamp": lambda f, low, x, high: f("min" + suffix, f("max" + suffix, x, low), high),
    }


def integer_power(multiply: Callable[[Any, Any], Any], base: Any, exponent: int) -> Any:
    """``base ** exponent`` for a positive exponent, by repeated squaring."""
    if exponent == 1:
        return base
    half = integer_power(multiply, multiply(base, base), exponent // 2)
    return multiply(half, base) if exponent % 2 else half


def _real_power(f: Apply, base: View, exponent: View) -> View:
    if exponent.scalar in (1, 2, 3, 4):
        return integer_power(functools.partial(f, "mul"), base, int(exponent.scalar))
    return f("pow", base, exponent)


def _polynomial(f: Apply, x: View, *coefficients: View) -> View:
    """Horner's rule. The constant term comes first."""
    return functools.reduce(lambda total, c: f("add", f("mul", total, x), c), coefficients[::-1])


_OWN_NAME = """
    abs acos acosh add asin asinh atan atan2 atanh cbrt ceil cos cosh div erf erfc exp expm1 floor
    log log1p mul neg nextafter one_minus_square rem rsqrt sign sin sinh sqrt sub tan tanh
"""

REAL: Table = {
    **{name: _direct(name) for name in _OWN_NAME.split()},
    **_comparisons(""),
    "add_any": _direct("add"),
    "exp2": lambda f, x: f("pow", 2.0, x),
    "fma": lambda f, a, b, c: f("add", f("mul", a, b), c),
    "fmuladd": lambda f, a, b, c: f("add", f("mul", a, b), c),
    "is_finite": lambda f, x: f("lt", f("abs", x), math.inf),
    "log2": lambda f, x: f("div", f("log", x), math.log(2)),
    "logistic": _direct("sigmoid"),
    "polynomial": _polynomial,
    "pow": _real_power,
    "square": lambda f, x: f("mul", x, x),
}

_BITWISE: Table = {
    **{name: _direct(name) for name in ("and", "or", "xor")},
    "not": lambda f, x: f("xor", x, -1),
}

INT: Table = {
    **{name: _direct(f"{name}_int") for name in ("add", "sub", "mul", "div", "rem")},
    **_comparisons("_int"),
    **_BITWISE,
    "abs": lambda f, x: f("max_int", x, f("sub_int", 0, x)),
    "neg": lambda f, x: f("sub_int", 0, x),
    "shift_left": _direct("shift_left"),
    "shift_right_arithmetic": _direct("shift_right"),
    "sign": lambda f, x: f("min_int", f("max_int", x, -1), 1),
    "square": lambda f, x: f("mul_int", x, x),
}

# True is -1, so its order is the reverse of the integers'.
BOOL: Table = {
    **_BITWISE,
    **{name: _direct(f"{name}_int") for name in ("eq", "ne")},
    "gt": _direct("lt_int"),
    "ge": _direct("le_int"),
    "lt": lambda f, a, b: f("lt_int", b, a),
    "le": lambda f, a, b: f("le_int", b, a),
    "max": _direct("or"),
    "min": _direct("and"),
}


def _partwise(op: str) -> Callable[..., Pair]:
    return lambda f, *pairs: Pair(*(f(op, *parts) for parts in zip(*pairs, strict=True)))


def complex_product(f: Apply, multiply: Callable[[View, View], View], a: Pair, b: Pair) -> Pair:
    """The complex form of any ``multiply`` that is linear in both operands."""
    return Pair(
        f("sub", multiply(a.real, b.real), multiply(a.imag, b.imag)),
        f("add", multiply(a.real, b.imag), multiply(a.imag, b.real)),
    )


def _times(f: Apply, a: Pair, b: Pair) -> Pair:
    return complex_product(f, functools.partial(f, "mul"), a, b)


def _over(f: Apply, a: Pair, b: Pair) -> Pair:
    size = f("hypot", *b)  # dividing by it twice cannot overflow where its square would
    unit = Pair(f("div", b.real, size), f("neg", f("div", b.imag, size)))
    return Pair(*(f("div", part, size) for part in _times(f, a, unit)))


def _polar(f: Apply, size: View, angle: View) -> Pair:
    return Pair(f("mul", size, f("cos", angle)), f("mul", size, f("sin", angle)))


def _complex_tanh(f: Apply, z: Pair) -> Pair:
    t, u = f("tanh", z.real), f("tan", z.imag)
    ones = f("select", True, 1.0, t)  # the builder folds this to a constant of t's shape
    return _over(f, Pair(t, u), Pair(ones, f("mul", t, u)))


COMPLEX: Table = {
    **{name: _partwise(name) for name in ("add", "sub", "neg")},
    "abs": lambda f, z: f("hypot", *z),
    "add_any": _partwise("add"),
    "conj": lambda f, z: Pair(z.real, f("neg", z.imag)),
    "div": _over,
    "eq": lambda f, a, b: f("and", f("eq", a.real, b.real), f("eq", a.imag, b.imag)),
    "exp": lambda f, z: _polar(f, f("exp", z.real), z.imag),
    "imag": lambda f, z: z.imag,
    "log": lambda f, z: Pair(f("log", f("hypot", *z)), f("atan2", z.imag, z.real)),
    "mul": _times,
    "ne": lambda f, a, b: f("or", f("ne", a.real, b.real), f("ne", a.imag, b.imag)),
    "one_minus_square": lambda f, z: _one_minus(f, _times(f, z, z)),
    "real": lambda f, z: z.real,
    "sqrt": lambda f, z: _polar(
        f, f("sqrt", f("hypot", *z)), f("mul", f("atan2", z.imag, z.real), 0.5)
    ),
    "square": lambda f, z: _times(f, z, z),
    "tanh": _complex_tanh,
}


def _one_minus(f: Apply, z: Pair) -> Pair:
    return Pair(f("one_minus", z.real), f("neg", z.imag))


TABLES = {"real": REAL, "int": INT, "bool": BOOL, "complex": COMPLEX}


def convert(builder: Builder, x: Lowered, source: Any, target: Any, *, rounds: bool) -> Lowered:
    """Converts between types. Without ``rounds``, a narrower floating type changes nothing."""
    f, start, end = builder.map, kind_of(source), kind_of(target)
    if isinstance(x, Pair):
        if end == "complex":
            return x
        if end == "bool":
            return f("or", f("ne", x.real, 0.0), f("ne", x.imag, 0.0))
        x, start = x.real, "real"
    if x.scalar is not None and end != "complex" and start != "bool" and math.isfinite(x.scalar):
        return builder.constant(np.asarray(x.scalar).astype(target), x.shape)
    if end == "bool":
        return x if start == "bool" else f("ne", x, 0.0) if start == "real" else f("ne_int", x, 0)
    if end == "int":
        if start == "real":
            return f(f"to_{np.dtype(target)}", x)
        return f("and", x, 1) if start == "bool" else wrap(builder, x, target)
    if start != "real":
        x = f("and", x, 1.0) if start == "bool" else f("to_float", x)
    if end == "complex":
        return Pair(x, builder.constant(0.0, x.shape))
    if start == "real" and (source, target) == (np.float32, np.float64):
        return f("round_float32", x) if rounds else x  # it was computed in float64
    narrower = jnp.finfo(target).bits < (64 if builder.wide else 32)
    exact = start == "bool" or (start == "real" and jnp.dtype(source).itemsize < target.itemsize)
    return f(f"round_{target}", x) if rounds and narrower and not exact else x


def wrap(builder: Builder, x: View, dtype: Any) -> View:
    """Lets an int32 that is held in 64 bits overflow as an int32 does."""
    return builder.map("wrap_int32", x) if builder.wide and dtype == np.int32 else x
