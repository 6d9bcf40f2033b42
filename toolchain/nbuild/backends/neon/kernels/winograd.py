"""The microkernels of Winograd's three operations. A transform's tile is one Winograd tile."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from nbuild.backends.neon.isa.multiply_accumulate import select_instruction
from nbuild.backends.neon.kernels.base import AccumulatorBounds, FoldedImage, bound_int8_convolution
from nbuild.backends.neon.kernels.channelwise import ChannelwiseKernel
from nbuild.backends.neon.kernels.gemm import GemmKernel, PackedWeights
from nbuild.backends.neon.kernels.iteration_space import IterationSpace
from nbuild.backends.neon.kernels.tiles import TileConfig, Tiling
from nbuild.backends.neon.settings import NeonSettings
from nbuild.backends.neon.toom_cook import LinearTerms
from nbuild.backends.neon.winograd_ops import (
    WinogradGemm,
    WinogradInputTransform,
    WinogradOp,
    WinogradOutputTransform,
)
from nbuild.ir.dtypes import I16, I32
from nbuild.ir.ops import FastMath, Window
from nbuild.ir.tensor import View


@dataclass(frozen=True, eq=False, kw_only=True)
class WinogradTransformKernel(ChannelwiseKernel):
    """If `op.is_folded`, each row of tiles sees the whole image, and locates its pixels itself."""

    op: WinogradOp

    @property
    def takes_call_index(self) -> bool:
        return self.op.is_folded or super().takes_call_index

    @property
    def is_integer(self) -> bool:
        return self.accumulator_type in (I16, I32)

    @cached_property
    def coefficients(self) -> list[float]:
        """The distinct magnitudes other than 1. Float kernels hold them in the lanes of vectors."""
        magnitudes: list[float] = []

        def record(terms: LinearTerms) -> str:
            magnitudes.extend(abs(factor) for factor, _ in terms if abs(factor) != 1)
            return ""

        is_input = isinstance(self.op, WinogradInputTransform)
        for axis in self.op.axes:
            transform = axis.transform_input if is_input else axis.transform_output
            transform([""] * axis.point_count, record)
        return list(dict.fromkeys(magnitudes))


class WinogradInputKernel(WinogradTransformKernel):
    """It stores every point itself, and has no epilogue."""

    def make_tiling(self, config: TileConfig) -> Tiling:
        return replace(super().make_tiling(config), slides_window=not self.op.is_folded)


class WinogradOutputKernel(WinogradTransformKernel):
    slides_window: ClassVar[bool] = False

    @property
    def rows_per_call(self) -> int:
        return self.op.axes[0].output_count

    @property
    def needs_outlier_guard(self) -> bool:
        return FastMath.GUARDED_TRANSFORM in self.op.fast_math and not self.is_integer

    def bound_accumulators(self) -> AccumulatorBounds | None:
        if not self.is_integer:
            return None
        _, filters, bias = self.op.conv.inputs[:3]
        return bound_int8_convolution(filters, bias, self.op.conv.input_zero_point)

    def make_tiling(self, config: TileConfig) -> Tiling:
        tiling = super().make_tiling(config)
        if self.op.is_folded:  # its pixels are the tiles of the input
            return replace(tiling, space=replace(self.space, output=self.input))
        return replace(tiling, has_fixed_origins=True)


def describe_winograd_input(
    op: WinogradInputTransform, settings: NeonSettings
) -> WinogradInputKernel:
    size = tuple(axis.point_count for axis in op.axes)
    # `pixel` is a tile's index, or its first output pixel in a folded row.
    strides = tuple(1 if op.is_folded else axis.output_count for axis in op.axes)
    dilations = (1, op.conv.window.dilations[1])
    space = IterationSpace.from_op(op, Window(size, strides, dilations, op.conv.window.pads))
    if op.is_folded:
        space = replace(space, input=_repeat_row(op.inputs[0], op.output))
    return WinogradInputKernel(
        family=_format_family(op),
        space=space,
        settings=settings,
        accumulator_type=op.output.dtype,
        input_zero_point=op.conv.input_zero_point,
        op=op,
    )


def describe_winograd_gemm(
    op: WinogradGemm, settings: NeonSettings, keeps_rows: bool
) -> GemmKernel:
    """Each point is a channel group."""
    space = IterationSpace.from_op(op, Window.make_pointwise())
    instruction = select_instruction(op.inputs[0].dtype, settings.target)
    filters = op.conv.inputs[1]
    return GemmKernel(
        family=op.kind,
        space=space if keeps_rows else space.coalesce_rows(),
        settings=settings,
        accumulator_type=instruction.accumulator_type,
        folded_image=_describe_folded_image(op) if keeps_rows else None,
        instruction=instruction,
        weights=PackedWeights(filters, None, op.axes),
        channel_group_count=op.point_count,
        input_channel_gap=op.point_strides[0] - op.conv.input_channels,
        output_channel_gap=op.point_strides[1] - op.conv.output_channels,
    )


def describe_winograd_output(
    op: WinogradOutputTransform, settings: NeonSettings
) -> WinogradOutputKernel:
    space = IterationSpace.from_op(op, Window.make_pointwise())
    if op.is_folded:
        space = space.map_views(lambda view: _repeat_row(view, op.inputs[0]))
    return WinogradOutputKernel(
        family=_format_family(op),
        space=space,
        settings=settings,
        accumulator_type=op.inputs[0].dtype,
        uses_fast_math=True,
        folded_image=_describe_folded_image(op),
        op=op,
    )


def _describe_folded_image(op: WinogradOp) -> FoldedImage | None:
    """The input transform does not take it, because the GEMM's last tile may read further."""
    if not op.is_folded:
        return None
    width, dilation = op.conv.output.shape[2], op.conv.window.dilations[1]
    return FoldedImage(width, op.axes[1].output_count, dilation)


def _repeat_row(image: View, tiles: View) -> View:
    return image.broadcast((*tiles.shape[:2], *image.shape[2:]))


def _format_family(op: WinogradOp) -> str:
    return f"{op.kind}{op.axes[0].point_count}x{op.axes[1].point_count}"
