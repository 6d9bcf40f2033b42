"""The cycles of a GEMM microkernel: its arithmetic, and its cache stalls."""

from itertools import product

from nbuild.arithmetic import ceil_div
from nbuild.backends.neon.cost_model.cache import CACHE_LINE_BYTES, estimate_stall_cycles
from nbuild.backends.neon.cost_model.instructions import (
    add_code_size_cost,
    count_epilogue_instructions,
    count_unrolled_instructions,
)
from nbuild.backends.neon.isa.vector_types import VECTOR_BYTES
from nbuild.backends.neon.kernels.gemm import GemmKernel
from nbuild.backends.neon.kernels.tiles import Tiling
from nbuild.backends.neon.sizes import SizeSample
from nbuild.ir.dims import Extent

_DECODE_CYCLES_PER_LOAD = 0.02  # even a load with a free pipe competes for the decoder


def count_panel_bytes(kernel: GemmKernel, tiling: Tiling) -> Extent:
    return kernel.get_panel_weight_count(tiling.config) * kernel.instruction.element_type.itemsize


def estimate_compute_cycles(kernel: GemmKernel, tiling: Tiling, sample: SizeSample) -> float:
    """A step is bound by the arithmetic pipes, the load pipes or the accumulator's latency."""
    core, space, instruction = kernel.settings.target.core, kernel.space, kernel.instruction
    cycles_per_product = instruction.get_reciprocal_throughput(core)
    epilogue = count_epilogue_instructions(kernel)
    code_per_accumulator = count_unrolled_instructions(kernel) + epilogue
    edge_count = int(tiling.has_interior_variant)
    if not tiling.is_dynamic:
        edge_count = sum(map(bool, space.get_padding(-1))) * (tiling.tile_count > 2)
    step_count = sample.evaluate(kernel.step_count) * space.valid_tap_fraction
    tile_sizes, call_count = tiling.count_tiles(sample), sample.evaluate(kernel.call_count)
    cycles, instruction_count = 0.0, 0.0
    for (pixel_count, tile_count), (channel_count, panel_count) in product(
        tile_sizes.items(), tiling.count_panels(sample).items()
    ):
        vector_count = ceil_div(channel_count, tiling.lane_count)
        accumulators = pixel_count * vector_count
        loads = vector_count + pixel_count / tiling.lane_count
        broadcasts = pixel_count / 4 * instruction.emulates_dot
        arithmetic = accumulators * cycles_per_product + broadcasts
        per_step = max(arithmetic, loads / core.load_pipes, core.fma_latency)
        has_partial_store = bool(channel_count * space.output.dtype.itemsize % VECTOR_BYTES)
        tile_epilogue = accumulators * epilogue + 6 * pixel_count * has_partial_store
        k_loop = step_count * (per_step + loads * _DECODE_CYCLES_PER_LOAD)
        per_tile = k_loop + tile_epilogue / core.vector_pipes + 4
        cycles += per_tile * tile_count * panel_count * kernel.channel_group_count * call_count
        instruction_count += (
            accumulators * code_per_accumulator * (1 + edge_count / len(tile_sizes))
        )
    return add_code_size_cost(kernel, cycles, instruction_count)


def estimate_reload_cycles(
    kernel: GemmKernel, tiling: Tiling, panel_group_size: int, sample: SizeSample
) -> float:
    """Return the stalls on data that enters L1 more than once. A larger group wins a tie."""
    core, space, config = kernel.settings.target.core, kernel.space, tiling.config
    tiles_per_row = sum(tiling.count_tiles(sample).values())
    tile_count = tiles_per_row * sample.evaluate(kernel.call_count)
    channel_groups, panel_count = kernel.channel_group_count, sample.evaluate(tiling.panel_count)
    panels_per_channel_group = panel_count // channel_groups
    group_size = ceil_div(panel_count, ceil_div(panel_count, panel_group_size))  # once balanced
    pass_count = ceil_div(panels_per_channel_group, group_size)  # over the input
    pixel_count = sample.count_elements(space.output.shape[:-1])

    panel_bytes = sample.evaluate(count_panel_bytes(kernel, tiling))
    tile_bytes = sample.evaluate(_count_tile_bytes(kernel, tiling))
    output_pixel_bytes = group_size * config.channel_count * space.output.dtype.itemsize
    all_tile_bytes = tile_count * tile_bytes * channel_groups
    input_bytes = min(sample.count_bytes(kernel.input), all_tile_bytes)
    tile_footprint = (
        group_size * panel_bytes
        + tile_bytes * ceil_div(group_size, panels_per_channel_group)
        + config.pixel_count * output_pixel_bytes
    )
    row_footprint = tile_footprint + tile_bytes * tiles_per_row
    pass_footprint = (
        input_bytes / channel_groups + group_size * panel_bytes + pixel_count * output_pixel_bytes
    )

    weights_per_tile = (tile_count - 1) * panel_bytes * panel_count
    tiles_per_panel = (panel_count - pass_count * channel_groups) * tile_count * tile_bytes
    window_overlap = pass_count * (all_tile_bytes - input_bytes)
    splits_lines = bool(output_pixel_bytes % CACHE_LINE_BYTES)
    shared_output_lines = splits_lines * pixel_count * CACHE_LINE_BYTES * channel_groups
    later_passes = (pass_count - 1) * (input_bytes + shared_output_lines)
    return (
        estimate_stall_cycles(core, weights_per_tile, tile_footprint, level_count=2)
        + estimate_stall_cycles(core, tiles_per_panel, panel_bytes + tile_bytes, level_count=1)
        + estimate_stall_cycles(core, window_overlap, row_footprint, level_count=1)
        + estimate_stall_cycles(core, later_passes, pass_footprint, level_count=1)
        - panel_group_size * 1e-3
    )


def _count_tile_bytes(kernel: GemmKernel, tiling: Tiling) -> Extent:
    """Return the input bytes that one tile reads."""
    tap_count, stride = kernel.space.window.size[-1], kernel.space.window.strides[-1]
    width = (tiling.config.pixel_count - 1) * min(stride, tap_count) + tap_count
    return kernel.space.window_row_count * width * kernel.depth * kernel.input.dtype.itemsize
