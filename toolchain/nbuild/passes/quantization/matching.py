"""Finds the quantized tensors behind dequantized operands."""

from dataclasses import dataclass

from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent
from nbuild.ir.dtypes import I8, I32
from nbuild.ir.expr import Expr, arg, const
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Map, Op
from nbuild.ir.signedness import (
    convert_signedness,
    is_monotonic_conversion,
)
from nbuild.ir.tensor import View


@dataclass(frozen=True)
class QuantizedOperand:
    """A float view as `(values - zero_point) * scale`."""

    values: View
    scale: float
    zero_point: int


def match_conversion(graph: GraphRewriter, view: View) -> tuple[View, Expr] | None:
    """The 8-bit view from which a monotonic conversion produces `view`, and that conversion."""
    producer = graph.get_sole_producer(view.tensor)
    if not (isinstance(producer, Map) and len(producer.inputs) == 1):
        return None
    if not is_monotonic_conversion(producer.expr) or view.dtype != producer.expr.dtype:
        return None
    values = view.compose_view(producer.output, producer.inputs[0])
    return (values, producer.expr) if values else None


def match_dequantize(graph: GraphRewriter, view: View) -> QuantizedOperand | None:
    match = match_conversion(graph, view)
    if not match or match[1].op != "dequantize":
        return None
    _, scale, zero_point = match[1].args
    return QuantizedOperand(match[0], float(scale.value), int(zero_point.value))


def convert_to_int8(graph: GraphRewriter, values: View) -> tuple[list[Op], View]:
    """The operations that subtract 128 from uint8 `values`, if any are needed, and the result."""
    if values.dtype == I8:
        return [], values
    if match := match_conversion(graph, values):
        return [], match[0]
    signed = values.unbroadcast().allocate_like(I8)
    return [make_signedness_op(values.unbroadcast(), signed)], signed.broadcast(values.shape)


def make_int32_scalar(value: Extent, op: Op) -> tuple[list[Op], View]:
    """The operations that compute `value` on behalf of `op`, if any are needed, and the result."""
    builder = Builder()
    builder.sources = op.sources
    return builder.ops, builder.map(lambda: const(value, I32))


def make_signedness_op(source: View, destination: View) -> Map:
    expr = convert_signedness(arg(0, source.dtype))
    return Map(inputs=(source,), outputs=(destination,), expr=expr)
