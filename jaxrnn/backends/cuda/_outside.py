"""Computes nodes as ordinary JAX, for all rows and steps at once.

Every array here has the axes ``(members, outer rows, time, inner rows, values)``, where a leading
axis along which nothing varies has length 1. As in the kernel, integers and booleans are held as
the bits of floats.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrnn.compiler._graph import topological
from jaxrnn.compiler._nodes import Node, View, inverse, sources
from jaxrnn.compiler._program import Sum

LEADING = 4  # the axes before the values


def to_values(array: Array, real: Any) -> Array:
    """A buffer's contents as values of the type ``real``. Unsigned integers are saved values."""
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(real)
    whole = array.astype(f"i{np.dtype(real).itemsize}")
    return lax.bitcast_convert_type(-whole if array.dtype == bool else whole, real)


def from_values(values: Array, dtype: Any) -> Array:
    """Undoes :func:`to_values`."""
    return (values if jnp.issubdtype(dtype, jnp.floating) else _bits(values)).astype(dtype)


def _bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, f"i{values.dtype.itemsize}")


def _comparison(compare: Callable[..., Array]) -> Callable[..., Array]:
    return lambda a, b: to_values(compare(a, b), a.dtype)


_IN_NUMPY = "abs add cos exp expm1 log log1p sign sin sqrt tanh"
_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name) for name in _IN_NUMPY.split()},
    "and": lambda a, b: to_values(_bits(a) & _bits(b), a.dtype),
    "copy": lambda a: a,
    "div": jnp.divide,
    "eq": _comparison(jnp.equal),
    "erf": lax.erf,
    "erfc": lax.erfc,
    "le": _comparison(jnp.less_equal),
    "lt": _comparison(jnp.less),
    "max": jnp.maximum,
    "min": jnp.minimum,
    "mul": jnp.multiply,
    "ne": _comparison(jnp.not_equal),
    "neg": jnp.negative,
    "one_minus": lambda a: 1 - a,
    "one_minus_square": lambda a: 1 - a * a,
    "round_bfloat16": lambda a: a.astype(jnp.bfloat16).astype(a.dtype),
    "round_float16": lambda a: a.astype(jnp.float16).astype(a.dtype),
    "round_float32": lambda a: a.astype(jnp.float32).astype(a.dtype),
    "rsqrt": lax.rsqrt,
    "select": lambda flag, a, b: jnp.where(_bits(flag) < 0, a, b),
    "sigmoid": lax.logistic,
    "sigmoid_slope": lambda a: a - a * a,
    "sub": jnp.subtract,
}
_SUMMED_AXIS = {"sum_inner": -1, "dot_inner": -1, "sum_outer": -2, "dot_outer": -2}

# What may lie between a product and the loop's inputs or outputs. With anything else there, the
# product stays in the kernel.
OPERATIONS = frozenset({*_ELEMENTWISE, *_SUMMED_AXIS, "concat", "constant", "input", "product"})


