"""Floating-point contraction and reassociation, which may change the last bit of a result."""

from nbuild.ir.dtypes import F32
from nbuild.ir.expr import Expr, call, const

_ScaledExpr = tuple[Expr, float]  # an expression, and a constant factor that is not yet applied


def make_fma(a: Expr, b: Expr, addend: Expr) -> Expr:
    return Expr("fma", F32, (a, b, addend))


def contract_expression(expr: Expr, min_factor: float = 1e-12) -> Expr:
    """Hoist and merge constant factors, and fuse each addition with a multiplication.

    A factor below `min_factor` is not hoisted, since the unscaled values could overflow.
    """
    terms: dict[Expr, _ScaledExpr] = {}
    for node in expr.list_nodes():
        operands = [terms[operand] for operand in node.args]
        term = _contract_node(node, operands) if node.dtype == F32 else None
        if term is None or not min_factor < abs(term[1]) < 1e12:
            args = tuple(map(_apply_factor, operands))
            term = Expr(node.op, node.dtype, args) if args else node, 1.0
        terms[node] = term
    return _apply_factor(terms[expr])


def _apply_factor(term: _ScaledExpr) -> Expr:
    value, factor = term
    return value if factor == 1 else value * factor


def _divides_exactly(factor: float, bound: Expr) -> bool:
    """Whether clamping ahead of `factor` gives exactly `bound`, which a later sqrt may rely on."""
    value = float(bound.value)
    return abs(value) < 1e30 * factor and float(const(value / factor, F32).value) * factor == value


def _contract_node(node: Expr, operands: list[_ScaledExpr]) -> _ScaledExpr | None:
    match node.op, operands:
        case "mul", [(a, factor), (Expr(op="const") as b, _)]:
            return a, factor * float(b.value)
        case "mul", [(a, 1.0), (b, factor)] | [(a, factor), (b, 1.0)] if abs(factor) > 1e-3:
            return a * b, factor
        case "mul", [(a, factor), (b, other)] if factor * other == 1:
            return a * b, 1.0
        case "min" | "max", [(a, factor), (Expr(op="const") as b, _)] if _divides_exactly(
            factor, b
        ):
            return call(node.op, a, const(float(b.value) / factor, F32)), factor
        case "add", [(Expr(op="erf") as a, 1.0), (Expr(op="const", value=1), _)]:
            return Expr("normal_cdf", F32, a.args), 2.0
        case "add", [(a, 1.0), (b, 1.0)] if "mul" in (a.op, b.op):
            product, addend = (a, b) if a.op == "mul" else (b, a)
            return make_fma(product.args[0], product.args[1], addend), 1.0
        case "add", [(a, factor), (b, 1.0)] | [(b, 1.0), (a, factor)] if factor != 1:
            return make_fma(a, const(factor, F32), b), 1.0
        case "add", [(a, factor), (b, other)] if factor != 1:
            return make_fma(b, const(other / factor, F32), a), factor
    return None
