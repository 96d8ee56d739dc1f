"""What the built-in gated cells share: matrix products around an elementwise update."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrnn.cells import _fields, _initializers
from jaxrnn.cells._base import Cell
from jaxrnn.cells._carry import fit_carry
from jaxrnn.cells._initializers import Initializer, Shape
from jaxrnn.cells._precision import carry_dtype, cast_floats, matmul, product_dtype

Params = dict[str, Any]
Layout = dict[str, tuple[Shape, Initializer]]
Product = Callable[[str, Array], Array]


class Projected(NamedTuple):
    """An input after its product and bias."""

    gates: Float[Array, "*batch gates"]
    like: Float[Array, "*batch 0"]  # holds no values, only the type for the remaining products


def per_unit(vector: Float[Array, " n"], like: Float[Array, "*batch n"]) -> Array:
    """Gives a vector of parameters the rank of ``like``."""
    return jnp.expand_dims(vector, tuple(range(like.ndim - 1)))


@dataclasses.dataclass(frozen=True)
class DenseCell(Cell):
    """A cell over vectors, with the stored arrays ``input_kernel`` and ``recurrent_kernel``.

    A subclass gives :meth:`layout` and :meth:`update`. It multiplies only through the
    ``product`` that it is handed, so a schedule can move the weights' gradients out of its loop.
    """

    features: int
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    clip: float | None = None
    kernel_init: Initializer = _initializers.lecun_normal
    recurrent_kernel_init: Initializer = _initializers.BlockOrthogonal(1)  # noqa: RUF009
    bias_init: Initializer = _initializers.zeros

    def __post_init__(self) -> None:
        _fields.check_positive("features", self.features)
        _fields.check_clip(self.clip)
        for field in dataclasses.fields(self):
            if field.name.endswith(("activation", "_init")):
                _fields.check_function(field.name, getattr(self, field.name))

    @property
    def out_features(self) -> int:
        """The width of the output, which is also what the recurrent kernel reads."""
        return self.features

    @abc.abstractmethod
    def layout(self, in_features: int) -> Layout:
        """The shape and initialiser of every stored array."""

    @abc.abstractmethod
    def update(
        self, params: Params, carry: Any, gates: Array, product: Product
    ) -> tuple[Any, Array]:
        """The step from the projected input on. ``product(name, v)`` is ``v @ matrices[name]``."""

    def matrices(self, params: Params) -> dict[str, Array]:
        """The matrices that :meth:`update` multiplies by, once each."""
        return {"recurrent": params["recurrent_kernel"]}

    def gate_layout(self, in_features: int, blocks: int) -> Layout:
        """The arrays that every such cell has."""
        width = blocks * self.features
        layout: Layout = {
            "input_kernel": ((in_features, width), self.kernel_init),
            "recurrent_kernel": ((self.out_features, width), self.recurrent_kernel_init),
        }
        return layout | ({"bias": ((width,), self.bias_init)} if self.use_bias else {})

    def init(self, key: PRNGKeyArray, in_features: Any, *, dtype: Any = jnp.float32) -> Params:
        """Returns new parameters of type ``dtype``, for inputs of width ``in_features``."""
        layout = self.layout(_fields.input_width(in_features))
        # Folding in the position keeps an array's values the same whatever options follow it.
        return {
            name: initializer(jax.random.fold_in(key, position), shape, dtype)
            for position, (name, (shape, initializer)) in enumerate(layout.items())
        }

    def initial_carry(self, batch_shape: Shape, *, dtype: Any = jnp.float32) -> Any:
        """Returns zeros."""
        return jnp.zeros((*_fields.batch_tuple(batch_shape), self.features), dtype)

    def step(self, params: Params, carry: Any, x: Float[Array, "*batch in"]) -> tuple[Any, Array]:
        """Returns ``(carry, y)`` after one step."""
        x = jnp.asarray(x)
        self.check_input(params, x)
        carry = fit_carry("carry", carry, self, x.shape[:-1], carry_dtype(params, x))
        return self.step_projected(params, carry, self.project_input(params, x))

    def project_input(self, params: Params, x: Float[Array, "*batch in"]) -> Projected:
        dtype = product_dtype(params, x)
        gates = matmul(x, params["input_kernel"], dtype).astype(carry_dtype(params, x))
        if "bias" in params:
            gates += per_unit(params["bias"], gates).astype(gates.dtype)
        return Projected(gates, jnp.zeros_like(gates[..., :0], dtype))

    def step_projected(
        self,
        params: Params,
        carry: Any,
        projected: Projected,
        product: Product | None = None,
        **extras: Any,
    ) -> tuple[Any, Array]:
        gates, dtype = projected.gates, projected.like.dtype
        params = cast_floats(params, gates.dtype)
        product = product or (lambda name, v: matmul(v, self.matrices(params)[name], dtype))
        carry, y = self.update(params, carry, gates, product)
        return carry, y.astype(dtype)

    def check_input(self, params: Any, x: Any, name: str = "params", x_name: str = "x") -> None:
        """Raises unless ``params`` are this cell's, and made for inputs as wide as ``x``."""
        if not hasattr(x, "shape") or not x.shape or jnp.issubdtype(x.dtype, jnp.complexfloating):
            raise ValueError(
                f"{x_name} must be one real array with a last axis of features for "
                f"{type(self).__name__}, got {jax.tree.map(jax.typeof, x)}."
            )
        layout = self.layout(x.shape[-1])
        if not isinstance(params, Mapping) or set(params) != set(layout):
            got = f"keys {sorted(params)}" if isinstance(params, Mapping) else type(params).__name__
            hint = " That is a Stack's tree: call Stack.apply." if "layer_0" in got else ""
            raise ValueError(
                f"{name} must be a dict with keys {sorted(layout)} for this "
                f"{type(self).__name__}, got {got}.{hint}"
            )
        for key, (shape, _) in layout.items():
            value = params[key]
            if not hasattr(value, "shape") or not jnp.issubdtype(value.dtype, jnp.floating):
                got = getattr(value, "dtype", type(value).__name__)
                raise ValueError(f"{name}[{key!r}] must be a floating array, got {got}.")
            if value.shape == shape:
                continue
            if key == "input_kernel" and value.shape[1:] == shape[1:]:
                raise ValueError(
                    f"{x_name} has {shape[0]} features (shape {x.shape}), but {name}[{key!r}] of "
                    f"shape {value.shape} expects {value.shape[0]}. Features go last."
                )
            raise ValueError(
                f"{name}[{key!r}] must have shape {shape} for {type(self).__name__}"
                f"({self.features}) on {x.shape[-1]} features, got {value.shape}."
            )
