"""The parameters of templates/neon/channelwise.c.j2 and depthwise_int8.c.j2."""

from dataclasses import dataclass
from itertools import chain

from nbuild.backends.neon.codegen.body import (
    KernelBody,
    WindowRows,
    guard_access,
    load_initial_values,
    make_window_rows,
    name_accumulators,
)
from nbuild.backends.neon.codegen.epilogue import EpilogueGenerator
from nbuild.backends.neon.codegen.vector_builder import (
    StridedAccess,
    VectorBuilder,
    format_broadcast,
    format_load,
)
from nbuild.backends.neon.isa.multiply_accumulate import DOT_DEPTH
from nbuild.backends.neon.isa.vector_types import VECTOR_TYPES, VectorType
from nbuild.backends.neon.kernels.channelwise import (
    ChannelwiseKernel,
    DepthwiseKernel,
    Int8DepthwiseKernel,
    PoolingKernel,
)
from nbuild.backends.neon.kernels.tiles import TileShape, Tiling
from nbuild.ir.dtypes import F32, I8, get_compute_type
from nbuild.ir.evaluate import get_identity


@dataclass(frozen=True)
class ChannelwiseParams:
    accumulator: VectorType
    rows: WindowRows
    row_weight_count: int  # of a panel; 0 for pooling


@dataclass(frozen=True)
class ChannelwiseTile:
    initial_values: dict[str, str]  # by accumulator
    row_code: str  # accumulates the input row `x`, with the weights `w`
    epilogue: str


@dataclass(frozen=True)
class Int8DepthwiseParams:
    rows: WindowRows
    panel_weight_count: int


@dataclass(frozen=True)
class SdotColumn:
    """One input pixel of up to four window rows."""

    row_loads: list[str]
    uses: list[tuple[int, int]]  # (output pixel, weight offset)


@dataclass(frozen=True)
class TapPair:
    """One or two taps of an output pixel, whose products are summed in 16 bits."""

    pixel: int
    taps: list[tuple[str, int]]  # (input load, weight offset)


@dataclass(frozen=True)
class Int8DepthwiseTile:
    initial_values: dict[str, str]  # by accumulator
    vector_count: int
    sdot_columns: list[SdotColumn]  # either these or `tap_pairs` are empty
    tap_pairs: list[TapPair]
    epilogue: str


def make_channelwise_body(
    kernel: DepthwiseKernel | PoolingKernel, tiling: Tiling, epilogue: EpilogueGenerator
) -> KernelBody:
    dtype = kernel.accumulator_type or F32
    row_weight_count = kernel.space.window.size[-1] * tiling.config.channel_count
    params = ChannelwiseParams(
        kernel.vector_type,
        make_window_rows(kernel, tiling),
        row_weight_count if isinstance(kernel, DepthwiseKernel) else 0,
    )

    def make_tile(shape: TileShape) -> ChannelwiseTile:
        accumulators = name_accumulators(shape)
        if isinstance(kernel, PoolingKernel):
            identity = get_identity(kernel.combine, get_compute_type(dtype))
            initial_values = dict.fromkeys(chain(*accumulators), format_broadcast(identity, dtype))
        else:
            initial_values = load_initial_values(kernel, tiling, shape, by_tap_set=False)
        return ChannelwiseTile(
            initial_values,
            _accumulate_row(kernel, tiling, shape),
            epilogue.generate(shape.pixel_count, shape.channel_count, accumulators),
        )

    return KernelBody("neon/channelwise.c.j2", params, make_tile)


def make_int8_depthwise_body(
    kernel: Int8DepthwiseKernel, tiling: Tiling, epilogue: EpilogueGenerator
) -> KernelBody:
    rows = make_window_rows(kernel, tiling)
    packed_rows = DOT_DEPTH * kernel.row_group_count if kernel.uses_sdot else rows.count
    panel_weight_count = packed_rows * kernel.space.window.size[-1] * kernel.PANEL_CHANNELS

    def make_tile(shape: TileShape) -> Int8DepthwiseTile:
        return Int8DepthwiseTile(
            load_initial_values(kernel, tiling, shape, by_tap_set=True),
            shape.vector_count,
            _list_sdot_columns(kernel, shape) if kernel.uses_sdot else [],
            [] if kernel.uses_sdot else _list_tap_pairs(kernel, shape),
            epilogue.generate(shape.pixel_count, shape.channel_count, name_accumulators(shape)),
        )

    params = Int8DepthwiseParams(rows, panel_weight_count)
    return KernelBody("neon/depthwise_int8.c.j2", params, make_tile)


