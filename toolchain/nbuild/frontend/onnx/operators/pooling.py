"""The pooling operators, and MaxUnpool and Col2Im, which scatter windows back into an image."""

import math

from nbuild.frontend.common import pooling
from nbuild.frontend.common.axes import check_min_rank, check_rank
from nbuild.frontend.common.elementwise import raise_to_constant
from nbuild.frontend.common.movement import reshape_axes
from nbuild.frontend.common.reduction import reduce_mean
from nbuild.frontend.common.windows import WindowGeometry
from nbuild.frontend.onnx.node import OnnxNode, read_integers
from nbuild.frontend.onnx.operators.windows import (
    decode_geometry,
    decode_kernel_shape,
    decode_window,
)
from nbuild.frontend.onnx.registry import register
from nbuild.ir.dtypes import F64
from nbuild.ir.expr import call
from nbuild.ir.tensor import View, constant


def decode_pool_geometry(node: OnnxNode, x: View) -> WindowGeometry:
    check_min_rank("X", x, 3)
    return decode_geometry(node, x.shape[2:], decode_kernel_shape(node))


@register("AveragePool", in_float32=True)
def average_pool(node: OnnxNode, x: View) -> View:
    geometry, counts_padding = decode_pool_geometry(node, x), bool(node.get("count_include_pad"))
    return pooling.average_pool(node.builder, x, geometry, counts_padding, node.zero_paddings)


@register("LpPool", "GlobalLpPool", in_float32=True)
def lp_pool(node: OnnxNode, x: View) -> View:
    builder, p = node.builder, node["p"]
    if p == 0:
        raise ValueError("p must be nonzero; got 0")
    widened = x if p == 1 else builder.cast(x, F64)  # the powers can exceed the range of float32
    powers = builder.map(lambda v: raise_to_constant(call("abs", v), p), widened)
    if node.op_type == "LpPool":
        sums = pooling.sum_pool(builder, powers, decode_pool_geometry(node, x), node.zero_paddings)
    else:
        sums = builder.reduce(powers, "add", range(2, x.rank))
    return builder.cast(builder.map(lambda v: raise_to_constant(v, 1 / p), sums), x.dtype)


@register("GlobalAveragePool", in_float32=True)
def global_average_pool(node: OnnxNode, x: View) -> View:
    return reduce_mean(node.builder, x, range(2, x.rank))


@register("GlobalMaxPool")
def global_max_pool(node: OnnxNode, x: View) -> View:
    return node.builder.reduce(x, "max", range(2, x.rank))


@register("MaxPool", in_float32=True)
def max_pool(node: OnnxNode, x: View) -> list[View]:
    builder, geometry = node.builder, decode_pool_geometry(node, x)
    maxima = pooling.max_pool(builder, x, geometry)
    if not node.has_output(1):
        return [maxima]
    is_column_major = bool(node.get("storage_order"))
    return [maxima, pooling.find_max_pool_indices(builder, x, maxima, geometry, is_column_major)]


@register("MaxUnpool")
def max_unpool(node: OnnxNode, x: View, indices: View, output_shape: View | None = None) -> View:
    check_min_rank("X", x, 2)
    builder = node.builder
    window, trailing_pads = decode_window(node, x.rank - 2, decode_kernel_shape(node))
    if output_shape:
        shape = node.read_shape("output_shape", output_shape)
    else:
        shape = list(x.shape[:2])
        for axis, length in enumerate(x.shape[2:]):
            padded_length = (length - 1) * window.strides[axis] + window.size[axis]
            shape.append(padded_length - window.pads[axis] - trailing_pads[axis])
            builder.require_at_most(0, shape[-1], "an output length must be at least {}; got {}")
    zeros = constant(0, x.dtype).broadcast((math.prod(shape),))
    flat_indices, values = (builder.reshape(each, (each.size,)) for each in (indices, x))
    count = builder.require_equal(indices.size, x.size, "I has {} elements, and X has {}")
    flat_indices, values = flat_indices.with_extent(0, count), values.with_extent(0, count)
    return builder.reshape(builder.scatter(zeros, 0, flat_indices, values), shape)


@register("Col2Im", in_float32=True)
def col_to_im(node: OnnxNode, columns: View, image_shape: View, block_shape: View) -> View:
    builder, image_size = node.builder, tuple(node.read_shape("image_shape", image_shape))
    geometry = decode_geometry(node, image_size, tuple(read_integers("block_shape", block_shape)))
    check_rank("input", columns, 3)
    tap_count, block_count = geometry.window.tap_count, math.prod(geometry.output_size)
    if columns.shape[1] % tap_count:
        raise ValueError(
            f"input must have shape [N, C * {tap_count}, L]; got {list(columns.shape)}"
        )
    builder.require_equal(block_count, columns.shape[2], "input must have {} blocks; got {}")
    columns = columns.with_extent(2, block_count)
    planes, pixel_count = (columns.shape[0], columns.shape[1] // tap_count), math.prod(image_size)
    table = geometry.compute_flat_tap_indices(builder).move_axis(1, 0)
    indices = builder.reshape(table, (1, 1, table.size))
    # One extra element at the end absorbs the taps in the padding, whose index is -1.
    zeros = constant(0, columns.dtype).broadcast((*planes, pixel_count + 1))
    values = builder.reshape(columns, (*planes, tap_count * block_count))
    sums = builder.scatter(zeros, 2, indices, values, "add")
    return reshape_axes(builder, sums.slice(2, 0, pixel_count), 2, 3, image_size)
