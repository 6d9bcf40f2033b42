"""Has pools, reductions and resizes read quantized values, and dequantizes their result."""

from dataclasses import replace

import numpy as np

from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dims import get_upper_bound
from nbuild.ir.dtypes import F32, I32
from nbuild.ir.expr import arg, cast
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Op, Pool, Reduce, Resample
from nbuild.passes.quantization.matching import (
    QuantizedOperand,
    make_int32_scalar,
    match_dequantize,
)

_MAX_TERM_COUNT = 2**31 // 256


def run(graph: GraphRewriter) -> None:
    for op in graph:
        if isinstance(op, Pool | Reduce | Resample) and op.accumulator == F32:
            x = None if op.has_epilogue else match_dequantize(graph, op.inputs[0])
            if x and (rewritten := _dequantize_in_epilogue(op, x)):
                graph.replace(op, *rewritten)


def _dequantize_in_epilogue(op: Pool | Reduce | Resample, x: QuantizedOperand) -> list[Op] | None:
    op = replace(op, inputs=(x.values, *op.inputs[1:]))
    if isinstance(op, Resample):
        weights = op.inputs[2]
        if not (weights.is_constant and weights.is_static):
            return None
        is_mean = np.allclose(weights.array.sum(1), 1, rtol=0, atol=1e-6)
        return [replace(op, epilogue=(arg(0, F32) - x.zero_point) * x.scale)] if is_mean else None
    term_count = op.window.tap_count if isinstance(op, Pool) else op.row_length
    if op.combine != "add" or get_upper_bound(term_count) >= _MAX_TERM_COUNT:
        return None
    if isinstance(op, Pool):
        epilogue = cast(arg(0, I32), F32) * x.scale
        return [replace(op, accumulator=I32, input_zero_point=x.zero_point, epilogue=epilogue)]
    scalar_ops, offset = make_int32_scalar(term_count * x.zero_point, op)
    epilogue = cast(arg(0, I32) - arg(1, I32), F32) * x.scale
    bound = BoundExpr(epilogue, (None, offset.broadcast(op.output.shape)))
    return [*scalar_ops, bound.apply_to(replace(op, accumulator=I32))]
