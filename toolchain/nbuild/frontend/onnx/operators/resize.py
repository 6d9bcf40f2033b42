"""Resize and Upsample."""

from functools import partial, reduce

import numpy as np

from nbuild.frontend.common.axes import normalize_axes, orient_vector
from nbuild.frontend.common.resize import (
    CoordinateTransform,
    InterpolationFilter,
    NearestRounding,
    Ratio,
    ResizedAxis,
    Scale,
    make_ratio,
    resize_interpolated,
    resize_nearest,
    round_scale,
)
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.registry import register
from nbuild.ir.dims import Extent, maximum, minimum
from nbuild.ir.dtypes import F32, I64
from nbuild.ir.expr import Expr, call, cast, where
from nbuild.ir.tensor import View, check_size, constant

# Coordinates from float32 scales count as a tie within this distance, as in ONNX Runtime.
TIE_TOLERANCE = 1e-6


@register("Resize", "Upsample", in_float32=True)
def resize(
    node: OnnxNode,
    x: View,
    roi: View | None = None,
    scales: View | None = None,
    sizes: View | None = None,
) -> View:
    builder = node.builder
    if _is_legacy(node):  # the second input, if any, is `scales`
        roi, scales = None, roi or constant(node["scales"], F32)
    axes = normalize_axes(node.get("axes") or range(x.rank), x.rank)
    lengths, factors = _decode_output_size(node, [x.shape[axis] for axis in axes], scales, sizes)
    resized_lengths = dict(zip(axes, lengths, strict=True))
    output_shape = [resized_lengths.get(axis, length) for axis, length in enumerate(x.shape)]
    check_size(node.outputs[0], output_shape, x.dtype)
    transform = _decode_transform(node)
    is_crop = transform is CoordinateTransform.TF_CROP_AND_RESIZE
    mode = node.get_choice("mode", "nearest", "linear", "bilinear", "cubic")
    if is_crop or mode != "nearest":
        factors = [round_scale(builder, factor) for factor in factors]
    bounds = constant([[0], [1]], F32).broadcast((2, len(axes)))
    if is_crop and roi and roi.size:
        bounds = builder.cast(builder.reshape(roi, (2, len(axes))), F32)
    candidates = (
        ResizedAxis(axis, x.shape[axis], output_shape[axis], scale, transform, bounds.index(1, i))
        for i, (axis, scale) in enumerate(zip(axes, factors, strict=True))
    )
    resized = [
        axis
        for axis in candidates
        if is_crop or axis.static_scale != 1 or axis.output_length != axis.input_length
    ]
    if mode == "nearest":
        result = resize_nearest(builder, x, resized, _decode_rounding(node), TIE_TOLERANCE)
    else:
        kernel = InterpolationFilter(
            cubic_coefficient=node["cubic_coeff_a"] if mode == "cubic" else None,
            antialias=bool(node.get("antialias")),
            exclude_outside=bool(node.get("exclude_outside")),
        )
        result = resize_interpolated(builder, x, resized, kernel)
    for axis in resized if is_crop else ():
        last, fill_value = axis.input_length - 1, constant(node["extrapolation_value"], x.dtype)
        coordinates = orient_vector(axis.compute_coordinates(builder), axis.index, x.rank)
        is_inside = builder.map(lambda v, last=last: (v >= 0) & (v <= last), coordinates)
        result = builder.map(where, is_inside, result, fill_value)
    return result


def _is_legacy(node: OnnxNode) -> bool:
    return node.op_type == "Upsample" or node.opset < 11


def _decode_transform(node: OnnxNode) -> CoordinateTransform:
    if _is_legacy(node):
        return CoordinateTransform.ASYMMETRIC
    name = node.get_choice("coordinate_transformation_mode", *CoordinateTransform)
    return CoordinateTransform(name)


def _decode_rounding(node: OnnxNode) -> NearestRounding | None:
    if _is_legacy(node):
        return None
    return NearestRounding(node.get_choice("nearest_mode", *NearestRounding))


def _decode_output_size(
    node: OnnxNode, input_lengths: list[Extent], scales: View | None, sizes: View | None
) -> tuple[list[Extent], list[Scale]]:
    """Return the output length and the scale of each resized axis."""
    name, value = ("sizes", sizes) if sizes and sizes.size else ("scales", scales)
    if value is None or value.size != len(input_lengths):
        raise ValueError(
            f"{name} must have {len(input_lengths)} values; got {value.size if value else 0!r}"
        )
    value = node.builder.reshape(value, (value.size,))
    if value.is_constant:
        is_empty = np.array([length == 0 for length in input_lengths])
        if not np.all(np.isfinite(value.array) & (value.array > 0) | is_empty):
            raise ValueError(f"{name} must be positive and finite; got {value.array.tolist()}")
    policy = node.get_choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if name == "scales":
        factors = [
            node.shape_values.fold_value(value.index(0, index)) if length != 0 else constant(1, F32)
            for index, length in enumerate(input_lengths)
        ]
        return list(map(partial(_scale_length, node), input_lengths, factors)), [*factors]
    output_lengths = node.read_shape(name, value)
    ratios = list(map(make_ratio, output_lengths, input_lengths))
    if policy == "stretch":
        return output_lengths, [*ratios]
    return _keep_aspect_ratio(node, input_lengths, output_lengths, ratios, policy == "not_larger")


def _keep_aspect_ratio(
    node: OnnxNode, lengths: list[Extent], sizes: list[Extent], ratios: list[Ratio], fits: bool
) -> tuple[list[Extent], list[Scale]]:
    """Scale all `lengths` by one of `ratios`, so that they fit within `sizes`, or cover them."""

    def select_ratio(a: Ratio, b: Ratio) -> Ratio:
        numerators = a.numerator * b.denominator, b.numerator * a.denominator
        return Ratio((minimum if fits else maximum)(*numerators), a.denominator * b.denominator)

    def round_length(length: Extent, size: Extent, scale: Expr) -> Expr:
        # The limit changes no value. It tightens the bounds of a run-time length.
        rounded = cast(scale * length + 0.5, I64)
        return call("min" if fits else "max", rounded, size) if length != 0 else rounded

    ratio = reduce(select_ratio, ratios)
    scale = round_scale(node.builder, ratio)
    results = (
        _read_length(node, node.builder.map(partial(round_length, *pair), scale))
        for pair in zip(lengths, sizes, strict=True)
    )
    return list(results), [ratio] * len(ratios)


def _scale_length(node: OnnxNode, length: Extent, scale: View) -> Extent:
    """The product is rounded to float32 before it is truncated, as in ONNX Runtime."""
    return _read_length(node, node.builder.map(lambda v: cast(v * length, I64), scale))


def _read_length(node: OnnxNode, length: View) -> Extent:
    return node.bound_extent(node.read_extent("an output length", length))
