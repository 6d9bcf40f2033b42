"""The parameters of templates/neon/gemm.c.j2."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from nbuild.backends.neon.codegen.addressing import format_offset, format_window_offset
from nbuild.backends.neon.codegen.body import (
    KernelBody,
    format_initial_value,
    guard_access,
    load_initial_values,
    name_accumulators,
)
from nbuild.backends.neon.codegen.epilogue import EpilogueGenerator
from nbuild.backends.neon.codegen.vector_builder import StridedAccess, format_load
from nbuild.backends.neon.cost_model.cache import CACHE_LINE_BYTES
from nbuild.backends.neon.isa.vector_types import VECTOR_TYPES, VectorType
from nbuild.backends.neon.kernels.gemm import GemmKernel, MatrixWeights, PackedWeights
from nbuild.backends.neon.kernels.gemm_steps import (
    GemmStep,
    plan_block_steps,
    plan_remainder_steps,
    plan_single_step,
)
from nbuild.backends.neon.kernels.tiles import TileShape, Tiling
from nbuild.backends.neon.kernels.vector_loops import VectorLoop
from nbuild.ir.dims import Extent, require_static

_PREFETCH_DISTANCE_LINES = 8
_MIN_PREFETCH_PIXELS = 3


@dataclass(frozen=True)
class GemmParams:
    element: VectorType
    accumulator: VectorType
    intrinsic: str
    row_count: int
    has_padding_rows: bool
    input_offset: str  # of the tile in an input row
    panel_offset: str  # of the panel's weights
    block_count: Extent
    block_stride: Extent  # in the input
    lane_stride: Extent  # in the input
    flush_period: int


@dataclass(frozen=True)
class UnrolledStep:
    input_loads: dict[int, str]  # by register
    weight_loads: list[str]  # by vector
    inputs: dict[int, tuple[int, int]]  # (register, lane) by pixel


@dataclass(frozen=True)
class UnrolledBlock:
    steps: list[UnrolledStep]
    weight_count: Extent


@dataclass(frozen=True)
class GemmTile:
    initial_values: dict[str, str]  # by accumulator
    reads_input: bool
    padding_corrections: dict[str, str]  # by accumulator: an offset into `initial_values`
    row_weight_count: Extent
    prefetch_offsets: Sequence[int]
    block: UnrolledBlock
    remainder: UnrolledBlock  # of a static depth
    remainder_loops: list[tuple[VectorLoop, UnrolledBlock]]  # of a run-time depth
    epilogue: str


@dataclass(frozen=True)
class _WeightLayout:
    """How the K loop reads a panel of one weight format."""

    step_stride: Extent
    vectors: list[tuple[Extent, int]]  # the offset and the elements of each vector of a step
    is_masked: bool = False


def make_gemm_body(kernel: GemmKernel, tiling: Tiling, epilogue: EpilogueGenerator) -> KernelBody:
    channel_stride, lane_depth = kernel.input.strides[-1], kernel.instruction.lane_depth
    group_stride = (kernel.depth + kernel.input_channel_gap) * channel_stride
    group_term = (f"panel / {tiling.panels_per_channel_group}", group_stride)
    params = GemmParams(
        element=VECTOR_TYPES[kernel.input.dtype],
        accumulator=kernel.vector_type,
        intrinsic=kernel.instruction.intrinsic,
        row_count=kernel.space.window_row_count,
        has_padding_rows=kernel.space.has_padding_rows,
        input_offset=format_window_offset(kernel, *[group_term] * (kernel.channel_group_count > 1)),
        panel_offset=_format_panel_offset(kernel, tiling),
        block_count=kernel.block_count,
        block_stride=kernel.block_depth * channel_stride,
        lane_stride=lane_depth * channel_stride,
        flush_period=kernel.flush_period,
    )

    def make_tile(shape: TileShape) -> GemmTile:
        layout, accumulators = _get_weight_layout(kernel, tiling, shape), name_accumulators(shape)
        block_steps = plan_block_steps(kernel, shape) if kernel.block_count else []
        block = _unroll_steps(kernel, shape, layout, block_steps)
        prefetches = tiling.config.prefetches_weights and shape.pixel_count >= _MIN_PREFETCH_PIXELS
        return GemmTile(
            initial_values=_load_initial_values(kernel, tiling, shape),
            reads_input=shape.reads_input,
            padding_corrections=_format_padding_corrections(kernel, tiling, shape),
            row_weight_count=kernel.step_count // params.row_count * layout.step_stride,
            prefetch_offsets=_list_prefetch_offsets(kernel, block) if prefetches else (),
            block=block,
            remainder=_unroll_steps(kernel, shape, layout, plan_remainder_steps(kernel, shape)),
            remainder_loops=[
                (
                    loop,
                    _unroll_steps(
                        kernel, shape, layout, [plan_single_step(kernel, shape)], loop.is_masked
                    ),
                )
                for loop in kernel.remainder_loops
            ],
            epilogue=epilogue.generate(
                shape.pixel_count, shape.channel_count, accumulators, is_masked=shape.is_masked
            ),
        )

    return KernelBody("neon/gemm.c.j2", params, make_tile)


def _format_panel_offset(kernel: GemmKernel, tiling: Tiling) -> str:
    match kernel.weights:
        case PackedWeights():
            return format_offset([("panel", kernel.get_panel_weight_count(tiling.config))])
        case MatrixWeights():
            return format_offset([("channel", kernel.instruction.lane_depth)])


def _get_weight_layout(kernel: GemmKernel, tiling: Tiling, shape: TileShape) -> _WeightLayout:
    size = kernel.instruction.weight_count
    match kernel.weights:
        case PackedWeights():  # a wide tile reads several panels side by side
            panel_stride = kernel.get_panel_weight_count(tiling.config)
            width = min(shape.vector_count, tiling.config.channel_count // shape.lane_count)
            positions = (divmod(vector, width) for vector in range(shape.vector_count))
            offsets = (panel * panel_stride + vector * size for panel, vector in positions)
            return _WeightLayout(width * size, [(offset, size) for offset in offsets])
        case MatrixWeights(matrix):
            is_padded = kernel.instruction.lane_depth > 1  # by run-time packing
            end = shape.vector_count * size if is_padded else shape.channel_count
            vectors = [(offset, min(size, end - offset)) for offset in range(0, end, size)]
            return _WeightLayout(matrix.strides[-2], [*vectors], shape.is_masked and not is_padded)


def _unroll_steps(
    kernel: GemmKernel,
    shape: TileShape,
    layout: _WeightLayout,
    steps: Sequence[GemmStep],
    masks_inputs: bool = False,
) -> UnrolledBlock:
    dtype = kernel.instruction.element_type
    input_tail, weight_tail = 0 if masks_inputs else None, 0 if layout.is_masked else None
    unrolled = []
    for index, step in enumerate(steps):
        input_loads = {}
        for register, (region, offset, count) in step.loads.items():
            access = StridedAccess("x", region.origin + offset, count, dtype, tail_index=input_tail)
            input_loads[register] = format_load(
                guard_access(kernel, shape, region.guarded_column, access)
            )
        start = index * layout.step_stride
        weight_loads = [
            format_load(StridedAccess("w", start + offset, size, dtype, tail_index=weight_tail))
            for offset, size in (layout.vectors if step.inputs else ())
        ]
        unrolled.append(UnrolledStep(input_loads, weight_loads, step.inputs))
    return UnrolledBlock(unrolled, len(steps) * layout.step_stride)


def _load_initial_values(kernel: GemmKernel, tiling: Tiling, shape: TileShape) -> dict[str, str]:
    has_bias = isinstance(kernel.weights, PackedWeights) and kernel.weights.has_bias
    if kernel.folds_zero_point or has_bias:
        return load_initial_values(kernel, tiling, shape, by_tap_set=kernel.folds_zero_point)
    return dict.fromkeys(chain(*name_accumulators(shape)), format_initial_value(kernel, None))


def _format_padding_corrections(
    kernel: GemmKernel, tiling: Tiling, shape: TileShape
) -> dict[str, str]:
    """The zero-point terms `[rows, tap sets, channels]` follow the initial values."""
    if not kernel.corrects_padding_rows:
        return {}
    channel_count = kernel.space.channel_count
    row_stride = len(tiling.tap_sets) * channel_count
    return {
        name: format_offset(
            [("channel", 1), ("row", row_stride)],
            row_stride + tiling.tap_sets.index(taps) * channel_count + vector * shape.lane_count,
        )
        for taps, names in zip(shape.taps, name_accumulators(shape), strict=True)
        for vector, name in enumerate(names)
    }


def _list_prefetch_offsets(kernel: GemmKernel, block: UnrolledBlock) -> range:
    """Return every other cache line of the weights that a later block reads."""
    line = CACHE_LINE_BYTES // kernel.instruction.element_type.itemsize
    start = _PREFETCH_DISTANCE_LINES * line
    return range(start, start + require_static(block.weight_count), 2 * line)
