"""Sum, average and max pooling."""

import math
from functools import partial, reduce

import numpy as np

from nbuild.frontend.common.axes import extend_rank, to_channels_first, to_channels_last
from nbuild.frontend.common.constants import check_table_size, generate_indices
from nbuild.frontend.common.movement import reshape_axes
from nbuild.frontend.common.reduction import find_index
from nbuild.frontend.common.windows import (
    WindowGeometry,
    ZeroPaddings,
    absorb_zero_padding,
    materialize_dynamic_pads,
)
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent, is_always_less
from nbuild.ir.dtypes import I64
from nbuild.ir.evaluate import get_identity
from nbuild.ir.expr import Expr, call, clamp, where
from nbuild.ir.tensor import View, constant


def sum_pool(
    builder: Builder, x: View, geometry: WindowGeometry, zero_paddings: ZeroPaddings
) -> View:
    x = materialize_dynamic_pads(builder, x, geometry)
    x, window = absorb_zero_padding(x, geometry.window, zero_paddings)
    return to_channels_first(builder.pool(to_channels_last(x), "add", window, geometry.output_size))


def average_pool(
    builder: Builder,
    x: View,
    geometry: WindowGeometry,
    counts_padding: bool,
    zero_paddings: ZeroPaddings,
) -> View:
    """The divisor counts the taps in the input, and those in the pads if `counts_padding`."""
    sums, tap_counts = sum_pool(builder, x, geometry, zero_paddings), []
    for axis, length in enumerate(geometry.input_size):
        bounds: tuple[Extent, Extent] = 0, length
        if counts_padding:
            bounds = -geometry.leading_pads[axis], length + geometry.trailing_pads[axis]
        counts = builder.cast(_count_taps(builder, geometry, axis, *bounds), x.dtype)
        tap_counts.append(extend_rank(counts, x.rank - 2 - axis))
    check_table_size(*(counts.size for counts in tap_counts))
    divisors = reduce(partial(builder.map, Expr.__mul__), tap_counts)
    return builder.map(Expr.__truediv__, sums, divisors)


def _count_taps(
    builder: Builder, geometry: WindowGeometry, axis: int, start: Extent, stop: Extent
) -> View:
    """Count each output's taps in [start, stop), as at least one. Equal counts are stored once."""
    window, leading = geometry.window, geometry.leading_pads[axis]
    size, dilation = window.size[axis], window.dilations[axis]
    span = (geometry.output_size[axis] - 1) * window.strides[axis] + window.get_extent(axis)
    if is_always_less(start - 1, -leading) and is_always_less(span - leading - 1, stop):
        return constant([size], I64)

    def count_inside(first: Expr) -> Expr:
        below_start, below_stop = (
            clamp((-first + (bound + dilation - 1)) / dilation, 0, size) for bound in (start, stop)
        )
        return call("max", below_stop - below_start, 1)

    counts = builder.map(count_inside, geometry.compute_starts(builder, axis))
    is_uniform = counts.is_constant and not np.ptp(counts.unbroadcast().array)
    return counts.slice(0, 0, 1) if is_uniform else counts


def max_pool(builder: Builder, x: View, geometry: WindowGeometry) -> View:
    lowest = constant(get_identity("max", x.dtype), x.dtype)
    image = to_channels_last(materialize_dynamic_pads(builder, x, geometry, lowest))
    return to_channels_first(builder.pool(image, "max", geometry.window, geometry.output_size))


def find_max_pool_indices(
    builder: Builder, x: View, maxima: View, geometry: WindowGeometry, is_column_major: bool
) -> View:
    """Return the flat index in `x` of each of `maxima`.

    `is_column_major` applies to the spatial axes; batch and channels are always row-major.
    """
    table = _compute_valid_tap_indices(builder, geometry, is_column_major=False)
    taps = builder.gather(reshape_axes(builder, x, 2, x.rank).unsqueeze(2), 3, table)
    max_tap = find_index(builder, taps, reshape_axes(builder, maxima, 2, x.rank).unsqueeze(3), 3)
    if is_column_major:
        table = _compute_valid_tap_indices(builder, geometry, is_column_major=True)
    pixel_indices, pixel_count = builder.gather(table, 3, max_tap), math.prod(geometry.input_size)
    plane_indices = builder.reshape(
        generate_indices(builder, math.prod(x.shape[:2])), (*x.shape[:2], 1, 1)
    )
    indices = builder.map(
        lambda pixel, plane: pixel + plane * pixel_count, pixel_indices, plane_indices
    )
    return builder.reshape(indices, maxima.shape)


def _compute_valid_tap_indices(
    builder: Builder, geometry: WindowGeometry, is_column_major: bool
) -> View:
    """`[1, 1, outputs, taps]`. A tap in the padding becomes its window's first tap in the input."""
    table, sentinel = geometry.compute_flat_tap_indices(builder, is_column_major), np.iinfo(I64).max
    first = builder.reduce(builder.map(lambda v: where(v < 0, sentinel, v), table), "min", [1])
    table = builder.map(lambda v, f: where(v >= 0, v, where(f < sentinel, f, 0)), table, first)
    return table.unsqueeze(0).unsqueeze(0)
