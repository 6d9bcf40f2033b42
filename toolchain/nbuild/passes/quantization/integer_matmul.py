"""Turns a MatMul of two dequantized operands into an int8 one.

With zero points p and q and depth K, sum((a - p)(b - q)) is
sum(ab) - q sum(a) - p (sum(b) - K q). The row and column sums are separate reductions.
"""

from dataclasses import replace

import numpy as np

from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dims import get_upper_bound
from nbuild.ir.dtypes import F32, I8, I16, I32, QUANTIZED_TYPES
from nbuild.ir.expr import arg, cast
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import MatMul, Op, Reduce
from nbuild.ir.tensor import View, constant
from nbuild.passes.quantization.matching import (
    QuantizedOperand,
    convert_to_int8,
    make_int32_scalar,
    match_dequantize,
)

_SUPPORTED_DEPTHS = range(4, 2**31 // 255**2)  # from one lane of SDOT to the range of int32


def run(graph: GraphRewriter) -> None:
    for op in graph:
        if isinstance(op, MatMul) and op.accumulator == F32 and not op.has_epilogue:
            a, b = (match_dequantize(graph, x) or _match_constant(x) for x in op.inputs[:2])
            depth = op.inputs[0].shape[-1]
            if a and b and get_upper_bound(depth) in _SUPPORTED_DEPTHS:
                (a_ops, a), (b_ops, b) = _make_signed(graph, a), _make_signed(graph, b)
                conversions = (replace(each, sources=op.sources) for each in a_ops + b_ops)
                graph.replace(op, *conversions, *_make_integer_ops(op, a, b))


def _match_constant(view: View) -> QuantizedOperand | None:
    """A constant with per-tensor quantization parameters, as int8."""
    quantized = (
        view.unbroadcast().quantized_array
        if view.is_constant and view.dtype == F32 and view.size
        else None
    )
    if not quantized or quantized.values.dtype not in QUANTIZED_TYPES:
        return None
    scale, offset = quantized.scale.flat[0], 128 * (quantized.values.dtype != I8)
    if np.ptp(quantized.scale) or np.ptp(quantized.zero_point) or not 1e-30 < scale < 1e30:
        return None
    values = constant(quantized.values.astype(I16) - offset, I8).broadcast(view.shape)
    return QuantizedOperand(values, float(scale), int(quantized.zero_point.flat[0]) - offset)


def _make_signed(graph: GraphRewriter, x: QuantizedOperand) -> tuple[list[Op], QuantizedOperand]:
    ops, values = convert_to_int8(graph, x.values)
    return ops, QuantizedOperand(values, x.scale, x.zero_point - 128 * (x.values.dtype != I8))


def _make_integer_ops(op: MatMul, a: QuantizedOperand, b: QuantizedOperand) -> list[Op]:
    reductions: list[Op] = []
    corrections: list[View] = []
    accumulator, depth = arg(0, I32), a.values.shape[-1]
    for zero_point, rows, offset, axis in (
        (b.zero_point, a.values, 0, -1),
        (a.zero_point, b.values.move_axis(-2, -1), depth * b.zero_point, -2),
    ):
        if zero_point:
            correction = rows.index(-1, 0).allocate_like(I32)
            scalar_ops, scalar = make_int32_scalar(offset, op)
            reduction = Reduce(
                inputs=(rows,),
                outputs=(correction,),
                sources=op.sources,
                accumulator=I32,
                epilogue=arg(0, I32),
                combine="add",
            )
            views = None, scalar.broadcast(correction.shape)
            epilogue = BoundExpr((arg(0, I32) - arg(1, I32)) * zero_point, views)
            reductions += (*scalar_ops, epilogue.apply_to(reduction))
            corrections.append(correction.unsqueeze(axis).broadcast(op.output.shape))
            accumulator -= arg(len(corrections), I32)
    result = cast(accumulator, F32) * (a.scale * b.scale)
    inputs = (a.values, b.values, *corrections)
    return [*reductions, replace(op, inputs=inputs, accumulator=I32, epilogue=result)]
