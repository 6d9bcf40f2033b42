"""Winograd's algorithm: a stride-1 convolution with fewer multiplications.

The output is cut into tiles. With the matrices of `toom_cook`, a tile is

    Y = A^T [ sum over input channels of (G g G^T) * (B^T d B) ] A

where d is the input under the tile, and g a filter. The input transform computes B^T d B. At each
of its points, the sum over channels is a matrix product with the filters, which are transformed at
build time. The output transform applies A, and then the convolution's epilogue. F(4x4, 3x3) takes
36 multiplications for 16 outputs, instead of 144.

In int8 it is exact: both operands of the product fit 16 bits, and the output transform works
modulo 2^32 before it divides out the gain of G.

A 1-D convolution on a dynamic row may be *folded*: its tiles form short rows, so that the three
steps can be a cascade. A folded tile may have a dilation d. Its inputs and outputs are then d
pixels apart, and d consecutive tiles interleave.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import TypeVar

import numpy as np

from nbuild.arithmetic import align_up, ceil_div
from nbuild.backends.neon.cost_model.cache import CACHE_LINE_BYTES
from nbuild.backends.neon.settings import NeonSettings
from nbuild.backends.neon.sizes import TYPICAL
from nbuild.backends.neon.toom_cook import (
    WinogradAxes,
    list_float_transforms,
    list_integer_transforms,
    list_long_transforms,
)
from nbuild.backends.neon.winograd_ops import (
    WinogradGemm,
    WinogradInputTransform,
    WinogradOp,
    WinogradOutputTransform,
)
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dims import Dim
from nbuild.ir.dtypes import F16, F32, I8, I16, I32, I64, MAX_FP16_TERMS, DType, get_compute_type
from nbuild.ir.expr import arg
from nbuild.ir.ops import Conv, FastMath, Op
from nbuild.ir.tensor import Tensor, View, constant

_OpT = TypeVar("_OpT", bound=WinogradOp)

_MIN_CHANNELS = 8
_FOLDED_ROW_TILES = 24  # enough to amortize the weights, which each row reads again
_MAX_INTEGER_SUM = 2**25  # the gain of 24 * 24 is 2^6 * 9, and the 2^6 takes six of the 31 bits


def propose_winograd(op: Op, settings: NeonSettings) -> Iterator[list[Op]]:
    if not (isinstance(op, Conv) and _has_winograd_shape(op)):
        return
    is_dense, is_sequence = set(op.window.dilations) == {1}, _is_dynamic_sequence(op)
    if not ((is_dense or is_sequence) and _is_numerically_safe(op)):
        return
    dtype = op.inputs[0].dtype
    list_transforms = list_integer_transforms if dtype == I8 else list_float_transforms
    verticals, horizontals = map(list_transforms, op.window.size)
    if is_sequence and dtype == F32:
        horizontals += list_long_transforms(op.window.size[1])
    for vertical, horizontal in product(verticals, horizontals):
        # Six points cost fp16 about two bits, which the gain on a small image does not justify.
        is_small_for_six_points = any(
            axis.point_count > 4 and TYPICAL.evaluate(extent) <= 2 * axis.output_count
            for axis, extent in zip((vertical, horizontal), op.output.shape[1:3], strict=True)
        )
        if dtype == F16 and is_small_for_six_points:
            continue
        if is_dense:
            yield _split_conv(op, (vertical, horizontal), is_folded=False)
        if is_sequence:
            yield _split_conv(op, (vertical, horizontal), is_folded=True)


def _has_winograd_shape(op: Conv) -> bool:
    x, window = op.inputs[0], op.window
    return (
        x.rank == 4
        and op.groups == 1
        and window.tap_count > 1
        and set(window.strides) == {1}
        and min(op.input_channels, op.output_channels) >= _MIN_CHANNELS
        and x.has_dense_rows
    )


def _is_dynamic_sequence(op: Conv) -> bool:
    (_, input_height, _, _), (_, height, width, _) = op.inputs[0].shape, op.output.shape
    is_one_row = input_height == height == op.window.size[0] == 1 and op.window.pads[0] == 0
    return is_one_row and isinstance(width, Dim)


def _is_numerically_safe(op: Conv) -> bool:
    x, filters = op.inputs[:2]
    if x.dtype == I8:
        max_sum = np.abs(filters.array.astype(I16)).sum((1, 2, 3), I64).max() * 255
        return bool(max_sum < _MAX_INTEGER_SUM)
    return bool(
        op.fast_math & (FastMath.TRANSFORM | FastMath.GUARDED_TRANSFORM)
        and (x.dtype == F32 or op.input_channels <= MAX_FP16_TERMS)
        and np.isfinite(filters.array).all()
    )


def _split_conv(op: Conv, axes: WinogradAxes, is_folded: bool) -> list[Op]:
    x, _, bias = op.inputs[:3]
    (batch, *extents, _), channel_count = op.output.shape, op.output_channels
    tile_counts = [ceil_div(n, axis.output_count) for n, axis in zip(extents, axes, strict=True)]
    if is_folded:
        row_tiles = align_up(_FOLDED_ROW_TILES, op.window.dilations[1])
        tile_counts = [ceil_div(extents[1], row_tiles * axes[1].output_count), row_tiles]
    point_count = math.prod(axis.point_count for axis in axes)

    def allocate_points(channels: int, dtype: DType) -> tuple[View, int]:
        # A cache line between large points keeps them from mapping to the same few cache sets.
        is_large = channels * dtype.itemsize >= 4 * CACHE_LINE_BYTES
        point_stride = channels + is_large * CACHE_LINE_BYTES // dtype.itemsize
        shape = (batch, *tile_counts, point_count * point_stride)
        return Tensor(op.output.tensor.name, shape, dtype).view(), point_stride

    transformed, input_stride = allocate_points(
        op.input_channels, I16 if x.dtype == I8 else x.dtype
    )
    products, output_stride = allocate_points(channel_count, I32 if x.dtype == I8 else x.dtype)

    def make_op(op_class: type[_OpT], source: View, result: View, accumulator: DType) -> _OpT:
        return op_class(
            inputs=(source,),
            outputs=(result,),
            sources=op.sources,
            backend=op.backend,
            fast_math=op.fast_math,
            accumulator=accumulator,
            epilogue=arg(0, accumulator),
            conv=op,
            axes=axes,
            point_strides=(input_stride, output_stride),
            is_folded=is_folded,
        )

    epilogue = BoundExpr.from_op(op)
    if x.dtype != I8 and bias.array.any():
        epilogue = epilogue.add_to_result(constant(bias.array, F32).broadcast(op.output.shape), F32)
    first_input = transformed.slice(-1, 0, x.shape[-1])
    first_product = products.slice(-1, 0, channel_count)
    return [
        make_op(WinogradInputTransform, x, first_input, get_compute_type(transformed.dtype)),
        make_op(WinogradGemm, transformed, products, op.accumulator),
        epilogue.apply_to(
            make_op(WinogradOutputTransform, first_product, op.output, op.accumulator)
        ),
    ]
