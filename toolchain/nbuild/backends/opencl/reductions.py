"""Reduce, and Softmax and Normalize as sequences of reductions.

A long reduction is a tree of stages, and so needs no barriers: each stage reduces chunks of the
terms to partial results. That also provides work-items, and keeps rounding errors small.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nbuild.arithmetic import ceil_div
from nbuild.backends.base import Settings
from nbuild.backends.common import make_identity
from nbuild.backends.indexing import ReductionLoop
from nbuild.backends.opencl import kernel
from nbuild.backends.opencl.dialect import dialect, type_name
from nbuild.backends.opencl.elementwise import make_map_stage
from nbuild.backends.opencl.operand import OpenCLOperand
from nbuild.backends.opencl.tile import AxisBlocking, WorkItemTile, choose_lanes
from nbuild.backends.stage import Stage
from nbuild.ir import ops
from nbuild.ir.dims import require_static
from nbuild.ir.dtypes import F32, get_compute_type
from nbuild.ir.expr import Expr, arg, call, cast, where
from nbuild.ir.shapes import require_static_shape
from nbuild.ir.tensor import View, coalesce_axes

_MAX_TERMS_PER_ITEM, _CHUNK_SIZE = 512, 256
_VECTOR_WIDTH = 4


@dataclass(frozen=True)
class MapReduce:
    """`output = epilogue(combine(term(*inputs)), *epilogue_operands)`, over the trailing axes."""

    combine: str
    term: Expr
    inputs: Sequence[View]
    epilogue: Expr
    epilogue_operands: Sequence[View]
    output: View


def lower_reduce(op: ops.Reduce, settings: Settings) -> list[Stage]:
    x = op.inputs[0]
    term = cast(arg(0, x.dtype), get_compute_type(op.accumulator))
    reduction = MapReduce(op.combine, term, [x], op.epilogue, op.epilogue_operands, op.output)
    return _make_reduction_tree(op, reduction)


def lower_softmax(op: ops.Softmax, settings: Settings) -> list[Stage]:
    x, arg0, arg1, arg2 = op.inputs[0], *(arg(index, F32) for index in range(3))
    maximum, stages = _reduce_rows(op, "max", arg0, [x], arg0)
    shifted = arg0 - arg1
    exponential = call("exp", shifted)
    if not op.log:
        reciprocal, sum_stages = _reduce_rows(op, "add", exponential, [x, maximum], 1 / arg0)
        output_stage = _make_output_stage(op, exponential * arg2, [x, maximum, reciprocal])
        return [*stages, *sum_stages, output_stage]
    # Each maximum contributes exactly 1, which would absorb small terms, so maxima are counted.
    is_maximum = call("eq", shifted, 0)
    tie_count, count_stages = _reduce_rows(op, "add", cast(is_maximum, F32), [x, maximum], arg0 - 1)
    small_term, logarithm = where(is_maximum, 0, exponential), call("log1p", arg0 + arg1)
    log_sum, sum_stages = _reduce_rows(
        op, "add", small_term, [x, maximum], logarithm, [tie_count.index(-1, 0)]
    )
    output_stage = _make_output_stage(op, shifted - arg2, [x, maximum, log_sum])
    return [*stages, *count_stages, *sum_stages, output_stage]


def lower_normalize(op: ops.Normalize, settings: Settings) -> list[Stage]:
    x, arg0 = op.inputs[0], arg(0, F32)
    row_length, views, deviation = require_static(x.shape[-1]), [x], arg0
    stages: list[Stage] = []
    if op.subtracts_mean:
        # Subtracting the row's first element avoids cancellation when the mean is large.
        views.append(x.slice(-1, 0, 1).broadcast(x.shape))
        mean, stages = _reduce_rows(op, "add", arg0 - arg(1, F32), views, arg0 / row_length)
        views, deviation = [*views, mean], arg0 - arg(1, F32) - arg(2, F32)
    root, scale_arg = call("sqrt", arg0 / row_length + op.epsilon), arg(len(views), F32)
    if ops.FastMath.REASSOCIATE in op.fast_math:
        root, result = 1 / root, deviation * scale_arg
    else:
        result = deviation / scale_arg
    scale, scale_stages = _reduce_rows(op, "add", deviation * deviation, views, root)
    return [*stages, *scale_stages, _make_output_stage(op, result, [*views, scale])]


def _reduce_rows(
    op: ops.Op,
    combine: str,
    term: Expr,
    inputs: Sequence[View],
    epilogue: Expr,
    epilogue_operands: Sequence[View] = (),
) -> tuple[View, list[Stage]]:
    """Return each row's result, broadcast along the row, and the stages that compute it."""
    shape = inputs[0].shape
    output = kernel.allocate_temporary(op, shape[:-1], F32)
    reduction = MapReduce(combine, term, inputs, epilogue, epilogue_operands, output)
    return output.unsqueeze(-1).broadcast(shape), _make_reduction_tree(op, reduction)


def _make_output_stage(op: ops.Fused, result: Expr, views: Sequence[View]) -> Stage:
    """Apply the epilogue of `op` to `result(*views)`."""
    args = (arg(index, view.dtype) for index, view in enumerate(op.epilogue_operands, len(views)))
    expr = op.epilogue.bind([result, *args])
    return make_map_stage(op, op.kind, expr, [*views, *op.epilogue_operands, op.output])


