"""The parameters of templates/neon/microkernel.j2: a microkernel's signature and tile loops."""

from collections.abc import Sequence
from dataclasses import dataclass

from nbuild.backends.neon.codegen.addressing import format_column_test
from nbuild.backends.neon.codegen.body import KernelBody
from nbuild.backends.neon.codegen.calls import needs_dims
from nbuild.backends.neon.codegen.channelwise import make_channelwise_body, make_int8_depthwise_body
from nbuild.backends.neon.codegen.elementwise import make_elementwise_body
from nbuild.backends.neon.codegen.epilogue import EpilogueGenerator
from nbuild.backends.neon.codegen.gemm import make_gemm_body
from nbuild.backends.neon.codegen.reduction import make_reduction_body
from nbuild.backends.neon.codegen.resample import make_resample_body
from nbuild.backends.neon.codegen.winograd import (
    make_winograd_input_body,
    make_winograd_output_body,
)
from nbuild.backends.neon.epilogue.lowering import lower_epilogue
from nbuild.backends.neon.isa.vector_types import VECTOR_TYPES
from nbuild.backends.neon.kernels.base import Microkernel, TiledKernel
from nbuild.backends.neon.kernels.channelwise import (
    DepthwiseKernel,
    Int8DepthwiseKernel,
    PoolingKernel,
)
from nbuild.backends.neon.kernels.elementwise import ElementwiseKernel
from nbuild.backends.neon.kernels.gemm import GemmKernel
from nbuild.backends.neon.kernels.reduction import ReductionKernel
from nbuild.backends.neon.kernels.resample import ResampleKernel
from nbuild.backends.neon.kernels.tiles import TileSpan, TileVariant, Tiling
from nbuild.backends.neon.kernels.vector_loops import VectorLoop
from nbuild.backends.neon.kernels.winograd import WinogradInputKernel, WinogradOutputKernel
from nbuild.backends.neon.packing import pack_operands
from nbuild.ir.dims import Extent
from nbuild.ir.dtypes import F16
from nbuild.ir.tensor import View


@dataclass(frozen=True)
class MicrokernelSignature:
    input_scalar: str | None  # None if it takes no input rows
    operand_scalars: dict[str, str]  # by parameter name
    output_scalar: str
    takes_call_index: bool
    takes_dims: bool


@dataclass(frozen=True)
class VariantBranch:
    """A `TileVariant` of a dynamic row."""

    condition: str  # on the C variables `pixel` and `remaining`
    pixel_count: int
    tiles: list[object]  # as in `TileLoops.spans`
    wide_panel_count: int
    wide_tile: object | None


@dataclass(frozen=True)
class TileLoops:
    pixel_count: Extent
    tile_pixels: int
    tile_origin: str
    panel_channels: int
    panels_per_channel_group: Extent
    channel_group_stride: Extent | None  # None if there is one channel group
    full_panel_count: Extent  # of a channel group
    channel_loops: Sequence[VectorLoop]
    has_dynamic_last_panel: bool
    # For each span: its end, and its tile parameters for each of `channel_loops`.
    spans: list[tuple[int, list[object]]]
    branches: list[VariantBranch]  # instead of `spans`, for a dynamic row


@dataclass(frozen=True)
class MicrokernelParams:
    template: str
    signature: MicrokernelSignature
    loops: TileLoops
    body: object  # `KernelBody.params`


def generate_microkernel(tiled: TiledKernel) -> tuple[MicrokernelParams, dict[str, View]]:
    """Return the template's parameters, and the views to pass as the signature's operands."""
    kernel, tiling, space = tiled.kernel, tiled.tiling, tiled.kernel.space
    epilogue = lower_epilogue(
        space.epilogue,
        space.output,
        is_exact=kernel.requires_exact_rounding,
        allows_fp16=kernel.accumulator_type in (F16, None) and kernel.settings.precision == "fp16",
        accumulator_bounds=kernel.bound_accumulators(),
    )
    generator = EpilogueGenerator(kernel, epilogue)
    operands = pack_operands(kernel, tiling, epilogue.accumulator_offsets) | generator.operands
    signature = MicrokernelSignature(
        VECTOR_TYPES[space.input.dtype].scalar if space.input else None,
        {name: VECTOR_TYPES[view.dtype].scalar for name, view in operands.items()},
        VECTOR_TYPES[space.output.dtype].scalar,
        kernel.takes_call_index,
        needs_dims(kernel, operands.values()),
    )
    body = _make_body(kernel, tiling, generator)
    group_stride = tiling.channels_per_channel_group + tiling.channel_gap

    def make_tiles(group: TileSpan | TileVariant) -> list[object]:
        return [*map(body.make_tile, tiling.list_shapes(group))]

    def make_branch(variant: TileVariant) -> VariantBranch:
        is_wide = variant.panel_count > 1
        return VariantBranch(
            condition=_format_condition(kernel, variant),
            pixel_count=len(variant.taps),
            tiles=make_tiles(variant),
            wide_panel_count=variant.panel_count,
            wide_tile=body.make_tile(tiling.make_wide_shape(variant)) if is_wide else None,
        )

    loops = TileLoops(
        space.pixel_count,
        tiling.config.pixel_count,
        body.tile_origin or f"tile * {tiling.config.pixel_count}",
        tiling.config.channel_count,
        tiling.panels_per_channel_group,
        group_stride if tiling.channel_group_count > 1 else None,
        tiling.channels_per_channel_group // tiling.config.channel_count,
        tiling.channel_loops,
        tiling.has_dynamic_last_panel,
        [] if tiling.is_dynamic else [(span.end, make_tiles(span)) for span in tiling.spans],
        [*map(make_branch, tiling.variants)] if tiling.is_dynamic else [],
    )
    return MicrokernelParams(body.template, signature, loops, body.params), operands


def _format_condition(kernel: Microkernel, variant: TileVariant) -> str:
    tests = [f"remaining >= {len(variant.taps)}"]
    if variant.avoids_single_pixel:
        tests.append(f"remaining != {len(variant.taps) + 1}")
    tests += (format_column_test(kernel, column) for column in variant.interior_columns)
    return " && ".join(tests)


def _make_body(kernel: Microkernel, tiling: Tiling, epilogue: EpilogueGenerator) -> KernelBody:
    match kernel:
        case GemmKernel():
            return make_gemm_body(kernel, tiling, epilogue)
        case Int8DepthwiseKernel():
            return make_int8_depthwise_body(kernel, tiling, epilogue)
        case DepthwiseKernel() | PoolingKernel():
            return make_channelwise_body(kernel, tiling, epilogue)
        case ElementwiseKernel():
            return make_elementwise_body(epilogue)
        case ReductionKernel():
            return make_reduction_body(kernel, epilogue)
        case ResampleKernel():
            return make_resample_body(kernel, epilogue)
        case WinogradInputKernel():
            return make_winograd_input_body(kernel, tiling)
        case WinogradOutputKernel():
            return make_winograd_output_body(kernel, epilogue)
    raise TypeError(f"no code generator for {type(kernel).__name__}")
