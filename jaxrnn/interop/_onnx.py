"""Imports ONNX's LSTM, GRU and RNN operators."""

import dataclasses
from typing import Any

import jax

from jaxrnn.cells import GRUCell, LSTMCell, SimpleCell
from jaxrnn.cells._activations import Activation
from jaxrnn.cells._blocks import reorder
from jaxrnn.interop import _activations
from jaxrnn.interop._layout import BuiltIn, Imported, cell_params, stack_of, stack_params
from jaxrnn.interop._onnx_graph import Scope, attributes, find_node, load_model
from jaxrnn.interop._onnx_state import check_initial_state, check_lengths
from jaxrnn.interop._weights import Weights, listing

_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
_COMMON = ("activations", "activation_alpha", "activation_beta", "clip", "direction", "hidden_size")
# These two say how inputs and outputs are laid out, which is for the caller of the Stack.
_CALLER = ("layout", "output_sequence")

# A class has fields alpha and perhaps beta, with ONNX's defaults.
_ACTIVATIONS: dict[str, Any] = _activations.STANDARD | {
    "softsign": jax.nn.soft_sign,
    "softplus": jax.nn.softplus,
    "affine": _activations.Affine,
    "leakyrelu": _activations.LeakyRelu,
    "thresholdedrelu": _activations.ThresholdedRelu,
    "scaledtanh": _activations.ScaledTanh,
    "hardsigmoid": _activations.HardSigmoid,
    "elu": _activations.Elu,
}


@dataclasses.dataclass(frozen=True)
class _Operator:
    """How one operator maps to a cell."""

    cell: type
    order: str
    inputs: int
    activations: dict[str, str]  # the cell's fields in ONNX's order, each with its default
    flags: dict[str, str]  # the cell's field for each attribute that only this operator has


_GATED = {"gate_activation": "Sigmoid", "candidate_activation": "Tanh"}
_OPERATORS = {
    "LSTM": _Operator(
        LSTMCell, "iofg", 8, _GATED | {"cell_activation": "Tanh"}, {"input_forget": "coupled"}
    ),
    "GRU": _Operator(GRUCell, "zrn", 6, _GATED, {"linear_before_reset": "reset_after"}),
    "RNN": _Operator(SimpleCell, "h", 6, {"activation": "Tanh"}, {}),
}


