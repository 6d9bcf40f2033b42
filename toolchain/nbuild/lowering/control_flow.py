"""Flattens `If` and `Loop` into basic blocks of operations between labels and jumps."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TypeGuard

from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent, Symbol, collect_symbols
from nbuild.ir.dtypes import BOOL, I64
from nbuild.ir.expr import Expr, arg, const, where
from nbuild.ir.graph import Graph
from nbuild.ir.shapes import compute_dense_strides
from nbuild.ir.tensor import Tensor, View


class Label:
    pass


@dataclass(frozen=True)
class Goto:
    """Jump to `label`, unless the scalar bool `unless` is true."""

    label: Label
    unless: View | None = None


LinearItem = ops.Op | Label | Goto


def is_backend_op(item: LinearItem) -> TypeGuard[ops.Op]:
    return isinstance(item, ops.Op) and not isinstance(item, ops.RuntimeOp)


def flatten_ops(operations: Iterable[ops.Op]) -> Iterator[LinearItem]:
    for op in operations:
        if isinstance(op, ops.If):
            yield from _flatten_if(op)
        elif isinstance(op, ops.Loop):
            yield from _flatten_loop(op)
        else:
            yield op


def make_copies(
    values: Sequence[View], destinations: Sequence[View], sources: tuple[ops.Source, ...] = ()
) -> Iterator[ops.Op]:
    for value, destination in zip(values, destinations, strict=True):
        if destination.size:
            yield ops.make_copy_op(value, destination, sources)


def split_basic_blocks(
    items: Sequence[LinearItem], outputs: Sequence[Tensor]
) -> Iterator[Graph | ops.RuntimeOp | Label | Goto]:
    """Each basic block becomes a graph, whose outputs are the tensors also used outside it."""
    groups = [list(group) for _, group in groupby(items, key=is_backend_op)]
    accessed = [dict.fromkeys(t for item in group for t in _list_tensors(item)) for group in groups]
    use_counts = Counter([*outputs, *(tensor for tensors in accessed for tensor in tensors)])
    for group, tensors in zip(groups, accessed, strict=True):
        if block := tuple(filter(is_backend_op, group)):
            yield Graph((), block, tuple(each.view() for each in tensors if use_counts[each] > 1))
        yield from (item for item in group if isinstance(item, ops.RuntimeOp | Label | Goto))


def _list_tensors(item: LinearItem) -> list[Tensor]:
    if isinstance(item, ops.Op):
        return [view.tensor for view in item.operands]
    return [item.unless.tensor] if isinstance(item, Goto) and item.unless else []


def _flatten_if(op: ops.If) -> Iterator[LinearItem]:
    else_label, end_label = Label(), Label()
    condition = op.inputs[0]
    if not condition.is_static:  # a jump has no run-time offset
        condition = Tensor("condition", (), BOOL).view()
        yield from make_copies(op.inputs[:1], [condition], op.sources)
    yield Goto(else_label, unless=condition)
    terminators: list[list[LinearItem]] = [[Goto(end_label), else_label], [end_label]]
    for branch, terminator in zip(op.graphs, terminators, strict=True):
        yield from flatten_ops(branch.ops)
        yield from _assign_values(op, branch.outputs, op.outputs)
        yield from terminator


def _flatten_loop(op: ops.Loop) -> Iterator[LinearItem]:
    def make_map(output: View, expr: Expr, *inputs: View) -> ops.Map:
        return ops.Map(inputs=inputs, outputs=(output,), expr=expr, sources=op.sources)

    (body,) = op.graphs
    iteration, carried = View(body.inputs[0], (), ()), [each.view() for each in body.inputs[1:]]
    carried_count = len(carried)
    iteration_count, initial_condition = op.inputs[:2]
    next_condition = View(body.outputs[0].tensor, (), (), body.outputs[0].offset)
    condition = Tensor("condition", (), BOOL, is_mutable=True).view()
    header_label, end_label = Label(), Label()
    should_continue = arg(0, BOOL) & (arg(1, I64) < arg(2, I64))

    yield make_map(iteration, const(0, I64))
    yield from _assign_values(op, op.inputs[2 : 2 + carried_count], carried)
    stacks = op.outputs[carried_count:]
    stack_symbols = collect_symbols(n for x in stacks for n in x.shape) & set(op.defined_symbols)
    yield from _define_symbols(op, dict.fromkeys(sorted(stack_symbols, key=str), 0))
    yield make_map(condition, should_continue, initial_condition, iteration, iteration_count)
    yield header_label
    yield Goto(end_label, unless=condition)
    yield from flatten_ops(body.ops)
    yield from _append_rows(op, iteration, body.outputs[1 + carried_count :], stacks)
    # A parallel copy: the next values may be views of the current ones, so they go by temporaries.
    next_values = body.outputs[1 : 1 + carried_count]
    next_iteration, *temporaries = (
        Tensor(variable.tensor.name, value.shape, value.dtype).view()
        for variable, value in zip([iteration, *carried], [iteration, *next_values], strict=True)
    )
    yield make_map(next_iteration, arg(0, I64) + 1, iteration)
    yield make_map(condition, should_continue, next_condition, next_iteration, iteration_count)
    yield from make_copies(next_values, temporaries, op.sources)
    yield from make_copies([next_iteration], [iteration], op.sources)
    yield from _assign_values(op, temporaries, carried)
    yield Goto(header_label)
    yield end_label
    yield from make_copies(carried, op.outputs[:carried_count], op.sources)


def _append_rows(
    op: ops.Loop, iteration: View, rows: Sequence[View], stacks: Sequence[View]
) -> list[ops.Op]:
    """The first iteration defines the extents of the rows, and the others must repeat them."""
    builder = _create_builder(op)

    def define_symbol(symbol: Symbol, function: Callable[..., Expr], *extents: Extent) -> None:
        values = [builder.evaluate_extents([extent]).index(0, 0) for extent in extents]
        value = builder.map(function, iteration, *values)
        builder.define_extent(value, symbol.name, symbol.low, symbol.high)

    for symbol in op.match_extents([x.shape[:1] for x in stacks], [(0,)] * len(stacks)):
        define_symbol(symbol, lambda index: index + 1)
    row_shapes = [x.shape[1:] for x in stacks]
    for symbol, extent in op.match_extents(row_shapes, [x.shape for x in rows]).items():
        previous = symbol.as_extent()
        define_symbol(symbol, lambda index, a, b: where(index > 0, a, b), previous, extent)
        message = "a scan output has the extent {} in one iteration, and {} in a later one"
        builder.require_equal(previous, extent, message)
    for row, stack in zip(rows, stacks, strict=True):
        inputs = (replace(row, shape=stack.shape[1:]), iteration.broadcast(stack.shape[1:]))
        builder.add_op(ops.Scatter(inputs=inputs, outputs=(stack.move_axis(0, -1),)))
    return builder.ops


def _assign_values(
    op: ops.Control, values: Sequence[View], variables: Sequence[View]
) -> Iterator[ops.Op]:
    """Define the extents of `variables`, and copy `values`, which are dense if they use those."""
    extents = op.match_extents([x.shape for x in variables], [x.shape for x in values])
    yield from _define_symbols(op, extents)
    for value, variable in zip(values, variables, strict=True):
        if value.symbols.isdisjoint(extents):
            variable = View(variable.tensor, value.shape, compute_dense_strides(value.shape))
        else:
            value = replace(variable, tensor=value.tensor)
        yield from make_copies([value], [variable], op.sources)


def _define_symbols(op: ops.Control, extents: Mapping[Symbol, Extent]) -> list[ops.Op]:
    """All of `extents` are evaluated before the first symbol changes."""
    builder = _create_builder(op)
    values = builder.evaluate_extents(list(extents.values()))
    for index, symbol in enumerate(extents):
        builder.define_extent(values.index(0, index), symbol.name, symbol.low, symbol.high)
    return builder.ops


def _create_builder(op: ops.Op) -> Builder:
    builder = Builder()
    builder.sources = op.sources
    return builder
