"""A cascade runs a chain of microkernels row by row, in one stage.

To compute an output row, it first computes the rows of the previous kernel that the window needs,
and so on back to the first kernel. Between two kernels there is only a rolling buffer with the rows
under the consumer's window, indexed modulo its height. The intermediate tensor is therefore never
allocated, and its rows stay in the cache. Each thread has its own buffers, and recomputes the rows
that its first window shares with the previous thread.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from nbuild.arithmetic import align_up
from nbuild.backends.neon.cost_model.cache import CACHE_LINE_BYTES
from nbuild.backends.neon.kernels.base import TiledKernel
from nbuild.backends.neon.sizes import LARGEST, SizeSample
from nbuild.ir.dims import Extent
from nbuild.ir.ops import Op


@dataclass(frozen=True, eq=False, kw_only=True)
class Cascade(Op):
    """Each kernel's outer axes are the images and their rows."""

    kernels: tuple[TiledKernel, ...]
    model_multiply_adds: Extent  # of the operations that it replaces


@dataclass(frozen=True)
class RollingBuffer:
    scratch_offset: int  # in bytes
    byte_count: int
    row_count: int  # a multiple of the producer's rows per call, which are then contiguous
    row_stride: Extent  # in elements; `byte_count` is for the longest row


def plan_rolling_buffers(
    kernels: Sequence[TiledKernel], sample: SizeSample = LARGEST
) -> list[RollingBuffer]:
    """Return the buffer after each kernel but the last."""
    buffers, offset = [], 0
    for producer, consumer in pairwise(tiled.kernel for tiled in kernels):
        x, rows_per_call = consumer.input, producer.rows_per_call
        row_count = align_up(consumer.space.window.get_extent(1) + rows_per_call - 1, rows_per_call)
        row_stride = x.tensor.size // (x.shape[0] * x.shape[1])
        row_bytes = sample.evaluate(row_stride) * x.dtype.itemsize
        byte_count = align_up(row_count * row_bytes, CACHE_LINE_BYTES)
        buffers.append(RollingBuffer(offset, byte_count, row_count, row_stride))
        offset += byte_count
    return buffers