class Outside:
    """Evaluates the nodes of one program.

    Attributes:
        arrays: The nodes computed so far. What the kernel computes has to be added.
    """

    def __init__(self, read: Callable[[Any], Array], real: Any, precision: lax.Precision) -> None:
        self._read, self._real, self._precision = read, real, precision
        self.arrays: dict[Node, Array] = {}

    def node(self, wanted: Node) -> Array:
        for node in topological([wanted], lambda n: () if n in self.arrays else sources(n)):
            if node not in self.arrays:
                array = self._compute(node)
                self.arrays[node] = array.reshape(*array.shape[:LEADING], node.size)
        return self.arrays[wanted]

    def view(self, view: View) -> Array:
        """The view's values, with its axes after the leading ones."""
        return _strided(self.node(view.node), view)

    def matrix(self, view: View) -> Array:
        """A product's matrix, as ``(members, heads, terms, columns)``."""
        return self.view(view).reshape(-1, *view.shape)

    def total(self, total: Sum, only_real: Callable[[Array], Array]) -> Array:
        """A sum as ``(members, values)``. ``only_real`` zeroes the skipped steps of a factor."""
        right = only_real(self.view(total.right))
        if total.left is None:
            return right.sum((1, 2, 3, 4))
        left = only_real(self.view(total.left))
        product = self._multiply("motick,moticj->mkj", left, right, total.dtype)
        return product.reshape(len(product), -1)

    def _multiply(self, axes: str, left: Array, right: Array, dtype: str) -> Array:
        factors = (v.astype(dtype or self._real) for v in (left, right))
        precision = lax.Precision.DEFAULT if dtype else self._precision
        return jnp.einsum(axes, *factors, precision=precision, preferred_element_type=self._real)

    def _compute(self, node: Node) -> Array:
        if node.op == "input":
            return to_values(self._read(node.param), self._real)
        if node.op == "constant":
            return to_values(jnp.asarray(node.param.reshape(*[1] * LEADING, -1)), self._real)
        if node.op == "product":
            left, matrix = self.view(node.operands[0]), self.matrix(node.operands[1])
            if len(matrix) == 1:
                product = self._multiply("motihck,hkj->motichj", left, matrix[0], node.param)
            else:
                left = jnp.broadcast_to(left, (len(matrix), *left.shape[1:]))
                product = self._multiply("motihck,mhkj->motichj", left, matrix, node.param)
            return pad_last(product, 0, node.shape[-1])
        operands = [*map(self.view, node.operands)]
        if node.op == "concat":
            leading = np.broadcast_shapes(*(v.shape[:LEADING] for v in operands))
            parts = [jnp.broadcast_to(v, (*leading, *v.shape[LEADING:])) for v in operands]
            return jnp.concatenate(parts, LEADING + node.param)
        if node.op in _SUMMED_AXIS:
            return functools.reduce(jnp.multiply, operands).sum(_SUMMED_AXIS[node.op])
        return _ELEMENTWISE[node.op](*operands)


def pad_last(array: Array, before: int, length: int) -> Array:
    """Gives the last axis that ``length``, by adding zeros or by dropping what is past it."""
    after = length - before - array.shape[-1]
    if not before and after <= 0:
        return lax.slice_in_dim(array, 0, length, axis=-1)
    config = [(0, 0, 0)] * (array.ndim - 1) + [(before, after, 0)]
    return lax.pad(array, np.zeros((), array.dtype), config)


def _strided(array: Array, view: View) -> Array:
    """Reads a view with slices and reshapes, which XLA fuses, or else with a gather."""
    leading, (low, high) = array.shape[:LEADING], view.span
    axes = [axis for axis, stride in enumerate(view.strides) if stride]
    order = sorted(axes, key=lambda axis: -abs(view.strides[axis]))
    lengths, steps = [view.shape[a] for a in order], [abs(view.strides[a]) for a in order]
    if any(_reach(lengths[i + 1 :], steps[i + 1 :]) >= step for i, step in enumerate(steps)):
        return array[..., view.offset + np.tensordot(view.strides, np.indices(view.shape), 1)]
    array = array[..., low:high]
    for length, step in zip(lengths, steps, strict=True):
        array = pad_last(array, 0, length * step).reshape(*array.shape[:-1], length, step)
    array = array.reshape(*leading, *lengths) if array.shape[-1] == 1 else array[..., 0]
    array = array.transpose(*range(LEADING), *(LEADING + at for at in inverse(order)))
    present = [n if stride else 1 for n, stride in zip(view.shape, view.strides, strict=True)]
    flipped = [LEADING + axis for axis in axes if view.strides[axis] < 0]
    array = jax.lax.rev(array.reshape(*leading, *present), flipped)
    return jnp.broadcast_to(array, (*leading, *view.shape))


def _reach(lengths: Sequence[int], steps: Sequence[int]) -> int:
    return sum(map(math.prod, zip((n - 1 for n in lengths), steps, strict=True)))
