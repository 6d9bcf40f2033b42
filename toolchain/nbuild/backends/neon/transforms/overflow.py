"""Keeps float32 overflow out of the kernels that detect fp16 overflow.

Those kernels test FPSR's cumulative overflow flag, which float32 instructions also set. A float32
overflow can be part of a correct result, as in `1 / (1 + exp(-x))`. So an expression that interval
arithmetic cannot bound moves to an operation of its own, which does not test the flag.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nbuild.analysis.value_ranges import Interval, bound_expression, get_dtype_range, may_overflow
from nbuild.backends.neon.settings import NeonSettings
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dims import get_upper_bound
from nbuild.ir.dtypes import F16, F32, get_compute_type
from nbuild.ir.expr import Expr, arg, cast
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Fused, Map, Normalize, Op, Softmax
from nbuild.ir.tensor import View

_FP16_MAX = float(np.finfo(F16).max)
_FP16_SUM_MAX = 2.0**20  # of fp16 partial sums that are added in float32
# The largest |x| for which no intermediate value in vector_math.h overflows.
_ARGUMENT_LIMITS = {"sigmoid": 2.0**126, "erf": 2.0**24, "log": 2.0**100, "log1p": 2.0**100}
# An infinite operand makes their result infinite or NaN.
_PROPAGATING = {"add", "sub", "mul", "neg", "abs", "dequantize"}


def isolate_fp32_overflow(graph: GraphRewriter, settings: NeonSettings) -> None:
    for op in graph:
        if op.backend != settings.backend_id or not isinstance(op, Map | Fused):
            continue
        accumulates = settings.precision == "fp16" and _may_accumulate_in_fp16(op)
        # With fp16 arithmetic, a Map into fp16 may overflow ahead of the model's own Cast.
        narrows = op.checks_overflow or (settings.precision == "fp16" and op.output.dtype == F16)
        if (accumulates or narrows) and _needs_split(op):
            graph.replace(op, *_split_op(op, accumulates))


def _may_accumulate_in_fp16(op: Op) -> bool:
    is_fp32_only = isinstance(op, Map | Softmax | Normalize)
    return not is_fp32_only and op.inputs[0].dtype == F16


def _needs_split(op: Map | Fused) -> bool:
    bound_expr = BoundExpr.from_op(op)
    if isinstance(op, Map) and (op.is_copy or op.expr == cast(arg(0, F32), F16)):
        return False
    arguments = [_bound_view(view) if view else _bound_result(op) for view in bound_expr.views]
    intervals = bound_expression(bound_expr.expr, arguments)
    overflows = any(_sets_overflow_flag(node, intervals) for node in intervals)
    if isinstance(op, Softmax | Normalize):  # their kernels never test the flag
        return overflows or bool(intervals[bound_expr.expr].abs_max > _FP16_MAX)
    return overflows and not (op.output.dtype == F16 and _propagates_infinity(bound_expr.expr))


def _split_op(op: Map | Fused, accumulates: bool) -> list[Op]:
    """The fp16 accumulation, the float32 expression and the conversion to fp16, where present."""
    bound_expr, narrows = BoundExpr.from_op(op), op.output.dtype == F16
    expr = bound_expr.expr
    output = op.output.allocate_like(F32) if narrows else op.output

    def make_map(bound_expr: BoundExpr, output: View) -> Map:
        empty = Map(inputs=(), outputs=(output,), expr=expr, sources=op.sources, backend=op.backend)
        return bound_expr.apply_to(empty)

    parts: list[Op] = [replace(op, outputs=(output,))]
    if accumulates:
        accumulated = op.output.allocate_like(F32)
        parts = [
            BoundExpr(arg(0, F32), (None,)).apply_to(replace(op, outputs=(accumulated,))),
            make_map(BoundExpr(expr, (accumulated, *bound_expr.operands)), output),
        ]
    if narrows:
        rounding = arg(0, F32) if op.checks_overflow else cast(arg(0, F32), F16)
        conversion = make_map(BoundExpr(rounding, (output,)), op.output)
        parts.append(replace(conversion, checks_overflow=op.checks_overflow))
    return parts


def _propagates_infinity(expr: Expr) -> bool:
    """Whether a float32 overflow always reaches the result, which then does not fit fp16 either."""
    return all(
        not node.args
        or node.op in _PROPAGATING
        or (node.op == "div" and node.args[1].op == "const")
        or (node.op == "cast" and node.dtype == F32)
        for node in expr.list_nodes()
    )


def _bound_view(view: View) -> Interval:
    if view.is_constant:
        values = np.nan_to_num(view.unbroadcast().array.astype(get_compute_type(view.dtype)))
        return Interval(values.min(), values.max())
    return _make_symmetric(_FP16_MAX) if view.dtype == F16 else get_dtype_range(view.dtype)


def _bound_result(op: Op) -> Interval:
    assert isinstance(op, Fused)
    if isinstance(op, Softmax) and not op.log:
        return Interval(np.array(0, F32), np.array(1, F32))
    if isinstance(op, Normalize):
        return _make_symmetric(math.sqrt(get_upper_bound(op.output.shape[-1])))
    is_fp16 = op.inputs[0].dtype == F16
    return _make_symmetric(_FP16_SUM_MAX) if is_fp16 else get_dtype_range(op.accumulator)


def _sets_overflow_flag(node: Expr, intervals: Mapping[Expr, Interval]) -> bool:
    if node.op in _ARGUMENT_LIMITS:
        return bool(intervals[node.args[0]].abs_max > _ARGUMENT_LIMITS[node.op])
    return may_overflow(node, intervals)


def _make_symmetric(abs_max: float) -> Interval:
    return Interval(np.array(-abs_max, F32), np.array(abs_max, F32))
