"""The 8-bit com.microsoft operators that ONNX Runtime's quantizer and optimizer write."""

from collections.abc import Callable
from dataclasses import replace

from nbuild.frontend.common import quantization
from nbuild.frontend.common.pooling import average_pool
from nbuild.frontend.common.quantization import dequantize, dequantize_bias, quantize
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.operators import elementwise, matmul, movement, pooling, reduction
from nbuild.frontend.onnx.registry import register
from nbuild.ir.expr import where
from nbuild.ir.tensor import View, constant


@register("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def qlinear_binary(
    node: OnnxNode, a: View, a_scale: View, a_zero_point: View | None, b: View, b_scale: View,
    b_zero_point: View | None, y_scale: View, y_zero_point: View | None = None,
) -> View:  # fmt: skip
    builder = node.builder
    result = builder.map(
        elementwise.FORMULAS[node.op_type.removeprefix("QLinear")],
        dequantize(builder, a, a_scale, a_zero_point),
        dequantize(builder, b, b_scale, b_zero_point),
    )
    return quantize(builder, result, y_scale, y_zero_point or constant(0, a.dtype))


def _average_pool(node: OnnxNode, x: View) -> View:
    """Unlike AveragePool, `count_include_pad` also counts the taps that `ceil_mode` adds."""
    if not (node.get("ceil_mode") and node.get("count_include_pad")):
        return pooling.average_pool(node, x)
    geometry = pooling.decode_pool_geometry(node, x)
    lengths = enumerate(zip(geometry.input_size, geometry.output_size, strict=True))
    trailing_pads = tuple(geometry.window.get_padding(axis, *pair)[1] for axis, pair in lengths)
    geometry = replace(geometry, trailing_pads=trailing_pads)
    return average_pool(node.builder, x, geometry, True, node.zero_paddings)


# The float handler of each unary operator, and the defaults of its attributes.
_UNARY_HANDLERS: dict[str, tuple[Callable[[OnnxNode, View], View], dict[str, float]]] = {
    "Sigmoid": (elementwise.apply_formula, {}),
    "LeakyRelu": (elementwise.apply_formula, {"alpha": 0.01}),
    "Softmax": (reduction.softmax, {"axis": -1}),
    "AveragePool": (_average_pool, {}),
    "GlobalAveragePool": (pooling.global_average_pool, {}),
}


@register(*(f"com.microsoft.QLinear{name}" for name in _UNARY_HANDLERS))
def qlinear_unary(
    node: OnnxNode, x: View, x_scale: View, x_zero_point: View | None, y_scale: View,
    y_zero_point: View | None = None,
) -> View:  # fmt: skip
    op_type = node.op_type.removeprefix("QLinear")
    handler, defaults = _UNARY_HANDLERS[op_type]
    float_node = replace(node.as_operator(op_type, defaults), opset=node.get("opset", 13))
    dequantized = dequantize(node.builder, x, x_scale, x_zero_point)
    if node.get("channels_last"):
        result = handler(float_node, dequantized.move_axis(-1, 1)).move_axis(1, -1)
    else:
        result = handler(float_node, dequantized)
    return quantize(node.builder, result, y_scale, y_zero_point or constant(0, x.dtype))


@register("com.microsoft.QLinearConcat")
def qlinear_concat(node: OnnxNode, y_scale: View, y_zero_point: View, *inputs: View) -> View:
    if not inputs or len(inputs) % 3:
        raise ValueError(
            "the inputs after Y_zero_point must be triples of a tensor, its scale and its zero "
            f"point; got {len(inputs)} inputs"
        )
    builder = node.builder
    requantized = [
        quantize(builder, dequantize(builder, *triple), y_scale, y_zero_point)
        for triple in zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    ]
    return movement.translate_concat(node, *requantized)


@register("com.microsoft.QLinearWhere")
def qlinear_where(
    node: OnnxNode, condition: View, a: View, a_scale: View, a_zero_point: View, b: View,
    b_scale: View, b_zero_point: View, y_scale: View, y_zero_point: View,
) -> View:  # fmt: skip
    builder = node.builder
    a = dequantize(builder, a, a_scale, a_zero_point)
    b = dequantize(builder, b, b_scale, b_zero_point)
    return quantize(builder, builder.map(where, condition, a, b), y_scale, y_zero_point)


@register("com.microsoft.QGemm")
def qgemm(
    node: OnnxNode, a: View, a_scale: View, a_zero_point: View, b: View, b_scale: View,
    b_zero_point: View, bias: View | None = None, y_scale: View | None = None,
    y_zero_point: View | None = None,
) -> View:  # fmt: skip
    if y_zero_point and not y_scale:
        raise ValueError("y_zero_point requires y_scale, which is absent")
    builder = node.builder
    result = matmul.translate_gemm(
        node.as_operator("Gemm", {"beta": node.get("alpha", 1.0)}),
        dequantize(builder, a, a_scale, a_zero_point),
        dequantize(builder, b, b_scale, b_zero_point, 0 if node.get("transB") else 1),
        bias and dequantize_bias(builder, bias, a_scale, b_scale),
    )
    if y_scale is None:
        return result
    return quantize(builder, result, y_scale, y_zero_point or constant(0, a.dtype))


@register("com.microsoft.NhwcMaxPool")
def nhwc_max_pool(node: OnnxNode, x: View) -> View:
    return pooling.max_pool(node, x.move_axis(-1, 1))[0].move_axis(1, -1)


@register("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    node: OnnxNode, a: View, b: View, a_scale: View, b_scale: View,
    a_zero_point: View | None = None, b_zero_point: View | None = None, bias: View | None = None,
) -> View:  # fmt: skip
    return quantization.matmul_integer_to_float(
        node.builder, a, a_scale, a_zero_point, b, b_scale, b_zero_point, bias
    )


@register("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    node: OnnxNode, a: View, b: View, b_scale: View, b_zero_point: View | None = None,
    bias: View | None = None,
) -> View:  # fmt: skip
    return quantization.matmul_dynamic(node.builder, a, b, b_scale, b_zero_point, bias)
