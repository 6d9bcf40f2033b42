"""Operations that do not mix channels: depthwise convolution, pooling and resampling."""

from collections.abc import Sequence

from nbuild.backends.base import Settings
from nbuild.backends.common import make_identity, make_term, subtract_zero_point
from nbuild.backends.indexing import ReductionLoop, make_window_loops
from nbuild.backends.opencl.dialect import dialect, type_name
from nbuild.backends.opencl.kernel import ROW_ACCUMULATOR, format_epilogue, make_stage
from nbuild.backends.opencl.operand import OpenCLOperand
from nbuild.backends.opencl.tile import AxisBlocking, WorkItemTile, choose_lanes
from nbuild.backends.opencl.window import format_input_indices, format_input_load
from nbuild.backends.stage import Stage
from nbuild.ir import ops
from nbuild.ir.dtypes import get_compute_type
from nbuild.ir.expr import arg, call
from nbuild.ir.tensor import constant

_TILE_HEIGHTS = (1, 2, 3, 4)


def lower_pool(op: ops.Pool, settings: Settings) -> list[Stage]:
    operands, dtype = OpenCLOperand.from_views(op.operands, "x"), get_compute_type(op.accumulator)
    tile, loops, load_input = _tile_window(op, operands[0], op.combine)
    assign = dialect(tile.width).format_assignment
    combined = call(op.combine, arg(0, dtype), arg(1, dtype))
    initialize = assign(ROW_ACCUMULATOR, make_identity(op.combine, dtype))
    update = load_input + "\n" + assign(ROW_ACCUMULATOR, combined, [ROW_ACCUMULATOR, "input"])
    return _make_stages(op, op.kind, operands, tile, loops, initialize, update)


def lower_depthwise(op: ops.Conv) -> list[Stage]:
    filters = op.inputs[1].index(-1, 0).move_axis(0, -1)
    if filters.is_constant:
        filters = constant(filters.array)
    views = [op.inputs[0], filters, *op.operands[2:]]
    x, weights, bias, *_ = operands = OpenCLOperand.from_views(views, "x", "weights", "bias")
    tile, loops, load_input = _tile_window(op, x, "add")
    assert tile.lanes
    lanes, channel = tile.lanes.move_to_last_axis(), tile.indices[-1]
    assign = dialect(tile.width).format_assignment
    load_weight = assign(
        f"const {type_name(get_compute_type(op.accumulator), tile.width)} weight",
        make_term(0, weights, op.accumulator),
        [weights.format_load([*(loop.index for loop in loops), channel], lanes)],
        prefix="w",
    )
    bias_load = bias.format_load([channel], lanes)
    initialize = assign(ROW_ACCUMULATOR, make_term(0, bias, op.accumulator), [bias_load])
    update = f"{load_input}\n{ROW_ACCUMULATOR} += input * weight;"
    return _make_stages(op, "depthwise", operands, tile, loops, initialize, update, load_weight)


def lower_resample(op: ops.Resample, settings: Settings) -> list[Stage]:
    operands = OpenCLOperand.from_views(op.operands, "x", "indices", "weights")
    x, indices, weights, *_ = operands
    lanes = choose_lanes(op.output)
    tile = WorkItemTile(op.output.shape, None if lanes and lanes.axis == op.axis else lanes)
    source, dtype = tile.indices, get_compute_type(op.accumulator)
    table_indices = [source[op.axis], "k"]
    source[op.axis] = indices.format_load(table_indices)
    weight = f"({type_name(weights.dtype, tile.width)})({weights.format_load(table_indices)})"
    total = arg(2, dtype) + make_term(0, x, dtype) * make_term(1, weights, dtype)
    args = [x.format_load(source, tile.lanes), weight, ROW_ACCUMULATOR]
    assign = dialect(tile.width).format_assignment
    initialize = assign(ROW_ACCUMULATOR, make_identity("add", dtype))
    update = assign(ROW_ACCUMULATOR, total, args)
    loops = [ReductionLoop("k", indices.view.shape[1])]
    return _make_stages(op, op.kind, operands, tile, loops, initialize, update)


def _tile_window(
    op: ops.Windowed, x: OpenCLOperand, combine: str
) -> tuple[WorkItemTile, list[ReductionLoop], str]:
    """Return the tile, the loops over the window, and the statements that load `input`."""
    shape, dtype = op.output.shape, get_compute_type(op.accumulator)
    rows = AxisBlocking.choose_cheapest(shape, -2, _TILE_HEIGHTS)
    tile = WorkItemTile(shape, choose_lanes(op.output, -1), rows)
    batch, *spatial, channel = tile.indices
    loops = make_window_loops(op, spatial)
    load = x.format_load([batch, *format_input_indices(loops), channel], tile.lanes)
    term = subtract_zero_point(op, make_term(0, x, dtype))
    vector_type, padding = type_name(dtype, tile.width), make_identity(combine, dtype)
    return tile, loops, format_input_load(loops, vector_type, tile.width, term, load, padding)


def _make_stages(
    op: ops.Fused,
    name: str,
    operands: Sequence[OpenCLOperand],
    tile: WorkItemTile,
    loops: Sequence[ReductionLoop],
    initialize: str,
    update: str,
    load_weight: str = "",
) -> list[Stage]:
    stage = make_stage(
        op,
        name,
        "accumulate",
        operands,
        tile,
        [operand.view for operand in operands],
        accumulator_type=type_name(get_compute_type(op.accumulator), tile.width),
        loops=loops,
        initialize=initialize,
        load_weight=load_weight,
        update=update,
        epilogue=format_epilogue(op, op.epilogue, [ROW_ACCUMULATOR], operands[op.ARITY :], tile),
    )
    return [stage]
