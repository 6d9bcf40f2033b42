"""Operations that compute or copy each element independently."""

from collections.abc import Sequence
from dataclasses import replace

from nbuild.backends.base import Settings
from nbuild.backends.indexing import make_index_names
from nbuild.backends.opencl.dialect import dialect, get_unsigned_type, type_name
from nbuild.backends.opencl.kernel import format_epilogue, make_stage
from nbuild.backends.opencl.operand import OpenCLOperand
from nbuild.backends.opencl.tile import WorkItemTile, choose_lanes
from nbuild.backends.stage import Stage
from nbuild.ir import ops
from nbuild.ir.expr import Expr, arg, call
from nbuild.ir.tensor import View, coalesce_axes


def lower_map(op: ops.Map, settings: Settings) -> list[Stage]:
    if op.is_copy:
        return [make_copy_stage(op, *op.operands)]
    return [make_map_stage(op, op.kind, op.expr, op.operands)]


def make_map_stage(
    op: ops.Op, name: str, expr: Expr, views: Sequence[View], as_bits: bool = False
) -> Stage:
    """Compute `views[-1] = expr(*views[:-1])`."""
    order = views[-1].get_memory_order()
    operands = OpenCLOperand.from_views(coalesce_axes(view.permute(order) for view in views))
    operands = [replace(operand, as_bits=as_bits) for operand in operands]
    output = operands[-1].view
    tile = WorkItemTile(output.shape, choose_lanes(output))
    store = format_epilogue(op, expr, [], operands, tile)
    return make_stage(op, name, "kernel", operands, tile, views, store=store)


def make_copy_stage(op: ops.Op, source: View, destination: View) -> Stage:
    bits = arg(0, get_unsigned_type(source.dtype))
    return make_map_stage(op, "copy", bits, (source, destination), as_bits=True)


def lower_gather(op: ops.Gather, settings: Settings) -> list[Stage]:
    views = coalesce_axes(op.operands, op.output.rank)
    table, indices, out = OpenCLOperand.from_views(views, "table", "indices")
    table, out = replace(table, as_bits=True), replace(out, as_bits=True)
    lanes = choose_lanes(out.view)
    if lanes and indices.view.strides[lanes.axis]:
        lanes = None  # the lanes would not share one index
    tile = WorkItemTile(out.view.shape, lanes)
    value = table.format_load([*tile.indices, "index"], lanes)
    stage = make_stage(
        op,
        op.kind,
        "indexed",
        [table, indices, out],
        tile,
        checks_indices=not indices.view.is_constant,
        loops=[],
        index=indices.format_load(tile.indices),
        extent=table.view.shape[-1],
        store=out.format_store(tile.indices, value, lanes),
    )
    return [stage]


def lower_scatter(op: ops.Scatter, settings: Settings) -> list[Stage]:
    """One work-item applies, in order, all the updates that may write the same element."""
    views = coalesce_axes(op.operands, op.inputs[0].rank)
    updates, indices, out = OpenCLOperand.from_views(views, "updates", "indices")
    shape, source = updates.view.shape, make_index_names(updates.view.shape)
    serial_axes = [axis for axis in range(len(shape)) if not out.view.strides[axis]]
    tile = WorkItemTile(tuple(1 if axis in serial_axes else n for axis, n in enumerate(shape)))
    destination = [*source, "index"]
    if op.combine:
        combined = call(op.combine, arg(0, out.dtype), arg(1, updates.dtype))
        loads = [out.format_load(destination), updates.format_load(source)]
        declaration = f"const {type_name(combined.dtype)} combined"
        store = dialect(1).format_assignment(declaration, combined, loads)
        store += "\n" + out.format_store(destination, "combined")
    else:
        updates, out = replace(updates, as_bits=True), replace(out, as_bits=True)
        store = out.format_store(destination, updates.format_load(source))
    stage = make_stage(
        op,
        op.kind,
        "indexed",
        [updates, indices, out],
        tile,
        checks_indices=not indices.view.is_constant,
        loops=[(source[axis], shape[axis]) for axis in serial_axes],
        index=indices.format_load(source),
        extent=out.view.shape[-1],
        store=store,
    )
    return [stage]
