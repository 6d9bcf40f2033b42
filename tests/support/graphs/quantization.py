"""Quantizes the tensors and weights of a random graph."""

from dataclasses import replace

import numpy as np


def draw_quantization_params(graph, x, dtype=None):
    """Return a scale and a zero point for the range of `x`. Some scales clip it."""
    dtype = dtype or graph.choose(np.int8, np.uint8)
    low, high = min(x.array.min(), 0), max(x.array.max(), 0)
    graph.require(high - low > 1e-3)
    scale = np.float32((high - low) / 255 * graph.choose(1.003, 1.1, 0.8))
    return scale, dtype(min(round(-low / scale), 255) + np.iinfo(dtype).min)


def add_dequantize(graph, quantized, params):
    return replace(graph.add("DequantizeLinear", quantized, *params), scale=float(params[0]))


def add_qdq_pair(graph, x, params=None):
    params = params or draw_quantization_params(graph, x)
    return add_dequantize(graph, graph.add("QuantizeLinear", x, *params), params)


def maybe_quantize(graph, x):
    """In a quantized graph, pass most tensors through a QDQ pair."""
    return add_qdq_pair(graph, x) if graph.is_quantized and graph.draw_bool(0.88) else x


def quantize_weights(graph, values, axis, dtype=np.int8):
    """Return (values, scales, zero points): per channel or per tensor, and symmetric if signed."""
    other_axes = tuple(other for other in range(values.ndim) if other != axis)
    abs_max = np.abs(values).max(axis=other_axes if graph.draw_bool(0.6) else None, keepdims=True)
    # ONNX Runtime's x86 kernels saturate on pairs of products of larger int8 values.
    max_magnitude, zero_point = (
        (63, 0) if dtype == np.int8 else (graph.choose(63, 150), graph.draw_integer(90, 160))
    )
    scale, limits = (np.maximum(abs_max, 1e-3) / max_magnitude).astype(np.float32), np.iinfo(dtype)
    quantized = np.clip(np.rint(values / scale) + zero_point, limits.min, limits.max).astype(dtype)
    scale = scale.squeeze()
    return quantized, scale, np.full(scale.shape, zero_point, dtype)


def add_weights_and_bias(graph, x, shape, axis, fan_in):
    """Return the constants of a layer on `x` with `shape[axis]` output channels."""
    values = graph.draw_normal(*shape, std=fan_in**-0.5)
    bias = graph.draw_normal(shape[axis], std=0.3)
    for dead_axis in (0, 1):  # dead output and input channels
        if graph.draw_bool(0.15):
            np.moveaxis(values, dead_axis, 0)[graph.rng.random(shape[dead_axis]) < 0.5] *= (
                graph.choose(0, 1e-25)
            )
    if not graph.is_quantized or graph.draw_bool(0.05):
        return graph.add_constant(values), graph.add_constant(bias)
    quantized, scale, zero_point = quantize_weights(
        graph, values, axis, graph.choose(np.int8, np.int8, np.uint8)
    )
    if graph.draw_bool(0.5) and quantized.dtype == np.int8:
        quantized = np.clip(np.rint(quantized * 2.3), -128, 127).astype(
            np.int8
        )  # covers the full range
        scale = np.asarray(scale / np.float32(2))
    weights = graph.add("DequantizeLinear", quantized, scale, zero_point, axis=axis)
    if not x.scale or graph.draw_bool(0.15):
        return weights, graph.add_constant(bias)
    bias_scale = np.asarray(scale * np.float32(x.scale))
    return weights, graph.add(
        "DequantizeLinear", np.rint(bias / bias_scale).astype(np.int32), bias_scale, axis=0
    )
