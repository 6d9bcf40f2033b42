"""Rewrites arithmetic on 8-bit quantized values as float32 arithmetic with a magic bias.

Between its load and its store, a quantized value q is the float `MAGIC_BIAS + q`. Floats near
1.5 * 2^23 are one apart, so adding the bias to a float rounds it to the nearest integer, ties to
even, and the low 16 bits of the result are q in two's complement. A load is therefore an integer
addition, and a store a saturating narrow (see quantized.h). Neither needs a conversion
instruction, which has a quarter of an addition's throughput.

Clamps are deferred: the store saturates for free, provided that q fits 16 bits.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nbuild.analysis.value_ranges import bound_expression, get_dtype_range
from nbuild.backends.neon.epilogue.contraction import make_fma
from nbuild.ir.dtypes import BOOL, F32, I32, QUANTIZED_TYPES, DType
from nbuild.ir.evaluate import evaluate
from nbuild.ir.expr import COMPARISONS, Expr, arg, bitcast, call, cast, const, where
from nbuild.ir.signedness import match_signedness_conversion

MAGIC_BIAS = 1.5 * 2**23
_MAGIC_BIAS_BITS = int(np.float32(MAGIC_BIAS).view(I32))
_INT16_MAX = 2**15 - 1


class NoVectorFormError(Exception):
    """An operator on quantized values has no magic-bias form."""


@dataclass(frozen=True)
class MagicBiasValue:
    """A quantized value whose clamp to `[low, high]` is still pending."""

    biased: Expr  # MAGIC_BIAS + q
    low: float
    high: float
    value_range: tuple[float, float]  # of q before the clamp

    def apply_clamp(self, store_low: float = -math.inf, store_high: float = math.inf) -> Expr:
        """Omit a bound that a store's saturation to `[store_low, store_high]` enforces."""
        value, (minimum, maximum) = self.biased, self.value_range
        if minimum < self.low and (self.low > store_low or minimum < -_INT16_MAX):
            value = call("max", value, MAGIC_BIAS + self.low)
        if maximum > self.high and (self.high < store_high or maximum > _INT16_MAX):
            value = call("min", value, MAGIC_BIAS + self.high)
        return value


def lower_quantized_nodes(
    expr: Expr, is_exact: bool, lowered_nodes: Mapping[Expr, MagicBiasValue]
) -> Expr:
    """Return `expr` with magic-bias floats for its 8-bit arguments and its 8-bit result.

    Unless `is_exact`, a division by a scale becomes a multiplication by its reciprocal.
    `lowered_nodes` holds the results for nodes that are already rewritten.
    """
    result = _MagicBiasRewriter(is_exact, lowered_nodes).visit(expr)
    if isinstance(result, MagicBiasValue):
        return result.apply_clamp(*_get_limits(expr.dtype))
    return result


def peel_clamps(node: Expr) -> tuple[Expr, int, int]:
    """Return a `quantize` node's operand without its constant clamps, and their quantized bounds.

    The node's scale and zero point must be constants.
    """
    value, scale, zero_point = node.args
    low, high = _get_limits(node.dtype)
    while value.op in ("min", "max") and value.args[1].op == "const":
        bound = value.args[1]
        if np.isnan(bound.value) or not scale.value > 0:
            break
        quantized = int(evaluate(Expr(node.op, node.dtype, (bound, scale, zero_point)), []))
        limit = min(max(quantized, low), high)
        low, high = (low, limit) if value.op == "min" else (limit, high)
        value = value.args[0]
    return value, low, high


def has_constant_parameters(node: Expr) -> bool:
    """Whether the scale and the zero point of a `quantize` node are constants."""
    return all(operand.op == "const" for operand in node.args[1:])


def has_frequent_ties(multiplier: float | np.ndarray) -> bool:
    """Whether an integer times `multiplier` often has a fractional part of exactly one half."""
    return bool(np.any(np.frexp(np.float32(multiplier))[0] * 2**10 % 1 == 0))


