"""The cycles and the weight traffic of each microkernel, and of a sequence of them."""

from collections.abc import Sequence
from itertools import product

from nbuild.arithmetic import ceil_div
from nbuild.backends.neon.cost_model import gemm, instructions
from nbuild.backends.neon.cost_model.cache import estimate_stall_cycles, get_cache_bytes
from nbuild.backends.neon.kernels.base import Microkernel, TiledKernel
from nbuild.backends.neon.kernels.channelwise import (
    ChannelwiseKernel,
    DepthwiseKernel,
    Int8DepthwiseKernel,
    PoolingKernel,
)
from nbuild.backends.neon.kernels.gemm import GemmKernel, PackedWeights
from nbuild.backends.neon.kernels.iteration_space import is_single_dynamic_row
from nbuild.backends.neon.kernels.reduction import ReductionKernel
from nbuild.backends.neon.kernels.resample import ResampleKernel
from nbuild.backends.neon.kernels.tiles import Tiling
from nbuild.backends.neon.kernels.winograd import WinogradTransformKernel
from nbuild.backends.neon.sizes import SizeSample
from nbuild.ir.dims import get_upper_bound

_CYCLES_PER_WEIGHT_BYTE = 0.06  # weights also cost storage and start-up time


def estimate_kernel_cycles(kernel: Microkernel, tiling: Tiling, sample: SizeSample) -> float:
    """Return the cycles of all calls, on one thread."""
    space, pipe_count = kernel.space, kernel.settings.target.core.vector_pipes
    epilogue = instructions.count_epilogue_instructions(kernel)
    output_size, per_vector = sample.count_elements(space.output.shape), 0.0
    match kernel:
        case GemmKernel():
            group_size = tiling.config.panel_group_size or sample.evaluate(tiling.panel_count)
            reloads = gemm.estimate_reload_cycles(kernel, tiling, group_size, sample)
            return gemm.estimate_compute_cycles(kernel, tiling, sample) + reloads
        case WinogradTransformKernel():
            per_tile = instructions.count_transform_instructions(kernel) / pipe_count + 8
            counts = (kernel.call_count, tiling.tile_count, tiling.panel_count)
            return sample.count_elements(counts) * per_tile
        case ReductionKernel():
            input_size = sample.count_elements(kernel.input.shape)
            passes = input_size * instructions.count_reduction_instructions(kernel)
            return (passes + output_size * epilogue) / tiling.lane_count / pipe_count
        case Int8DepthwiseKernel():
            per_vector = space.window.tap_count * 0.6
        case ChannelwiseKernel():
            per_vector = space.window.tap_count
        case ResampleKernel():
            per_vector = sample.evaluate(kernel.tap_count)
    return output_size / tiling.lane_count * (per_vector + epilogue) / pipe_count


def estimate_weight_bytes(kernel: Microkernel, tiling: Tiling) -> int:
    match kernel:
        case GemmKernel(weights=PackedWeights()):
            return get_upper_bound(tiling.panel_count * gemm.count_panel_bytes(kernel, tiling))
        case DepthwiseKernel() | PoolingKernel():
            return (
                kernel.space.window.tap_count * kernel.channel_count * kernel.input.dtype.itemsize
            )
    return 0


def estimate_channelwise_tile_cost(
    kernel: ChannelwiseKernel, tiling: Tiling, sample: SizeSample
) -> float:
    """Rank the tiles of one kernel, by the loads that pixels share and by code size."""
    core, window = kernel.settings.target.core, kernel.space.window
    tap_count, cycles, instruction_count = window.size[-1], 0.0, 0.0
    code_per_accumulator = instructions.count_unrolled_instructions(kernel)
    code_per_accumulator += instructions.count_epilogue_instructions(kernel)
    for (pixel_count, tile_count), (channel_count, panel_count) in product(
        tiling.count_tiles(sample).items(), tiling.count_panels(sample).items()
    ):
        vector_count = ceil_div(channel_count, tiling.lane_count)
        input_width = (pixel_count - 1) * window.strides[-1] + window.get_extent(-1)
        loads = (min(pixel_count * tap_count, input_width) + tap_count) * vector_count
        arithmetic = pixel_count * vector_count * tap_count
        per_row = max(
            arithmetic / core.vector_pipes, loads / core.load_pipes, tap_count * core.fma_latency
        )
        per_tile = kernel.space.window_row_count * (per_row + loads * 0.1 + 2) + 4
        cycles += per_tile * tile_count * panel_count * sample.evaluate(kernel.call_count)
        copy_count = 1 if tiling.is_dynamic else min(tile_count, 3)
        instruction_count += pixel_count * vector_count * code_per_accumulator * copy_count
    return instructions.add_code_size_cost(kernel, cycles, instruction_count)


def estimate_sequence_cycles(kernels: Sequence[TiledKernel], sample: SizeSample) -> float:
    """Return the cycles of consecutive kernels, with their weight and intermediate traffic."""
    settings = kernels[0].kernel.settings
    core, total = settings.target.core, 0.0
    for tiled in kernels:
        reuse_distance = 1.5 * settings.total_weight_bytes + tiled.weight_bytes
        weight_stalls = estimate_stall_cycles(core, tiled.weight_bytes, reuse_distance)
        cycles = tiled.get_cycles(sample)
        total += cycles + weight_stalls + tiled.weight_bytes * _CYCLES_PER_WEIGHT_BYTE
    for tiled in kernels[:-1]:
        tensor = tiled.kernel.space.output.tensor
        reuse_distance = 2 * (byte_count := sample.count_bytes(tensor))
        if not is_single_dynamic_row(tensor.shape):  # a cascade can keep it in L2
            reuse_distance = min(reuse_distance, get_cache_bytes(core, 1))
        total += 2 * estimate_stall_cycles(core, byte_count, reuse_distance)
    return total
