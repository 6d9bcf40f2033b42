"""What the code generator of each kernel family returns, and the parts that families share."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nbuild.backends.neon.codegen.addressing import (
    format_column_test,
    format_offset,
    format_window_offset,
)
from nbuild.backends.neon.codegen.vector_builder import StridedAccess, format_volatile_load
from nbuild.backends.neon.isa.vector_types import VECTOR_TYPES
from nbuild.backends.neon.kernels.base import Microkernel
from nbuild.backends.neon.kernels.channelwise import ChannelwiseKernel
from nbuild.backends.neon.kernels.tiles import TileShape, Tiling
from nbuild.ir.dims import Extent
from nbuild.ir.dtypes import F32


@dataclass(frozen=True)
class KernelBody:
    template: str
    params: object  # what the template needs for every tile
    make_tile: Callable[[TileShape], object]  # what it needs for the tiles of one shape
    tile_origin: str | None = None  # `pixel` in a static row, unless the tiles are consecutive


@dataclass(frozen=True)
class WindowRows:
    """The parameters of `declare_window_rows` in microkernel.j2."""

    scalar: str
    count: int
    tile_offset: str
    padding_row_origin: int | None  # None if no row is padding


def make_window_rows(kernel: ChannelwiseKernel, tiling: Tiling) -> WindowRows:
    space, x = kernel.space, kernel.input
    return WindowRows(
        VECTOR_TYPES[x.dtype].scalar,
        space.window_row_count,
        format_window_offset(kernel, ("channel", x.strides[-1])),
        kernel.get_padding_row_origin(tiling.config) if space.has_padding_rows else None,
    )


def guard_access(
    kernel: Microkernel, shape: TileShape, column: int | None, access: StridedAccess
) -> StridedAccess:
    """Redirect a load of consecutive elements from `column`, if that is outside the row."""
    if column is None or column not in shape.guarded_columns:
        return access
    assert access.stride in (0, 1), "a gather cannot be guarded"
    test, scalar = format_column_test(kernel, column), VECTOR_TYPES[access.dtype].scalar
    pointer = f"(const {scalar} *)nb_select_address({test}, {access.address}, padding_vector)"
    return replace(access, pointer=pointer, offset=0)


def name_accumulators(shape: TileShape) -> list[list[str]]:
    """Return `accPIXEL_VECTOR`, by pixel and vector."""
    return [[f"acc{p}_{v}" for v in range(shape.vector_count)] for p in range(shape.pixel_count)]


def format_initial_value(kernel: Microkernel, channel_offset: Extent | None) -> str:
    """Load from `initial_values`, relative to the panel's channel, or its start if None."""
    offset = "" if channel_offset is None else format_offset([("channel", 1)], channel_offset)
    return format_volatile_load(f"initial_values{offset}", kernel.accumulator_type or F32)


def load_initial_values(
    kernel: Microkernel, tiling: Tiling, shape: TileShape, by_tap_set: bool
) -> dict[str, str]:
    """Return each accumulator's per-channel initial value. `by_tap_set` selects its table."""
    values = {}
    for taps, names in zip(shape.taps, name_accumulators(shape), strict=True):
        table = tiling.tap_sets.index(taps) * kernel.space.channel_count if by_tap_set else 0
        for vector, name in enumerate(names):
            values[name] = format_initial_value(kernel, table + vector * shape.lane_count)
    return values
