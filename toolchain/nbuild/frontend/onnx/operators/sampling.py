"""GridSample and DeformConv, which read an image at coordinates from a run-time input."""

import math
from functools import partial

import numpy as np

from nbuild.frontend.common.axes import (
    check_min_rank,
    check_rank,
    extend_rank,
    require_shape,
    to_channels_first,
    to_channels_last,
)
from nbuild.frontend.common.movement import reshape_axes
from nbuild.frontend.common.sampling import sample_image
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.operators.windows import decode_geometry, decode_kernel_shape
from nbuild.frontend.onnx.registry import register
from nbuild.ir.dims import Extent, maximum
from nbuild.ir.dtypes import F32, FLOATS
from nbuild.ir.expr import Expr, call, clamp, const
from nbuild.ir.ops import Window
from nbuild.ir.tensor import View, constant


@register("GridSample", "com.microsoft.GridSample", in_float32=True)
def grid_sample(node: OnnxNode, x: View, grid: View) -> View:
    check_min_rank("X", x, 3)
    builder, rank, aligns_corners = node.builder, x.rank - 2, node.get("align_corners")
    mode = node.get_choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    mode = mode.removeprefix("bi")
    padding_mode = node.get_choice("padding_mode", "zeros", "border", "reflection")
    check_rank("grid", grid, x.rank)
    grid = require_shape(builder, "grid", grid, (x.shape[0], *grid.shape[1:-1], rank))

    def map_border(coordinate: Expr, length: Extent) -> Expr:
        if padding_mode == "reflection" and length != 1:
            start, span = (0, maximum(length - 1, 1)) if aligns_corners else (-0.5, length)
            phase = call("rem", call("abs", coordinate - start), 2 * span)
            coordinate = const(span, phase.dtype) + start - call("abs", phase - span)
        return coordinate if padding_mode == "zeros" else clamp(coordinate, 0, length - 1)

    def denormalize(length: Extent, v: Expr) -> Expr:
        coordinate = (v + 1) / 2 * (length - 1) if aligns_corners else ((v + 1) * length - 1) / 2
        # Rounding comes before reflection, which would reverse the direction of a tie.
        maps_taps_only = mode == "cubic" or (mode, padding_mode) == ("nearest", "reflection")
        return coordinate if maps_taps_only else map_border(coordinate, length)

    coordinates = [
        builder.map(partial(denormalize, length), grid.index(-1, rank - 1 - axis))
        for axis, length in enumerate(x.shape[2:])
    ]
    image = builder.cast(to_channels_last(x), x.dtype if x.dtype in FLOATS else F32)
    samples = sample_image(builder, image, coordinates, mode, map_border)
    return to_channels_first(builder.cast(samples, x.dtype))


@register("DeformConv", in_float32=True)
def deform_conv(
    node: OnnxNode, x: View, weights: View, offsets: View, bias: View | None = None,
    mask: View | None = None,
) -> View:  # fmt: skip
    check_min_rank("X", x, 3)
    builder, (batch_size, channels), rank = node.builder, x.shape[:2], x.rank - 2
    geometry = decode_geometry(node, x.shape[2:], decode_kernel_shape(node, weights))
    window, output_size = geometry.window, geometry.output_size
    offset_groups, tap_count = node.get_positive("offset_group", 1), window.tap_count
    if channels % offset_groups:
        raise ValueError(f"offset_group must divide the {channels!r} channels; got {offset_groups}")
    offset_channels = offset_groups * tap_count * rank
    offsets = require_shape(builder, "offset", offsets, (batch_size, offset_channels, *output_size))
    image_count, group_channels = batch_size * offset_groups, channels // offset_groups
    offsets = builder.reshape(offsets, (image_count, tap_count, rank, *output_size))
    coordinates = []
    for axis, taps in enumerate(np.indices(window.size).reshape(rank, -1)):
        starts = builder.cast(geometry.compute_starts(builder, axis), x.dtype)
        operands = (
            offsets.index(2, axis),
            extend_rank(constant(taps * window.dilations[axis], x.dtype), rank + 1),
            extend_rank(starts, rank - axis),
        )
        coordinates.append(builder.map(lambda offset, tap, start: tap + start + offset, *operands))
    images = to_channels_last(builder.reshape(x, (image_count, group_channels, *x.shape[2:])))
    samples = sample_image(builder, images, coordinates)
    if mask:
        mask = require_shape(
            builder, "mask", mask, (batch_size, offset_groups * tap_count, *output_size)
        )
        modulation = builder.reshape(mask, (*samples.shape[:-1], 1))
        samples = builder.map(Expr.__mul__, samples, modulation)
    # With the output pixels and the taps as its spatial axes, the rest is an ordinary convolution.
    pixel_count = math.prod(output_size)
    shape = (batch_size, offset_groups, tap_count, pixel_count, group_channels)
    columns = reshape_axes(builder, builder.reshape(samples, shape).permute((0, 3, 2, 1, 4)), 3, 5)
    filters = reshape_axes(builder, to_channels_last(weights), 1, rank + 1, (1, tap_count))
    row_window, groups = (
        Window((1, tap_count), (1, 1), (1, 1), (0, 0)),
        max(node.get("group", 1), 1),
    )
    result = builder.conv(columns, filters, bias, row_window, (pixel_count, 1), groups)
    return to_channels_first(reshape_axes(builder, result, 1, 3, output_size))
