"""The quantization and quantized operators of the default domain."""

from nbuild.frontend.common import quantization
from nbuild.frontend.common.matmul import matmul
from nbuild.frontend.common.quantization import (
    dequantize,
    dequantize_bias,
    quantize,
    subtract_zero_point,
)
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.operators.convolution import conv
from nbuild.frontend.onnx.registry import register
from nbuild.frontend.onnx.tensors import decode_element_type, widen_storage_type
from nbuild.ir.dtypes import F32, U8, DType
from nbuild.ir.tensor import View, constant


def _expand_blocks(node: OnnxNode, parameter: View, x: View) -> View:
    if not (block_size := node.get("block_size")) or parameter.size == 1:
        return parameter
    return quantization.expand_blocks(node.builder, parameter, x, node.get_axis(x.rank), block_size)


def _decode_optional_type(node: OnnxNode, name: str, default: DType) -> DType:
    return decode_element_type(node[name]) if node.get(name) else default


@register("QuantizeLinear", "com.microsoft.QuantizeLinear", restriction="to 8 and 16-bit integers")
def quantize_linear(node: OnnxNode, x: View, scale: View, zero_point: View | None = None) -> View:
    precision = _decode_optional_type(node, "precision", F32)
    if precision not in (F32, scale.dtype):
        raise ValueError(f"precision must be float32 or the type of the scale; got {precision}")
    zero_point = zero_point or constant(0, _decode_optional_type(node, "output_dtype", U8))
    scale, zero_point = (_expand_blocks(node, each, x) for each in (scale, zero_point))
    return quantize(node.builder, x, scale, zero_point, node.get("axis", 1))


@register(
    "DequantizeLinear",
    "com.microsoft.DequantizeLinear",
    accepts_storage_types=True,
    restriction="an input of a storage-only type must be constant",
)
def dequantize_linear(node: OnnxNode, x: View, scale: View, zero_point: View | None = None) -> View:
    x = widen_storage_type("x", x)
    scale = _expand_blocks(node, widen_storage_type("x_scale", scale), x)
    if zero_point:
        zero_point = _expand_blocks(node, widen_storage_type("x_zero_point", zero_point), x)
    result = dequantize(node.builder, x, scale, zero_point, node.get("axis", 1))
    return node.builder.cast(result, _decode_optional_type(node, "output_dtype", scale.dtype))


@register("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: OnnxNode, x: View) -> tuple[View, View, View]:
    return quantization.quantize_dynamically(node.builder, x)


@register("MatMulInteger")
def matmul_integer(
    node: OnnxNode, a: View, b: View, a_zero_point: View | None = None,
    b_zero_point: View | None = None,
) -> View:  # fmt: skip
    return quantization.matmul_integer(node.builder, a, b, a_zero_point, b_zero_point)


@register("ConvInteger")
def conv_integer(
    node: OnnxNode, x: View, w: View, x_zero_point: View | None = None,
    w_zero_point: View | None = None,
) -> View:  # fmt: skip
    x = subtract_zero_point(node.builder, x, x_zero_point, 1)
    return conv(node, x, subtract_zero_point(node.builder, w, w_zero_point, 0))


@register("QLinearMatMul")
def qlinear_matmul(
    node: OnnxNode, a: View, a_scale: View, a_zero_point: View, b: View, b_scale: View,
    b_zero_point: View, y_scale: View, y_zero_point: View,
) -> View:  # fmt: skip
    builder = node.builder
    a = dequantize(builder, a, a_scale, a_zero_point, -2)
    b = dequantize(builder, b, b_scale, b_zero_point, -1)
    return quantize(builder, matmul(builder, a, b), y_scale, y_zero_point, -2)


@register("QLinearConv", "com.microsoft.QLinearConv")
def qlinear_conv(
    node: OnnxNode, x: View, x_scale: View, x_zero_point: View, w: View, w_scale: View,
    w_zero_point: View, y_scale: View, y_zero_point: View, bias: View | None = None,
) -> View:  # fmt: skip
    builder, channel_axis = node.builder, -1 if node.get("channels_last") else 1
    x = dequantize(builder, x.move_axis(channel_axis, 1), x_scale, x_zero_point)
    bias = bias and dequantize_bias(builder, bias, x_scale, w_scale)
    result = conv(node, x, dequantize(builder, w, w_scale, w_zero_point, 0), bias)
    return quantize(builder, result, y_scale, y_zero_point).move_axis(1, channel_axis)
