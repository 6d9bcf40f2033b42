"""Merges a Map into the operation that produces its operand."""

from dataclasses import replace

from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Fused, Map, Op, merge_sources
from nbuild.ir.tensor import View

# Past these, a kernel runs out of registers, and fusing stops being linear in the graph's size.
MAX_EXPR_NODES = 48
MAX_OPERANDS = 8


def is_within_fusion_limits(op: Op) -> bool:
    bound = BoundExpr.from_op(op)
    return len(bound.operands) <= MAX_OPERANDS and len(bound.expr.list_nodes()) <= MAX_EXPR_NODES


def find_sole_view(op: Op, produced: View) -> View | None:
    """The view through which `op` reads each element of a tensor once, if it has no other."""
    first, *others = {view for view in op.inputs if view.tensor is produced.tensor}
    return first if first.covers_tensor and not others else None


def append_map(producer: Op, consumer: Map, read: View) -> Op | None:
    """`producer` fused with `consumer`, whose operand `read` covers the producer's output."""
    written = producer.output
    bound = BoundExpr.from_op(consumer).map_views(lambda view: written.compose_view(read, view))
    output = written.compose_view(read, consumer.output)
    if bound is None or output is None:
        return None
    merged = bound.inline({written: BoundExpr.from_op(producer)}).apply_to(producer)
    return replace(merged, outputs=(output,), sources=merge_sources(producer, consumer))


def merge_into_producer(graph: GraphRewriter, op: Map, kind: type[Map | Fused]) -> Op | None:
    """Merge `op` with the latest operation of this kind whose sole consumer it is."""
    candidates = (
        graph.get_sole_producer(x.tensor)
        for x in op.inputs
        if graph.get_sole_consumer(x.tensor) is op
    )
    producers = [each for each in candidates if isinstance(each, kind)]
    for producer in sorted(producers, key=graph.get_position, reverse=True):
        read = find_sole_view(op, producer.output)
        merged = append_map(producer, op, read) if read else None
        if merged and is_within_fusion_limits(merged):
            graph.replace(producer)
            graph.replace(op, merged)
            return merged
    return None
