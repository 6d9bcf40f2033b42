"""An operation as rows of pixels of channels: the iteration space of every microkernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nbuild.backends.neon.sizes import TYPICAL
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dims import Dim, Extent, get_upper_bound, is_static
from nbuild.ir.expr import arg
from nbuild.ir.ops import FastMath, Map, Op, Window
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import View, coalesce_axes


@dataclass(frozen=True)
class IterationSpace:
    """Views are `[*outer, pixels, channels]`. The window covers every axis but the last."""

    output: View
    epilogue: BoundExpr  # argument 0 is the kernel's accumulator
    input: View | None  # None if the kernel is only an epilogue
    window: Window
    fast_math: FastMath

    @staticmethod
    def from_op(op: Op, window: Window | None = None) -> IterationSpace:
        """`window` is that of a convolution or a pooling, without the batch axis."""
        if isinstance(op, Map):
            args = [arg(index + 1, view.dtype) for index, view in enumerate(op.inputs)]
            epilogue, x = BoundExpr(op.expr.bind(args), (None, *op.inputs)), None
        else:
            epilogue, x = BoundExpr.from_op(op), op.inputs[0]
        if window:
            window = concatenate_windows(Window.make_pointwise(1), window)
        else:
            window = Window.make_pointwise(op.output.rank - 1)
        return IterationSpace(op.output, epilogue, x, window, op.fast_math)

    @property
    def outer_shape(self) -> Shape:
        return self.output.shape[:-2]

    @property
    def pixel_count(self) -> Extent:
        return self.output.shape[-2]

    @property
    def channel_count(self) -> Extent:
        return self.output.shape[-1]

    @property
    def window_row_count(self) -> int:
        """The input rows that one output row reads."""
        return math.prod(self.window.size[:-1])

    @property
    def views(self) -> list[View]:
        return [self.output, *self.epilogue.operands, *filter(None, [self.input])]

    @cached_property
    def has_dynamic_rows(self) -> bool:
        """Whether the length of an input or output row is known only at run time."""
        return not is_static(view.shape[-2] for view in filter(None, (self.output, self.input)))

    @cached_property
    def has_padding_rows(self) -> bool:
        return any(any(self.get_padding(axis)) for axis in range(len(self.outer_shape)))

    @cached_property
    def valid_tap_fraction(self) -> float:
        """The fraction of all taps that are not padding, along the static axes."""
        assert self.input
        fraction = 1.0
        for axis, size in enumerate(self.window.size):
            input_length, output_length = self.input.shape[axis], self.output.shape[axis]
            if isinstance(input_length, Dim) or isinstance(output_length, Dim):
                continue
            if any(self.get_padding(axis)):
                taps = np.arange(size) * self.window.dilations[axis] - self.window.pads[axis]
                origins = np.arange(output_length) * self.window.strides[axis]
                indices = np.add.outer(taps, origins)
                fraction *= float(np.mean((indices >= 0) & (indices < input_length)))
        return fraction

    def get_padding(self, axis: int) -> tuple[int, int]:
        """Return the largest (leading, trailing) padding along `axis` of the window."""
        return self._paddings[axis]

    def get_column(self, pixel: int, tap: int) -> int:
        """Return the input pixel under `tap` of output `pixel`, relative to a tile's origin."""
        window = self.window
        return pixel * window.strides[-1] + tap * window.dilations[-1] - window.pads[-1]

    def with_views(self, views: Sequence[View]) -> IterationSpace:
        """Replace `self.views`. The window becomes pointwise."""
        output, *operands = views
        x = operands.pop() if self.input else None
        epilogue = BoundExpr(self.epilogue.expr, (None, *operands))
        window = Window.make_pointwise(output.rank - 1)
        return IterationSpace(output, epilogue, x, window, self.fast_math)

    def map_views(self, function: Callable[[View], View]) -> IterationSpace:
        return self.with_views([function(view) for view in self.views])

    def coalesce_rows(self) -> IterationSpace:
        """Return a pointwise space with as few and as long rows as its strides allow."""
        order = self.output.permute(range(self.output.rank - 1)).get_memory_order()
        views = coalesce_axes((view.permute([*order, -1]) for view in self.views), len(order))
        space = self.with_views([view if view.rank > 1 else view.unsqueeze(0) for view in views])
        extents = [*map(TYPICAL.evaluate, space.output.shape[:-1])]
        if extents[-1] >= 4 or not space.outer_shape:
            return space
        longest = extents.index(max(extents))
        return space.map_views(lambda view: view.move_axis(longest, -2))

    def try_remove_window(self) -> IterationSpace | None:
        """Express an unpadded window of one tap as a strided slice of the input."""
        axes, x = range(len(self.window.size)), self.input
        if not x or self.window.tap_count > 1 or any(any(self.get_padding(axis)) for axis in axes):
            return None
        for axis in axes:
            start = self.window.get_input_index(axis, 0, 0)
            x = x.slice(axis, start, self.output.shape[axis], self.window.strides[axis])
        return replace(self, input=x, window=Window.make_pointwise(len(axes)))

    @cached_property
    def _paddings(self) -> list[tuple[int, int]]:
        assert self.input
        lengths = zip(self.input.shape[:-1], self.output.shape[:-1], strict=True)
        paddings = (self.window.get_padding(axis, *pair) for axis, pair in enumerate(lengths))
        return [(leading, get_upper_bound(trailing)) for leading, trailing in paddings]


def concatenate_windows(*windows: Window) -> Window:
    fields = ((window.size, window.strides, window.dilations, window.pads) for window in windows)
    return Window(*(sum(parts, ()) for parts in zip(*fields, strict=True)))


def select_window_axes(window: Window, axes: Sequence[int]) -> Window:
    fields = (window.size, window.strides, window.dilations, window.pads)
    return Window(*(tuple(field[axis] for axis in axes) for field in fields))


def format_window_size(window: Window) -> str:
    return "x".join(str(size) for size in window.size if size > 1)


def is_single_dynamic_row(shape: Shape) -> bool:
    """Whether an image is one row of run-time length. Its rolling buffer would hold all of it."""
    return len(shape) == 4 and shape[1] == 1 and isinstance(shape[2], Dim)


def is_transposed(view: View) -> bool:
    """Whether the pixels of `view` are contiguous and its channels are not."""
    return view.strides[-2] == 1 and view.strides[-1] not in (0, 1)