def _make_reduction_tree(op: ops.Op, reduction: MapReduce) -> list[Stage]:
    output_rank, dtype = reduction.output.rank, reduction.term.dtype
    inputs = _coalesce_reduced_axes(reduction.inputs, output_rank)
    reduced_shape = inputs[0].shape[output_rank:]
    if math.prod(reduced_shape) <= _MAX_TERMS_PER_ITEM:
        return [_make_stage(op, replace(reduction, inputs=inputs))]
    longest_axis = output_rank + reduced_shape.index(max(reduced_shape))
    inputs = [view.move_axis(longest_axis, -1) for view in inputs]
    *outer_shape, extent = require_static_shape(inputs[0].shape)
    chunk_count = 1 if extent <= _MAX_TERMS_PER_ITEM else ceil_div(extent, _CHUNK_SIZE)
    # The chunk axis is innermost if the reduced axis is contiguous, and else outermost.
    if inputs[0].strides[-1] == 1:
        partials = kernel.allocate_temporary(op, (*outer_shape, chunk_count), dtype)
    else:
        partials = kernel.allocate_temporary(op, (chunk_count, *outer_shape), dtype)
        partials = partials.move_axis(0, -1)
    identity = arg(0, dtype)
    first = MapReduce(reduction.combine, reduction.term, inputs, identity, (), partials)
    rest = replace(reduction, term=identity, inputs=[partials])
    return [_make_stage(op, first, chunk_count), *_make_reduction_tree(op, rest)]


def _coalesce_reduced_axes(views: Sequence[View], output_rank: int) -> list[View]:
    """Merge the axes from `output_rank` on where possible, leaving at least one."""

    def rotate_axes(view: View, count: int) -> View:
        return view.permute([*range(count, view.rank), *range(count)])

    reduced_rank = views[0].rank - output_rank
    merged = coalesce_axes((rotate_axes(view, output_rank) for view in views), reduced_rank)
    merged = [view if view.rank > output_rank else view.unsqueeze(0) for view in merged]
    return [rotate_axes(view, view.rank - output_rank) for view in merged]


def _split_chunks(view: View, chunk_count: int) -> View:
    """Split the last axis. The last chunk may extend past it, so the kernel bounds its loop."""
    size, stride = view.shape[-1] if chunk_count == 1 else _CHUNK_SIZE, view.strides[-1]
    shape = (*view.shape[:-1], chunk_count, size)
    return View(view.tensor, shape, (*view.strides[:-1], stride * _CHUNK_SIZE, stride), view.offset)


def _make_stage(op: ops.Op, reduction: MapReduce, chunk_count: int | None = None) -> Stage:
    views, other_views = reduction.inputs, [*reduction.epilogue_operands, reduction.output]
    if chunk_count:
        views = [*(_split_chunks(view, chunk_count) for view in views), *other_views]
    else:
        views = coalesce_axes([*views, *other_views], reduction.output.rank)
    operands, input_count = OpenCLOperand.from_views(views), len(reduction.inputs)
    x, output, dtype = views[0], views[-1], reduction.term.dtype
    lane_axis = next((axis for axis in range(output.rank) if x.strides[axis] == 1), None)
    lanes = None if lane_axis is None else choose_lanes(output, lane_axis, _VECTOR_WIDTH)
    tile = WorkItemTile(output.shape, lanes)
    *outer_extents, inner_extent = require_static_shape(x.shape[output.rank :])
    loops = [ReductionLoop(f"k{axis}", extent) for axis, extent in enumerate(outer_extents)]
    end: int | str = inner_extent
    if chunk_count and chunk_count > 1:
        term_count, chunk = reduction.inputs[0].shape[-1], tile.indices[-1]
        end = f"min({_CHUNK_SIZE}, {term_count} - {chunk} * {_CHUNK_SIZE})"
    indices = [*tile.indices, *(loop.index for loop in loops), "k"]

    def format_initialization(accumulator: str, width: int) -> str:
        identity = make_identity(reduction.combine, dtype)
        return dialect(width).format_assignment(
            f"{type_name(dtype, width)} {accumulator}", identity
        )

    def format_update(accumulator: str, lanes: AxisBlocking | None) -> str:
        loads = [operand.format_load(indices, lanes) for operand in operands[:input_count]]
        combined = call(reduction.combine, arg(input_count, dtype), reduction.term)
        width = lanes.size if lanes else 1
        return dialect(width).format_assignment(accumulator, combined, [*loads, accumulator])

    vector_loop = None
    if tile.width == 1 and inner_extent >= 2 * _VECTOR_WIDTH and dtype.kind != "b":
        total = arg(_VECTOR_WIDTH, dtype)
        for lane in range(_VECTOR_WIDTH):
            total = call(reduction.combine, total, arg(lane, dtype))
        components = [f"vector_acc.s{lane}" for lane in range(_VECTOR_WIDTH)]
        vector_loop = {
            "width": _VECTOR_WIDTH,
            "initialize": format_initialization("vector_acc", _VECTOR_WIDTH),
            "update": format_update("vector_acc", AxisBlocking(-1, inner_extent, _VECTOR_WIDTH)),
            "reduce_lanes": dialect(1).format_assignment("acc", total, [*components, "acc"], "f"),
        }
    return kernel.make_stage(
        op,
        f"{op.kind}_{reduction.combine}",
        "reduce",
        operands,
        tile,
        [*reduction.inputs, *other_views],
        loops=loops,
        end=end,
        initialize=format_initialization("acc", tile.width),
        update=format_update("acc", tile.lanes),
        vector_loop=vector_loop,
        epilogue=kernel.format_epilogue(
            op, reduction.epilogue, ["acc"], operands[input_count:], tile
        ),
    )
