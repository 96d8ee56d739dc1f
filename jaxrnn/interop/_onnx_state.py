"""Refuses an initial state or lengths stored in an ONNX model, for which a Stack has no place.

Exports with a dynamic batch build the state from the input's shape, so it cannot simply be
evaluated. It is followed back instead, through the operators that only move values about.
"""

import numpy as np

from jaxrnn.interop._onnx_graph import Fed, Node, Scope, attributes, bodies
from jaxrnn.interop._peers import require

_SHAPING = ("Expand", "Flatten", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze")
_CUTTING = ("SequenceAt", "Slice", "Split", "SplitToSequence")
_COPYING = ("Cast", "CastLike", "Identity")
_ZERO_IF_FIRST_IS = ("Div", "Gather", "Neg", "ReduceMean", "ReduceSum", "Relu", "Tanh")


def check_initial_state(scope: Scope, name: str, what: str) -> None:
    """Raises unless the state is zero, or is computed from the model's inputs."""
    try:
        stored = _stored_part(scope, name, what)
    except RecursionError:
        raise ValueError(f"{what} cannot be traced: {name!r} is computed in a cycle.") from None
    if stored:
        raise ValueError(
            f"{what} is a stored initial state that is not zero (from {stored!r}), and a Stack "
            "starts from zero. Make it an input of the graph, and pass it as initial_carry."
        )


def _stored_part(scope: Scope, name: str, what: str) -> str | None:
    """Names a value, perhaps not zero, that reaches ``name`` and owes nothing to the inputs."""
    source = scope.values.get(name, Fed())
    if isinstance(source, Fed):
        return source.starts and _stored_part(scope, source.starts, what)
    if not scope.fed(name):
        return name if np.any(scope.evaluate(name, what)) else None
    if source.op_type == "ConstantOfShape":
        fill = attributes(source).get("value")
        return name if fill and np.any(require("onnx").numpy_helper.to_array(fill)) else None

    if source.op_type == "If":
        index = list(source.output).index(name)
        parts = [(scope.enter(source, body), body.output[index].name) for body in bodies(source)]
    else:
        parts = [(scope, operand) for operand in _moved(source)]
    if not parts:
        if scope.fed(name, through_shapes=False):
            return None  # another layer's result, which the caller passes as initial_carry
        if source.op_type in ("Mul", "MatMul"):
            return name if all(_stored_part(scope, v, what) for v in source.input) else None
        if source.op_type not in (*_ZERO_IF_FIRST_IS, "Add", "Sub"):
            return name
        operands = source.input[: 1 if source.op_type in _ZERO_IF_FIRST_IS else None]
        parts = [(scope, operand) for operand in operands]
    return next(filter(None, (_stored_part(*part, what) for part in parts)), None)


def _moved(node: Node) -> list[str]:
    """The operands whose values a node passes on unchanged."""
    if node.op_type in (*_SHAPING, *_CUTTING, *_COPYING):
        return node.input[:1]
    if node.op_type in ("Concat", "SequenceConstruct"):
        return list(node.input)
    return node.input[1:] if node.op_type == "Where" else []


def check_lengths(scope: Scope, name: str, steps: int | None, what: str) -> None:
    """Raises if stored lengths cut a row short. Fixed-size exports store the full length."""
    if scope.fed(name):
        return
    lengths = scope.evaluate(name, what)
    if np.any(lengths != (steps or lengths.max(initial=0))):
        raise ValueError(
            f"{what} is stored in the model, as {lengths.tolist()}, and a Stack holds no lengths. "
            "Make it an input of the graph, and pass it as seq_lengths."
        )
