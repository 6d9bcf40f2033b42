"""Canonicalizes a float model for quantization, without changing what it computes."""

import re
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import onnxruntime
from onnx import numpy_helper

from nbuild.data.arrays import NamedArrays
from nbuild.frontend.onnx import structure
from nbuild.frontend.onnx.inputs import make_constant_input
from nbuild.frontend.onnx.scope import get_opsets
from nbuild.verification.onnx_reference.editing import cut_graph
from nbuild.verification.onnx_reference.session import OnnxSession, make_session_options

WEIGHTED_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")

Initializers = Mapping[str, onnx.TensorProto]

_PER_CHANNEL_OPSET, _PER_CHANNEL_IR_VERSION = 13, 7
_DERIVED_NAME = re.compile(r"(.+?)(_quantized)?_(scale|zero_point|quantized)", re.DOTALL)


def prepare_model(
    model: onnx.ModelProto, constants: NamedArrays, outputs: Sequence[str]
) -> onnx.ModelProto:
    """Return the canonical model. `model` itself may be modified."""
    cut_graph(model, outputs)
    _assign_node_names(model.graph)
    _bind_constants(model.graph, constants)
    model.ir_version = max(model.ir_version, _PER_CHANNEL_IR_VERSION)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    if get_opsets(model).get("", _PER_CHANNEL_OPSET) < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    model = _fold_constants(model)
    _unshare_weights(model.graph)
    _resolve_name_conflicts(model.graph)
    cut_graph(model)
    _assign_node_names(model.graph)
    return model


def get_attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    values = (onnx.helper.get_attribute_value(x) for x in node.attribute if x.name == name)
    return next(values, default)


def set_values(tensor: onnx.TensorProto, values: np.ndarray) -> None:
    """Replace the values of a float32 initializer, keeping its name and shape."""
    tensor.CopyFrom(
        numpy_helper.from_array(values.astype(np.float32).reshape(tensor.dims), tensor.name)
    )


def _bind_constants(graph: onnx.GraphProto, constants: NamedArrays) -> None:
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in constants:
            del graph.initializer[index]
    for value in (value for value in graph.input if value.name in constants):
        values = make_constant_input(value, constants[value.name]).array
        graph.initializer.append(numpy_helper.from_array(values, value.name))
    initializers = structure.get_initializer_names(graph)
    inputs = [value for value in graph.input if value.name not in initializers]
    del graph.input[:]
    graph.input.extend(inputs)


def _fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime's basic level folds constants and batch norms, and writes standard operators."""
    options = make_session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory, "folded.onnx"))
        OnnxSession(model, options)
        folded = onnx.load(options.optimized_model_filepath)
    domains = {"", *(node.domain for node in structure.walk_nodes(folded.graph.node))}
    opsets = [opset for opset in folded.opset_import if opset.domain in domains]
    del folded.opset_import[:]
    folded.opset_import.extend(opsets)
    return folded


def _assign_node_names(graph: onnx.GraphProto) -> None:
    used_names: set[str] = set()
    for node in graph.node:
        node.name = _make_unique_name(structure.get_node_name(node), used_names)


def _unshare_weights(graph: onnx.GraphProto) -> None:
    """Copy shared weights: their layers may need different scales or precisions."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    use_counts = Counter(
        name for node in graph.node for name in (*node.input, *_list_captured_names(node))
    )
    use_counts.update(value.name for value in graph.output)
    used_names = {
        *initializers,
        *use_counts,
        *(name for node in graph.node for name in node.output),
    }
    for node in (node for node in graph.node if node.op_type in WEIGHTED_OPERATORS):
        while not node.input[-1]:
            del node.input[-1]
        for index, name in enumerate(node.input):
            if use_counts[name] > 1 and name in initializers:
                use_counts[name] -= 1
                node.input[index] = _make_unique_name(name, used_names)
                copy = initializers[node.input[index]] = graph.initializer.add()
                copy.CopyFrom(initializers[name])
                copy.name = node.input[index]
        if (
            node.op_type == "Gemm"
            and len(node.input) == 3
            and initializers.keys() >= {*node.input[1:]}
        ):
            _normalize_gemm(node, initializers[node.input[1]], initializers[node.input[2]])


def _resolve_name_conflicts(graph: onnx.GraphProto) -> None:
    """Rename `x` if the model already has a name that QDQ derives from it, such as `x_scale`."""
    nodes = list(structure.walk_nodes(graph.node))
    inputs, outputs = ({value.name for value in values} for values in (graph.input, graph.output))
    used_names = (
        inputs | structure.get_initializer_names(graph) | {x for node in nodes for x in node.output}
    )
    stems = {match[1] for name in used_names if (match := _DERIVED_NAME.fullmatch(name))}
    new_names = {
        stem: _make_unique_name(f"{stem}_value", used_names) for stem in sorted(stems & used_names)
    }
    for node in nodes:
        for names in (node.input, node.output):
            names[:] = [new_names.get(name, name) for name in names]
    subgraphs = [subgraph for node in nodes for subgraph in structure.list_subgraphs(node)]
    collections = [
        graph.initializer,
        *(
            x
            for subgraph in subgraphs
            for x in (subgraph.initializer, subgraph.input, subgraph.output)
        ),
    ]
    for entry in (entry for collection in collections for entry in collection):
        entry.name = new_names.get(entry.name, entry.name)
    for old, new in new_names.items():
        if old in inputs | outputs:
            source, result = (old, new) if old in inputs else (new, old)
            graph.node.append(onnx.helper.make_node("Identity", [source], [result]))


def _list_captured_names(node: onnx.NodeProto) -> set[str]:
    return set(structure.list_operand_names(node)) - set(node.input)


def _normalize_gemm(
    gemm: onnx.NodeProto, weights: onnx.TensorProto, bias: onnx.TensorProto
) -> None:
    """Fold `alpha` and `beta` into the constants, since ONNX Runtime's quantizer drops `beta`."""
    values = numpy_helper.to_array(bias)
    if values.dtype != np.float32 or (values.ndim == 2 and len(values) > 1):
        return
    bias.dims[:] = [weights.dims[0 if get_attribute(gemm, "transB", 0) else 1]]
    set_values(bias, np.resize(values, bias.dims[0]) * get_attribute(gemm, "beta", 1))
    set_values(weights, numpy_helper.to_array(weights) * get_attribute(gemm, "alpha", 1))
    for factor in (x for x in gemm.attribute if x.name in ("alpha", "beta")):
        factor.f = 1


def _make_unique_name(name: str, used_names: set[str]) -> str:
    candidate, suffix = name, 1
    while candidate in used_names:
        candidate = f"{name}_{(suffix := suffix + 1)}"
    used_names.add(candidate)
    return candidate
