"""Turns a convolution of 8-bit inputs and weights into an int8 one with int32 accumulators.

It matches the QDQ form, whose scales move to the epilogue, and ConvInteger's form, whose operands
are int32 differences from their zero points.
"""

from dataclasses import dataclass, replace

import numpy as np

from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dtypes import F32, F64, I8, I16, I32, I64, QUANTIZED_TYPES, U8
from nbuild.ir.expr import Expr, arg, cast, const
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Conv, Map, Op
from nbuild.ir.padding import materialize_padding
from nbuild.ir.signedness import convert_signedness
from nbuild.ir.tensor import View, constant
from nbuild.passes.quantization.matching import convert_to_int8, match_dequantize


@dataclass(frozen=True)
class _IntegerInput:
    values: View
    zero_point: int | View  # a view is a scalar that is computed at run time


def run(graph: GraphRewriter) -> None:
    signed_views: dict[View, View] = {}
    for op in graph:
        if isinstance(op, Conv) and not op.has_epilogue and op.inputs[0].size:
            has_constants = op.inputs[1].is_constant and op.inputs[2].is_constant
            if has_constants and (ops := _ConvRewriter(graph, op, signed_views).rewrite()):
                graph.replace(op, *(replace(each, sources=op.sources) for each in ops))


class _ConvRewriter:
    def __init__(self, graph: GraphRewriter, op: Conv, signed_views: dict[View, View]) -> None:
        self._graph, self._op, self._signed_views = graph, op, signed_views
        self._prologue: list[Op] = []
        self._epilogue_views: list[View | None] = [None]

    def rewrite(self) -> list[Op] | None:
        x, weights, bias = self._op.inputs[:3]
        if x.dtype == I32 and (integer_input := self._match_zero_point_subtraction(x)):
            result = self._make_integer_conv(integer_input, weights.array, bias.array)
        else:
            result = self._rewrite_dequantized(x, weights, bias.array)
        if not result:
            return None
        conv, epilogue = result
        return [*self._prologue, BoundExpr(epilogue, tuple(self._epilogue_views)).apply_to(conv)]

    def _rewrite_dequantized(
        self, x: View, weights: View, bias: np.ndarray
    ) -> tuple[Conv, Expr] | None:
        operand = match_dequantize(self._graph, x) if x.dtype == F32 else None
        if not (operand and (quantized := _get_integer_weights(weights))):
            return None
        integers, scales = quantized[0], quantized[1] * operand.scale
        # The bias joins the accumulators only if it is a multiple of their scale.
        scaled_bias = bias.astype(F64) / scales
        integer_bias = np.rint(scaled_bias)
        is_integral = np.abs(scaled_bias - integer_bias) <= 1e-3 + 3e-7 * np.abs(integer_bias)
        if not is_integral.all() or _may_overflow(integers, integer_bias):
            integer_bias = np.zeros_like(integer_bias)
        integer_input = _IntegerInput(operand.values, operand.zero_point)
        if not (result := self._make_integer_conv(integer_input, integers, integer_bias)):
            return None
        epilogue = cast(result[1], F32) * self._add_channel_operand(scales.astype(F32))
        if bias.any() and not integer_bias.any():
            epilogue += self._add_channel_operand(bias)
        return result[0], epilogue

    def _match_zero_point_subtraction(self, x: View) -> _IntegerInput | None:
        """Matches `cast(values) - cast(zero_point)`."""
        producer = self._graph.get_sole_producer(x.tensor)
        if not isinstance(producer, Map):
            return None
        expr = producer.expr
        minuend, zero_point = expr.args if expr.op == "sub" else (expr, const(0, I32))
        source = minuend.args[0] if minuend.op == "cast" else minuend
        if source.op != "arg" or source.dtype not in QUANTIZED_TYPES:
            return None
        if not (values := x.compose_view(producer.output, producer.inputs[source.value])):
            return None
        zero_point = zero_point.args[0] if zero_point.op == "cast" else zero_point
        if zero_point.op == "const":
            return _IntegerInput(values, int(zero_point.value))
        if zero_point.op != "arg" or zero_point.dtype != values.dtype:
            return None
        scalar = producer.inputs[zero_point.value].unbroadcast()
        if scalar.size != 1:
            return None
        return _IntegerInput(values, View(scalar.tensor, (), (), scalar.offset))

    def _make_integer_conv(
        self, x: _IntegerInput, weights: np.ndarray, bias: np.ndarray
    ) -> tuple[Conv, Expr] | None:
        """The convolution, and the expression that corrects its accumulator to the true sum."""
        rows = weights.reshape(len(weights), -1)
        low, high = rows.min(1).astype(I64), rows.max(1).astype(I64)
        # Weights less their zero point may exceed int8. Offsetting them needs the window sums.
        offsets = np.where((low < -128) | (high > 127), -128 - low, 0)
        input_min = np.iinfo(x.values.dtype).min
        is_out_of_range = isinstance(x.zero_point, int) and not 0 <= x.zero_point - input_min < 256
        if np.any(high - low > 255) or _may_overflow(weights, bias) or is_out_of_range:
            return None
        values, accumulator = self._convert_to_int8(x.values), arg(0, I32)
        op = replace(self._op, accumulator=I32, epilogue=accumulator)
        if isinstance(x.zero_point, int):
            op = replace(op, input_zero_point=x.zero_point - input_min - 128)
        else:
            to_signed = convert_signedness if x.zero_point.dtype == U8 else lambda value: value
            zero_point = cast(to_signed(self._add_operand(x.zero_point)), I32)
            accumulator -= zero_point * self._add_channel_operand(rows.sum(1, I32))
            fill = BoundExpr(to_signed(arg(0, x.zero_point.dtype)), (x.zero_point,))
            ops, values, window = materialize_padding(
                values, op.window, op.output.shape[1:-1], fill
            )
            self._prologue += ops
            op = replace(op, window=window)
        if offsets.any():
            window_sums = self._add_operand(self._compute_window_sums(op, values))
            accumulator -= window_sums * self._add_channel_operand(offsets.astype(I32))
        filters = constant((rows + offsets[:, None].astype(I16)).reshape(weights.shape), I8)
        return replace(op, inputs=(values, filters, constant(bias.astype(I64), I32))), accumulator

    def _compute_window_sums(self, op: Conv, values: View) -> View:
        channel_count = 1 if op.groups == 1 else op.output.shape[-1]
        sums = op.output.slice(-1, 0, channel_count).allocate_like(I32)
        ones = constant(np.ones((channel_count, *op.inputs[1].shape[1:]), I8))
        inputs = (values, ones, constant(np.zeros(channel_count, I32)))
        self._prologue.append(replace(op, inputs=inputs, outputs=(sums,)))
        return sums

    def _convert_to_int8(self, values: View) -> View:
        if values not in self._signed_views:
            ops, self._signed_views[values] = convert_to_int8(self._graph, values)
            self._prologue += ops
        return self._signed_views[values]

    def _add_channel_operand(self, values: np.ndarray) -> Expr:
        is_uniform = np.all(values == values[0])
        return const(values[0], values.dtype) if is_uniform else self._add_operand(constant(values))

    def _add_operand(self, view: View) -> Expr:
        self._epilogue_views.append(view.broadcast(self._op.output.shape))
        return arg(len(self._epilogue_views) - 1, view.dtype)


def _get_integer_weights(weights: View) -> tuple[np.ndarray, np.ndarray] | None:
    """8-bit weights less their zero points, and their scales, if each filter has one."""
    quantized = weights.quantized_array if weights.dtype == F32 else None
    if not quantized or quantized.values.dtype not in QUANTIZED_TYPES:
        return None
    scales = quantized.scale.reshape(len(quantized.scale), -1)
    if np.any(scales != scales[:, :1]) or not np.all((scales > 0) & np.isfinite(scales)):
        return None
    integers = quantized.values.astype(I16) - quantized.zero_point
    return integers, np.broadcast_to(scales[:, 0], len(integers)).astype(F64)


def _may_overflow(weights: np.ndarray, bias: np.ndarray) -> bool:
    abs_max = np.abs(weights).reshape(len(weights), -1).sum(1, F64) * 255
    return not np.all(abs_max + np.abs(bias.astype(F64)) < 2**31)
