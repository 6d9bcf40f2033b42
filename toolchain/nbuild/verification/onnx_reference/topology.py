"""Reads an ONNX file's graph into a `ModelTopology`."""

from pathlib import Path

from onnx import NodeProto, ValueInfoProto, helper

from nbuild.frontend.onnx import structure
from nbuild.frontend.onnx.reader import read_model
from nbuild.verification.reference_runtime import ModelTopology, TopologyNode


def read_topology(path: Path) -> ModelTopology:
    graph = read_model(path).graph
    return ModelTopology(
        input_types={value.name: _get_dtype_name(value) for value in graph.input},
        constant_names=frozenset(structure.get_initializer_names(graph)),
        output_names=[value.name for value in graph.output],
        producers={
            name: _convert_node(node) for node in graph.node for name in node.output if name
        },
    )


def _get_dtype_name(value: ValueInfoProto) -> str | None:
    element_type = value.type.tensor_type.elem_type
    if element_type not in helper.get_all_tensor_dtypes():
        return None
    return helper.tensor_dtype_to_np_dtype(element_type).name


def _convert_node(node: NodeProto) -> TopologyNode:
    is_conversion = node.op_type in ("QuantizeLinear", "DequantizeLinear")
    return TopologyNode(
        name=structure.get_node_name(node),
        operator=node.op_type,
        inputs=list(structure.list_operand_names(node)),
        converted_input=next(iter(node.input), None) if is_conversion else None,
    )
