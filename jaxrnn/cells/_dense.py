"""What the built-in gated cells share: matrix products around an elementwise update."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrnn.cells import _fields, _initializers
from jaxrnn.cells._carry import fit_carry, plain_structure, show_shapes
from jaxrnn.cells._initializers import Initializer
from jaxrnn.cells._precision import carry_dtype, cast_floats, matmul, product_dtype
from jaxrnn.cells._stored import Layout, Params, StoredCell, add_bias, input_product

Product = Callable[[str, Array], Array]


def check_order(model: Any, carry: Any, x: Any) -> None:
    """Raises if a cell's or a stack's ``step`` was given its input first and its carry second."""
    if not isinstance(x, tuple) or carry is None:
        return
    expected = plain_structure(jax.eval_shape(lambda: model.initial_carry(())))
    if plain_structure(x) == expected != plain_structure(carry):
        raise ValueError(
            f"step takes the carry before x, but they seem to be swapped: got carry "
            f"{show_shapes(carry)} and x {show_shapes(x)}."
        )


class Projected(NamedTuple):
    """An input after its product and bias."""

    gates: Float[Array, "*batch gates"]
    like: Float[Array, "*batch 0"]  # holds no values, only the type for the remaining products


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseCell(StoredCell):
    """A cell over vectors, with the stored arrays ``input_kernel`` and ``recurrent_kernel``.

    A subclass gives :meth:`layout` and :meth:`update`. It multiplies only through the
    ``product`` that it is handed, which follows the rules for half precision.
    """

    use_bias: bool = True
    clip: float | None = None
    recurrent_kernel_init: Initializer = _initializers.BlockOrthogonal(1)  # noqa: RUF009
    bias_init: Initializer = _initializers.zeros

    def __post_init__(self) -> None:
        super().__post_init__()
        _fields.check_clip(self.clip)

    @property
    def out_features(self) -> int:
        """The width of the output, which is also what the recurrent kernel reads."""
        return self.features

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

    def step(self, params: Params, carry: Any, x: Float[Array, "*batch in"]) -> tuple[Any, Array]:
        """Returns ``(carry, y)`` after one step."""
        check_order(self, carry, x)
        x = jax.tree.map(jnp.asarray, x) if self._feature_axes(x) == (1, 0) else jnp.asarray(x)
        self.check_input(params, x)
        values = self._values(x)
        carry = fit_carry("carry", carry, self, values.shape[:-1], carry_dtype(params, values))
        return self.step_projected(params, carry, self.project_input(params, x))

    def project_input(self, params: Params, x: Float[Array, "*batch in"]) -> Projected:
        dtype = product_dtype(params, x)
        gates = add_bias(params, input_product(params, x))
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
