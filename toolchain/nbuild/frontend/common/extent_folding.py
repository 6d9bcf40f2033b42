"""Evaluates an elementwise expression whose arguments are extents.

Integers and bools map to the arithmetic of `Dim`. Floats become exact ratios, and the result is
used only if it equals the rounded computation for every value of the arguments.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from nbuild.frontend.common.elementwise import floor_mod
from nbuild.ir.dims import (
    Dim,
    Extent,
    Symbol,
    evaluate_extent,
    get_bounds,
    make_dim,
    maximum,
    minimum,
)
from nbuild.ir.dtypes import BOOL, FLOATS, DType
from nbuild.ir.evaluate import evaluate
from nbuild.ir.expr import Expr

_MAX_MAGNITUDE = 1 << 62
_MAX_DENOMINATOR = 10_000
_MAX_VERIFIED_POINTS = 1 << 22


class _NotFoldableError(Exception):
    pass


class _Ratio(NamedTuple):
    numerator: Extent
    denominator: Extent = 1  # positive


def compare_less(a: Extent, b: Extent) -> Extent:
    """Return 1 where `a < b`, and 0 elsewhere."""
    return minimum(maximum(b - a, 0), 1)


def compare_equal(a: Extent, b: Extent) -> Extent:
    """Return 1 where `a == b`, and 0 elsewhere."""
    return 1 - minimum(abs(a - b), 1)


def select_extent(condition: Extent, then: Extent, otherwise: Extent) -> Extent:
    """`condition` is 0 or 1."""
    return otherwise + condition * (then - otherwise)


def fold_to_extent(expr: Expr, arguments: Sequence[Extent]) -> Extent | None:
    """Return the value of the integer or bool `expr`, or None if no extent expresses it."""
    nodes = expr.list_nodes()
    used = {node: arguments[node.value] for node in nodes if node.op == "arg"}
    try:
        if any(node.dtype in FLOATS for node in nodes):
            _verify_rounding(expr, used)
        return _fold_nodes(expr, used)
    except _NotFoldableError:
        return None


def _verify_rounding(expr: Expr, arguments: Mapping[Expr, Extent]) -> None:
    symbols = {node: Symbol(repr(node), *get_bounds(x)) for node, x in arguments.items()}
    if math.prod(x.high - x.low + 1 for x in symbols.values()) > _MAX_VERIFIED_POINTS:
        raise _NotFoldableError
    exact = _fold_nodes(
        expr, {node: make_dim(x.name, x.low, x.high) for node, x in symbols.items()}
    )
    grids = np.ix_(*(np.arange(x.low, x.high + 1) for x in symbols.values()))
    inputs = [np.empty(0)] * (max((node.value for node in symbols), default=0) + 1)
    for node, grid in zip(symbols, grids, strict=True):
        inputs[node.value] = grid
    values = dict(zip(symbols.values(), grids, strict=True))
    if np.any(evaluate(expr, inputs) != evaluate_extent(exact, values)):
        raise _NotFoldableError


def _fold_nodes(expr: Expr, arguments: Mapping[Expr, Extent]) -> Extent:
    values = {node: _Ratio(extent) for node, extent in arguments.items()}
    for node in expr.list_nodes():
        if node not in values:
            values[node] = _fold_node(node, values)
            for part in values[node]:
                _check_range(part, node.dtype)
    return values[expr].numerator


def _check_range(extent: Extent, dtype: DType) -> None:
    """Integer arithmetic wraps, and that of extents must not overflow."""
    low, high = get_bounds(extent)
    if isinstance(extent, Dim) and max(-low, high) >= _MAX_MAGNITUDE:
        raise _NotFoldableError
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= low <= high <= np.iinfo(dtype).max:
        raise _NotFoldableError


def _fold_node(node: Expr, values: Mapping[Expr, _Ratio]) -> _Ratio:
    is_float = node.dtype in FLOATS
    match node.op, [values[operand] for operand in node.args]:
        case "const", _ if math.isfinite(node.value):
            ratio = Fraction(node.value.item()).limit_denominator(_MAX_DENOMINATOR)
            return _Ratio(ratio.numerator, ratio.denominator)
        case "cast", [x] if node.dtype == BOOL:
            return _Ratio(1 - compare_equal(x.numerator, 0))
        case "cast", [x]:
            return x if is_float else _Ratio(_divide_towards_zero(*x))
        case "floor", [x]:
            return _Ratio(x.numerator // x.denominator)
        case "ceil", [x]:
            return _Ratio((x.numerator + x.denominator - 1) // x.denominator)
        case "neg" | "abs", [x]:
            return x._replace(numerator=-x.numerator if node.op == "neg" else abs(x.numerator))
        case "not", [x] if node.dtype == BOOL:
            return _Ratio(1 - x.numerator)
        case "and" | "or" | "xor", [(a, _), (b, _)] if node.dtype == BOOL:
            return _Ratio({"and": minimum(a, b), "or": maximum(a, b), "xor": abs(a - b)}[node.op])
        case "mul", [a, b]:
            return _Ratio(a.numerator * b.numerator, a.denominator * b.denominator)
        case "pow", [(base, _), (int(exponent), _)] if not is_float and 0 <= exponent <= 4:
            return _Ratio(math.prod([base] * exponent))
        case "div", [a, b] if is_float and get_bounds(b.numerator)[0] > 0:
            return _Ratio(a.numerator * b.denominator, a.denominator * b.numerator)
        case "div", [(a, _), (b, _)] if not is_float:
            return _Ratio(_divide_towards_zero(a, b))
        case "rem", [(a, _), (b, _)] if not is_float:
            return _Ratio((a - _divide_towards_zero(a, b) * b) * (1 - compare_equal(b, 0)))
        case "where", _ if not is_float and (operands := _match_floor_mod(node)):
            dividend, divisor = (values[operand].numerator for operand in operands)
            return _Ratio(dividend % divisor)
        case "where", [_, a, b]:
            then, otherwise, denominator = _align_denominators(a, b)
            return _Ratio(_fold_where(node.args[0], then, otherwise, values), denominator)
        case name, [a, b] if name in _ALIGNED_FUNCTIONS:
            left, right, denominator = _align_denominators(a, b)
            return _Ratio(_ALIGNED_FUNCTIONS[name](left, right), denominator if is_float else 1)
    raise _NotFoldableError


# The functions of two numerators over one denominator.
_ALIGNED_FUNCTIONS: dict[str, Callable[[Extent, Extent], Extent]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "min": minimum,
    "max": maximum,
    "eq": compare_equal,
    "lt": compare_less,
    "le": lambda a, b: compare_less(a, b + 1),
}


def _match_floor_mod(node: Expr) -> tuple[Expr, ...]:
    """Return the dividend and the constant, nonzero divisor if `node` is their `floor_mod`."""
    for remainder in node.args[0].args[:1]:
        if remainder.op == "rem" and remainder.args[1].op == "const" and remainder.args[1].value:
            return remainder.args if node == floor_mod(*remainder.args) else ()
    return ()


def _align_denominators(a: _Ratio, b: _Ratio) -> tuple[Extent, Extent, Extent]:
    if a.denominator == b.denominator:
        return a.numerator, b.numerator, a.denominator
    return a.numerator * b.denominator, b.numerator * a.denominator, a.denominator * b.denominator


def _fold_where(
    condition: Expr, then: Extent, otherwise: Extent, values: Mapping[Expr, _Ratio]
) -> Extent:
    """A choice between the operands of a comparison is a minimum, a maximum or no choice."""
    if condition.op in ("eq", "lt", "le"):
        left, right, _ = _align_denominators(*(values[operand] for operand in condition.args))
        for sign, extremum in ((1, minimum), (-1, maximum)):
            if then - otherwise == sign * (left - right):
                return otherwise if condition.op == "eq" else extremum(then, otherwise)
    return select_extent(values[condition].numerator, then, otherwise)


def _divide_towards_zero(dividend: Extent, divisor: Extent) -> Extent:
    low, high = get_bounds(divisor)
    if divisor in (0, 1):
        return dividend * divisor
    if high <= 0:
        return -_divide_towards_zero(dividend, -divisor)
    if low < 0:
        raise _NotFoldableError
    return maximum(dividend, 0) // divisor - maximum(-dividend, 0) // divisor
