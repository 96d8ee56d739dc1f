"""Finds recurrent nodes in an ONNX model, and computes the stored values that they read."""

import copy
import dataclasses
import graphlib
import os
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from jaxrnn.interop._peers import require
from jaxrnn.interop._weights import listing

# The onnx package is optional, so its protocol buffers go untyped.
Model: TypeAlias = Any
Graph: TypeAlias = Any
Node: TypeAlias = Any


def load_model(model_or_path: Any) -> Model:
    """Returns the model, with its local functions inlined."""
    onnx = require("onnx")
    is_path = isinstance(model_or_path, str | os.PathLike)
    if not is_path and not isinstance(model_or_path, onnx.ModelProto):
        raise ValueError(
            f"model_or_path must be an onnx.ModelProto or a path, got "
            f"{type(model_or_path).__name__}."
        )
    what = repr(os.fspath(model_or_path)) if is_path else "model_or_path"
    try:
        model: Model = onnx.load(model_or_path) if is_path else model_or_path
        if model.functions:
            model = require("onnx.inliner").inline_local_functions(model)
    except OSError:
        raise
    except Exception as error:  # protobuf's parsers and onnx's checker share no narrower class
        raise ValueError(f"{what} cannot be read as an ONNX model: {error}") from error
    if not model.HasField("graph"):
        raise ValueError(f"{what} is not an ONNX model: it holds no graph.")
    return model


