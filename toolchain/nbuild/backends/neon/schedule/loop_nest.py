"""Schedules one microkernel over all its rows, blocked for the caches and split for the threads."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import product

import numpy as np

from nbuild.arithmetic import align_up, ceil_div
from nbuild.backends.neon.cost_model.cache import estimate_stall_cycles, estimate_usable_bytes
from nbuild.backends.neon.kernels.base import TiledKernel
from nbuild.backends.neon.kernels.gemm import GemmKernel
from nbuild.backends.neon.kernels.tiles import MAX_WIDE_TILE_PIXELS, Tiling
from nbuild.backends.neon.sizes import LARGEST, SizeSample, average_cost
from nbuild.ir.dims import Dim, Extent, format_extent, get_upper_bound, maximum, minimum
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Op

_ACCEPTABLE_IMBALANCE = 1.06  # the busiest thread's work over the mean
_MAX_WORK_ITEMS = 1 << 16


@dataclass(frozen=True)
class LoopSchedule:
    """The loops are: cache blocks, then panel groups, then the row segments of a block.

    A work item is one iteration of the innermost loop, and calls the microkernel once.
    """

    row_count: Extent
    segments_per_row: Extent
    panel_group_count: Extent
    block_count: Extent

    def __str__(self) -> str:
        counts = (self.block_count, self.panel_group_count, self.segments_per_block)
        return "blocks {} x panel groups {} x row segments {}".format(*map(format_extent, counts))

    @property
    def segment_count(self) -> Extent:
        return self.row_count * self.segments_per_row

    @cached_property
    def segments_per_block(self) -> Extent:
        return ceil_div(self.segment_count, self.block_count)

    @property
    def items_per_block(self) -> Extent:
        return self.panel_group_count * self.segments_per_block

    @property
    def item_count(self) -> Extent:
        return self.block_count * self.items_per_block

    @property
    def has_partial_block(self) -> bool:
        return self.block_count * self.segments_per_block != self.segment_count

    def evaluate(self, sample: SizeSample) -> "LoopSchedule":
        return LoopSchedule(*(sample.evaluate(getattr(self, each.name)) for each in fields(self)))


@dataclass(frozen=True, eq=False, kw_only=True)
class LoopNest(Op):
    kernel: TiledKernel
    schedule: LoopSchedule
    model_multiply_adds: Extent  # of the operation that it replaces

    @property
    def kind(self) -> str:
        return "loop_nest"


def build_loop_nests(graph: GraphRewriter, kernels: Mapping[Op, TiledKernel]) -> None:
    """Replace each operation of `kernels` that is still in `graph` with a `LoopNest`."""
    for op in graph:
        if op in kernels:
            nest = LoopNest(
                inputs=op.inputs,
                outputs=op.outputs,
                sources=op.sources,
                backend=op.backend,
                kernel=kernels[op],
                schedule=_widen_short_rows(_select_schedule(kernels[op]), kernels[op]),
                model_multiply_adds=op.run_time_multiply_adds,
            )
            graph.replace(op, nest)


def _select_schedule(tiled: TiledKernel) -> LoopSchedule:
    """Return the coarsest schedule that balances the threads."""
    kernel, tiling = tiled.kernel, tiled.tiling
    row_count, threads = kernel.call_count, kernel.settings.threads
    tile_count, panel_count = tiling.tile_count, tiling.panel_count
    block_count = _limit_part_count(_select_block_count(tiled), row_count * tile_count)
    min_segments, min_groups = ceil_div(block_count, row_count), tiling.panel_group_count
    even_groups = min_groups
    if not isinstance(min_groups, Dim) and not isinstance(panel_count, Dim):
        divisor = next(n for n in range(min_groups, panel_count + 1) if panel_count % n == 0)
        even_groups = min(divisor, 4 * min_groups)
    schedules = [
        LoopSchedule(
            row_count,
            _limit_part_count(segments, tile_count),
            _limit_part_count(groups, panel_count),
            block_count,
        )
        for segments, groups in product(
            (min_segments, min_segments * threads, min_segments * threads * 8),
            (min_groups, align_up(min_groups, threads), even_groups, 8 * min_groups),
        )
    ]

    def has_few_items(schedule: LoopSchedule) -> bool:
        return schedule.evaluate(LARGEST).item_count <= _MAX_WORK_ITEMS

    if threads == 1 or not has_few_items(schedules[0]):
        return schedules[0]
    imbalances = {}
    for schedule in filter(has_few_items, dict.fromkeys(schedules)):
        compute_imbalance = partial(_compute_imbalance, schedule, tiling, threads)
        imbalances[schedule] = average_cost(kernel.samples, compute_imbalance)
        if imbalances[schedule] <= _ACCEPTABLE_IMBALANCE:
            break
    return min(imbalances, key=imbalances.__getitem__)


def _widen_short_rows(schedule: LoopSchedule, tiled: TiledKernel) -> LoopSchedule:
    """A product of one wide tile reuses no weights, so it takes one panel group for each thread."""
    kernel = tiled.kernel
    if not tiled.tiling.config.min_accumulator_count:
        return schedule
    excess = kernel.call_count * kernel.space.pixel_count - MAX_WIDE_TILE_PIXELS
    is_long, threads = minimum(maximum(excess, 0), 1), kernel.settings.threads
    group_count = threads + (schedule.panel_group_count - threads) * is_long
    return replace(schedule, panel_group_count=group_count)


def _limit_part_count(part_count: Extent, item_count: Extent) -> Extent:
    """A part that is empty at run time costs only a call."""
    if isinstance(part_count, Dim):
        return part_count
    return min(part_count, get_upper_bound(item_count))


def _select_block_count(tiled: TiledKernel) -> Extent:
    """Each block rereads all weights, and each panel group rereads its block of the input."""
    kernel, group_count = tiled.kernel, tiled.tiling.panel_group_count
    rereads_input = isinstance(kernel, GemmKernel) and kernel.channel_group_count == 1
    if group_count == 1 or not rereads_input:
        return 1
    core, weight_bytes = kernel.settings.target.core, tiled.weight_bytes
    input_bytes = LARGEST.count_bytes(kernel.input)

    def estimate_stalls(block_count: Extent) -> float:
        block_count = LARGEST.evaluate(block_count)
        footprint = 2 * (input_bytes / block_count)
        input_stalls = estimate_stall_cycles(core, input_bytes, footprint)
        weight_stalls = estimate_stall_cycles(core, weight_bytes, weight_bytes + footprint)
        reread_count = LARGEST.evaluate(group_count) - 1
        return reread_count * input_stalls + (block_count - 1) * weight_stalls

    footprint = 2 * kernel.input.size * kernel.input.dtype.itemsize
    capacities = (int(estimate_usable_bytes(level)) for level in core.caches[1:])
    counts = (maximum(ceil_div(footprint, capacity), 1) for capacity in capacities)
    return min([1, *counts], key=estimate_stalls)


def _compute_imbalance(
    schedule: LoopSchedule, tiling: Tiling, threads: int, sample: SizeSample
) -> float:
    """Return the busiest thread's work over the mean."""
    schedule, evaluate = schedule.evaluate(sample), sample.evaluate

    def split_evenly(count: Extent, part_count: Extent) -> np.ndarray:
        return np.arange(evaluate(part_count) + 1) * evaluate(count) // evaluate(part_count)

    bounds = split_evenly(tiling.tile_count, schedule.segments_per_row) * tiling.config.pixel_count
    pixels_by_segment = np.diff(np.minimum(bounds, evaluate(tiling.space.pixel_count)))
    panels_by_group = np.diff(split_evenly(tiling.panel_count, schedule.panel_group_count))
    pixels = np.zeros((evaluate(schedule.block_count), 1, evaluate(schedule.segments_per_block)))
    segment_pixels = np.tile(pixels_by_segment, evaluate(schedule.row_count))
    pixels.reshape(-1)[: len(segment_pixels)] = segment_pixels
    cumulative = np.append(0, np.cumsum(pixels * panels_by_group[:, None]))
    work_by_thread = np.diff(cumulative[split_evenly(schedule.item_count, threads)])
    return work_by_thread.max() / cumulative[-1] * threads
