"""The geometry of the sliding windows of convolution and pooling."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

from nbuild.arithmetic import ceil_div
from nbuild.frontend.common.axes import orient_vector
from nbuild.frontend.common.constants import arange, check_table_size, generate_indices
from nbuild.frontend.common.movement import pad
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent, get_bounds, is_static, maximum, minimum
from nbuild.ir.dtypes import I64
from nbuild.ir.expr import Expr, where
from nbuild.ir.ops import Window
from nbuild.ir.shapes import Shape, compute_dense_strides, require_static_shape
from nbuild.ir.tensor import View, constant

# For each result of a padding with zeros: the unpadded view, and the leading pads of its axes.
ZeroPaddings = dict[View, tuple[View, Shape]]


class PaddingMode(Enum):
    EXPLICIT = auto()
    VALID = auto()  # no padding
    SAME_UPPER = auto()  # ceil(length / stride) outputs; an odd total has the extra pad at the end
    SAME_LOWER = auto()  # the same, with the extra pad at the start


@dataclass(frozen=True)
class WindowGeometry:
    """A window with resolved padding.

    With a SAME mode and a stride, a leading pad can depend on a run-time length. `window.pads` has
    the lower bounds of `leading_pads`, and `materialize_dynamic_pads` supplies the remainder.
    """

    window: Window
    leading_pads: Shape
    trailing_pads: Shape
    input_size: Shape  # the lengths of the spatial axes
    output_size: Shape

    def compute_starts(self, builder: Builder, axis: int) -> View:
        """Return the int64 input index along `axis` of the first tap of each output."""
        stride, leading = self.window.strides[axis], self.leading_pads[axis]
        return builder.map(
            lambda index: index * stride - leading,
            generate_indices(builder, self.output_size[axis]),
        )

    def compute_flat_tap_indices(self, builder: Builder, is_column_major: bool = False) -> View:
        """Return int64 indices over all axes, `[outputs, taps]`, with -1 for padding."""
        window, rank, step = self.window, len(self.input_size), -1 if is_column_major else 1
        check_table_size(*self.output_size, *window.size)
        strides, indices = compute_dense_strides(self.input_size[::step])[::step], constant(0, I64)
        for axis in range(rank):

            def add_axis(outer: Expr, start: Expr, tap: Expr, axis: int = axis) -> Expr:
                inner = start + tap * window.dilations[axis]
                is_inside = (outer >= 0) & (inner >= 0) & (inner < self.input_size[axis])
                return where(is_inside, outer + inner * strides[axis], -1)

            starts = orient_vector(self.compute_starts(builder, axis), axis, 2 * rank)
            taps = orient_vector(arange(window.size[axis]), rank + axis, 2 * rank)
            indices = builder.map(add_axis, indices, starts, taps)
        return builder.reshape(indices, (math.prod(self.output_size), window.tap_count))


def compute_geometry(
    builder: Builder,
    input_size: Shape,
    window: Window,
    trailing_pads: Shape,
    mode: PaddingMode,
    ceil_mode: bool,
) -> WindowGeometry:
    """Resolve the padding and the output size. The given pads apply only in the explicit mode.

    `ceil_mode` rounds the output size up, unless the last window would start after the input.
    """
    leading, trailing, output_size = list[Extent](window.pads), list(trailing_pads), []
    for axis, (length, stride) in enumerate(zip(input_size, window.strides, strict=True)):
        extent = window.get_extent(axis)
        if mode is not PaddingMode.EXPLICIT:
            same_padding = maximum((length - 1) // stride * stride + extent - length, 0)
            total_padding = 0 if mode is PaddingMode.VALID else same_padding
            leading[axis] = (total_padding + (mode is PaddingMode.SAME_LOWER)) // 2
            trailing[axis] = total_padding - leading[axis]
        padded_length = leading[axis] + length + trailing[axis]
        output_length = (padded_length - extent) // stride + 1
        if mode in (PaddingMode.SAME_UPPER, PaddingMode.SAME_LOWER):
            output_length = ceil_div(length, stride)
        elif ceil_mode:
            rounded_up = ceil_div(padded_length - extent, stride) + 1
            start_count = ceil_div(leading[axis] + length, stride)
            output_length = maximum(rounded_up - 1, minimum(rounded_up, start_count))
        message = (
            f"the dilated kernel of extent {extent} must fit the padded input on spatial axis "
            f"{axis}: the output length must be at least {{}}; got {{}}"
        )
        output_size.append(_require_positive(builder, output_length, message))
    window = replace(window, pads=tuple(get_bounds(each)[0] for each in leading))
    return WindowGeometry(window, tuple(leading), tuple(trailing), input_size, tuple(output_size))


def compute_transposed_geometry(
    builder: Builder,
    input_size: Shape,
    window: Window,
    trailing_pads: Shape,
    mode: PaddingMode,
    output_padding: Shape,
    requested_size: Shape = (),
) -> tuple[Window, Shape]:
    """Return the window of the forward convolution, and the output size of its transpose.

    A `requested_size` or a SAME mode overrides the given pads.
    """
    leading, output_size = list(window.pads), []
    for axis, (length, stride) in enumerate(zip(input_size, window.strides, strict=True)):
        full_length = (length - 1) * stride + window.get_extent(axis) + output_padding[axis]
        output_length = full_length - leading[axis] - trailing_pads[axis]
        if requested_size or mode in (PaddingMode.SAME_UPPER, PaddingMode.SAME_LOWER):
            same_length = minimum(length * stride, full_length)
            output_length = requested_size[axis] if requested_size else same_length
            total_padding = maximum(full_length - output_length, 0)
            if not isinstance(total_padding, int):
                raise ValueError(
                    f"a fixed output shape requires a static input length on spatial axis {axis}; "
                    f"got {length!r}"
                )
            leading[axis] = (total_padding + (mode is not PaddingMode.SAME_UPPER)) // 2
        message = f"the output length on spatial axis {axis} must be at least {{}}; got {{}}"
        output_size.append(_require_positive(builder, output_length, message))
    return replace(window, pads=tuple(leading)), tuple(output_size)


def _require_positive(builder: Builder, length: Extent, message: str) -> Extent:
    builder.require_at_most(1, length, message)
    return 1 if get_bounds(length)[1] == 1 else length


def materialize_dynamic_pads(
    builder: Builder, x: View, geometry: WindowGeometry, fill_value: View | None = None
) -> View:
    """Pad the image `x` with the part of the leading pads that `geometry.window` lacks."""
    pairs = zip(geometry.leading_pads, geometry.window.pads, strict=True)
    leading = (0, 0, *(total - static for total, static in pairs))
    return pad(builder, x, leading, (0,) * x.rank, fill_value) if any(leading) else x


def absorb_zero_padding(x: View, window: Window, paddings: ZeroPaddings) -> tuple[View, Window]:
    """If `x` is an image padded with zeros, move that padding into a window that sums."""
    if x in paddings:
        unpadded, leading = paddings[x]
        if unpadded.shape[:2] == x.shape[:2] and is_static(leading):
            pads = map(sum, zip(window.pads, require_static_shape(leading[2:]), strict=True))
            return unpadded, replace(window, pads=tuple(pads))
    return x, window
