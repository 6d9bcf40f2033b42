"""Microkernels that slide a window over each channel separately: depthwise convolution, pooling."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from nbuild.arithmetic import ceil_div
from nbuild.backends.neon.isa.multiply_accumulate import DOT_DEPTH
from nbuild.backends.neon.kernels.base import AccumulatorBounds, Microkernel, bound_int8_convolution
from nbuild.backends.neon.kernels.iteration_space import IterationSpace, format_window_size
from nbuild.backends.neon.kernels.reduction import select_accumulator_type
from nbuild.backends.neon.kernels.tiles import TileConfig
from nbuild.backends.neon.settings import NeonSettings
from nbuild.ir.dims import get_upper_bound, require_static
from nbuild.ir.dtypes import I8, I32, get_compute_type
from nbuild.ir.evaluate import get_identity
from nbuild.ir.ops import Conv, Pool
from nbuild.ir.tensor import View


class ChannelwiseKernel(Microkernel):
    """A microkernel whose output channel reads only the same input channel."""

    @property
    def channel_count(self) -> int:
        return require_static(self.space.channel_count)

    def get_padding_row_origin(self, config: TileConfig) -> int:
        """Return the index of the tile's origin in the constant that replaces a padding row."""
        last_pixel, last_tap = config.pixel_count - 1, self.space.window.size[-1] - 1
        offsets = self.get_tap_offset(0, 0), self.get_tap_offset(last_pixel, last_tap)
        return max(get_upper_bound(abs(offset)) for offset in offsets)


@dataclass(frozen=True, eq=False, kw_only=True)
class PoolingKernel(ChannelwiseKernel):
    combine: str

    @property
    def padding_value(self) -> float:
        if self.combine == "max":
            return get_identity("max", get_compute_type(self.input.dtype)).item()
        return self.input_zero_point


@dataclass(frozen=True, eq=False, kw_only=True)
class DepthwiseKernel(ChannelwiseKernel):
    filters: View  # its elements are in the order `[channels, rows, taps]`
    bias: View
    uses_fast_math: bool = True


class Int8DepthwiseKernel(DepthwiseKernel):
    """With SDOT, a lane holds one channel of four window rows. Without it, taps are paired."""

    PANEL_CHANNELS: ClassVar[int] = 16

    @property
    def uses_sdot(self) -> bool:
        return "dotprod" in self.settings.target.features

    @property
    def row_group_count(self) -> int:
        """The groups of four window rows, for SDOT."""
        return ceil_div(self.space.window_row_count, DOT_DEPTH)

    @cached_property
    def can_pair_taps(self) -> bool:
        """Whether the sum of any two of a channel's products fits 16 bits."""
        is_minimum = self.filters.array.reshape(self.channel_count, -1) == -128
        return bool(is_minimum.sum(1).max() < 2)

    def bound_accumulators(self) -> AccumulatorBounds:
        return bound_int8_convolution(self.filters, self.bias, self.input_zero_point)


def describe_depthwise(
    op: Conv, space: IterationSpace, filters: View, settings: NeonSettings
) -> DepthwiseKernel:
    dtype = op.inputs[0].dtype
    kernel_class = Int8DepthwiseKernel if dtype == I8 else DepthwiseKernel
    return kernel_class(
        family=f"depthwise{format_window_size(space.window)}",
        space=space,
        settings=settings,
        accumulator_type=I32 if dtype == I8 else settings.get_arithmetic_type(dtype),
        input_zero_point=op.input_zero_point,
        filters=filters,
        bias=op.inputs[2],
    )


def describe_pooling(op: Pool, space: IterationSpace, settings: NeonSettings) -> PoolingKernel:
    return PoolingKernel(
        family=f"pool_{op.combine}{format_window_size(space.window)}",
        space=space,
        settings=settings,
        accumulator_type=select_accumulator_type(op, settings),
        input_zero_point=op.input_zero_point,
        combine=op.combine,
    )
