"""Implicit im2col, for windows that a microkernel cannot unroll along its row.

Once `transforms.window_padding` has materialized the padding along the row, the taps become an axis
of the input view, without a copy. They then count as channels, or as window rows.
"""

from dataclasses import replace

from nbuild.backends.neon.isa.multiply_accumulate import DOT_DEPTH
from nbuild.backends.neon.kernels.iteration_space import (
    IterationSpace,
    concatenate_windows,
    select_window_axes,
)
from nbuild.ir.dims import require_static
from nbuild.ir.dtypes import I8
from nbuild.ir.ops import Conv, Pool, Window
from nbuild.ir.tensor import View

MAX_WINDOW_ROWS = 1024  # their addresses are on the stack
_MAX_UNROLLED_GEMM_TAPS = 7
_MAX_UNROLLED_CHANNELWISE_TAPS = 16
_MAX_INT8_DEPTHWISE_TAPS = 128


def needs_im2col(op: Conv | Pool) -> bool:
    is_gemm = isinstance(op, Conv) and not op.is_depthwise
    max_taps = _MAX_UNROLLED_GEMM_TAPS if is_gemm else _MAX_UNROLLED_CHANNELWISE_TAPS
    return op.window.size[-1] > max_taps or is_shallow(op)


def is_shallow(op: Conv | Pool) -> bool:
    """Whether `op` is an int8 GEMM with too few input channels to fill a lane of SDOT."""
    if not isinstance(op, Conv) or op.is_depthwise:
        return False
    return op.inputs[0].dtype == I8 and op.input_channels < DOT_DEPTH


def lacks_integer_kernel(op: Conv) -> bool:
    """Whether `op` is an int8 convolution that no int8 microkernel runs, even with im2col."""
    x, filters = op.inputs[:2]
    if x.dtype != I8:
        return False
    if op.is_depthwise:
        return op.window.tap_count > _MAX_INT8_DEPTHWISE_TAPS
    return filters.shape[-1] < DOT_DEPTH and (op.groups > 1 or op.window.dilations[-1] > 1)


def apply_im2col(op: Conv, space: IterationSpace) -> tuple[IterationSpace, View]:
    """Return `space` with one tap along the row, and the filters in the matching order."""
    assert space.input
    x, window, filters = _slice_first_taps(space), space.window, op.inputs[1]
    tap_count, tap_stride = window.size[-1], window.dilations[-1] * space.input.strides[-2]
    if op.groups == 1 and (x.shape[-1] == 1 or tap_stride == x.shape[-1] * x.strides[-1]):
        strides = (*x.strides[:-1], x.strides[-1] or tap_stride)
        merged = replace(x, shape=(*x.shape[:-1], tap_count * x.shape[-1]), strides=strides)
        outer_window = select_window_axes(window, range(x.rank - 2))
        window = concatenate_windows(outer_window, Window.make_pointwise(1))
        return replace(space, input=merged, window=window), filters
    if is_shallow(op):  # channels become window rows, and taps become channels
        planes = x.move_axis(-1, -2)
        shape, strides = (*planes.shape, tap_count), (*planes.strides, tap_stride)
        planes = replace(planes, shape=shape, strides=strides)
        return _add_window_axis(space, planes), filters.move_axis(-1, -2)
    return convert_taps_to_rows(space), filters


def convert_taps_to_rows(space: IterationSpace) -> IterationSpace:
    assert space.input
    x, window = _slice_first_taps(space), space.window
    shape = (*x.shape[:-2], window.size[-1], *x.shape[-2:])
    strides = (*x.strides[:-2], window.dilations[-1] * space.input.strides[-2], *x.strides[-2:])
    return _add_window_axis(space, replace(x, shape=shape, strides=strides))


def _slice_first_taps(space: IterationSpace) -> View:
    """Return the input pixel under the first tap of each output pixel."""
    assert space.input
    window = space.window
    return space.input.slice(-2, -window.pads[-1], space.pixel_count, window.strides[-1])


def _add_window_axis(space: IterationSpace, x: View) -> IterationSpace:
    """`x` has an additional axis ahead of its pixels, which the window covers entirely."""
    outer_window = select_window_axes(space.window, range(x.rank - 3))
    size = (require_static(x.shape[-3]), 1)
    window = concatenate_windows(outer_window, Window(size, (1, 1), (1, 1), (0, 0)))
    return replace(space.map_views(lambda view: view.unsqueeze(-3)), input=x, window=window)
