"""Separable resizing, one axis at a time.

A coordinate transform maps each output index to a real input coordinate. Nearest-neighbor resizing
rounds it to an index. Interpolation expands it into a table of input indices and weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import partial
from typing import NamedTuple

import numpy as np

from nbuild.arithmetic import ceil_div
from nbuild.frontend.common.axes import orient_vector
from nbuild.frontend.common.constants import arange, generate_indices
from nbuild.frontend.common.extent_folding import compare_equal
from nbuild.frontend.common.movement import repeat, take_constant
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent, divide_exactly, get_upper_bound, is_static, maximum
from nbuild.ir.dtypes import F32, F64, FLOATS, I32
from nbuild.ir.expr import Expr, call, cast, clamp, const, where
from nbuild.ir.tensor import View, constant


class Ratio(NamedTuple):
    """The exact ratio of two sizes."""

    numerator: Extent
    denominator: Extent


Scale = Ratio | View  # a view is a float32 scalar


class CoordinateTransform(StrEnum):
    HALF_PIXEL = auto()
    HALF_PIXEL_SYMMETRIC = auto()
    PYTORCH_HALF_PIXEL = auto()
    ALIGN_CORNERS = auto()
    ASYMMETRIC = auto()
    TF_HALF_PIXEL_FOR_NN = auto()
    TF_CROP_AND_RESIZE = auto()


class NearestRounding(StrEnum):
    ROUND_PREFER_FLOOR = auto()
    ROUND_PREFER_CEIL = auto()
    FLOOR = auto()
    CEIL = auto()


@dataclass(frozen=True)
class InterpolationFilter:
    cubic_coefficient: float | None = None  # None selects linear interpolation
    antialias: bool = False  # when downsampling, widen the filter by 1 / scale
    exclude_outside: bool = False  # drop the taps outside the input, instead of clamping them


@dataclass(frozen=True)
class ResizedAxis:
    index: int
    input_length: Extent
    output_length: Extent
    scale: Scale
    transform: CoordinateTransform
    crop_bounds: View  # the start and the end of a crop, in [0, 1]

    @property
    def static_scale(self) -> float | None:
        """The scale, if it is known at build time."""
        match self.scale:
            case Ratio(int(numerator), int(denominator)):
                return numerator / denominator
            case View(is_constant=True):
                return float(self.scale.array)
        return None

    def compute_coordinates(self, builder: Builder) -> View:
        """Return the input coordinate of each output index.

        A Ratio gives float64 coordinates with a single inexact division, so every integer and
        half-integer among them is exact.
        """
        is_empty = compare_equal(self.input_length, 0)
        message = "the output length of an empty axis must be {}; got {}"
        builder.require_equal(0, self.output_length * is_empty, message)
        dtype = F64 if isinstance(self.scale, Ratio) else F32
        return builder.map(
            self._transform_index,
            generate_indices(builder, self.output_length, dtype),
            self.crop_bounds.index(0, 0),
            self.crop_bounds.index(0, 1),
            round_scale(builder, self.scale),
        )

    def _transform_index(self, index: Expr, start: Expr, end: Expr, scale: Expr) -> Expr:
        last_input, step_count = self.input_length - 1, maximum(self.output_length - 1, 1)

        def unscale(x: Expr) -> Expr:
            if isinstance(self.scale, Ratio):
                return x * self.scale.denominator / self.scale.numerator
            return x / scale

        def halve(extent: Extent) -> Expr:
            return const(extent, index.dtype) / 2

        has_one_output = call("eq", const(self.output_length, index.dtype), 1)
        match self.transform:
            case CoordinateTransform.ASYMMETRIC:
                return unscale(index)
            case CoordinateTransform.TF_HALF_PIXEL_FOR_NN:
                is_identity = call("eq", scale, 1)
                return where(is_identity, index, unscale(index + 0.5))
            case CoordinateTransform.HALF_PIXEL_SYMMETRIC:
                return unscale(index + halve(1 - self.output_length)) + halve(last_input)
            case CoordinateTransform.ALIGN_CORNERS:
                return index * last_input / step_count
            case CoordinateTransform.PYTORCH_HALF_PIXEL:
                return where(has_one_output, index, unscale(index + 0.5) - 0.5)
            case CoordinateTransform.TF_CROP_AND_RESIZE:
                coordinate = start * last_input + index * (end - start) * last_input / step_count
                return where(has_one_output, (start + end) * 0.5 * last_input, coordinate)
        return unscale(index + 0.5) - 0.5


def make_ratio(numerator: Extent, denominator: Extent) -> Ratio:
    """Cancel run-time extents where one divides the other. An empty axis has the scale 1."""
    if denominator == 0:
        return Ratio(1, 1)
    if (factor := divide_exactly(numerator, denominator)) is not None:
        return Ratio(factor, 1)
    if (factor := divide_exactly(denominator, numerator)) is not None:
        return Ratio(1, factor)
    return Ratio(numerator, denominator)


def round_scale(builder: Builder, scale: Scale) -> View:
    """Return `scale` as a float32 scalar."""
    if isinstance(scale, View):
        return scale
    return builder.map(lambda: cast(const(scale.numerator, F64) / scale.denominator, F32))


def resize_nearest(
    builder: Builder,
    x: View,
    axes: Sequence[ResizedAxis],
    rounding: NearestRounding | None,
    tie_tolerance: float,
) -> View:
    """A float32 coordinate within `tie_tolerance` of a tie is one.

    Without `rounding`, downsampling rounds up and upsampling rounds down.
    """

    def round_coordinate(coordinate: Expr, scale: Expr) -> Expr:
        lower, upper = call("floor", coordinate), call("ceil", coordinate)
        excess, tolerance = coordinate - lower - 0.5, tie_tolerance * (coordinate.dtype == F32)
        match rounding:
            case NearestRounding.FLOOR | NearestRounding.CEIL:
                return call(rounding.value, coordinate)
            case NearestRounding.ROUND_PREFER_FLOOR:
                return where(excess > tolerance, lower + 1, lower)
            case NearestRounding.ROUND_PREFER_CEIL:
                return where(excess >= -tolerance, lower + 1, lower)
        return where(scale < 1, upper, lower)

    def compute_indices(builder: Builder, axis: ResizedAxis) -> View:
        operands = axis.compute_coordinates(builder), round_scale(builder, axis.scale)
        rounded = builder.map(round_coordinate, *operands)
        return _clamp_to_indices(builder, rounded, axis.input_length)

    repeats = [1] * x.rank
    for axis in axes:
        if (largest := _find_largest_upsampling(axis)) is not None:
            indices, length = compute_indices(Builder(), largest), largest.input_length
            factor = get_upper_bound(indices.size // length)
            if indices.is_constant and np.array_equal(
                indices.array, arange(length).array.repeat(factor)
            ):
                repeats[axis.index] = factor
                continue
        indices = compute_indices(builder, axis)
        if indices.is_constant and indices.is_static:
            x = take_constant(builder, x, axis.index, indices.array)
        else:
            x = builder.gather(x, axis.index, orient_vector(indices, axis.index, x.rank))
    return repeat(builder, x, repeats)


def _find_largest_upsampling(axis: ResizedAxis) -> ResizedAxis | None:
    """If `axis` grows by an integer factor, return it at the upper bounds of its lengths.

    The indices for any other length are a prefix of the indices for those.
    """
    lengths = axis.input_length, axis.output_length
    depends_on_length = axis.transform in (
        CoordinateTransform.ALIGN_CORNERS,
        CoordinateTransform.TF_CROP_AND_RESIZE,
    )
    if not isinstance(divide_exactly(*lengths[::-1]), int) or axis.static_scale is None:
        return None
    if not axis.crop_bounds.is_constant or (depends_on_length and not is_static(lengths)):
        return None
    input_length, output_length = map(get_upper_bound, lengths)
    return replace(axis, input_length=input_length, output_length=output_length)


def _clamp_to_indices(builder: Builder, coordinates: View, length: Extent) -> View:
    return builder.map(lambda v: clamp(cast(v, I32), 0, length - 1), coordinates)


def resize_interpolated(
    builder: Builder, x: View, axes: Sequence[ResizedAxis], kernel: InterpolationFilter
) -> View:
    """Integers are truncated, or rounded if `kernel` antialiases."""

    def rank_axis(axis: ResizedAxis) -> tuple[bool, int]:
        """The least work: downsampled axes before upsampled ones, and inner before outer ones."""
        return get_upper_bound(axis.output_length) > get_upper_bound(axis.input_length), -axis.index

    result = x if x.dtype in FLOATS else builder.cast(x, F32)
    for axis in sorted(axes, key=rank_axis):
        result = _interpolate_axis(builder, result, axis, kernel)
    if x.dtype in FLOATS:
        return result
    limits = np.iinfo(x.dtype)
    if kernel.antialias:
        result = builder.map(partial(call, "round"), result)
    return builder.map(lambda v: cast(clamp(v, limits.min, limits.max), x.dtype), result)


def compute_cubic_weight(distance: Expr, a: float) -> Expr:
    """Evaluate Keys's cubic convolution kernel with coefficient `a` at `distance` >= 0."""
    inner = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    outer = ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance <= 1, inner, where(distance < 2, outer, 0))


