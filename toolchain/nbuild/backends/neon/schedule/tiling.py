"""Selects the `TileConfig` of a microkernel."""

from dataclasses import replace
from functools import partial
from itertools import product

from nbuild.arithmetic import ceil_div
from nbuild.backends.neon.cost_model.cache import (
    CACHE_LINE_BYTES,
    estimate_usable_bytes,
)
from nbuild.backends.neon.cost_model.instructions import count_epilogue_instructions
from nbuild.backends.neon.cost_model.kernels import (
    estimate_channelwise_tile_cost,
    estimate_kernel_cycles,
    estimate_weight_bytes,
)
from nbuild.backends.neon.isa.vector_types import VECTOR_BYTES, VECTOR_TYPES
from nbuild.backends.neon.kernels.base import Microkernel, TiledKernel
from nbuild.backends.neon.kernels.channelwise import ChannelwiseKernel, Int8DepthwiseKernel
from nbuild.backends.neon.kernels.elementwise import ELEMENTWISE_PANEL_CHANNELS, ElementwiseKernel
from nbuild.backends.neon.kernels.gemm import GemmKernel
from nbuild.backends.neon.kernels.iteration_space import is_transposed
from nbuild.backends.neon.kernels.reduction import ReductionKernel
from nbuild.backends.neon.kernels.resample import ResampleKernel
from nbuild.backends.neon.kernels.tiles import TileConfig, Tiling
from nbuild.backends.neon.kernels.winograd import WinogradInputKernel, WinogradOutputKernel
from nbuild.backends.neon.schedule.gemm_tiling import select_gemm_config
from nbuild.backends.neon.sizes import TYPICAL, average_cost
from nbuild.ir.dims import Dim, get_upper_bound

_MAX_CHANNELWISE_PIXELS, _MAX_CHANNELWISE_VECTORS, _MAX_CHANNELWISE_ACCUMULATORS = 10, 4, 20


def tile_kernel(kernel: Microkernel) -> TiledKernel:
    tiling = kernel.make_tiling(_select_config(kernel))
    cycles = {sample: estimate_kernel_cycles(kernel, tiling, sample) for sample in kernel.samples}
    return TiledKernel(kernel, tiling, cycles, estimate_weight_bytes(kernel, tiling))


def _select_config(kernel: Microkernel) -> TileConfig:
    space, lane_count = kernel.space, kernel.vector_type.lane_count
    match kernel:
        case GemmKernel():
            return select_gemm_config(kernel)
        case WinogradInputKernel():
            return TileConfig(1, lane_count)
        case WinogradOutputKernel():
            pixel_count = 1 if kernel.op.is_folded else kernel.op.axes[1].output_count
            return TileConfig(pixel_count, lane_count)
        case Int8DepthwiseKernel():
            size = min(5 if kernel.uses_sdot else 3, get_upper_bound(space.pixel_count))
            if not isinstance(space.pixel_count, Dim):  # balance the tiles
                size = ceil_div(space.pixel_count, ceil_div(space.pixel_count, size))
            config = TileConfig(size, kernel.PANEL_CHANNELS)
            return _group_channelwise_panels(kernel, config)
        case ChannelwiseKernel():
            return _group_channelwise_panels(kernel, _select_channelwise_config(kernel))
        case ElementwiseKernel():
            return _select_elementwise_config(kernel)
        case ReductionKernel(vectorizes_axis=True):
            return TileConfig(1, get_upper_bound(space.channel_count))
        case ReductionKernel():
            return TileConfig(get_upper_bound(space.pixel_count), kernel.chunk_size)
        case ResampleKernel():
            return TileConfig(1, 32)
    raise TypeError(f"no tile selection for {type(kernel).__name__}")


def _select_channelwise_config(kernel: ChannelwiseKernel) -> TileConfig:
    space, lane_count = kernel.space, kernel.vector_type.lane_count
    min_vectors = ceil_div(VECTOR_BYTES // space.output.dtype.itemsize, lane_count)  # a full store
    max_vectors = ceil_div(kernel.channel_count, lane_count)
    counts = {min(count, max_vectors) for count in range(min_vectors, _MAX_CHANNELWISE_VECTORS + 1)}
    pixel_counts = range(1, min(_MAX_CHANNELWISE_PIXELS, get_upper_bound(space.pixel_count)) + 1)
    tilings = (
        kernel.make_tiling(TileConfig(pixel_count, vector_count * lane_count))
        for pixel_count, vector_count in product(pixel_counts, sorted(counts))
        if pixel_count * vector_count <= _MAX_CHANNELWISE_ACCUMULATORS
    )

    def estimate_cost(tiling: Tiling) -> float:
        return average_cost(kernel.samples, partial(estimate_channelwise_tile_cost, kernel, tiling))

    return min(tilings, key=estimate_cost).config


def _group_channelwise_panels(kernel: ChannelwiseKernel, config: TileConfig) -> TileConfig:
    """Group few enough panels that the window's rows stay in L1 for the next output row."""
    panel_bytes = config.channel_count * kernel.input.dtype.itemsize  # of one pixel
    row_length = TYPICAL.evaluate(kernel.input.shape[-2])
    footprint = row_length * panel_bytes * (kernel.space.window_row_count + 1)
    capacity = estimate_usable_bytes(kernel.settings.target.core.caches[0]) * 0.8
    multiple = ceil_div(2 * CACHE_LINE_BYTES, panel_bytes)
    group_size = int(capacity // footprint) // multiple * multiple
    return replace(config, panel_group_size=group_size or None)


def _select_elementwise_config(kernel: ElementwiseKernel) -> TileConfig:
    space, channel_count = kernel.space, ELEMENTWISE_PANEL_CHANNELS
    has_narrow_type = any(VECTOR_TYPES[view.dtype].lane_count > 4 for view in space.views)
    if not any(map(is_transposed, space.views)):
        is_cheap = has_narrow_type and count_epilogue_instructions(kernel) < 8
        return TileConfig(1, 2 * channel_count if is_cheap else channel_count)
    pixel_count = min(4, get_upper_bound(space.pixel_count))
    channel_count = channel_count if has_narrow_type else 8
    # A transpose runs over 64 channels at a time, so that it uses whole cache lines.
    return TileConfig(pixel_count, channel_count, 64 // channel_count if pixel_count > 1 else None)
