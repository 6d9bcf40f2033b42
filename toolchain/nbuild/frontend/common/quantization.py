"""Affine quantization, `real = (quantized - zero_point) * scale`.

A quantized operator is lowered as its float form between a dequantization and a quantization. The
passes fuse that pattern into integer kernels.
"""

from nbuild.frontend.common.axes import align_parameter, normalize_axis
from nbuild.frontend.common.elementwise import add_all
from nbuild.frontend.common.matmul import matmul
from nbuild.frontend.common.movement import repeat
from nbuild.ir import expr
from nbuild.ir.builder import Builder
from nbuild.ir.dims import get_upper_bound
from nbuild.ir.dtypes import F32, FLOATS, I32, INTEGERS, U8, get_compute_type
from nbuild.ir.expr import Expr, call, cast, const, where
from nbuild.ir.tensor import View, constant


def dequantize(
    builder: Builder, x: View, scale: View, zero_point: View | None, axis: int = 1
) -> View:
    """Convert `x` to float32. Per-axis parameters apply along `axis`."""
    x, scale, zero_point = _align_parameters(
        builder, x, axis, scale, zero_point or constant(0, x.dtype)
    )
    if x.dtype in FLOATS:
        return builder.map(lambda v, s, z: (v - z) * s, x, scale, zero_point, dtype=F32)
    return builder.map(expr.dequantize, x, scale, zero_point, dtype=F32)


def dequantize_bias(builder: Builder, bias: View, input_scale: View, weight_scale: View) -> View:
    dtype = get_compute_type(input_scale.dtype)
    scale = builder.map(Expr.__mul__, input_scale, weight_scale, dtype=dtype)
    return dequantize(builder, bias, scale, None, -1)


def quantize(builder: Builder, x: View, scale: View, zero_point: View, axis: int = 1) -> View:
    """Convert `x` to the type of `zero_point`. Per-axis parameters apply along `axis`."""
    if zero_point.dtype not in INTEGERS:
        raise TypeError(f"the quantized type must be an integer type; got {zero_point.dtype}")
    x, scale = (each if each.dtype in FLOATS else builder.cast(each, F32) for each in (x, scale))
    return builder.map(expr.quantize, *_align_parameters(builder, x, axis, scale, zero_point))


def quantize_dynamically(builder: Builder, x: View) -> tuple[View, View, View]:
    """Return `x` as uint8, and the scale and zero point that cover its range and zero."""

    def compute_scale(low: Expr, high: Expr) -> Expr:
        span = call("max", high, 0) - call("min", low, 0)
        return where(call("eq", span, 0), 1, span / 255)

    minimum = builder.reshape(builder.reduce(x, "min", range(x.rank)), ())
    maximum = builder.reshape(builder.reduce(x, "max", range(x.rank)), ())
    scale = builder.map(compute_scale, minimum, maximum)
    zero_point = builder.map(lambda v, s: expr.quantize(-v, s, const(0, U8)), minimum, scale)
    return quantize(builder, x, scale, zero_point), scale, zero_point


def subtract_zero_point(builder: Builder, x: View, zero_point: View | None, axis: int) -> View:
    """Return `x - zero_point` as int32."""
    if zero_point is None:
        return builder.cast(x, I32)
    operands = _align_parameters(builder, x, axis, zero_point)
    return builder.map(lambda v, z: cast(v, I32) - cast(z, I32), *operands)


def expand_blocks(builder: Builder, parameter: View, x: View, axis: int, block_size: int) -> View:
    """Repeat a per-block `parameter` along `axis`, to one value per element of `x`."""
    length = x.shape[axis]
    block_size = min(block_size, get_upper_bound(length))
    message = f"axis {axis} has {{}} elements, and the blocks of its parameters cover {{}}"
    builder.require_at_most(length, parameter.shape[axis] * block_size, message)
    repeats = [block_size if other == axis else 1 for other in range(x.rank)]
    return repeat(builder, parameter, repeats).slice(axis, 0, length)


def matmul_integer(
    builder: Builder, a: View, b: View, a_zero_point: View | None, b_zero_point: View | None
) -> View:
    """The result is int32. Zero points are per tensor, per row of `a` or per column of `b`."""
    a = subtract_zero_point(builder, a, a_zero_point, -2)
    return matmul(builder, a, subtract_zero_point(builder, b, b_zero_point, -1))


def matmul_integer_to_float(
    builder: Builder, a: View, a_scale: View, a_zero_point: View | None, b: View, b_scale: View,
    b_zero_point: View | None, bias: View | None,
) -> View:  # fmt: skip
    scale = builder.map(Expr.__mul__, a_scale, b_scale)
    accumulators = matmul_integer(builder, a, b, a_zero_point, b_zero_point)
    return add_all(builder, builder.map(lambda v, s: cast(v, F32) * s, accumulators, scale), bias)


def matmul_dynamic(
    builder: Builder, a: View, b: View, b_scale: View, b_zero_point: View | None, bias: View | None
) -> View:
    """Multiply the float `a`, quantized at run time, by the quantized `b`. The result is float."""
    quantized = quantize_dynamically(builder, a)
    return matmul_integer_to_float(builder, *quantized, b, b_scale, b_zero_point, bias)


def _align_parameters(builder: Builder, x: View, axis: int, *parameters: View) -> list[View]:
    """Return `x` and `parameters` in one shape. A vector applies along `axis`."""

    def orient_parameter(parameter: View) -> View:
        if parameter.size != 1 and parameter.rank != 1:
            return parameter
        index = 0 if parameter.size == 1 or x.rank == 1 else normalize_axis(axis, x.rank)
        return align_parameter("a quantization parameter", parameter, index, x.rank)

    views = builder.align_extents([x, *map(orient_parameter, parameters)])
    return [view.broadcast(views[0].shape) for view in views]
