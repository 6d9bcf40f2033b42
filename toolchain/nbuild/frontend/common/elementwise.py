"""Mathematical functions, composed of the IR's elementwise operators."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from nbuild.ir.builder import Builder
from nbuild.ir.dtypes import F64, FLOATS
from nbuild.ir.expr import Expr, call, cast, const, where
from nbuild.ir.tensor import View

# Above this, asinh(x) and acosh(x) round to log(2x), which cannot overflow as x * x can.
_ASYMPTOTIC_THRESHOLD = 1e9


def sqrt(x: Expr) -> Expr:
    return call("sqrt", x)


def sign(x: Expr) -> Expr:
    return where(x > 0, 1, x if x.dtype.kind == "u" else where(x < 0, -1, x))


def is_nan(x: Expr) -> Expr:
    return ~call("eq", x, x)


def tan(x: Expr) -> Expr:
    return call("sin", x) / call("cos", x)


def asin(x: Expr) -> Expr:
    return call("atan", x / sqrt((1 - x) * (1 + x)))


def acos(x: Expr) -> Expr:
    return call("atan", sqrt((1 - x) / (1 + x))) * 2


def sinh(x: Expr) -> Expr:
    half_sinh, half_cosh = _expand_half_argument(x)
    magnitude = half_sinh * 0.5 * half_cosh
    return where(call("abs", x) < 1e-10, x, where(x < 0, -magnitude, magnitude))


def cosh(x: Expr) -> Expr:
    half_sinh, _ = _expand_half_argument(x)
    return half_sinh * 0.5 * half_sinh + 1


def _expand_half_argument(x: Expr) -> tuple[Expr, Expr]:
    """Return 2 sinh(|x| / 2) and 2 cosh(x / 2). Both are finite wherever sinh(x) is."""
    exp_minus_one = call("expm1", call("abs", x) * 0.5)
    inverse = 1 / (exp_minus_one + 1)
    return exp_minus_one * (inverse + 1), exp_minus_one + 1 + inverse


def asinh(x: Expr) -> Expr:
    magnitude = call("abs", x)
    bounded = call("min", magnitude, _ASYMPTOTIC_THRESHOLD)
    direct = call("log1p", bounded + bounded * bounded / (sqrt(bounded * bounded + 1) + 1))
    result = where(magnitude > _ASYMPTOTIC_THRESHOLD, call("log", magnitude) + math.log(2), direct)
    return where(x < 0, -result, result)


def acosh(x: Expr) -> Expr:
    bounded = call("min", x, _ASYMPTOTIC_THRESHOLD)
    direct = call("log1p", bounded - 1 + sqrt(bounded - 1) * sqrt(bounded + 1))
    return where(x > _ASYMPTOTIC_THRESHOLD, call("log", x) + math.log(2), direct)


def atanh(x: Expr) -> Expr:
    return (call("log1p", x) - call("log1p", -x)) * 0.5


def power(base: Expr, exponent: Expr) -> Expr:
    """The result has the type of `base`; `exponent` may have another."""
    if base.dtype in FLOATS and exponent.op == "const":
        return raise_to_constant(base, float(exponent.value))
    dtype = F64 if base.dtype not in FLOATS and exponent.dtype in FLOATS else base.dtype
    return cast(call("pow", cast(base, dtype), cast(exponent, dtype)), base.dtype)


def raise_to_constant(x: Expr, exponent: float) -> Expr:
    """Raise the float `x` to `exponent`, by multiplications or a square root where possible."""
    if exponent == 1:
        return x
    if exponent in (2, 3, 4):
        root = raise_to_constant(x, exponent // 2)
        return root * root * x if exponent % 2 else root * root
    if exponent in (-2, -1, -0.5):
        return 1 / raise_to_constant(x, -exponent)
    return sqrt(x) if exponent == 0.5 else call("pow", x, exponent)


def floor_mod(x: Expr, divisor: Expr) -> Expr:
    """Return the remainder that has the sign of `divisor`."""
    remainder = call("rem", x, divisor)
    if x.dtype.kind == "u":
        return remainder
    signed_zero = where(divisor < 0, -const(0, x.dtype), 0)
    signs_differ = call("xor", remainder < 0, divisor < 0)
    adjusted = where(signs_differ, remainder + divisor, remainder)
    return where(call("eq", remainder, 0), signed_zero, adjusted)


def round_half_away(x: Expr) -> Expr:
    """Round to the nearest integer, with ties away from zero."""
    nearest = call("round", x)
    is_tie = call("eq", call("abs", x - nearest), 0.5)
    return where(is_tie, where(x < 0, x - 0.5, x + 0.5), nearest)


def extend_to_integers(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """Let a real `function` take integers: it computes in float64 and truncates the result."""
    return lambda x: function(x) if x.dtype in FLOATS else cast(function(cast(x, F64)), x.dtype)


def apply_scale(builder: Builder, x: View, factor: float) -> View:
    """Multiply `x`, which may hold integers, by a real `factor`."""
    return builder.map(extend_to_integers(lambda v: v * factor) if factor != 1 else lambda v: v, x)


def add_all(builder: Builder, x: View, *terms: View | None) -> View:
    """Add to `x` each of `terms` that is not None."""
    return reduce(partial(builder.map, Expr.__add__), filter(None, terms), x)


def average_all(builder: Builder, inputs: list[View]) -> View:
    """Return the elementwise mean. Terms whose sum could overflow are scaled by a power of two."""

    def max_magnitude(a: Expr, b: Expr) -> Expr:
        return call("max", call("abs", a), call("abs", b))

    divisor = 1 << len(inputs).bit_length()
    limit = float(np.finfo(inputs[0].dtype).max) / divisor
    abs_max = reduce(partial(builder.map, max_magnitude), inputs)
    scale = builder.map(lambda v: where(v > limit, 1 / divisor, const(1, v.dtype)), abs_max)
    terms = (builder.map(Expr.__mul__, x, scale) for x in inputs)
    total = reduce(partial(builder.map, Expr.__add__), terms)
    return builder.map(lambda v, factor: v / (factor * len(inputs)), total, scale)
