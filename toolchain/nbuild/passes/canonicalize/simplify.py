"""Algebraic simplifications that change no result."""

import math

from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.evaluate import evaluate
from nbuild.ir.expr import Expr, call, const, dequantize, quantize
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Fused, Map
from nbuild.ir.signedness import convert_signedness, match_signedness_conversion

_COMMUTATIVE = frozenset({"add", "mul", "min", "max"})
_RIGHT_IDENTITIES = {"mul": 1, "div": 1, "sub": 0, "min": math.inf, "max": -math.inf}


def run(graph: GraphRewriter) -> None:
    for op in graph:
        if isinstance(op, Map | Fused):
            bound = BoundExpr.from_op(op)
            if (expr := simplify_expr(bound.expr)) != bound.expr:
                graph.replace(op, BoundExpr(expr, bound.views).apply_to(op))


def simplify_expr(expr: Expr) -> Expr:
    return expr.rewrite(_simplify_node)


def _simplify_node(node: Expr) -> Expr:
    if node.args and all(operand.op == "const" for operand in node.args):
        return const(evaluate(node, [])[()], node.dtype)
    match node.op, node.args:
        case (op, (Expr(op="const") as a, b)) if op in _COMMUTATIVE:
            return _simplify_node(call(op, b, a))
        case (op, (a, Expr(op="const") as b)) if _RIGHT_IDENTITIES.get(op) == b.value:
            return a
        case ("dequantize", (value, scale, zero_point)) if source := match_signedness_conversion(
            value
        ):
            return dequantize(source, scale, convert_signedness(zero_point))
        case ("cast", _) if source := match_signedness_conversion(node):
            if source.op == "quantize" and source.args[2].op == "const":
                return _simplify_node(
                    quantize(source.args[0], source.args[1], convert_signedness(source.args[2]))
                )
            return match_signedness_conversion(source) or node
        case (
            "quantize",
            (Expr(op="dequantize", args=(value, *parameters)), *other_parameters),
        ) if parameters == other_parameters:
            is_invertible = parameters[0].op == "const" and 1e-30 < abs(parameters[0].value) < 1e30
            return value if is_invertible and value.dtype.itemsize <= 2 else node
    return node
