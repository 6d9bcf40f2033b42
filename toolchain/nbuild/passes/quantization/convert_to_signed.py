"""Quantizes to int8 where the model says uint8, since the integer kernels take signed values.

The uint8 tensor becomes a signedness conversion of the int8 one, which its consumers absorb.
"""

from dataclasses import replace

from nbuild.ir.dtypes import I8, I32, U8
from nbuild.ir.expr import quantize
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Conv, Map, MatMul, Op
from nbuild.ir.signedness import convert_signedness
from nbuild.passes.quantization.matching import make_signedness_op


def run(graph: GraphRewriter) -> None:
    if not any(map(_may_become_integer_gemm, graph)):
        return
    for op in graph:
        if not (isinstance(op, Map) and op.expr.op == "quantize" and op.expr.dtype == U8):
            continue
        if op.output.max_size > 1 and not graph.is_externally_used(op.output.tensor):
            x, scale, zero_point = op.expr.args
            signed = op.output.allocate_like(I8)
            expr = quantize(x, scale, convert_signedness(zero_point))
            conversion = replace(make_signedness_op(signed, op.output), sources=op.sources)
            graph.replace(op, replace(op, outputs=(signed,), expr=expr), conversion)


def _may_become_integer_gemm(op: Op) -> bool:
    if isinstance(op, Conv):
        return op.accumulator == I32 or bool(op.inputs[1].tensor.quant)
    return isinstance(op, MatMul)
