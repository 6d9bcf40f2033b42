"""Searches for the `TileConfig` of a GEMM."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from operator import itemgetter

from nbuild.backends.neon.cost_model import gemm as gemm_cost
from nbuild.backends.neon.cost_model.cache import (
    get_cache_bytes,
)
from nbuild.backends.neon.cost_model.kernels import (
    estimate_weight_bytes,
)
from nbuild.backends.neon.isa.vector_types import REGISTER_COUNT
from nbuild.backends.neon.kernels.gemm import GemmKernel, PackedWeights
from nbuild.backends.neon.kernels.gemm_steps import count_input_registers, plan_block_steps
from nbuild.backends.neon.kernels.tiles import MAX_WIDE_TILE_PIXELS, TileConfig, TileShape, Tiling
from nbuild.backends.neon.sizes import SizeSample, average_cost
from nbuild.ir.dims import get_bounds, get_upper_bound

_MAX_PIXELS, _MAX_VECTORS, _MAX_ACCUMULATORS = 12, 8, 21
_PANEL_GROUP_SIZES = (1, 2, 3, 4, 6, 8, 16)
_DOT_EMULATION_REGISTERS = 5
_MAX_MEMOIZED_CONFIGS = 4096

_configs: dict[tuple[object, ...], TileConfig] = {}


def select_gemm_config(kernel: GemmKernel) -> TileConfig:
    """Layers of the same shape share one search."""
    key = _make_search_key(kernel)
    if (config := _configs.get(key)) is None:
        if len(_configs) >= _MAX_MEMOIZED_CONFIGS:
            _configs.clear()
        config = _configs[key] = _search_config(kernel)
    return config


def _make_search_key(kernel: GemmKernel) -> tuple[object, ...]:
    """Return everything that the search depends on, without a reference to a tensor."""
    space, x, settings = kernel.space, kernel.input, kernel.settings
    return (
        (x.shape, x.strides, x.tensor.size - x.offset, x.dtype),
        (space.output.shape, space.output.dtype, space.window, kernel.samples),
        (kernel.instruction, type(kernel.weights), kernel.epilogue_instruction_count),
        (kernel.channel_group_count, kernel.input_channel_gap, kernel.output_channel_gap),
        (settings.target.core, settings.code_size_weight),
    )


def _search_config(kernel: GemmKernel) -> TileConfig:
    """Search by branch and bound: a tile's compute cycles are a lower bound on its cost."""
    lane_count = kernel.vector_type.lane_count
    max_vectors = kernel.make_tiling(TileConfig(1, lane_count)).panels_per_channel_group
    max_pixels = get_upper_bound(kernel.space.pixel_count)
    tilings = (
        kernel.make_tiling(TileConfig(pixel_count, vector_count * lane_count))
        for pixel_count in range(1, min(_MAX_PIXELS, max_pixels) + 1)
        for vector_count in range(1, min(_MAX_VECTORS, get_upper_bound(max_vectors)) + 1)
        if pixel_count * vector_count <= _MAX_ACCUMULATORS
    )
    ranked = []
    for tiling in tilings:
        estimate = cache(partial(gemm_cost.estimate_compute_cycles, kernel, tiling))
        ranked.append((average_cost(kernel.samples, estimate), estimate, tiling))
    best: tuple[float, Tiling, int] | None = None
    for lower_bound, estimate, tiling in sorted(ranked, key=itemgetter(0)):
        if best and lower_bound >= best[0]:
            break
        cycles, group_size = _select_panel_group_size(kernel, tiling, estimate)
        if (not best or cycles < best[0]) and _fits_registers(kernel, tiling):
            best = cycles, tiling, group_size
    assert best
    _, tiling, group_size = best
    l2_bytes = get_cache_bytes(kernel.settings.target.core, 1)
    spills_l2 = estimate_weight_bytes(kernel, tiling) > l2_bytes / 2
    return replace(
        tiling.config,
        panel_group_size=group_size,
        prefetches_weights=spills_l2,
        min_accumulator_count=_select_min_accumulator_count(kernel),
    )


def _select_min_accumulator_count(kernel: GemmKernel) -> int:
    """If the whole product can be a vector times a matrix, hide the latency of its accumulators."""
    core, space = kernel.settings.target.core, kernel.space
    is_plain = kernel.channel_group_count == space.window.size[-1] == 1
    if not (space.has_dynamic_rows and is_plain and isinstance(kernel.weights, PackedWeights)):
        return 0
    if get_bounds(kernel.call_count * space.pixel_count)[0] > MAX_WIDE_TILE_PIXELS:
        return 0
    return int(core.fma_latency / kernel.instruction.get_reciprocal_throughput(core))


def _select_panel_group_size(
    kernel: GemmKernel, tiling: Tiling, estimate_compute_cycles: Callable[[SizeSample], float]
) -> tuple[float, int]:
    """Return the cycles with the best size, and that size."""

    def estimate_cycles(size: int, sample: SizeSample) -> float:
        reload_cycles = gemm_cost.estimate_reload_cycles(kernel, tiling, size, sample)
        return estimate_compute_cycles(sample) + reload_cycles

    panel_count = get_upper_bound(tiling.panel_count)
    sizes = {min(size, panel_count) for size in (*_PANEL_GROUP_SIZES, panel_count)}
    return min(
        (average_cost(kernel.samples, partial(estimate_cycles, size)), size) for size in sizes
    )


def _fits_registers(kernel: GemmKernel, tiling: Tiling) -> bool:
    taps = (kernel.tap_order,) * tiling.config.pixel_count
    guarded_columns = tiling.list_guarded_columns(len(taps))
    shape = TileShape(taps, tiling.config.channel_count, tiling.lane_count, guarded_columns)
    register_count = (
        (shape.pixel_count + 1) * shape.vector_count  # accumulators and weights
        + count_input_registers(plan_block_steps(kernel, shape))
        + _DOT_EMULATION_REGISTERS * kernel.instruction.emulates_dot
    )
    return register_count < REGISTER_COUNT or shape.pixel_count == shape.vector_count == 1