def from_onnx(model_or_path: Any, *, node: str | None = None) -> Imported:
    """Imports one LSTM, GRU or RNN node of an ONNX model, with all its attributes.

    The node may be inside an ``If``, ``Loop`` or ``Scan`` body or a local function, and its weights
    may be any expression of stored values. Its input, lengths and initial state become arguments
    of ``net.apply``, with ``time_major=True`` unless the node has ``layout=1``. Needs the extra
    ``jaxrnn[onnx]``.

    Args:
        model_or_path: An ``onnx.ModelProto``, or a file's path. External data is read from
            beside the file.
        node: The node's name, when there are several; the error lists them. A node without a
            name goes by its first output's.

    Returns:
        ``(net, params)``: a :class:`~jaxrnn.Stack` of one layer, and its parameters.
    """
    name, proto, scope = find_node(load_model(model_or_path), node)
    who = f"{proto.op_type} node {name!r}"
    operator = _OPERATORS.get(proto.op_type) if proto.domain in ("", "ai.onnx") else None
    if operator is None:
        why = "is quantised" if "Quant" in proto.op_type else f"is from domain {proto.domain!r}"
        raise ValueError(f"{who} {why}; only ONNX's floating LSTM, GRU and RNN can be imported.")
    attrs = attributes(proto)
    if unknown := sorted(set(attrs) - {*_COMMON, *_CALLER, *operator.flags}):
        raise ValueError(f"{who} has attributes that the operator lacks: {listing(unknown)}.")
    if left := list(filter(None, proto.input[operator.inputs :])):
        raise ValueError(f"{who} has left-over inputs that the operator lacks: {listing(left)}.")
    direction = attrs.get("direction", "forward")
    if direction not in tuple(_DIRECTIONS):
        raise ValueError(
            f"direction of {who} must be one of {listing(_DIRECTIONS)}, got {direction!r}."
        )

    inputs = {role: value for role, value in zip(_INPUTS, proto.input, strict=False) if value}
    weights = _read_weights(scope, inputs, who)
    count, gates = _DIRECTIONS[direction], len(operator.order)
    stored = weights.take("R", count, f"{gates} * hidden_size", "hidden_size").shape[-1]
    features = attrs.get("hidden_size", stored)
    recurrent = weights.take("R", count, gates * features, features)
    kernel = weights.take("W", count, gates * features, "input_size")
    options = {field: bool(attrs.get(flag, 0)) for flag, field in operator.flags.items()}
    options |= {"use_bias": "B" in weights, "clip": attrs.get("clip")}
    if "P" in weights:
        options["peephole"] = True

    cells: list[BuiltIn] = []
    converted = []
    for side, activations in enumerate(_read_activations(operator, attrs, count, who)):
        cells.append(operator.cell(features, **options, **activations))
        biases = []
        if "B" in weights:
            biases = list(weights.take("B", count, 2 * gates * features)[side].reshape(2, -1))
        params = cell_params(
            cells[-1], kernel[side].T, recurrent[side].T, *biases, order=operator.order
        )
        if "P" in weights:
            peephole = weights.take("P", count, 3 * features)[side]
            params["peephole"] = reorder(peephole, "iof", "ifo").reshape(3, features)
        converted.append(params)
    for role in inputs.keys() & {"initial_h", "initial_c"}:
        check_initial_state(scope, inputs[role], f"{role} of {who}")
    if "sequence_lens" in inputs:
        shape = scope.declared_shape(inputs.get("X", "")) or []
        steps = shape[1 if attrs.get("layout") else 0] if len(shape) == 3 else None
        check_lengths(scope, inputs["sequence_lens"], steps, f"sequence_lens of {who}")
    return stack_of(cells, reverse=direction == "reverse"), stack_params([converted])


def _read_weights(scope: Scope, inputs: dict[str, str], who: str) -> Weights:
    values = {}
    for role in filter(inputs.__contains__, "WRBP"):
        what = f"The weight {role!r} of {who}"
        for source in scope.sources(inputs[role], through_shapes=False).values():
            if "quantize" in getattr(source, "op_type", "").lower():
                raise ValueError(
                    f"{what} is quantised: it comes from the {source.op_type} node "
                    f"{source.name or source.output[0]!r}. Import the floating model."
                )
        values[role] = scope.evaluate(inputs[role], what)
    return Weights(values, who)


def _read_activations(
    operator: _Operator, attrs: dict[str, Any], count: int, who: str
) -> list[dict[str, Activation]]:
    """Returns each direction's activations, by the cell's field names."""
    fields = operator.activations
    names = attrs.get("activations") or [*fields.values()] * count
    if operator.cell is SimpleCell and len(names) == 2:  # the schema's default has two, always
        names = names[:count]
    if len(names) != count * len(fields):
        raise ValueError(
            f"activations of {who} must name {count * len(fields)} functions, {len(fields)} per "
            f"direction, got {names}."
        )
    # The values go, in order, to the functions that take one. The rest keep their defaults.
    values = {key: list(attrs.get(f"activation_{key}", ())) for key in ("alpha", "beta")}

    def build(name: str) -> Activation:
        if (function := _ACTIVATIONS.get(name.lower())) is None:
            raise ValueError(
                f"Unsupported activation {name!r} in {who}: expected one of "
                f"{', '.join(_ACTIVATIONS)}."
            )
        if not isinstance(function, type):
            return function
        keys = [field.name for field in dataclasses.fields(function)]
        return function(**{key: values[key].pop(0) for key in keys if values[key]})

    functions = map(build, names)
    return [{field: next(functions) for field in fields} for _ in range(count)]
