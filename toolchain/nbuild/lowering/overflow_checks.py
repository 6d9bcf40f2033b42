"""Marks the operations of an fp16 build that must report an overflow of their fp16 output."""

from dataclasses import replace

from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dtypes import F16
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Fused, Map, Op


def mark_overflow_checks(graph: GraphRewriter) -> None:
    for op in graph:
        if _rounds_implicitly(op):
            graph.replace(op, replace(op, checks_overflow=True))


def _rounds_implicitly(op: Op) -> bool:
    """A Cast in the model (`to_float16`) is explicit: ONNX defines its overflow as infinity."""
    if not isinstance(op, Map | Fused) or op.output.dtype != F16:
        return False
    return (
        not (isinstance(op, Map) and op.is_copy) and BoundExpr.from_op(op).expr.op != "to_float16"
    )
