"""What both exporters need: a Stack's checked options, and its weights cell by cell."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrnn.cells._activations import standard_name
from jaxrnn.cells._dense import Params
from jaxrnn.interop._layout import GATES, BuiltIn
from jaxrnn.interop._weights import Weights, flatten
from jaxrnn.recurrence import Stack


def check_arguments(net: Any, params: Any) -> None:
    """Raises unless these are a Stack and a dict."""
    if not isinstance(net, Stack):
        raise ValueError(f"net must be a jaxrnn.Stack, got {type(net).__name__}.")
    if not isinstance(params, Mapping):
        raise ValueError(f"params must be the Stack's dict, got {type(params).__name__}.")


def require_defaults(name: str, value: Any, kept: Collection[str], target: str) -> None:
    """Raises unless every field outside ``kept`` has its default, the only form ``target`` has."""
    for field in dataclasses.fields(value):
        if field.name in kept or field.name.endswith("_init"):
            continue
        default: Any = field.default
        got = getattr(value, field.name)
        if field.name.endswith("activation"):
            got, default = standard_name(got) or got, standard_name(default)
        if got != default:
            raise ValueError(
                f"{name}.{field.name} must be {default!r}, since {target} have no such option, "
                f"got {got!r}."
            )


def named_cells(net: Stack) -> list[list[tuple[str, BuiltIn]]]:
    """Returns the cell of each layer and direction, with the expression that names it."""

    def named(layer: int, side: str, cell: Any) -> tuple[str, BuiltIn]:
        field = "backward_cell" if side == "backward" and net.backward_cell is not None else "cell"
        name = f"net.{field}" + (f"[{layer}]" if isinstance(getattr(net, field), tuple) else "")
        if type(cell) not in GATES:
            raise ValueError(
                f"{name} must be an LSTMCell, GRUCell or SimpleCell, got {type(cell).__name__}."
            )
        return name, cell

    return [[named(at, *one) for one in layer.items()] for at, layer in enumerate(net._layers)]


def layer_params(net: Stack, params: Mapping[str, Any]) -> list[list[Params]]:
    """Returns the parameters of each layer and direction, with none misshapen or left over."""
    weights, cells = Weights(flatten(params), "params"), named_cells(net)
    first = cells[0][0][1]
    columns = len(GATES[type(first)]) * first.features
    layers, width = [], len(weights.take("layer_0.forward.input_kernel", "in_features", columns))
    for index, directions in enumerate(cells):
        layers.append([])
        for side, (_, cell) in zip(("forward", "backward"), directions, strict=False):
            shapes = {key: shape for key, (shape, _) in cell.layout(width).items()}
            path = f"layer_{index}.{side}."
            layers[-1].append({key: weights.take(path + key, *shapes[key]) for key in shapes})
        width = sum(cell.out_features for _, cell in directions)
    weights.finish()
    return layers


def two_biases(params: Params) -> tuple[Array, Array]:
    """Returns an input bias and a recurrent one. The second is zero but for a GRU's candidate."""
    bias = params["bias"]
    tail = params.get("candidate_bias", bias[:0])
    return bias, jnp.pad(tail, (len(bias) - len(tail), 0))


def common_dtype(tree: Any, *at_least: Any) -> jnp.dtype:
    """The floating type that holds every leaf exactly, also under strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*jax.tree.leaves(tree), *at_least)
