"""The parameters of templates/neon/resample.c.j2."""

from dataclasses import dataclass

from nbuild.backends.neon.codegen.addressing import format_offset
from nbuild.backends.neon.codegen.body import KernelBody, name_accumulators
from nbuild.backends.neon.codegen.epilogue import EpilogueGenerator
from nbuild.backends.neon.codegen.vector_builder import StridedAccess, VectorBuilder
from nbuild.backends.neon.kernels.resample import ResampleKernel
from nbuild.backends.neon.kernels.tiles import TileShape
from nbuild.ir.dims import Extent
from nbuild.ir.dtypes import F32


@dataclass(frozen=True)
class ResampleParams:
    tap_count: Extent
    pixel_stride: Extent
    channel_offset: str


@dataclass(frozen=True)
class ResampleTile:
    load_code: str  # loads from the input pixel `x`
    inputs: dict[str, str]  # the loaded vector, by accumulator
    epilogue: str


def make_resample_body(kernel: ResampleKernel, epilogue: EpilogueGenerator) -> KernelBody:
    dtype, (pixel_stride, channel_stride) = kernel.input.dtype, kernel.input.strides[-2:]

    def make_tile(shape: TileShape) -> ResampleTile:
        builder, (accumulators,) = VectorBuilder(), name_accumulators(shape)
        access = StridedAccess(
            "x", 0, shape.channel_count, dtype, channel_stride, 0 if shape.is_masked else None
        )
        inputs = dict(zip(accumulators, builder.load_as(access, F32), strict=True))
        epilogue_code = epilogue.generate(
            1, shape.channel_count, [accumulators], is_masked=shape.is_masked
        )
        return ResampleTile(builder.code, inputs, epilogue_code)

    channel_offset = format_offset([("channel", channel_stride)])
    params = ResampleParams(kernel.tap_count, pixel_stride, channel_offset)
    return KernelBody("neon/resample.c.j2", params, make_tile)
