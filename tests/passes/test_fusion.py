"""The passes that merge elementwise operations, or simplify their expressions."""

import numpy as np
import pytest
from nbuild.ir.bound_expr import BoundExpr
from nbuild.passes.fusion.merging import MAX_EXPR_NODES, MAX_OPERANDS
from support.rewrites import collect_operators, list_op_kinds, optimize_and_check
from support.small_models import random_floats, random_integers


@pytest.mark.parametrize(
    ("body", "outputs", "expected"),
    [
        ("a = Exp(x) b = Neg(a) y = Add(b, x)", "y", "map"),
        ("a = Exp(x) t = Transpose(a) y = Add(t, x)", "y", "map"),
        ("unread = MatMul(x, x) y = Exp(x)", "y", "map"),
        ("a = Exp(x) y = Neg(a)", "y, a", "map map"),
        ("a = Exp(row) y = Add(a, x)", "y", "map map"),  # or it would be computed for each row
        ("a = Exp(x) t = Transpose(a) y = Add(t, a)", "y", "map map"),
        ("p = MatMul(x, x) r = Add(p, x) y = Relu(r)", "y", "matmul"),
        ("p = MatMul(x, x) t = Transpose(p) y = Sub(x, t)", "y", "matmul"),
        ("p = MatMul(x, x) t = Transpose(p) y = Sub(p, t)", "y", "matmul map"),
        ("p = MatMul(x, x) y = Relu(p)", "y, p", "matmul map"),
        ("p = MatMul(x, x) q = MatMul(x, p) y = Add(p, q)", "y", "matmul matmul"),
        ("p = ReduceMax(x) y = Sub(x, p)", "y", "reduce map"),
        ("p = MatMul(x, x) c = Concat<axis = 1>(p, x) y = Exp(c)", "y", "matmul map"),
        ("c = Concat<axis = 1>(x, x) y = Exp(c)", "y, c", "map map map"),
    ],
)
def test_fused_operation_kinds(body, outputs, expected):
    graph = optimize_and_check(body, {"x": random_floats(4, 4), "row": random_floats(4)}, outputs)
    assert list_op_kinds(graph) == expected.split()


def test_long_chain_is_split_at_the_fusion_limits():
    body = " ".join(f"s{i} = Sin(v{i}) v{i + 1} = Add(s{i}, x{i % 20})" for i in range(60))
    feed = {"v0": random_floats(5)} | {f"x{i}": random_floats(5) for i in range(20)}
    expressions = list(map(BoundExpr.from_op, optimize_and_check(body, feed, "v60").ops))
    assert 1 < len(expressions) < 12
    assert all(
        len(f.operands) <= MAX_OPERANDS and len(f.expr.list_nodes()) <= MAX_EXPR_NODES
        for f in expressions
    )


@pytest.mark.parametrize(
    ("body", "expected_operators"),
    [
        ("y = Div(x, three)", {"div"}),
        ("y = Div(x, four)", {"mul"}),
        ("d = Div(x, three) y = MatMul(d, learned)", set()),
        ("m = MatMul(x, learned) r = Relu(m) y = Div(r, three)", {"max", "mul"}),
        ("d = Div(x, three) y = Floor(d)", {"div", "floor"}),
        ("d = Div(x, three) m = ReduceMax(d) y = Less(m, three)", {"div", "lt"}),
        ("y = Div(x, tiny)", {"div"}),
        ("m = Mul(one, x) s = Sub(m, zero) c = Min(s, infinity) y = Exp(c)", {"exp"}),
        ("y = Add(x, zero)", {"add"}),  # it makes minus zero positive
        ("y = Sub(zero, x)", {"sub"}),
    ],
)
def test_algebraic_simplification(body, expected_operators):
    numbers = {"zero": 0.0, "one": 1.0, "three": 3.0, "tiny": 1e-35, "infinity": np.inf}
    numbers |= {"four": 4.0, "learned": random_floats(39, 4)}
    assert (
        collect_operators(
            optimize_and_check(body, {"x": np.arange(-9.0, 30, dtype=np.float32)}, **numbers)
        )
        == expected_operators
    )


@pytest.mark.parametrize(
    ("scale", "zero", "is_eliminated"), [(0.1, 3, True), (0.2, 3, False), (0.1, 4, False)]
)
def test_requantization_with_equal_parameters_is_a_copy(scale, zero, is_eliminated):
    graph = optimize_and_check(
        "d = DequantizeLinear(x, s, z) y = QuantizeLinear(d, t, u)",
        {"x": random_integers(-128, 128, 99, dtype=np.int8)},
        s=0.1,
        z=np.int8(3),
        t=scale,
        u=np.int8(zero),
    )
    assert (not collect_operators(graph)) == is_eliminated
