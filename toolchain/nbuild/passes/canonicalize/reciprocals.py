"""Turns division by a constant into multiplication, wherever the last bit is not observable.

A run-time count, as in a mean, is inverted once by an operation of its own.
"""

import numpy as np

from nbuild.analysis.exactness import Exactness
from nbuild.analysis.shape_derived import ShapeDerivedTensors
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dtypes import F32
from nbuild.ir.expr import Expr, arg, call, const
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Map, make_cast_op
from nbuild.ir.tensor import constant


def run(graph: GraphRewriter) -> None:
    exactness, derived = Exactness(graph), ShapeDerivedTensors(graph)
    for op in graph:
        if isinstance(op, Map) and any(node.op == "div" for node in op.expr.list_nodes()):
            ops = _replace_divisions(op, exactness.allows_reassociation(op), derived)
            if (ops[-1].expr, ops[-1].inputs) != (op.expr, op.inputs):
                graph.replace(op, *ops)


def _replace_divisions(op: Map, may_round: bool, derived: ShapeDerivedTensors) -> list[Map]:
    """The operations that invert run-time divisors, and then the rewritten `op`."""
    views, inversions = list(op.inputs), list[Map]()

    def has_usable_reciprocal(divisor: np.ndarray) -> bool:
        is_exact = np.all(np.abs(np.frexp(divisor)[0]) == 0.5)
        in_range = np.all((np.abs(divisor) > 1e-30) & (np.abs(divisor) < 1e30))
        return bool(in_range and (may_round or is_exact))

    def replace_division(node: Expr) -> Expr:
        if node.op != "div" or node.dtype != F32:
            return node
        dividend, divisor = node.args
        if divisor.op == "const" and has_usable_reciprocal(divisor.value):
            return dividend * const(1 / divisor.value, F32)
        view = views[divisor.value] if divisor.op == "arg" else None
        if view and view.is_constant and view.dtype == F32:
            values = view.unbroadcast().array
            if has_usable_reciprocal(values):
                views.append(constant(1 / values).broadcast(view.shape))
                return dividend * arg(len(views) - 1, F32)
        elif view and may_round and view in derived and view.unbroadcast().size != view.size:
            low, high = derived.get_range(view)
            if low >= 1 and has_usable_reciprocal(high):
                # The maximum changes no value. It shows later analyses that the result is bounded.
                reciprocal = 1 / call("max", arg(0, F32), 1)
                inversions.append(make_cast_op(op, view.unbroadcast(), F32, reciprocal))
                views.append(inversions[-1].output.broadcast(view.shape))
                return dividend * arg(len(views) - 1, F32)
        return node

    expr = op.expr.rewrite(replace_division)
    return [*inversions, BoundExpr(expr, tuple(views)).apply_to(op)]
