"""Merges elementwise operations into the elementwise operations that read them."""

from dataclasses import replace
from functools import partial

from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Map, Op, merge_sources
from nbuild.ir.signedness import is_monotonic_conversion
from nbuild.ir.tensor import Tensor
from nbuild.passes.fusion.merging import is_within_fusion_limits, merge_into_producer


def run(graph: GraphRewriter, crosses_quantize: bool = True) -> None:
    """Without `crosses_quantize`, a quantization is left to fuse with its producer."""
    for first in graph:
        op: Op | None = first
        while isinstance(op, Map):
            tensors = [view.tensor for view in op.inputs]
            fusible = [t for t in tensors if crosses_quantize or not _is_quantize_result(graph, t)]
            inlined = (_inline_producer(graph, op, tensor) for tensor in fusible)
            merged = next(filter(None, inlined), None)
            if not (merged or op.is_copy) and fusible == tensors:
                merged = merge_into_producer(graph, op, Map)
            op = merged


def _is_quantize_result(graph: GraphRewriter, tensor: Tensor) -> bool:
    producer = graph.get_sole_producer(tensor)
    return isinstance(producer, Map) and producer.expr.op == "quantize"


def _inline_producer(graph: GraphRewriter, op: Map, tensor: Tensor) -> Op | None:
    producer = graph.get_sole_producer(tensor)
    if not isinstance(producer, Map):
        return None
    reads = [view for view in op.inputs if view.tensor is tensor]
    is_read_once = (
        graph.get_sole_consumer(tensor) is op
        and sum(view.max_size for view in reads) <= tensor.max_size
    )
    # Dequantizing in each consumer is cheaper than reading floats.
    dequantizes = producer.expr.op == "dequantize" and producer.expr.args[0].op == "arg"
    if not (is_read_once or dequantizes or is_monotonic_conversion(producer.expr)):
        return None
    parts = {}
    for read in reads:
        part = BoundExpr.from_op(producer).map_views(partial(read.compose_view, producer.output))
        if part is None:
            return None
        parts[read] = part
    merged = (
        BoundExpr.from_op(op)
        .inline(parts)
        .apply_to(replace(op, sources=merge_sources(producer, op)))
    )
    if not is_within_fusion_limits(merged):
        return None
    graph.replace(op, merged)
    graph.remove_dead_ops([producer])
    return merged
