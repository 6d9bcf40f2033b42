"""--pixels: replaces an image input with uint8 pixels and a Map that converts them.

It runs before the other passes, which fold that Map into the first layer.
"""

from dataclasses import replace

import numpy as np

from nbuild.ir import expr
from nbuild.ir.dtypes import F32, U8, get_compute_type
from nbuild.ir.graph import Graph
from nbuild.ir.ops import Map, Source, make_copy_op
from nbuild.ir.tensor import Tensor, View, constant
from nbuild.passes.quantization.matching import make_signedness_op


def insert_pixel_conversion(
    graph: Graph,
    input_name: str,
    axes: tuple[int, ...],
    reverses_channels: bool,
    scale_and_bias: tuple[np.ndarray, np.ndarray] | None,
    quantization: tuple[float, int] | None,
) -> Graph:
    """Return a graph whose input `input_name` is uint8, with its axes permuted by `axes`.

    The original input becomes `pixel * scale + bias`, quantized by the scale and zero point in
    `quantization`, if any. Without `scale_and_bias`, it is `pixel`, or `pixel - 128` for int8.
    """
    (original,) = (tensor for tensor in graph.inputs if tensor.name == input_name)
    output = original.view().permute(axes)
    pixel_tensor = Tensor(input_name, output.shape, U8)
    pixels = pixel_tensor.view().flip(-1) if reverses_channels else pixel_tensor.view()
    if scale_and_bias:
        op = _make_normalization_op(pixels, output, scale_and_bias, quantization)
    else:
        op = (make_copy_op if output.dtype == U8 else make_signedness_op)(pixels, output)
    op = replace(op, sources=(Source(input_name, "Pixels"),))
    inputs = tuple(pixel_tensor if tensor is original else tensor for tensor in graph.inputs)
    return replace(graph, inputs=inputs, ops=(op, *graph.ops))


def _make_normalization_op(
    pixels: View,
    output: View,
    scale_and_bias: tuple[np.ndarray, np.ndarray],
    quantization: tuple[float, int] | None,
) -> Map:
    dtype = F32 if quantization else get_compute_type(output.dtype)
    value = expr.cast(expr.arg(0, U8), dtype) * expr.arg(1, dtype) + expr.arg(2, dtype)
    if quantization:
        scale, zero_point = quantization
        value = expr.quantize(value, expr.const(scale, F32), expr.const(zero_point, output.dtype))
    coefficients = (constant(array, dtype).broadcast(output.shape) for array in scale_and_bias)
    return Map(inputs=(pixels, *coefficients), outputs=(output,), expr=value)