class _MagicBiasRewriter:
    def __init__(self, is_exact: bool, lowered_nodes: Mapping[Expr, MagicBiasValue]) -> None:
        self._is_exact = is_exact
        self._results: dict[Expr, Expr | MagicBiasValue] = dict(lowered_nodes)

    def visit(self, node: Expr) -> Expr | MagicBiasValue:
        if node not in self._results:
            lower = self._lower_quantized if node.dtype in QUANTIZED_TYPES else self._lower_other
            self._results[node] = lower(node)
        return self._results[node]

    def _lower_operand(self, node: Expr) -> Expr:
        result = self.visit(node)
        return result.apply_clamp() if isinstance(result, MagicBiasValue) else result

    def _lower_quantized(self, node: Expr) -> MagicBiasValue:
        low, high = _get_limits(node.dtype)
        match node.op, node.args:
            case "arg", _:
                biased = arg(node.value, F32)
            case "const", _:
                biased = const(MAGIC_BIAS + int(node.value), F32)
            case "quantize", (x, _, _) if x.dtype == F32:
                return self._lower_quantize(node)
            case "min" | "max", _:
                biased = call(node.op, *map(self._lower_operand, node.args))
            case "where", _:
                biased = where(*map(self._lower_operand, node.args))
            case "cast", _ if source := match_signedness_conversion(node):
                biased = self._lower_operand(source) + (low - _get_limits(source.dtype)[0])
            case "cast", (x,):
                integer = self._lower_operand(cast(x, I32))
                biased = bitcast(((integer - low) & 255) + (low + _MAGIC_BIAS_BITS), F32)
            case _:
                raise NoVectorFormError
        return MagicBiasValue(biased, low, high, (low, high))

    def _lower_other(self, node: Expr) -> Expr:
        if not node.args:
            return node
        if node.args[0].dtype not in QUANTIZED_TYPES or node.op in COMPARISONS:
            return Expr(node.op, node.dtype, tuple(map(self._lower_operand, node.args)))
        biased = self._lower_operand(node.args[0])
        if node.op == "dequantize" and node.dtype == F32:
            scale, zero_point = map(self._lower_operand, node.args[1:])
            return (biased - zero_point) * scale
        if node.op == "cast" and node.dtype == I32:
            return bitcast(biased, I32) - _MAGIC_BIAS_BITS
        if node.op == "cast" and node.dtype in (F32, BOOL):
            return cast(biased - MAGIC_BIAS, node.dtype)
        raise NoVectorFormError

    def _lower_quantize(self, node: Expr) -> MagicBiasValue:
        if has_constant_parameters(node) and 1e-20 < node.args[1].value < 1e20:
            return self._lower_quantize_by_reciprocal(node)
        value, scale, zero_point = map(self._lower_operand, node.args)
        biased = _replace_nan(value / scale) + MAGIC_BIAS + (zero_point - MAGIC_BIAS)
        return MagicBiasValue(biased, *_get_limits(node.dtype), (-math.inf, math.inf))

    def _lower_quantize_by_reciprocal(self, node: Expr) -> MagicBiasValue:
        x, low, high = peel_clamps(node)
        scale, zero_point = float(node.args[1].value), int(node.args[2].value)
        value, reciprocal = self._lower_operand(x), const(1 / scale, F32)
        minimum, maximum = _bound_value(x)
        value_range = minimum / scale + zero_point - 1, maximum / scale + zero_point + 1
        if self._is_exact and math.isinf(value_range[1] - value_range[0]):
            value = _replace_nan(value)
        if not self._is_exact or math.frexp(scale)[0] == 0.5:
            quotient = value * reciprocal
        else:
            if max(map(abs, value_range)) > _INT16_MAX:
                value = call("min", call("max", value, -512 * scale), 512 * scale)
                value_range = -1024, 1024
            # One Newton step gives the correctly rounded quotient.
            estimate = value * reciprocal
            residual = make_fma(estimate, const(-scale, F32), value)
            quotient = make_fma(residual, reciprocal, estimate)
        # An odd zero point is added after the rounding, or ties would round to odd.
        if zero_point % 2 and (self._is_exact or has_frequent_ties(scale)):
            return MagicBiasValue(quotient + MAGIC_BIAS + zero_point, low, high, value_range)
        return MagicBiasValue(quotient + (MAGIC_BIAS + zero_point), low, high, value_range)


def _get_limits(dtype: DType) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def _replace_nan(value: Expr) -> Expr:
    return where(call("eq", value, value), value, 0)


def _bound_value(expr: Expr) -> tuple[float, float]:
    """Return finite bounds only if every argument is quantized, since a float may be NaN."""
    if any(node.op == "arg" and node.dtype not in QUANTIZED_TYPES for node in expr.list_nodes()):
        return -math.inf, math.inf
    interval = bound_expression(expr)[expr]
    if not interval.abs_max < get_dtype_range(F32).high:
        return -math.inf, math.inf
    return float(interval.low), float(interval.high)
