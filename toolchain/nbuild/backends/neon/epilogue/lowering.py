"""Applies the epilogue rewrites in order."""

from dataclasses import dataclass

import numpy as np

from nbuild.backends.dialect import Dialect
from nbuild.backends.neon.epilogue.contraction import contract_expression
from nbuild.backends.neon.epilogue.lookup_table import extract_lookup_table
from nbuild.backends.neon.epilogue.magic_bias import NoVectorFormError, lower_quantized_nodes
from nbuild.backends.neon.epilogue.powers import expand_powers
from nbuild.backends.neon.epilogue.requantize import match_requantization
from nbuild.backends.neon.isa.intrinsics import FP16_DIALECT, FP32_DIALECT
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dtypes import F16, F32, DType
from nbuild.ir.expr import Expr
from nbuild.ir.tensor import View, constant


@dataclass(frozen=True)
class VectorEpilogue:
    """Argument 0 of `expr` is the kernel's accumulator, and argument `i` is `operands[i]`."""

    expr: Expr
    operands: dict[int, View]
    dialect: Dialect
    dtype: DType  # of the result as stored, or as an index into `table`
    table: np.ndarray | None = None
    accumulator_offsets: np.ndarray | int = 0  # per channel; the kernel adds them to int32 sums
    addend_index: int | None = None  # an argument whose register a multiply-add overwrites


def is_vectorizable(expr: Expr) -> bool:
    try:
        lowered = lower_quantized_nodes(expand_powers(extract_lookup_table(expr)[0]), True, {})
    except NoVectorFormError:
        return False
    return FP32_DIALECT.missing(lowered) is None


def lower_epilogue(
    epilogue: BoundExpr,
    output: View,
    *,
    is_exact: bool,
    allows_fp16: bool,
    accumulator_bounds: tuple[np.ndarray, np.ndarray] | None,
) -> VectorEpilogue:
    """Unless `is_exact`, the last bit of a result may change.

    `accumulator_bounds` holds each channel's minimum and maximum, for int32 accumulators.
    """
    expr, table = extract_lookup_table(epilogue.expr)
    expr = expand_powers(expr)
    if expr.op == "to_float16" and output.dtype == F16:
        (expr,) = expr.args  # the store rounds
    views = list(epilogue.views)
    if allows_fp16 and output.dtype == F16 and (in_fp16 := _lower_to_fp16(expr, views)):
        return in_fp16
    offsets: np.ndarray | int = 0
    lowered_nodes, addend_index = {}, None
    bound = BoundExpr(expr, epilogue.views)
    if accumulator_bounds and (match := match_requantization(bound, *accumulator_bounds)):
        lowered_nodes, offsets = {match.node: match.value}, match.accumulator_offsets
        addend_index = len(views) + 1 if len(match.constants) > 1 else None
        views += (_broadcast_per_channel(values, output) for values in match.constants)
    dtype = output.dtype if table is None else expr.dtype
    expr = lower_quantized_nodes(expr, is_exact, lowered_nodes)
    expr = expr if is_exact else contract_expression(expr)
    operands = _collect_operands(expr, views, None)
    return VectorEpilogue(expr, operands, FP32_DIALECT, dtype, table, offsets, addend_index)


def _lower_to_fp16(expr: Expr, views: list[View | None]) -> VectorEpilogue | None:
    """Return None if an operator, an operand or a constant's magnitude needs float32."""
    expr = contract_expression(expr, min_factor=1 / 16)
    constants = [node.value for node in expr.list_nodes() if node.op == "const"]
    for view in filter(None, views):
        if view.is_constant and view.dtype in (F16, F32):
            constants.append(np.abs(view.unbroadcast().array).max())
        elif view.dtype != F16:
            return None
    fits_fp16 = all(value == 0 or 1e-6 < abs(float(value)) < 1e3 for value in constants)
    if not fits_fp16 or FP16_DIALECT.missing(expr):
        return None
    return VectorEpilogue(expr, _collect_operands(expr, views, F16), FP16_DIALECT, F16)


def _collect_operands(
    expr: Expr, views: list[View | None], constant_type: DType | None
) -> dict[int, View]:
    """Return the views that `expr` reads, with constants made contiguous along the channels."""
    operands = {}
    for index in sorted(node.value for node in expr.list_nodes() if node.op == "arg"):
        if view := views[index]:
            dtype = constant_type or view.dtype
            if view.is_constant and (dtype != view.dtype or view.strides[-1] not in (0, 1)):
                view = constant(view.unbroadcast().array, dtype).broadcast(view.shape)
            operands[index] = view
    return operands


def _broadcast_per_channel(values: np.ndarray, output: View) -> View:
    """The constant is padded, so that a full vector can be loaded at any channel."""
    padded = constant(np.pad(values, (0, 3)))
    return padded.slice(0, 0, len(values)).broadcast(output.shape)
