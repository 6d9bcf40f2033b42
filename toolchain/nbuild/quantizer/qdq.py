"""Inserts QuantizeLinear and DequantizeLinear around layers, with ONNX Runtime's quantizer."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy

import numpy as np
import onnx
from onnx.helper import make_tensor_value_info
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType, TensorsData
from onnxruntime.quantization.quant_utils import add_dequant_output_suffix, add_infer_metadata

from nbuild.quantizer.calibration import ValueRange
from nbuild.quantizer.layers import LayerGraph, QuantizableLayer
from nbuild.quantizer.prepare import WEIGHTED_OPERATORS, get_attribute
from nbuild.quantizer.weights import correct_bias
from nbuild.verification.onnx_reference.editing import cut_graph


def make_qdq_model(
    source: onnx.ModelProto,
    layer_graph: LayerGraph,
    weighted: Collection[QuantizableLayer],
    ranges: Mapping[str, ValueRange],
) -> onnx.ModelProto:
    """Return a copy of `source` with `weighted`, and the layers between them, in int8."""
    model = deepcopy(source)
    graph, layers = model.graph, layer_graph.select_int8_layers(weighted)
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for layer in weighted:
        correct_bias(layer, initializers, layer_graph.statistics[layer.inputs[0]].means)
    int8_outputs = {name for layer in layers for name in layer.outputs}
    activations = list(
        dict.fromkeys(name for layer in layers for name in layer.inputs + layer.outputs)
    )
    _fold_clamps(graph, layers, ranges)

    # A float layer's output stays unquantized, even if an int8 layer also reads it.
    for index in reversed(range(len(graph.output))):
        if graph.output[index].name in set(activations) - int8_outputs:
            del graph.output[index]
    graph.value_info.extend(
        make_tensor_value_info(x, onnx.TensorProto.FLOAT, None) for x in activations
    )
    add_infer_metadata(model)  # skips shape inference: the types above suffice
    bounds = {name: tuple(map(np.float32, ranges[name])) for name in activations}
    quantizer = QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, bounds),
        nodes_to_quantize=[layer.name for layer in layers],
        nodes_to_exclude=[],
        op_types_to_quantize=WEIGHTED_OPERATORS,
        extra_options={
            "OpTypesToExcludeOutputQuantization": WEIGHTED_OPERATORS,  # a layer may have more nodes
            "QDQOpTypePerChannelSupportToAxis": {"MatMul": -1},
            "TensorQuantOverrides": {
                name: [{"symmetric": True}] for name in _list_per_tensor_weights(graph, layers)
            },
        },
    )
    for name in activations:
        quantizer.quantize_activation_tensor(name)
    quantizer.quantize_model()

    # Float layers read the unquantized values of float tensors.
    float_names = {
        add_dequant_output_suffix(name): name for name in activations if name not in int8_outputs
    }
    int8_node_names = {node.name for layer in layers for node in layer.nodes}
    for node in (node for node in graph.node if node.name not in int8_node_names):
        node.input[:] = [float_names.get(name, name) for name in node.input]
    del graph.output[:], graph.value_info[:], model.metadata_props[:]
    graph.output.extend(source.graph.output)
    model.metadata_props.extend(source.metadata_props)
    cut_graph(model)  # also sorts the nodes topologically
    return model


def _fold_clamps(
    graph: onnx.GraphProto, layers: Sequence[QuantizableLayer], ranges: Mapping[str, ValueRange]
) -> None:
    """Remove each Relu and Clip that the saturation of the following QuantizeLinear implies."""
    nodes = {node.name: node for node in graph.node}
    for layer in layers:
        if layer.clamp and layer.outputs:
            (clamp_min, clamp_max), (low, high) = layer.clamp, ranges[layer.outputs[0]]
            if clamp_min <= low and high <= clamp_max:
                *_, producer, clamp = (nodes[node.name] for node in layer.nodes)
                producer.output[0] = clamp.output[0]
                graph.node.remove(clamp)


def _list_per_tensor_weights(
    graph: onnx.GraphProto, layers: Sequence[QuantizableLayer]
) -> list[str]:
    """Return the weights that take a per-tensor scale, since they have no output channel axis."""
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    names = []
    for node in (layer.first_node for layer in layers):
        if node.op_type == "MatMul":
            names += [node.input[0], *([node.input[1]] if ranks.get(node.input[1]) != 2 else [])]
        elif node.op_type == "ConvTranspose" and get_attribute(node, "group", 1) > 1:
            names.append(node.input[1])
    return [name for name in names if name in ranks]
