"""The GEMM microkernel: convolution, matrix product and Winograd's multiplication.

Pixels are the M axis, and output channels the N axis. The K loop runs over window rows, then blocks
of input channels, then taps, then the lanes of a block. One lane of one tap is a *step*: it loads
a weight vector for each accumulator of a pixel, and multiplies it by one input lane of each pixel.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nbuild.arithmetic import align_up, ceil_div
from nbuild.backends.neon.isa.multiply_accumulate import (
    PAIRED_DOT,
    UNPAIRED_DOT,
    MultiplyAccumulateInstruction,
    overflows_paired_dot,
    select_instruction,
)
from nbuild.backends.neon.isa.vector_types import VECTOR_TYPES
from nbuild.backends.neon.kernels.base import AccumulatorBounds, Microkernel, bound_int8_convolution
from nbuild.backends.neon.kernels.iteration_space import IterationSpace, format_window_size
from nbuild.backends.neon.kernels.tiles import TileConfig, Tiling
from nbuild.backends.neon.kernels.vector_loops import VectorLoop, split_into_vectors
from nbuild.backends.neon.settings import NeonSettings
from nbuild.backends.neon.toom_cook import WinogradAxes
from nbuild.ir.dims import Dim, Extent, get_upper_bound, require_static
from nbuild.ir.dtypes import F16, F32, FP16_BLOCK_TERMS, I8, MAX_FP16_TERMS, MAX_SEQUENTIAL_TERMS
from nbuild.ir.ops import Conv, Fused, MatMul
from nbuild.ir.tensor import View


class PackedMatMul(Fused):
    """An int8 MatMul whose right-hand matrix `transforms.runtime_packing` has rearranged."""

    ARITY = 2

    @property
    def kind(self) -> str:
        return "packed_matmul"

    @property
    def multiply_adds(self) -> int:
        return self.output.max_size * get_upper_bound(self.inputs[0].shape[-1])


MatrixProduct = MatMul | PackedMatMul


@dataclass(frozen=True)
class PackedWeights:
    """Constant weights, which `packing` stores panel by panel in the order of the K loop."""

    filters: View  # its elements are in the order `[channels, rows, taps, depth]`
    bias: View | None
    winograd_axes: WinogradAxes | None = None  # the transform to apply to `filters` first

    @cached_property
    def has_bias(self) -> bool:
        return bool(self.bias and self.bias.array.any())


@dataclass(frozen=True)
class MatrixWeights:
    """A run-time matrix, which is read in place, one row per step."""

    matrix: View


GemmWeights = PackedWeights | MatrixWeights


@dataclass(frozen=True, eq=False, kw_only=True)
class GemmKernel(Microkernel):
    instruction: MultiplyAccumulateInstruction
    weights: GemmWeights
    channel_group_count: int = 1
    input_channel_gap: int = 0  # unused channels after each channel group
    output_channel_gap: int = 0
    uses_fast_math: bool = True

    @cached_property
    def depth(self) -> Extent:
        """The input channels of one channel group."""
        return self.input.shape[-1] // self.channel_group_count - self.input_channel_gap

    @cached_property
    def tap_order(self) -> tuple[int, ...]:
        """Taps that read the same input pixels are adjacent, which shortens live ranges."""
        window = self.space.window
        dilation, stride = window.dilations[-1], window.strides[-1]
        return tuple(sorted(range(window.size[-1]), key=lambda tap: tap * dilation % stride))

    @cached_property
    def lane_starts(self) -> list[int]:
        """At the largest depth. The lanes of a run-time depth do not overlap."""
        depth, lane_depth = self.depth, self.instruction.lane_depth
        if isinstance(depth, Dim):
            depth = align_up(get_upper_bound(depth), lane_depth)
        return _list_lane_starts(depth, lane_depth)

    @cached_property
    def lanes_per_block(self) -> int:
        if self.space.window.size[-1] == 1:
            return VECTOR_TYPES[self.input.dtype].lane_count // self.instruction.lane_depth
        if get_upper_bound(abs(self.input.strides[-1])) > 2:  # a planar input
            return 1
        return 2 if self.instruction.emulates_dot else 4

    @cached_property
    def block_depth(self) -> int:
        return self.lanes_per_block * self.instruction.lane_depth

    @cached_property
    def block_count(self) -> Extent:
        """The full blocks in a window row. The remaining lanes follow the block loop."""
        return self.depth // self.block_depth

    @cached_property
    def remainder_lane_starts(self) -> list[int]:
        """The unrolled lanes after the blocks of a static depth, relative to the blocks' end."""
        if isinstance(self.depth, Dim):
            return []
        end = self.depth // self.block_depth * self.block_depth
        return [start - end for start in self.lane_starts[end // self.instruction.lane_depth :]]

    @cached_property
    def remainder_loops(self) -> list[VectorLoop]:
        """The loops of single lanes after the blocks of a run-time depth."""
        if not isinstance(self.depth, Dim):
            return []
        end = self.block_count * self.block_depth
        return split_into_vectors(end, self.depth, self.instruction.lane_depth)

    @cached_property
    def step_count(self) -> Extent:
        lane_count = ceil_div(self.depth, self.instruction.lane_depth)
        return self.space.window_row_count * len(self.tap_order) * lane_count

    @property
    def flush_period(self) -> int:
        """The blocks after which a long float sum is added to a separate total, or 0."""
        step_count = get_upper_bound(self.step_count)
        if self.accumulator_type == F16 and isinstance(self.depth, Dim):
            return FP16_BLOCK_TERMS // self.lanes_per_block if step_count > MAX_FP16_TERMS else 0
        if self.accumulator_type != F32 or step_count <= MAX_SEQUENTIAL_TERMS:
            return 0
        return ceil_div(math.isqrt(step_count), self.lanes_per_block * len(self.tap_order))

    @property
    def folds_zero_point(self) -> bool:
        """Whether the accumulators' initial values subtract the input's zero point."""
        return self.input.dtype == I8 and isinstance(self.weights, PackedWeights)

    @property
    def corrects_padding_rows(self) -> bool:
        """Whether a padding row must cancel its part of the folded zero point."""
        return bool(self.input_zero_point) and self.space.has_padding_rows

    def get_panel_weight_count(self, config: TileConfig) -> Extent:
        return self.step_count * config.channel_count * self.instruction.lane_depth

    def bound_accumulators(self) -> AccumulatorBounds | None:
        if not self.folds_zero_point:
            return None
        assert isinstance(self.weights, PackedWeights) and self.weights.bias
        filters, bias = self.weights.filters, self.weights.bias
        return bound_int8_convolution(filters, bias, self.input_zero_point)

    def make_tiling(self, config: TileConfig) -> Tiling:
        groups = self.channel_group_count, self.output_channel_gap
        return Tiling(self.space, config, self.vector_type.lane_count, self.slides_window, *groups)


def describe_conv_gemm(
    op: Conv, space: IterationSpace, filters: View, settings: NeonSettings
) -> GemmKernel:
    assert space.input
    instruction = select_instruction(space.input.dtype, settings.target)
    if instruction is UNPAIRED_DOT:
        by_depth = filters.array.reshape(-1, require_static(space.input.shape[-1]) // op.groups)
        if not overflows_paired_dot(split_into_lanes(by_depth, instruction.lane_depth)):
            instruction = PAIRED_DOT
    size = format_window_size(space.window)
    return GemmKernel(
        family=f"conv{size}" if size else "pointwise",
        space=space,
        settings=settings,
        accumulator_type=instruction.accumulator_type,
        input_zero_point=op.input_zero_point,
        instruction=instruction,
        weights=PackedWeights(filters, op.inputs[2]),
        channel_group_count=op.groups,
    )


def describe_matmul_gemm(op: MatrixProduct, settings: NeonSettings) -> GemmKernel:
    instruction = select_instruction(op.inputs[0].dtype, settings.target)
    return GemmKernel(
        family="matmul",
        space=IterationSpace.from_op(op),
        settings=settings,
        accumulator_type=instruction.accumulator_type,
        instruction=instruction,
        weights=MatrixWeights(op.inputs[1]),
    )


def split_into_lanes(filters: np.ndarray, lane_depth: int) -> np.ndarray:
    """Reshape `[..., depth]` to `[..., lanes, lane_depth]`, with zeros where lanes overlap."""
    depth = filters.shape[-1]
    if depth % lane_depth == 0:
        return filters.reshape(*filters.shape[:-1], -1, lane_depth)
    starts = _list_lane_starts(depth, lane_depth)
    indices = np.add.outer(starts, np.arange(lane_depth))
    is_first_use = indices >= np.arange(len(starts))[:, None] * lane_depth
    return filters[..., indices] * is_first_use


def _list_lane_starts(depth: int, lane_depth: int) -> list[int]:
    """Return each lane's first input channel. A partial last lane overlaps the previous one."""
    return [min(start, depth - lane_depth) for start in range(0, depth, lane_depth)]
