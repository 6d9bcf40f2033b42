"""Moves dequantization after the operations that only move or select elements."""

from dataclasses import replace

from nbuild.ir.dims import is_always_less
from nbuild.ir.expr import arg
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Conv, Fused, Gather, Map, Op, Pool, Reduce, make_copy_op
from nbuild.ir.tensor import Tensor, constant
from nbuild.passes.canonicalize.simplify import simplify_expr
from nbuild.passes.quantization.matching import match_conversion


def run(graph: GraphRewriter) -> None:
    for root in graph:
        if isinstance(root, Conv):
            _sink_through_padding(graph, root)
        op: Op | None = root
        while op:
            op = _sink_conversion(graph, op)


def _sink_conversion(graph: GraphRewriter, op: Op) -> Op | None:
    """Returns the rewritten operation, whose input may come from a further conversion."""
    if not op.inputs or not (match := match_conversion(graph, op.inputs[0])):
        return None
    values, conversion = match
    if isinstance(op, Map) and op.expr.op == "dequantize" and len(op.inputs) == 1:
        expr = simplify_expr(op.expr.bind([conversion]))
        graph.replace(op, replace(op, inputs=(values,), expr=expr))
        return None
    if not _only_selects(op) or op.output.dtype != op.inputs[0].dtype:
        return None
    if graph.get_sole_producer(op.output.tensor) is not op:
        return None
    selected = op.output.allocate_like(values.dtype)
    integer_op = replace(op, inputs=(values, *op.inputs[1:]), outputs=(selected,))
    if isinstance(integer_op, Map):
        integer_op = replace(integer_op, expr=arg(0, values.dtype))
    elif isinstance(integer_op, Fused):
        integer_op = replace(integer_op, accumulator=values.dtype, epilogue=arg(0, values.dtype))
    sunk = Map(inputs=(selected,), outputs=op.outputs, expr=conversion, sources=op.sources)
    graph.replace(op, integer_op, sunk)
    return integer_op


def _sink_through_padding(graph: GraphRewriter, conv: Conv) -> None:
    """Pad with the zero point, where a window could not absorb a run-time number of zeros."""
    padded = conv.inputs[0].tensor
    writers = graph.get_writers(padded)
    fills = [op for op in writers if _is_zero_fill(op)]
    copies = [op for op in writers if op not in fills]
    if not (fills and len(copies) == 1 and graph.get_sole_consumer(padded) is conv):
        return
    (copy,) = copies
    is_copy = isinstance(copy, Map) and copy.is_copy and not copy.output.is_static
    match = match_conversion(graph, copy.inputs[0]) if is_copy else None
    if not match or match[1].op != "dequantize":
        return
    values, conversion = match
    integers = Tensor(padded.name, padded.shape, values.dtype)
    zero_point = constant(conversion.args[2].value, values.dtype)
    for op in writers:
        source = values if op is copy else zero_point.broadcast(op.output.shape)
        graph.replace(op, make_copy_op(source, replace(op.output, tensor=integers), op.sources))
    sunk = Map(
        inputs=(integers.view(),), outputs=(padded.view(),), expr=conversion, sources=copy.sources
    )
    graph.replace(conv, sunk, conv)


def _is_zero_fill(op: Op) -> bool:
    if not (isinstance(op, Map) and op.is_copy and op.inputs[0].is_constant):
        return False
    return not op.inputs[0].unbroadcast().array.any()


def _only_selects(op: Op) -> bool:
    if isinstance(op, Pool | Reduce):
        lengths = op.inputs[0].shape[1:-1] if isinstance(op, Pool) else [op.row_length]
        is_nonempty = all(is_always_less(0, length) for length in lengths)
        return op.combine in ("min", "max") and not op.has_epilogue and is_nonempty
    return isinstance(op, Gather) or (isinstance(op, Map) and op.is_copy)
