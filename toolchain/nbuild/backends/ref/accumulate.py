"""Operations that reduce many terms into each output element.

A kernel updates a block of up to 8 adjacent outputs together, so that consecutive additions are
independent.
"""

import math
from collections.abc import Sequence

from nbuild.arithmetic import ceil_div
from nbuild.backends.base import Settings
from nbuild.backends.common import subtract_zero_point
from nbuild.backends.indexing import (
    ReductionLoop,
    format_affine_index,
    list_coordinate_names,
    make_index_names,
    make_window_loops,
)
from nbuild.backends.ref import kernel
from nbuild.backends.ref.kernel import RefLoopNest, RefOperand, make_wide_term
from nbuild.backends.scalar_c import SCALAR_C
from nbuild.backends.stage import Stage
from nbuild.ir import ops
from nbuild.ir.dims import get_upper_bound, is_static
from nbuild.ir.expr import Expr
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import coalesce_axes

_CYCLES_PER_TERM = 2
_MAX_BLOCK_SIZE = 8
# Variables of ref/accumulate.c.j2.
_COLUMN = "column"  # the index along the output's last axis
_ACCUMULATOR = "acc[lane]"


def lower_conv(op: ops.Conv, settings: Settings) -> list[Stage]:
    x, weights, bias, *_ = operands = RefOperand.from_views(op.operands, "x", "weights", "bias")
    batch, *spatial, filter_index = _make_output_indices(op.output.shape)
    loops = make_window_loops(op, spatial)
    filter_count, depth = weights.view.shape[0], weights.view.shape[-1]
    channel = "c"
    if op.groups > 1:
        group_size = filter_count // op.groups
        group = filter_index if group_size == 1 else f"{filter_index} / {group_size}"
        channel = f"({format_affine_index([(group, depth), ('c', 1)])})"
    loads = [
        x.format_load([batch, *list_coordinate_names(loops), channel]),
        weights.format_load([filter_index, *(loop.index for loop in loops), "c"]),
    ]
    term = subtract_zero_point(op, make_wide_term(0, x, op.accumulator))
    term *= make_wide_term(1, weights, op.accumulator)
    initialize = SCALAR_C.format_assignment(
        _ACCUMULATOR, make_wide_term(0, bias, op.accumulator), [bias.format_load([filter_index])]
    )
    loops.append(ReductionLoop("c", depth))
    return _make_stages(op, operands, loops, "add", term, loads, initialize)


def lower_matmul(op: ops.MatMul, settings: Settings) -> list[Stage]:
    a, b, *_ = operands = RefOperand.from_views(op.operands, "a", "b")
    *batch, row, column = _make_output_indices(op.output.shape)
    loads = [a.format_load([*batch, row, "k"]), b.format_load([*batch, "k", column])]
    term = make_wide_term(0, a, op.accumulator) * make_wide_term(1, b, op.accumulator)
    return _make_stages(op, operands, [ReductionLoop("k", a.view.shape[-1])], "add", term, loads)


def lower_pool(op: ops.Pool, settings: Settings) -> list[Stage]:
    x, *_ = operands = RefOperand.from_views(op.operands, "x")
    batch, *spatial, channel = _make_output_indices(op.output.shape)
    loops = make_window_loops(op, spatial)
    loads = [x.format_load([batch, *list_coordinate_names(loops), channel])]
    term = subtract_zero_point(op, make_wide_term(0, x, op.accumulator))
    return _make_stages(op, operands, loops, op.combine, term, loads)


def lower_reduce(op: ops.Reduce, settings: Settings) -> list[Stage]:
    x, *_ = operands = RefOperand.from_views(coalesce_axes(op.operands, op.output.rank), "x")
    output_indices = _make_output_indices(operands[-1].view.shape)
    reduced_shape = x.view.shape[len(output_indices) :]
    loops = [ReductionLoop(f"k{axis}", extent) for axis, extent in enumerate(reduced_shape)]
    loads = [x.format_load([*output_indices, *(loop.index for loop in loops)])]
    term = make_wide_term(0, x, op.accumulator)
    return _make_stages(op, operands, loops, op.combine, term, loads)


def lower_resample(op: ops.Resample, settings: Settings) -> list[Stage]:
    operands = RefOperand.from_views(op.operands, "x", "indices", "weights")
    x, indices, weights, *_ = operands
    source = _make_output_indices(op.output.shape)
    table_indices = [source[op.axis], "k"]
    source[op.axis] = f"(ptrdiff_t){indices.format_element(table_indices)}"
    loads = [x.format_load(source), weights.format_load(table_indices)]
    term = make_wide_term(0, x, op.accumulator) * make_wide_term(1, weights, op.accumulator)
    loops = [ReductionLoop("k", indices.view.shape[1])]
    initialize = kernel.format_initialization(_ACCUMULATOR, "add", term.dtype)
    if x.view.strides[op.axis] == 0:
        initialize = f"(void)indices;\n{initialize}"
    return _make_stages(op, operands, loops, "add", term, loads, initialize)


def _make_output_indices(shape: Shape) -> list[str]:
    return [*make_index_names(shape)[:-1], _COLUMN][: len(shape)]


def _make_stages(
    op: ops.Fused,
    operands: Sequence[RefOperand],
    loops: Sequence[ReductionLoop],
    combine: str,
    term: Expr,
    loads: Sequence[str],
    initialize: str | None = None,
) -> list[Stage]:
    """Reduce `term(*loads)` over `loops`. By default, start from the identity of `combine`."""
    shape = operands[-1].view.shape
    *outer_shape, column_count = shape or (1,)
    block_size = min(_MAX_BLOCK_SIZE, 1 << get_upper_bound(column_count).bit_length() - 1)
    loop_nest = RefLoopNest.split_by_rows((*outer_shape, ceil_div(column_count, block_size)))
    term_count = op.output.max_size * math.prod(get_upper_bound(loop.count) for loop in loops)
    indices = _make_output_indices(shape)
    return kernel.make_stages(
        op,
        "accumulate",
        operands,
        loop_nest,
        term_count * _CYCLES_PER_TERM,
        loops=loops,
        column_count=column_count,
        is_column_count_static=is_static([column_count]),
        block_size=block_size,
        block_start=format_affine_index([(loop_nest.indices[-1], block_size)]),
        accumulator_type=SCALAR_C.types[term.dtype],
        initialize=initialize or kernel.format_initialization(_ACCUMULATOR, combine, term.dtype),
        update=kernel.format_update(_ACCUMULATOR, combine, term, loads),
        epilogue=kernel.format_epilogue(op, operands, indices, term.dtype, _ACCUMULATOR),
    )
