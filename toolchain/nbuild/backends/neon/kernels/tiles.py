"""Partitions a row into tiles of pixels and panels of channels.

In a static row, padding and remainders are resolved at build time: each distinct tile shape gets
its own code. A dynamic row runs full tiles, then the smaller ones of `tile_ladder`. Its tiles keep
all taps. They *guard* each input column that can be outside the row: a run-time test redirects its
loads to a vector of padding values.

If the size of the last panel is known only at run time, it runs as single vectors, of which the
last is masked.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nbuild.arithmetic import ceil_div
from nbuild.backends.neon.isa.vector_types import VECTOR_TYPES
from nbuild.backends.neon.kernels.iteration_space import IterationSpace
from nbuild.backends.neon.kernels.tile_ladder import (
    TileLadder,
    count_ladder_tiles,
    find_remainder,
    make_ladder,
)
from nbuild.backends.neon.kernels.vector_loops import VectorLoop, split_into_loops
from nbuild.backends.neon.sizes import SizeSample
from nbuild.ir.dims import Dim, Extent, get_bounds, require_static

ValidTaps = tuple[int, ...]  # the taps of a pixel's window, along the row, that are not padding
MAX_WIDE_TILE_PIXELS = 2


@dataclass(frozen=True)
class TileConfig:
    """The tunable parameters of a microkernel."""

    pixel_count: int  # of a full tile: a GEMM's MR
    channel_count: int  # of a full panel: a GEMM's NR
    panel_group_size: int | None = None  # panels that run over all rows together; None for all
    prefetches_weights: bool = False
    # A tile of a dynamic row with few pixels spans several panels, to have this many accumulators.
    min_accumulator_count: int = 0

    def __str__(self) -> str:
        return f"{self.pixel_count}x{self.channel_count}"


@dataclass(frozen=True)
class TileShape:
    """A full tile, or one at an edge of the row or of the channels."""

    taps: tuple[ValidTaps, ...]  # per pixel
    channel_count: int
    lane_count: int
    guarded_columns: frozenset[int] = frozenset()  # as `IterationSpace.get_column` numbers them
    is_masked: bool = False  # whether only the first `tail_count` channels exist; see `VectorLoop`

    @property
    def pixel_count(self) -> int:
        return len(self.taps)

    @property
    def vector_count(self) -> int:
        """The accumulators of one pixel."""
        return ceil_div(self.channel_count, self.lane_count)

    @property
    def reads_input(self) -> bool:
        return any(self.taps)


@dataclass(frozen=True)
class TileSpan:
    """Consecutive tiles with the same valid taps, up to but excluding tile `end`."""

    end: int
    taps: tuple[ValidTaps, ...]  # per pixel


@dataclass(frozen=True)
class TileVariant:
    """A tile of a dynamic row. The first variant that fits the remaining pixels runs next."""

    taps: tuple[ValidTaps, ...]  # per pixel
    guarded_columns: frozenset[int]
    interior_columns: tuple[int, ...] = ()  # it fits only if these columns are inside the row
    avoids_single_pixel: bool = False  # as in `LadderStep`
    panel_count: int = 1  # if above 1, it also has a *wide* form, which spans that many panels


@dataclass(frozen=True)
class Tiling:
    """The tiles and panels that `config` gives on `space`."""

    space: IterationSpace
    config: TileConfig
    lane_count: int
    slides_window: bool  # whether the window of `space` moves along the row
    channel_group_count: int = 1  # as in a grouped convolution; no panel spans two groups
    channel_gap: int = 0  # unused channels after each channel group
    has_fixed_origins: bool = False  # whether each tile must start at a multiple of a full tile

    @cached_property
    def is_dynamic(self) -> bool:
        """Whether the tiles are `variants`, and not `spans`."""
        if self.slides_window:
            return self.space.has_dynamic_rows
        return isinstance(self.space.pixel_count, Dim)

    @cached_property
    def tile_count(self) -> Extent:
        return ceil_div(self.space.pixel_count, self.config.pixel_count)

    @cached_property
    def channels_per_channel_group(self) -> Extent:
        return self.space.channel_count // self.channel_group_count - self.channel_gap

    @cached_property
    def panels_per_channel_group(self) -> Extent:
        return ceil_div(self.channels_per_channel_group, self.config.channel_count)

    @cached_property
    def panel_count(self) -> Extent:
        return self.channel_group_count * self.panels_per_channel_group

    @property
    def panel_group_count(self) -> Extent:
        size = self.config.panel_group_size
        return ceil_div(self.panel_count, size) if size else 1

    @cached_property
    def channel_loops(self) -> Sequence[VectorLoop]:
        """The full panels of a channel group, then its remainder, where present."""
        vector_size = self.lane_count
        if not self.space.input:  # without accumulators, the narrowest type sets the width
            vector_size = max(VECTOR_TYPES[view.dtype].lane_count for view in self.space.views)
        length, size = self.channels_per_channel_group, self.config.channel_count
        return split_into_loops(length, size, vector_size)

    @cached_property
    def has_dynamic_last_panel(self) -> bool:
        """Whether the channels after the last full panel vary at run time."""
        return find_remainder(self.channels_per_channel_group, self.config.channel_count) is None

    @cached_property
    def spans(self) -> list[TileSpan]:
        """The tiles of a static row."""
        spans: list[TileSpan] = []
        pixel_count, size = require_static(self.space.pixel_count), self.config.pixel_count
        interior, tile = self._find_interior_pixels(pixel_count), 0
        while tile * size < pixel_count:
            pixels = range(tile * size, min((tile + 1) * size, pixel_count))
            tile = max(tile + 1, interior.stop // size if pixels[0] >= interior.start else 0)
            span = TileSpan(tile, tuple(map(self._list_valid_taps, pixels)))
            if spans and spans[-1].taps == span.taps:
                spans[-1] = replace(spans[-1], end=tile)
            else:
                spans.append(span)
        return spans

    @cached_property
    def variants(self) -> list[TileVariant]:
        """The tiles of a dynamic row."""
        variants = [self._make_variant(*step) for step in self._ladder]
        if self.has_interior_variant:
            guarded = variants[0].guarded_columns
            columns = tuple(dict.fromkeys((min(guarded), max(guarded))))
            interior = replace(variants[0], guarded_columns=frozenset(), interior_columns=columns)
            variants.insert(0, interior)
        return variants

    @cached_property
    def has_interior_variant(self) -> bool:
        """Whether a full tile guards so many of its columns that one without guards pays."""
        guarded = self.list_guarded_columns(self.config.pixel_count)
        return bool(guarded) and 2 * len(guarded) > len(self._list_columns(self.config.pixel_count))

    @property
    def tile_groups(self) -> list[TileSpan] | list[TileVariant]:
        return self.variants if self.is_dynamic else self.spans

    @cached_property
    def tap_sets(self) -> list[ValidTaps]:
        """Each distinct set of valid taps in the row."""
        return list(dict.fromkeys(taps for group in self.tile_groups for taps in group.taps))

    def count_tiles(self, sample: SizeSample) -> dict[int, float]:
        """Return the expected number of tiles in a row, by their pixel count."""
        if self.is_dynamic:
            return count_ladder_tiles(self._ladder, self.space.pixel_count, sample)
        return {**_count_parts(sample.evaluate(self.space.pixel_count), self.config.pixel_count)}

    def count_panels(self, sample: SizeSample) -> dict[int, float]:
        """Return the expected number of each of `channel_loops`' panels, by their channel count.

        A masked vector counts as one channel short of a full one.
        """
        length, size = sample.evaluate(self.channels_per_channel_group), self.config.channel_count
        if not self.has_dynamic_last_panel:
            return {**_count_parts(length, size)}
        shortest = max(1, get_bounds(self.channels_per_channel_group)[0], length - size + 1)
        lengths, counts = range(shortest, length + 1), Counter[int]()
        for remaining in lengths:
            for loop in self.channel_loops:
                count = bool(remaining) if loop.is_masked else remaining // loop.step
                counts[loop.step - loop.is_masked] += count
                remaining -= count * loop.step
        return {size: count * length / sum(lengths) for size, count in counts.items()}

    def list_shapes(self, group: TileSpan | TileVariant) -> list[TileShape]:
        """Return the shape for each of `channel_loops`."""
        guarded = group.guarded_columns if isinstance(group, TileVariant) else frozenset()
        return [
            TileShape(group.taps, loop.step, self.lane_count, guarded, loop.is_masked)
            for loop in self.channel_loops
        ]

    def make_wide_shape(self, variant: TileVariant) -> TileShape:
        channel_count = variant.panel_count * self.config.channel_count
        return TileShape(variant.taps, channel_count, self.lane_count, variant.guarded_columns)

    def list_guarded_columns(self, pixel_count: int) -> frozenset[int]:
        """Return the columns of a tile that are outside a dynamic row at some position."""
        if not (self.is_dynamic and self._has_window and any(self.space.get_padding(-1))):
            return frozenset()
        columns = self._list_columns(pixel_count)
        last_inside = max(columns) - self.space.get_padding(-1)[1]
        return frozenset(column for column in columns if not 0 <= column <= last_inside)

    @property
    def _has_window(self) -> bool:
        return self.slides_window and self.space.input is not None

    @cached_property
    def _ladder(self) -> TileLadder:
        return make_ladder(self.space.pixel_count, self.config.pixel_count, self.has_fixed_origins)

    def _make_variant(self, pixel_count: int, avoids_single_pixel: bool) -> TileVariant:
        taps = tuple(range(self.space.window.size[-1] if self._has_window else 1))
        accumulator_count = pixel_count * ceil_div(self.config.channel_count, self.lane_count)
        panel_count = ceil_div(self.config.min_accumulator_count, accumulator_count)
        full_panel_count = get_bounds(self.space.channel_count)[0] // self.config.channel_count
        return TileVariant(
            taps=(taps,) * pixel_count,
            guarded_columns=self.list_guarded_columns(pixel_count),
            avoids_single_pixel=avoids_single_pixel,
            panel_count=max(1, min(panel_count, full_panel_count))
            if pixel_count <= MAX_WIDE_TILE_PIXELS
            else 1,
        )

    def _list_columns(self, pixel_count: int) -> set[int]:
        taps = range(self.space.window.size[-1])
        return {self.space.get_column(pixel, tap) for pixel in range(pixel_count) for tap in taps}

    def _find_interior_pixels(self, pixel_count: int) -> range:
        """Return the pixels whose windows have no padding along the row."""
        if not self._has_window:
            return range(pixel_count)
        stride = self.space.window.strides[-1]
        leading, trailing = (ceil_div(size, stride) for size in self.space.get_padding(-1))
        return range(leading, pixel_count - trailing)

    def _list_valid_taps(self, pixel: int) -> ValidTaps:
        if not (self.slides_window and self.space.input):
            return (0,)
        taps, length = range(self.space.window.size[-1]), self.space.input.shape[-2]
        return tuple(tap for tap in taps if 0 <= self.space.get_column(pixel, tap) < length)


def _count_parts(total: int, size: int) -> dict[int, int]:
    counts = {size: total // size, total % size: 1}
    return {part: count for part, count in counts.items() if part and count}