def _interpolate_axis(
    builder: Builder, x: View, axis: ResizedAxis, kernel: InterpolationFilter
) -> View:
    length, support = axis.input_length, 1 if kernel.cubic_coefficient is None else 2
    is_widened = kernel.antialias and (axis.static_scale is None or axis.static_scale < 1)
    radius: Extent = support
    if is_widened and axis.static_scale:
        radius = math.ceil(support / axis.static_scale)
    elif is_widened:  # the scale is at least (output_length - 1/2) / length
        divisor = maximum(2 * axis.output_length - 1, 1)
        radius = maximum(ceil_div(2 * support * length, divisor), support)

    def compute_weight(tap: Expr, center: Expr, scale: Expr) -> Expr:
        distance = call("abs", tap - center) * call("min", scale, 1)
        if kernel.cubic_coefficient is None:
            weight = call("max", 1 - distance, 0)
        else:
            weight = compute_cubic_weight(distance, kernel.cubic_coefficient)
        return where((tap >= 0) & (tap < length), weight, 0) if kernel.exclude_outside else weight

    centers, offsets = axis.compute_coordinates(builder).unsqueeze(1), arange(2 * radius, F32)
    taps = builder.map(lambda v, k: call("floor", v) + (k + (1 - radius)), centers, offsets)
    filter_scale = round_scale(builder, axis.scale) if is_widened else constant(1, F32)
    weights = builder.map(compute_weight, taps, centers, filter_scale)
    if is_widened or kernel.exclude_outside:
        weights = builder.map(Expr.__truediv__, weights, builder.reduce(weights, "add", [1]))
    return builder.resample(x, axis.index, _clamp_to_indices(builder, taps, length), weights)
