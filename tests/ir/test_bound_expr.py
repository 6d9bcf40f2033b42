import numpy as np
from nbuild.ir import ops
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dtypes import F32
from nbuild.ir.expr import arg, call, const
from nbuild.ir.tensor import Tensor, constant

A, B, C, OUT = (Tensor(name, (3,), F32).view() for name in "abcy")
X0, X1, X2, X3 = (arg(index, F32) for index in range(4))
MAP = ops.make_copy_op(A, OUT)
SOFTMAX = ops.Softmax(inputs=(A,), outputs=(OUT,), accumulator=F32, epilogue=X0)


def test_duplicate_and_unused_operands_are_removed():
    op = BoundExpr(X1 * X2 - X3, (A, B, C, B)).apply_to(MAP)
    assert (op.inputs, op.expr) == ((B, C), X0 * X1 - X0)


def test_uniform_constant_becomes_a_literal():
    op = BoundExpr(X0 + X1, (constant(2, F32).broadcast((3,)), B)).apply_to(MAP)
    assert (op.inputs, op.expr) == ((B,), 2 + X0)


def test_fused_result_stays_the_first_argument():
    op = BoundExpr(X0 - X1, (B, None)).apply_to(SOFTMAX)
    assert (op.inputs, op.epilogue) == ((A, B), X1 - X0)


def test_addend_is_applied_before_the_epilogue():
    op = BoundExpr(X0 * X1, (None, B)).add_to_result(C, F32, lambda x: -x).apply_to(SOFTMAX)
    assert (op.epilogue_operands, op.epilogue) == ((C, B), (-X0 + X1) * X2)


def test_inlining_substitutes_every_use_of_a_view():
    op = BoundExpr(X0 / X1 + X2, (A, B, A)).inline({A: BoundExpr(X0 - X1, (C, B))}).apply_to(MAP)
    assert (op.inputs, op.expr) == ((C, B), (X0 - X1) / X1 + (X0 - X1))


def test_map_views_fails_if_any_view_fails():
    formula = BoundExpr(X0 + X1 + X2, (None, A, B))
    assert formula.map_views({A: B, B: C}.get).views == (None, B, C)
    assert formula.map_views({A: B}.get) is None


def test_constants_compare_by_their_bits():
    assert const(0.0, F32) != const(-0.0, F32) and const(np.nan, F32) == const(np.nan, F32)


def test_shared_subexpressions_are_visited_once():
    def doubled():
        expr = X0
        for _ in range(60):
            expr = call("add", expr, expr)
        return expr

    assert doubled() == doubled() and len(doubled().bind([X1]).list_nodes()) == 61