def attributes(node: Node) -> dict[str, Any]:
    """Returns a node's attributes as Python values."""

    def text(value: Any) -> Any:
        if isinstance(value, list):
            return [text(item) for item in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {a.name: text(require("onnx").helper.get_attribute_value(a)) for a in node.attribute}


def bodies(node: Node) -> list[Graph]:
    """The graphs inside an ``If``, ``Loop`` or ``Scan``."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _reads(node: Node) -> list[str]:
    """The values that a node needs, with those that its bodies take from outside."""
    names = list(node.input)
    for body in bodies(node):
        own = _definitions(body)
        used = [name for inner in body.node for name in _reads(inner)]
        names += [name for name in used + [v.name for v in body.output] if name not in own]
    return list(filter(None, names))


def _measures(node: Node) -> list[str]:
    """The last input, if the node reads only its shape or its type."""
    return node.input[-1:] if getattr(node, "op_type", "") in ("Shape", "Size", "CastLike") else []


def _rename(graph: Graph, names: dict[str, str]) -> None:
    for value in (*graph.input, *graph.initializer, *graph.value_info, *graph.output):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for body in bodies(node):
            _rename(body, names)


@dataclasses.dataclass(frozen=True)
class Fed:
    """A value that arrives when the model runs. A loop's state names where it ``starts``."""

    starts: str | None = None


def _definitions(graph: Graph) -> dict[str, Any]:
    """Maps each of a graph's own values to its tensor, its node, or :class:`Fed`."""
    found: dict[str, Any] = {value.name: Fed() for value in graph.input}
    found |= {tensor.name: tensor for tensor in graph.initializer}
    found |= {sparse.values.name: sparse for sparse in graph.sparse_initializer}
    return found | {name: node for node in graph.node for name in node.output if name}


def _types(graph: Graph) -> dict[str, Any]:
    stated = (*graph.input, *graph.value_info, *graph.output)
    return {v.name: v.type.tensor_type for v in stated if v.type.tensor_type.elem_type}


@dataclasses.dataclass(frozen=True)
class Scope:
    """The values that the nodes of one graph can see."""

    model: Model
    graph: Graph
    values: dict[str, Any]
    types: dict[str, Any]

    def enter(self, node: Node, body: Graph) -> "Scope":
        """Returns the scope of one of ``node``'s bodies."""
        # A body's inputs and initialisers may hide outer names that outer nodes still read.
        if hiding := {v.name for v in (*body.input, *body.initializer)} & self.values.keys():
            body = copy.deepcopy(body)
            _rename(body, {name: f"{name}@{len(self.values)}" for name in hiding})
        own = _definitions(body)
        states: Any = []
        if node.op_type == "Loop":  # after the trip count and the condition
            states = zip(node.input[2:], body.input[2:], body.output[1:], strict=False)
        elif node.op_type == "Scan":  # before the scanned inputs
            count = len(body.input) - attributes(node).get("num_scan_inputs", 0)
            states = zip(node.input[:count], body.input, body.output, strict=False)
        for outer, entering, leaving in states:
            name = leaving.name
            for inner in reversed(body.node):
                if inner.op_type == "Identity" and name in inner.output:
                    name = inner.input[0]
            if name != entering.name:
                own[entering.name] = Fed(outer)
            else:  # handed on unchanged, as some exporters do with weights
                own[name] = require("onnx").helper.make_node("Identity", [outer], [name])
        return Scope(self.model, body, self.values | own, self.types | _types(body))

    def sources(self, name: str, *, through_shapes: bool = True) -> dict[str, Any]:
        """Defines ``name`` and all that it is computed from; what nothing defines is ``Fed``."""
        found, waiting = {}, [name]
        while waiting:
            if (name := waiting.pop()) not in found:
                found[name] = source = self.values.get(name, Fed())
                if hasattr(source, "op_type"):
                    reads = _reads(source)
                    waiting += (
                        reads if through_shapes else reads[: len(reads) - len(_measures(source))]
                    )
        return found

    def fed(self, name: str, *, through_shapes: bool = True) -> list[str]:
        """The run-time inputs that ``name`` depends on."""
        sources = self.sources(name, through_shapes=through_shapes)
        return [key for key, source in sources.items() if isinstance(source, Fed)]

    def declared_shape(self, name: str) -> list[int | None] | None:
        """A value's shape where the graph states it, with ``None`` for each free size."""
        declared = self.types.get(name)
        if declared is None or not declared.HasField("shape"):
            return None
        return [dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim]

    def evaluate(self, name: str, what: str) -> np.ndarray:
        """Computes a stored value with ONNX's reference evaluator.

        Unoptimised exports reshape their weights by the input's width. So the value may depend on
        stated shapes, as long as it comes out the same whatever their free sizes are.
        """
        scopes = [self]
        if self.fed(name) and not self.fed(name, through_shapes=False):
            scopes = [self._with_stand_ins(name, free) for free in (2, 3)]
        if not scopes[0].fed(name):
            try:
                first, *others = (scope._run(name) for scope in scopes)
            except Exception as error:  # the evaluator lets through whatever an operator raises
                raise ValueError(f"{what} cannot be computed from {name!r}: {error}") from error
            if all(np.array_equal(first, other) for other in others):
                return first
        raise ValueError(
            f"{what} is not stored in the model: {name!r} needs {listing(self.fed(name))}, which "
            "must be fed when it runs."
        )

    def _with_stand_ins(self, name: str, free: int) -> "Scope":
        """Puts zeros for the run-time values whose shape or type ``name`` is computed from."""
        zeros = {}
        for measured in {key for node in self.sources(name).values() for key in _measures(node)}:
            shape = self.declared_shape(measured)
            if shape is not None and self.fed(measured, through_shapes=False):
                element = self.types[measured].elem_type
                zero = np.zeros((), require("onnx").helper.tensor_dtype_to_np_dtype(element))
                zeros[measured] = np.broadcast_to(zero, [size or free for size in shape])
        return dataclasses.replace(self, values=self.values | zeros)

    def _run(self, name: str) -> np.ndarray:
        helper, sources = require("onnx").helper, self.sources(name)
        nodes = {key: source for key, source in sources.items() if hasattr(source, "op_type")}
        stored = {key: _to_array(source) for key, source in sources.items() if key not in nodes}
        if name in stored:
            return stored[name]
        order = graphlib.TopologicalSorter({key: _reads(node) for key, node in nodes.items()})
        steps = {
            tuple(nodes[key].output): nodes[key] for key in order.static_order() if key in nodes
        }
        untyped = helper.make_empty_tensor_value_info
        graph = helper.make_graph(steps.values(), "part", map(untyped, stored), [untyped(name)])
        part = helper.make_model(graph, opset_imports=self.model.opset_import)
        return require("onnx.reference").ReferenceEvaluator(part).run(None, stored)[0]


def _to_array(tensor: Any) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    if hasattr(tensor, "indices"):  # a sparse tensor, indexed flat or by coordinates
        values, indices = _to_array(tensor.values), _to_array(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.put(flat, values)
        return dense
    if require("onnx.external_data_helper").uses_external_data(tensor):
        raise ValueError(
            f"{tensor.name!r} is external data that has not been loaded. Pass the model's path."
        )
    return require("onnx").numpy_helper.to_array(tensor)


def _recurrent_nodes(scope: Scope) -> Iterator[tuple[Node, Scope]]:
    for node in scope.graph.node:
        if node.op_type.endswith(("LSTM", "GRU", "RNN")):  # other domains' too, to refuse them
            yield node, scope
        for body in bodies(node):
            yield from _recurrent_nodes(scope.enter(node, body))


def find_node(model: Model, wanted: str | None) -> tuple[str, Node, Scope]:
    """Returns the recurrent node called ``wanted``, or the only one, with its name and scope."""
    top = Scope(model, model.graph, _definitions(model.graph), _types(model.graph))
    found = list(_recurrent_nodes(top))
    if not found:
        raise ValueError(
            "The model has no LSTM, GRU or RNN node. An exporter may have written the layer out as "
            "matrix products, as PyTorch does for its *Cell modules; import the original weights."
        )
    names = [node.name or next(filter(None, node.output), node.op_type) for node, _ in found]
    named = {
        name if names.count(name) == 1 else f"{name}#{names[:index].count(name)}": pair
        for index, (name, pair) in enumerate(zip(names, found, strict=True))
    }
    if wanted is None and len(named) == 1:
        (wanted,) = named
    if not isinstance(wanted, str) or wanted not in named:
        choices = ", ".join(f"{name!r} ({node.op_type})" for name, (node, _) in named.items())
        raise ValueError(
            f"node must name one of the model's recurrent nodes, got {wanted!r}. In graph order "
            f"they are {choices}."
        )
    return wanted, *named[wanted]
