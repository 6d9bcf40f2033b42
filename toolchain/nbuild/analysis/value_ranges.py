"""Interval arithmetic on expressions.

A rounded floating-point operator is monotonic wherever the real one is, so its values at the
corners of its operands' intervals bound every result. Arguments are assumed to be finite.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dtypes import BOOL, F64, FLOATS, DType, get_compute_type
from nbuild.ir.evaluate import FUNCTIONS, evaluate
from nbuild.ir.expr import Expr, arg
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Fused, Map
from nbuild.ir.tensor import Tensor

_MONOTONIC = frozenset(
    {"neg", "add", "sub", "mul", "div", "min", "max", "floor", "ceil", "round", "sqrt", "exp"}
    | {"expm1", "log", "log1p", "tanh", "sigmoid", "erf", "atan", "to_float16", "to_bfloat16"}
    | {"lt", "le", "quantize", "dequantize", "cast"}
)
_OVERFLOWING = frozenset(
    {"add", "sub", "mul", "div", "pow", "exp", "expm1", "dequantize", "to_float16"}
)
_WRAPPING = frozenset({"neg", "add", "sub", "mul"})


class Interval(NamedTuple):
    """Inclusive bounds: scalars, or arrays with one element for each channel."""

    low: np.ndarray
    high: np.ndarray

    @property
    def abs_max(self) -> np.ndarray:
        return np.maximum(np.abs(self.low.astype(F64)), np.abs(self.high.astype(F64)))


def get_dtype_range(dtype: DType) -> Interval:
    if dtype == BOOL:
        return Interval(np.array(False), np.array(True))
    limits = np.finfo(get_compute_type(dtype)) if dtype in FLOATS else np.iinfo(dtype)
    return Interval(
        np.array(limits.min, get_compute_type(dtype)), np.array(limits.max, get_compute_type(dtype))
    )


def convert_interval(interval: Interval, dtype: DType) -> Interval:
    """`interval` in `dtype`. Floats saturate; integers that could wrap get the whole range."""
    limits = get_dtype_range(dtype)
    if dtype in FLOATS:
        return Interval(*(np.clip(end, *limits).astype(limits.low.dtype) for end in interval))
    fits = (interval.low >= limits.low) & (interval.high <= limits.high)
    fits &= interval.abs_max < 2**53
    low, high = (np.where(fits, end, 0).astype(dtype) for end in interval)
    return _or_unbounded(Interval(low, high), fits, dtype)


def bound_expression(expr: Expr, arguments: Sequence[Interval] = ()) -> dict[Expr, Interval]:
    """The interval of each node. Without `arguments`, each takes any value of its type."""
    intervals: dict[Expr, Interval] = {}
    with np.errstate(all="ignore"):
        for node in expr.list_nodes():
            if node.op == "arg":
                intervals[node] = (
                    arguments[node.value] if arguments else get_dtype_range(node.dtype)
                )
            else:
                intervals[node] = _bound_node(node, [intervals[each] for each in node.args])
    return intervals


def bound_tensor(graph: GraphRewriter, tensor: Tensor) -> Interval:
    """The range that the producer's expression guarantees, or else that of the type."""
    producer = graph.get_sole_producer(tensor)
    if not isinstance(producer, Map | Fused):
        return get_dtype_range(tensor.dtype)
    expr = BoundExpr.from_op(producer).expr
    return bound_expression(expr)[expr]


def may_overflow(node: Expr, intervals: Mapping[Expr, Interval]) -> bool:
    """Whether finite operands within `intervals` can give a float `node` too large for its type."""
    if node.dtype not in FLOATS or node.op not in _OVERFLOWING:
        return False
    operands = [intervals[operand] for operand in node.args]
    if node.op == "pow" or (node.op == "div" and operands[1].low <= 0 <= operands[1].high):
        return True
    return any(np.isinf(corner).any() for corner in _evaluate_corners(node, operands))


def _bound_node(node: Expr, operands: Sequence[Interval]) -> Interval:
    match node.op, operands:
        case "const", _:
            return Interval(np.asarray(node.value), np.asarray(node.value))
        case "where", [_, first, second]:
            return _find_hull([*first, *second])
        case "abs", [x] if node.dtype in FLOATS:
            return _bound_magnitude(x)
        case "mul", [x, _] if node.dtype in FLOATS and node.args[0] == node.args[1]:
            return convert_interval(Interval(*map(np.square, _bound_magnitude(x))), node.dtype)
        case name, _ if name in _WRAPPING and node.dtype not in FLOATS:
            corners = product(*([end.astype(F64) for end in each] for each in operands))
            hull = _find_hull([np.asarray(FUNCTIONS[name](*corner)) for corner in corners])
            return convert_interval(hull, node.dtype)
        case "cast", [x] if node.dtype.kind in "iu":
            return convert_interval(Interval(*(np.trunc(end.astype(F64)) for end in x)), node.dtype)
        case name, _ if name in _MONOTONIC:
            return _bound_by_corners(node, operands)
    return get_dtype_range(node.dtype)


def _evaluate_corners(node: Expr, operands: Sequence[Interval]) -> list[np.ndarray]:
    arguments = tuple(arg(index, operand.dtype) for index, operand in enumerate(node.args))
    return [evaluate(Expr(node.op, node.dtype, arguments), corner) for corner in product(*operands)]


def _bound_by_corners(node: Expr, operands: Sequence[Interval]) -> Interval:
    hull = _find_hull(_evaluate_corners(node, operands))
    is_valid = hull.low <= hull.high  # false for NaN
    if node.op in ("div", "quantize") or (node.op == "cast" and node.dtype == BOOL):
        critical = operands[0 if node.op == "cast" else 1]  # not monotonic across zero
        is_valid &= (critical.low > 0) | (critical.high < 0)
    if node.op == "div" and node.dtype not in FLOATS:
        is_valid &= operands[1].low > 0  # the lowest integer over -1 wraps
    bounded = _or_unbounded(hull, is_valid, node.dtype)
    return convert_interval(bounded, node.dtype) if node.dtype in FLOATS else bounded


def _bound_magnitude(x: Interval) -> Interval:
    return Interval(np.maximum(np.maximum(x.low, -x.high), 0), np.maximum(-x.low, x.high))


def _find_hull(values: Sequence[np.ndarray]) -> Interval:
    return Interval(reduce(np.minimum, values), reduce(np.maximum, values))


def _or_unbounded(interval: Interval, is_valid: np.ndarray, dtype: DType) -> Interval:
    ends = zip(interval, get_dtype_range(dtype), strict=True)
    return Interval(*(np.where(is_valid, end, limit) for end, limit in ends))
