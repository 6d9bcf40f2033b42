"""Cutting, type inference and node insertion for the ONNX graphs that the reference runs."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from nbuild.data.schema import TensorSpec
from nbuild.frontend.onnx import structure

_MAX_SHAPE_TENSOR_SIZE = 64  # larger initializers cannot affect shape inference


@dataclass(frozen=True)
class InferredType:
    element_type: int = TensorProto.UNDEFINED
    shape: tuple[int | None, ...] | None = None  # None for an unknown rank or extent


def list_graphs(graph: GraphProto) -> list[GraphProto]:
    """Return `graph` and its subgraphs, each before those nested in it."""
    nodes = structure.walk_nodes(graph.node)
    return [graph, *(subgraph for node in nodes for subgraph in structure.list_subgraphs(node))]


def cut_graph(model: ModelProto, outputs: Sequence[str] = ()) -> None:
    """Keep only the nodes that `outputs` need, in topological order. Default: the model's outputs.

    The removed nodes may be ones that ONNX Runtime cannot load.
    """
    graph = model.graph
    output_names = list(outputs) or [value.name for value in graph.output]
    sources = structure.get_initializer_names(graph) | {value.name for value in graph.input}
    nodes = structure.sort_required_nodes(graph.node, output_names, sources)
    used_names = {
        *output_names,
        *(name for node in nodes for name in structure.list_operand_names(node)),
    }
    declared = {value.name: value for value in graph.output}
    replacement = GraphProto(
        node=nodes,
        input=[value for value in graph.input if value.name in used_names or not outputs],
        output=[declared.get(name) or onnx.ValueInfoProto(name=name) for name in output_names],
    )
    del graph.node[:], graph.input[:], graph.output[:], graph.value_info[:]
    graph.MergeFrom(replacement)


def detach_tensors(model: ModelProto, specs: Sequence[TensorSpec]) -> dict[str, str]:
    """Make tensors inputs of the graph. Return the new names of the values that it computes."""
    graph = model.graph
    names, input_names = {spec.name for spec in specs}, {value.name for value in graph.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in names:
            del graph.initializer[index]
    specs = [spec for spec in specs if spec.name not in input_names]
    new_names = {spec.name: f"nbuild.computed.{spec.name}" for spec in specs}
    for node in graph.node:
        if not new_names.keys().isdisjoint(node.output):
            node.name = structure.get_node_name(node)
            node.output[:] = [new_names.get(name, name) for name in node.output]
    for spec in specs:
        element_type = helper.np_dtype_to_tensor_dtype(spec.dtype)
        axis_names = {axis.index: axis.name for axis in spec.dynamic_axes}
        shape = [axis_names.get(index, extent) for index, extent in enumerate(spec.shape)]
        graph.input.append(helper.make_tensor_value_info(spec.name, element_type, shape))
    return new_names


def expose_intermediates(model: ModelProto) -> None:
    """Make every node's results outputs of the graph."""
    del model.graph.output[:]
    for name in (name for node in model.graph.node for name in node.output if name):
        model.graph.output.add(name=name)


def infer_types(model: ModelProto) -> dict[str, InferredType]:
    """Return the types that ONNX can infer, by tensor name, without copying the weights."""
    source = model.graph
    graph = GraphProto(node=source.node, input=source.input, value_info=source.value_info)
    input_names = {value.name for value in source.input}
    for tensor in source.initializer:
        if math.prod(tensor.dims) <= _MAX_SHAPE_TENSOR_SIZE:
            graph.initializer.append(tensor)
        elif tensor.name not in input_names:
            value = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            graph.input.append(value)
    skeleton = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=graph)
    with suppress(onnx.shape_inference.InferenceError):
        skeleton = onnx.shape_inference.infer_shapes(skeleton)
    return dict(item for scope in list_graphs(skeleton.graph) for item in _read_types(scope))


def _read_types(graph: GraphProto) -> Iterator[tuple[str, InferredType]]:
    for value in (*graph.input, *graph.output, *graph.value_info):
        declared = value.type.tensor_type
        if declared.elem_type:
            extents = (
                axis.dim_value if axis.dim_value > 0 else None for axis in declared.shape.dim
            )
            shape = tuple(extents) if declared.HasField("shape") else None
            yield value.name, InferredType(declared.elem_type, shape)
    for tensor in graph.initializer:
        yield tensor.name, InferredType(tensor.data_type, tuple(tensor.dims))


class NodeRewriter:
    """Replaces each node of a model, subgraphs included, with the nodes that a callback emits."""

    def __init__(self, model: ModelProto, name_prefix: str) -> None:
        self._model = model
        self._names = (f"nbuild.{name_prefix}.{index}" for index in itertools.count())
        self._nodes: list[NodeProto] = []
        self._types = infer_types(model)
        versions = (
            x.version for x in model.opset_import if not structure.normalize_domain(x.domain)
        )
        self.opset = max(versions, default=0)

    def get_type(self, name: str) -> InferredType:
        return self._types.get(name, InferredType())

    def make_name(self) -> str:
        return next(self._names)

    def append_node(self, node: NodeProto) -> None:
        self._nodes.append(node)

    def emit_node(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Append a node with one output, and return that output's name."""
        output = output or self.make_name()
        self.append_node(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def emit_constant(self, value: np.ndarray | np.generic) -> str:
        return self.emit_node("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def rewrite_nodes(self, rewrite: Callable[[NodeProto], bool]) -> bool:
        """`rewrite` returns True if it emitted a replacement. Return whether it ever did."""
        modified = False
        for graph in reversed(list_graphs(self._model.graph)):
            self._nodes, graph_modified = [], False
            for node in graph.node:
                if rewrite(node):
                    graph_modified = True
                else:
                    self.append_node(node)
            if graph_modified:
                replacement = GraphProto(node=self._nodes)
                del graph.node[:]
                graph.MergeFrom(replacement)
                modified = True
        return modified