def _accumulate_row(
    kernel: DepthwiseKernel | PoolingKernel, tiling: Tiling, shape: TileShape
) -> str:
    """Load each input vector once, and accumulate it into every pixel whose window covers it."""
    x, dtype, lane_count = kernel.input, kernel.accumulator_type or F32, shape.lane_count
    builder, accumulators = VectorBuilder(), name_accumulators(shape)
    channels_per_load, stride = max(lane_count, VECTOR_TYPES[x.dtype].lane_count), x.strides[-1]
    uses_by_column = _group_taps_by_column(kernel, shape)

    def accumulate(value: str, vector: int, pixel: int, tap: int) -> None:
        if isinstance(kernel, PoolingKernel):
            builder.accumulate(accumulators[pixel][vector], kernel.combine, dtype, value)
        else:
            offset = tap * tiling.config.channel_count + vector * lane_count
            (weight,) = builder.load(StridedAccess("w", offset, lane_count, dtype))
            builder.accumulate(accumulators[pixel][vector], "fma", dtype, value, weight)

    for channel in range(0, shape.channel_count, channels_per_load):
        count = min(channels_per_load, shape.channel_count - channel)
        for column, uses in uses_by_column.items():
            access = StridedAccess(
                "x", column * x.strides[-2] + channel * stride, count, x.dtype, stride
            )
            access = guard_access(kernel, shape, column, access)
            values = builder.load_as(access, dtype, kernel.input_zero_point)
            for vector, value in enumerate(values, channel // lane_count):
                for pixel, tap in uses:
                    accumulate(value, vector, pixel, tap)
    return builder.code


def _list_sdot_columns(kernel: Int8DepthwiseKernel, shape: TileShape) -> list[SdotColumn]:
    row_count, tap_count = kernel.space.window_row_count, kernel.space.window.size[-1]
    tap_stride = DOT_DEPTH * kernel.PANEL_CHANNELS
    uses_by_column = _group_taps_by_column(kernel, shape)
    columns: list[SdotColumn] = []
    for group in range(kernel.row_group_count):
        rows = range(row_count)[group * DOT_DEPTH : (group + 1) * DOT_DEPTH]
        columns += (
            SdotColumn(
                [_load_int8_pixel(kernel, shape, row, column) for row in rows],
                [(pixel, (group * tap_count + tap) * tap_stride) for pixel, tap in uses],
            )
            for column, uses in uses_by_column.items()
        )
    return columns


def _list_tap_pairs(kernel: Int8DepthwiseKernel, shape: TileShape) -> list[TapPair]:
    row_count, tap_count = kernel.space.window_row_count, kernel.space.window.size[-1]
    size = 2 if kernel.can_pair_taps else 1
    pairs: list[TapPair] = []
    for pixel, valid_taps in enumerate(shape.taps):
        taps = [
            (
                _load_int8_pixel(kernel, shape, row, kernel.space.get_column(pixel, tap)),
                (row * tap_count + tap) * kernel.PANEL_CHANNELS,
            )
            for tap in valid_taps
            for row in range(row_count)
        ]
        pairs += (TapPair(pixel, taps[start : start + size]) for start in range(0, len(taps), size))
    return pairs


def _load_int8_pixel(kernel: Int8DepthwiseKernel, shape: TileShape, row: int, column: int) -> str:
    access = StridedAccess(f"x{row}", column * kernel.input.strides[-2], shape.channel_count, I8)
    return format_load(guard_access(kernel, shape, column, access))


def _group_taps_by_column(
    kernel: ChannelwiseKernel, shape: TileShape
) -> dict[int, list[tuple[int, int]]]:
    """Return the (pixel, tap) pairs that read each column of an input row, from left to right."""
    uses = ((pixel, tap) for pixel, taps in enumerate(shape.taps) for tap in taps)
    groups: dict[int, list[tuple[int, int]]] = {}
    for use in uses:
        groups.setdefault(kernel.space.get_column(*use), []).append(use)
    return dict(sorted(groups.items()))
