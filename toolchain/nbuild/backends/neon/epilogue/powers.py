"""Rewrites `pow(x, c)` with a constant fractional exponent as `exp(log(x) * c)`."""

import math

from nbuild.ir.dtypes import F32
from nbuild.ir.expr import Expr, call, where

_MAX_EXPONENT = 4  # the exponent multiplies the logarithm's rounding error


def expand_powers(expr: Expr) -> Expr:
    return expr.rewrite(_expand_power)


def _expand_power(node: Expr) -> Expr:
    if node.op != "pow" or node.dtype != F32 or node.args[1].op != "const":
        return node
    base, exponent = node.args
    if not abs(exponent.value) < _MAX_EXPONENT or exponent.value % 1 == 0:
        return node
    # -inf is the only negative base whose fractional power is not NaN.
    base = where(call("eq", base, -math.inf), math.inf, base)
    return call("exp", call("log", base) * exponent)
