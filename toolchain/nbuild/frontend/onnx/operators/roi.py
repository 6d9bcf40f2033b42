"""RoiAlign and MaxRoiPool, which pool each region of interest into a grid of bins."""

import math
from functools import partial

from nbuild.frontend.common.axes import (
    check_rank,
    extend_rank,
    orient_vector,
    require_shape,
    to_channels_first,
    to_channels_last,
)
from nbuild.frontend.common.constants import arange
from nbuild.frontend.common.elementwise import round_half_away
from nbuild.frontend.common.indexing import take
from nbuild.frontend.common.loops import LoopResults, emit_loop, select_row
from nbuild.frontend.common.sampling import sample_image
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.registry import register
from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent
from nbuild.ir.dtypes import I32
from nbuild.ir.expr import Expr, call, clamp, where
from nbuild.ir.tensor import View

# Adaptive samples are more than half a pixel apart, so at most this many contribute to one pixel.
_MAX_SAMPLES_PER_PIXEL = 6


@register("RoiAlign", in_float32=True, restriction="mode `max` needs a positive `sampling_ratio`")
def roi_align(node: OnnxNode, x: View, rois: View, batch_indices: View) -> View:
    builder, ratio = node.builder, node["sampling_ratio"]
    is_average = node.get_choice("mode", "avg", "max") == "avg"
    check_rank("X", x, 4)
    check_rank("rois", rois, 2)
    rois = require_shape(builder, "rois", rois, (rois.shape[0], 4))
    batch_indices = builder.reshape(batch_indices, (batch_indices.size,))
    batch_indices = require_shape(builder, "batch_indices", batch_indices, rois.shape[:1])
    if ratio < 1 and not is_average:
        raise ValueError(f"sampling_ratio must be positive with mode 'max'; got {ratio}")
    bins = [_compute_bins(node, rois, axis) for axis in range(2)]
    images = x if x.shape[0] == 1 else take(builder, x, 0, batch_indices)
    if ratio < 1:  # the sample count depends on the data, but the average is separable
        vertical, horizontal = (
            _compute_adaptive_weights(builder, *bins[axis], x.shape[2 + axis]) for axis in range(2)
        )
        rows = builder.matmul(vertical.unsqueeze(1), images)
        return builder.matmul(rows, horizontal.unsqueeze(1).move_axis(-1, -2))

    def locate_sample(length: Extent, start: Expr, size: Expr, sample: Expr) -> Expr:
        return _clamp_near_border(start + (sample + 0.5) * size / ratio, length)

    # [rois, bin rows, bin columns, sample rows, sample columns]
    coordinates = [
        builder.map(
            partial(locate_sample, length),
            *(extend_rank(each, 5).move_axis(1, 1 + axis) for each in bins[axis]),
            orient_vector(arange(ratio, x.dtype), 3 + axis, 5),
        )
        for axis, length in enumerate(x.shape[2:])
    ]
    combine: ops.Combine = "add" if is_average else "max"
    samples = sample_image(builder, to_channels_last(images), coordinates, combine=combine)
    pooled = to_channels_first(builder.reduce(samples, combine, [3, 4]).index(4, 0).index(3, 0))
    return builder.map(lambda v: v / ratio**2, pooled) if is_average else pooled


def _compute_bins(node: OnnxNode, rois: View, axis: int) -> tuple[View, View]:
    """Return the start of each bin along `axis`, `[rois, bins]`, and their size, `[rois, 1]`."""
    bin_count, scale = node["output_width" if axis else "output_height"], node["spatial_scale"]
    transform = node.get_choice("coordinate_transformation_mode", "output_half_pixel", "half_pixel")
    is_half_pixel = transform == "half_pixel"

    def compute_size(start: Expr, end: Expr) -> Expr:
        extent = end * scale - start * scale
        return (extent if is_half_pixel else call("max", extent, 1)) / bin_count

    def compute_start(start: Expr, size: Expr, index: Expr) -> Expr:
        return start * scale - is_half_pixel / 2 + index * size

    start, end = (rois.slice(1, column - axis, 1) for column in (1, 3))  # of x1, y1, x2, y2
    sizes = node.builder.map(compute_size, start, end)
    return node.builder.map(compute_start, start, sizes, arange(bin_count, rois.dtype)), sizes


def _clamp_near_border(coordinate: Expr, length: Extent) -> Expr:
    """Clamp a coordinate within one pixel of the image. Any other becomes -2, which reads zero."""
    is_near = (coordinate >= -1) & (coordinate <= length)
    return where(is_near, clamp(coordinate, 0, length - 1), -2)


def _compute_adaptive_weights(builder: Builder, starts: View, sizes: View, length: Extent) -> View:
    """Return the weight of each pixel of an axis in each bin's average, `[rois, bins, pixels]`."""

    def compute_weight(start: Expr, size: Expr, pixel: Expr, offset: Expr) -> Expr:
        sample_count = call("ceil", size)
        spacing = size / sample_count
        sample = offset + call("max", call("floor", (pixel - 1 - start) / spacing - 0.5), 0)
        distance = call("abs", _clamp_near_border(start + (sample + 0.5) * spacing, length) - pixel)
        return where((sample < sample_count) & (distance < 1), (1 - distance) / sample_count, 0)

    pixels = arange(length, starts.dtype).unsqueeze(1)
    offsets = arange(_MAX_SAMPLES_PER_PIXEL, starts.dtype)
    operands = extend_rank(starts, 4), extend_rank(sizes, 4), pixels, offsets
    return builder.reduce(builder.map(compute_weight, *operands), "add", [3]).index(3, 0)


@register("MaxRoiPool", in_float32=True)
def max_roi_pool(node: OnnxNode, x: View, rois: View) -> View:
    pooled_shape, scale = node["pooled_shape"], node["spatial_scale"]
    check_rank("X", x, 4)
    check_rank("rois", rois, 2)
    # Each row is a batch index, x1, y1, x2 and y2.
    rois = require_shape(node.builder, "rois", rois, (rois.shape[0], 5))
    if len(pooled_shape) != 2:
        raise ValueError(f"pooled_shape must have 2 values; got {pooled_shape}")

    def mask_outside_bin(
        bin_count: int, value: Expr, start: Expr, end: Expr, bin_index: Expr, pixel: Expr
    ) -> Expr:
        start, end = round_half_away(start * scale), round_half_away(end * scale)
        size, offset = call("max", end - start + 1, 1) / bin_count, pixel - start
        first, stop = call("floor", bin_index * size), call("ceil", (bin_index + 1) * size)
        return where((offset >= first) & (offset < stop), value, -math.inf)

    def pool_roi(builder: Builder, roi_index: View, _: list[View]) -> LoopResults:
        roi = select_row(builder, rois, roi_index)
        maxima = select_row(builder, x, builder.cast(roi.index(0, 0), I32)).move_axis(0, -1)
        for axis, bin_count in enumerate(pooled_shape):
            bounds = roi.index(0, 2 - axis), roi.index(0, 4 - axis)
            bins = extend_rank(arange(bin_count, x.dtype), 4)
            pixels = extend_rank(arange(maxima.shape[0], x.dtype), 3)
            operands = maxima, *bounds, bins, pixels
            masked = builder.map(partial(mask_outside_bin, bin_count), *operands)
            maxima = builder.reduce(masked, "max", [1]).index(1, 0).move_axis(0, 1)
        return [], [builder.map(lambda v: where(call("eq", v, -math.inf), 0, v), maxima)]

    _, (pooled,) = emit_loop(node.builder, rois.shape[0], [], pool_roi)
    return to_channels_first(pooled)
