"""Convolutions and matrix products, as a GEMM.

A work-item accumulates a tile of up to 4 rows by 8 columns in registers. At each tap of the window
it loops over the depth, 4 terms at a time. Constant weights are packed into one panel for each
block of columns.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nbuild.backends.base import Settings
from nbuild.backends.common import make_term, subtract_zero_point
from nbuild.backends.indexing import ReductionLoop, make_window_loops
from nbuild.backends.opencl import kernel
from nbuild.backends.opencl.channelwise import lower_depthwise
from nbuild.backends.opencl.dialect import dialect, format_width_suffix, type_name
from nbuild.backends.opencl.elementwise import make_copy_stage
from nbuild.backends.opencl.kernel import ROW_ACCUMULATOR
from nbuild.backends.opencl.operand import OpenCLOperand
from nbuild.backends.opencl.tile import AxisBlocking, WorkItemTile, choose_lanes
from nbuild.backends.opencl.window import format_input_indices, format_input_load
from nbuild.backends.stage import Stage
from nbuild.ir import ops
from nbuild.ir.dims import require_static
from nbuild.ir.dtypes import F16, F32, MAX_SEQUENTIAL_TERMS, get_compute_type
from nbuild.ir.expr import const
from nbuild.ir.tensor import View, coalesce_axes, constant

_TILE_SHAPES = ((4, 8), (4, 4), (2, 4))  # (rows, columns), largest first
_MIN_WORK_ITEMS = 1024  # to hide the latency of memory
_DEPTH_UNROLL = 4
_HALF_BLOCK_SIZE = 64  # the terms in an fp16 partial sum, which is then added to a float32
_MIN_ROWS_FOR_RUNTIME_PACKING = 16


@dataclass(frozen=True)
class DepthLoop:
    """A loop of `k` from `begin` to `end`, `step` terms at a time."""

    begin: int
    end: int
    step: int
    load_weights: list[str]  # declare `w0`, `w1`, ..., which all rows share
    load_input: str  # declares `input`, for one row


@dataclass(frozen=True)
class GemmWeights:
    """The right-hand operand, in the layout that the kernel reads."""

    view: View
    get_indices: Callable[[str], list[str]]  # of `view`, given the depth index
    packing_stages: list[Stage]


def lower_conv(op: ops.Conv, settings: Settings) -> list[Stage]:
    if op.is_depthwise:
        return lower_depthwise(op)
    x, filters, bias, *rest = op.operands
    if op.is_pointwise:
        coalesced = coalesce_axes([x, *rest], x.rank - 1)
        x, *rest = (view if view.rank > 1 else view.unsqueeze(0) for view in coalesced)
        filters = filters.permute((0, filters.rank - 1))
    x, bias, *rest = (_split_groups(view, op.groups) for view in (x, bias, *rest))
    filters = _split_groups(filters.move_axis(0, -1), op.groups).move_axis(-2, 0)
    tile = _choose_tile(rest[-1], row_axis=-3)
    *pixel, group, _ = tile.indices
    loops = [] if op.is_pointwise else make_window_loops(op, pixel[1:])
    if loops:
        pixel[1:] = format_input_indices(loops)
    weights = _pack_weights(op, filters, [group, *(loop.index for loop in loops)], tile)
    operands = OpenCLOperand.from_views([x, weights.view, bias, *rest], "x", "weights", "bias")
    name = "pointwise" if op.is_pointwise else "conv"
    return _make_stages(op, settings, name, operands, tile, [*pixel, group], weights, loops)


def lower_matmul(op: ops.MatMul, settings: Settings) -> list[Stage]:
    a, b, *rest = op.operands
    tile = _choose_tile(op.output, row_axis=-2)
    weights = _pack_weights(op, b, tile.indices[:-2], tile)
    operands = OpenCLOperand.from_views([a, weights.view, *rest], "x", "weights")
    return _make_stages(op, settings, op.kind, operands, tile, tile.indices[:-1], weights, [])


def _choose_tile(output: View, row_axis: int) -> WorkItemTile:
    """Return the largest tile that leaves enough work-items, or else the smallest."""
    for max_height, max_width in _TILE_SHAPES:
        rows = AxisBlocking.choose_cheapest(output.shape, row_axis, range(1, max_height + 1))
        tile = WorkItemTile(output.shape, choose_lanes(output, -1, max_width), rows)
        if math.prod(tile.item_counts) >= _MIN_WORK_ITEMS:
            break
    return tile


def _split_groups(view: View, group_count: int) -> View:
    """Split the last axis into `[group_count, channels of a group]`."""
    *shape, channel_count = view.shape
    *strides, stride = view.strides
    size = channel_count // group_count
    return View(
        view.tensor, (*shape, group_count, size), (*strides, stride * size, stride), view.offset
    )


def _pack_weights(
    op: ops.Fused, view: View, outer_indices: Sequence[str], tile: WorkItemTile
) -> GemmWeights:
    """`view` has the shape `[*outer, depth, columns]`."""
    lanes, column = tile.lanes, tile.indices[-1]
    assert lanes and tile.rows
    distinct = view.unbroadcast()
    if view.is_constant and view.size:
        starts = np.minimum(np.arange(lanes.block_count) * lanes.size, lanes.extent - lanes.size)
        values = distinct.broadcast((*distinct.shape[:-1], lanes.extent)).array
        packed = constant(np.moveaxis(values[..., starts[:, None] + np.arange(lanes.size)], -2, 0))
        packed = packed.broadcast((lanes.block_count, *view.shape[:-1], lanes.size))
        return GemmWeights(packed, lambda k: [lanes.block_index, *outer_indices, k, "0"], [])
    stages = []
    row_count = op.output.size // lanes.extent
    if view.size and view.strides[-1] not in (0, 1) and row_count >= _MIN_ROWS_FOR_RUNTIME_PACKING:
        dense = kernel.allocate_temporary(op, distinct.shape, view.dtype)
        stages.append(make_copy_stage(op, distinct, dense))
        view = dense.broadcast(view.shape)
    return GemmWeights(view, lambda k: [*outer_indices, k, column], stages)


def _choose_block_size(op: ops.Conv | ops.MatMul) -> int:
    """Return the terms in each partial sum of a long float sum, or 0 to use one accumulator."""
    term_count = op.multiply_adds // op.output.max_size
    if op.accumulator != F32 or term_count <= MAX_SEQUENTIAL_TERMS:
        return 0
    return math.isqrt(term_count) // _DEPTH_UNROLL * _DEPTH_UNROLL


def _make_stages(
    op: ops.Conv | ops.MatMul,
    settings: Settings,
    name: str,
    operands: Sequence[OpenCLOperand],
    tile: WorkItemTile,
    row_indices: Sequence[str],
    packed: GemmWeights,
    window_loops: Sequence[ReductionLoop],
) -> list[Stage]:
    """`row_indices` index every axis of the left-hand operand but the depth."""
    x, weights, *_ = operands
    assert tile.lanes
    lanes, assign = tile.lanes.move_to_last_axis(), dialect(tile.width).format_assignment
    dtype, depth = get_compute_type(op.accumulator), require_static(x.view.shape[-1])
    uses_half = settings.precision == "fp16" and x.dtype == weights.dtype == F16 and dtype == F32
    zero, input_term = const(0, dtype), make_term(0, x, dtype)
    if isinstance(op, ops.Conv):
        input_term, bias = subtract_zero_point(op, input_term), operands[2]
        bias_load = bias.format_load(tile.indices[-2:], lanes)
        initialize = assign(ROW_ACCUMULATOR, make_term(0, bias, dtype), [bias_load])
    else:
        initialize = assign(ROW_ACCUMULATOR, zero)

    def get_factor_type(width: int) -> str:
        return f"NB_HALF({format_width_suffix(width)})" if uses_half else type_name(dtype, width)

    def format_weight_load(offset: int) -> str:
        declaration = f"const {get_factor_type(tile.width)} w{offset}"
        indices = packed.get_indices(f"(k + {offset})" if offset else "k")
        if uses_half:
            return f"{declaration} = {weights.format_half_load(indices, lanes)};"
        load = weights.format_load(indices, lanes)
        return assign(declaration, make_term(0, weights, dtype), [load], prefix=f"w{offset}_")

    def make_depth_loop(begin: int, end: int, step: int) -> DepthLoop:
        format_load = x.format_half_load if uses_half else x.format_load
        load = format_load([*row_indices, "k"], AxisBlocking(-1, depth, step))
        vector_type = get_factor_type(step)
        load_input = format_input_load(window_loops, vector_type, step, input_term, load, zero)
        return DepthLoop(begin, end, step, list(map(format_weight_load, range(step))), load_input)

    unrolled_depth = depth - depth % _DEPTH_UNROLL
    ranges = [(0, unrolled_depth, _DEPTH_UNROLL), (unrolled_depth, depth, 1)]
    epilogue_operands = operands[op.ARITY :]
    stage = kernel.make_stage(
        op,
        name,
        "gemm",
        operands,
        tile,
        (op.inputs[0], packed.view, *op.operands[2:]),
        accumulator_type=type_name(dtype, tile.width),
        factor_type=get_factor_type(tile.width),
        uses_half=uses_half,
        width_suffix=format_width_suffix(tile.width),
        block_size=_HALF_BLOCK_SIZE if uses_half else _choose_block_size(op),
        loops=window_loops,
        initialize=initialize,
        depth_loops=[make_depth_loop(*bounds) for bounds in ranges if range(*bounds)],
        epilogue=kernel.format_epilogue(
            op, op.epilogue, [ROW_ACCUMULATOR], epilogue_operands, tile
        ),
    )
    return [*packed.packing_stages, stage]
