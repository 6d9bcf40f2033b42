"""Instruction counts of microkernels, and the cost of their code size."""

from collections.abc import Iterable

from nbuild.backends.neon.kernels.base import Microkernel, TiledKernel
from nbuild.backends.neon.kernels.channelwise import ChannelwiseKernel, Int8DepthwiseKernel
from nbuild.backends.neon.kernels.gemm import GemmKernel
from nbuild.backends.neon.kernels.reduction import ReductionKernel
from nbuild.backends.neon.kernels.tiles import Tiling
from nbuild.backends.neon.kernels.winograd import WinogradInputKernel, WinogradTransformKernel
from nbuild.ir.ops import Normalize, Reduce, Softmax

_INSTRUCTION_BYTES = 4
_STORE_SLOTS = 2  # a vector store occupies an arithmetic pipe twice
_INSTRUCTIONS_PER_POINT = {1: 0, 4: 1, 6: 2.6, 8: 3.3, 10: 4}  # of B^T, by its point count


def count_epilogue_instructions(kernel: Microkernel) -> float:
    """Per output vector, with the store."""
    return kernel.epilogue_instruction_count + _STORE_SLOTS


def count_reduction_instructions(kernel: ReductionKernel) -> int:
    """Per input vector, over all passes."""
    return {Reduce: 1, Softmax: 20, Normalize: 6}[type(kernel.op)]


def count_transform_instructions(kernel: WinogradTransformKernel) -> float:
    """Per tile and panel."""
    op = kernel.op
    per_point = sum(_INSTRUCTIONS_PER_POINT[axis.point_count] for axis in op.axes)
    arithmetic = op.point_count * per_point
    if isinstance(kernel, WinogradInputKernel):
        return arithmetic + op.point_count * (_STORE_SLOTS + kernel.is_integer)
    per_output = count_epilogue_instructions(kernel) + 4 * kernel.is_integer
    return arithmetic * 0.7 + op.axes[0].output_count * op.axes[1].output_count * per_output


def count_unrolled_instructions(kernel: Microkernel) -> float:
    """Return the static instructions per accumulator, ahead of the epilogue."""
    window = kernel.space.window
    match kernel:
        case GemmKernel():
            lane_count = len(kernel.remainder_lane_starts) + len(kernel.remainder_loops)
            step_count = window.size[-1] * (
                kernel.lanes_per_block * bool(kernel.block_count) + lane_count
            )
            return 1 + step_count * (3.8 if kernel.instruction.emulates_dot else 1.25)
        case Int8DepthwiseKernel(uses_sdot=True):
            return kernel.row_group_count * (2 * window.size[-1] + 5)
        case Int8DepthwiseKernel():
            return 1.5 * window.tap_count
        case ChannelwiseKernel():
            return 2 + 1.4 * window.size[-1]
    return 0


def add_code_size_cost(kernel: Microkernel, cycles: float, instruction_count: float) -> float:
    """Add one fetch of the code, and 1% of `cycles` for each 4 KiB of it."""
    return cycles + instruction_count * kernel.settings.code_size_weight * (0.4 + cycles * 1e-5)


def estimate_code_bytes(kernels: Iterable[TiledKernel]) -> float:
    """Kernels that generate identical code share it, and count once."""
    distinct = {_make_code_key(tiled): tiled for tiled in kernels}.values()
    counts = (_count_static_instructions(tiled.kernel, tiled.tiling) for tiled in distinct)
    return _INSTRUCTION_BYTES * sum(counts)


def _make_code_key(tiled: TiledKernel) -> tuple:
    space = tiled.kernel.space
    access_patterns = tuple((view.shape, view.strides, view.dtype) for view in space.views)
    return tiled.name, access_patterns, space.window, space.epilogue.expr


def _count_static_instructions(kernel: Microkernel, tiling: Tiling) -> float:
    epilogue = count_epilogue_instructions(kernel)
    if isinstance(kernel, ReductionKernel):
        return 8 * (count_reduction_instructions(kernel) + epilogue) + 60
    shapes = [shape for group in tiling.tile_groups for shape in tiling.list_shapes(group)]
    if tiling.is_dynamic:
        shapes += (tiling.make_wide_shape(each) for each in tiling.variants if each.panel_count > 1)
    if isinstance(kernel, WinogradTransformKernel):
        return len(shapes) * (count_transform_instructions(kernel) + kernel.op.point_count)
    per_vector = count_unrolled_instructions(kernel) + 1.2 * epilogue
    return 40 + sum(shape.pixel_count * shape.vector_count * per_vector + 25 for shape in shapes)
