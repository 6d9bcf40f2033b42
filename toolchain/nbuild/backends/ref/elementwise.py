"""Operations that compute or copy one element at a time."""

from nbuild.backends.base import Settings
from nbuild.backends.ref.kernel import (
    RefLoopNest,
    RefOperand,
    estimate_expression_cycles,
    make_stages,
)
from nbuild.backends.stage import Stage
from nbuild.ir import ops
from nbuild.ir.expr import arg, call
from nbuild.ir.tensor import coalesce_axes

_CYCLES_PER_LOOKUP = 5


def lower_map(op: ops.Map, settings: Settings) -> list[Stage]:
    *inputs, out = operands = RefOperand.from_views(coalesce_axes(op.operands))
    loop_nest = RefLoopNest.split_by_rows(out.view.shape)
    indices = loop_nest.indices
    if op.is_copy:
        store = f"{out.format_element(indices)} = {inputs[0].format_element(indices)};"
    else:
        loads = [operand.format_load(indices) for operand in inputs]
        store = out.format_store(indices, op.expr, loads, op.checks_overflow)
    cycles = op.output.max_size * estimate_expression_cycles(op.expr)
    return make_stages(op, "kernel", operands, loop_nest, cycles, finish=store)


def lower_gather(op: ops.Gather, settings: Settings) -> list[Stage]:
    views = coalesce_axes(op.operands, op.output.rank)
    table, indices, out = operands = RefOperand.from_views(views, "table", "indices")
    loop_nest = RefLoopNest.split_by_rows(out.view.shape)
    destination = loop_nest.indices
    return make_stages(
        op,
        "indexed",
        operands,
        loop_nest,
        op.output.max_size * _CYCLES_PER_LOOKUP,
        index=indices.format_element(destination),
        extent=table.view.shape[-1],
        store=f"{out.format_element(destination)} = "
        f"{table.format_element([*destination, 'index'])};",
    )


def lower_scatter(op: ops.Scatter, settings: Settings) -> list[Stage]:
    views = coalesce_axes(op.operands, op.inputs[0].rank)
    updates, indices, out = operands = RefOperand.from_views(views, "updates", "indices")
    loop_nest = RefLoopNest(updates.view.shape, parallel_rank=0)  # updates may share an index
    source, destination = loop_nest.indices, [*loop_nest.indices, "index"]
    if op.combine:
        combined = call(op.combine, arg(0, out.dtype), arg(1, updates.dtype))
        loads = [out.format_load(destination), updates.format_load(source)]
        store = out.format_store(destination, combined, loads)
    else:
        store = f"{out.format_element(destination)} = {updates.format_element(source)};"
    return make_stages(
        op,
        "indexed",
        operands,
        loop_nest,
        updates.view.max_size * _CYCLES_PER_LOOKUP,
        index=indices.format_element(source),
        extent=out.view.shape[-1],
        store=store,
    )
