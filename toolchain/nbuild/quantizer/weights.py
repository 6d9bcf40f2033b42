"""Cross-layer equalization and bias correction, which lower the error of int8 layers."""

import numpy as np
import onnx
from onnx import numpy_helper

from nbuild.quantizer.layers import LayerGraph, QuantizableLayer
from nbuild.quantizer.prepare import Initializers, get_attribute, set_values

# A channel's factor is its fraction of the range, to the power of minus this exponent. Per-channel
# scales absorb the factor in a depthwise consumer; in any other, it costs weight precision.
_DEPTHWISE_EXPONENT, _DEFAULT_EXPONENT = 0.8, 0.25
_MAX_FACTOR = 16


def equalize_channels(graph: LayerGraph) -> None:
    """Scale up the channels between convolutions that span little of their tensor's range.

    The consumers' weights are divided by the same factors, so the float model is unchanged.
    """
    initializers = graph.initializers
    convolutions = {
        layer.name: layer for layer in graph.weighted if layer.first_node.op_type == "Conv"
    }
    for layer in convolutions.values():
        is_conv_relu = len(layer.nodes) == 2 and layer.clamp == (0, np.inf)
        if not layer.outputs or not (len(layer.nodes) == 1 or is_conv_relu):
            continue
        (output,) = layer.outputs
        consumers = [node for node in graph.consumers[output] if node and node.name in convolutions]
        if len(consumers) != len(graph.consumers[output]):
            continue
        statistics = graph.statistics[output]
        low, high = statistics.range
        range_fractions = np.maximum(
            statistics.minimums / (low or -1), statistics.maximums / (high or 1)
        )
        is_depthwise = all(initializers[node.input[1]].dims[1] == 1 for node in consumers)
        exponent = _DEPTHWISE_EXPONENT if is_depthwise else _DEFAULT_EXPONENT
        factors = np.minimum(np.maximum(range_fractions, 1e-9) ** -exponent, _MAX_FACTOR)
        for name in layer.first_node.input[1:]:
            values = numpy_helper.to_array(initializers[name])
            set_values(initializers[name], (values.T * factors).T)
        for node in consumers:
            weights = _get_grouped_weights(node, initializers)
            set_values(
                initializers[node.input[1]], weights / factors.reshape(len(weights), 1, -1, 1)
            )


def correct_bias(
    layer: QuantizableLayer, initializers: Initializers, input_means: np.ndarray
) -> None:
    """Subtract from the bias the mean output error that rounding the weights causes."""
    node = layer.first_node
    is_plain_gemm = node.op_type == "Gemm" and not get_attribute(node, "transA", 0)
    if len(node.input) < 3 or not (node.op_type == "Conv" or is_plain_gemm):
        return
    weights = _get_grouped_weights(node, initializers)
    scales = np.maximum(np.abs(weights).max((2, 3), keepdims=True) / 127, 1e-30)
    errors = np.rint(weights / scales) * scales - weights
    shifts = (errors.sum(3) * input_means.reshape(len(weights), 1, -1)).sum(2).ravel()
    bias = initializers[node.input[2]]
    set_values(bias, numpy_helper.to_array(bias) - shifts)


def _get_grouped_weights(node: onnx.NodeProto, initializers: Initializers) -> np.ndarray:
    """Return the weights as [group, output channel, input channel, kernel position]."""
    weights = numpy_helper.to_array(initializers[node.input[1]])
    if node.op_type == "Gemm" and not get_attribute(node, "transB", 0):
        weights = weights.T
    groups = get_attribute(node, "group", 1)
    return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
