"""Microkernels that reduce along one axis: reductions, softmax and normalization.

Vectors run along that axis if it is contiguous, and otherwise across independent reductions.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from nbuild.arithmetic import ceil_div
from nbuild.backends.neon.isa.intrinsics import MAX_MATH_VECTORS
from nbuild.backends.neon.kernels.base import Microkernel
from nbuild.backends.neon.kernels.iteration_space import IterationSpace
from nbuild.backends.neon.kernels.tiles import TileConfig, Tiling
from nbuild.backends.neon.settings import NeonSettings
from nbuild.backends.neon.sizes import TYPICAL
from nbuild.ir.dims import Dim, Extent, get_upper_bound
from nbuild.ir.dtypes import F16, F32, I32, DType
from nbuild.ir.ops import Normalize, Pool, Reduce, Softmax
from nbuild.ir.tensor import View, coalesce_axes

_MAX_UNBLOCKED_TERMS = 512  # longer sums are blocked, which bounds their rounding error
_MAX_FP16_POOL_TERMS = 9


@dataclass(frozen=True, eq=False, kw_only=True)
class ReductionKernel(Microkernel):
    """The reduced axis is the input's channels if `vectorizes_axis`, and otherwise its pixels."""

    slides_window: ClassVar[bool] = False

    op: Reduce | Softmax | Normalize
    axis_length: Extent
    vectorizes_axis: bool

    @property
    def chunk_size(self) -> int:
        """The elements that one loop iteration reads."""
        return MAX_MATH_VECTORS * self.vector_type.lane_count

    @property
    def sum_block_length(self) -> int:
        """The length along the axis of each partial sum, or 0 if sums are not blocked."""
        step = self.chunk_size if self.vectorizes_axis else 1
        max_length = get_upper_bound(self.axis_length)
        if self.accumulator_type == I32 or max_length <= _MAX_UNBLOCKED_TERMS * step:
            return 0
        term_count = max(256, math.isqrt(max_length // step))
        if isinstance(self.axis_length, Dim):  # a power of two is cheap to test for in short runs
            term_count = 1 << (term_count.bit_length() - 1)
        return term_count * step

    @property
    def caches_exponentials(self) -> bool:
        """Whether softmax keeps `exp(x - max)` in the output buffer instead of recomputing it."""
        return isinstance(self.op, Softmax) and not self.op.log and self.space.output.dtype == F32

    @property
    def checks_overflow(self) -> bool:
        """Softmax may overflow in float32. It and Normalize write fp16 only if their bounds fit."""
        return isinstance(self.op, Reduce) and super().checks_overflow

    def make_tiling(self, config: TileConfig) -> Tiling:
        """One tile spans the reduced axis at any run-time extent: the kernel loops over it."""
        axis, output = -1 if self.vectorizes_axis else -2, self.space.output
        output = output.with_extent(axis, get_upper_bound(output.shape[axis]))
        return replace(super().make_tiling(config), space=replace(self.space, output=output))


def describe_reduction(
    op: Reduce | Softmax | Normalize, settings: NeonSettings, keeps_rows: bool
) -> ReductionKernel:
    space = IterationSpace.from_op(op)
    *others, x = space.views
    if isinstance(op, Reduce):
        x, others = merge_reduced_axes(op) or x, [view.unsqueeze(-1) for view in others]
    length, vectorizes_axis = x.shape[-1], True
    if not keeps_rows:
        views = coalesce_axes([x, *others], x.rank - 1)
        x, *others = (view if view.rank > 1 else view.unsqueeze(0) for view in views)
        other_axis = min(range(x.rank - 1), key=lambda axis: _estimate_load_cost(x, axis))
        cost_along_axis = _estimate_load_cost(x, -1) + 6 / TYPICAL.evaluate(length)  # across lanes
        vectorizes_axis = cost_along_axis <= _estimate_load_cost(x, other_axis)
        position = -2 if vectorizes_axis else -1
        space = space.with_views([view.move_axis(other_axis, position) for view in (*others, x)])
    return ReductionKernel(
        family=f"reduce_{op.combine}" if isinstance(op, Reduce) else op.kind,
        space=space,
        settings=settings,
        accumulator_type=select_accumulator_type(op, settings) if isinstance(op, Reduce) else F32,
        uses_fast_math=not isinstance(op, Reduce),
        op=op,
        axis_length=length,
        vectorizes_axis=vectorizes_axis,
    )


def merge_reduced_axes(op: Reduce) -> View | None:
    """Return the input with its reduced axes as one, if its strides allow that."""
    x = op.inputs[0]
    return x.try_reshape((*op.output.shape, math.prod(x.shape[op.output.rank :])))


def select_accumulator_type(op: Pool | Reduce, settings: NeonSettings) -> DType:
    # No instruction sums the lanes of an fp16 vector, which a Reduce may need.
    is_short_pool = isinstance(op, Pool) and op.window.tap_count <= _MAX_FP16_POOL_TERMS
    allows_fp16 = op.accumulator == F32 and (op.combine in ("min", "max") or is_short_pool)
    is_fp16 = allows_fp16 and settings.get_arithmetic_type(op.inputs[0].dtype) == F16
    return F16 if is_fp16 else op.accumulator


def _estimate_load_cost(x: View, axis: int) -> float:
    """Return the cost per element of vectors along `axis`."""
    length = TYPICAL.evaluate(x.shape[axis])
    return ceil_div(length, 4) / length * (1 if x.strides[axis] == 1 else 3)
