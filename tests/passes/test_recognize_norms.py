import pytest
from support.rewrites import optimize_and_check
from support.small_models import random_floats

CENTER = "m = ReduceMean(x, a) d = Sub(x, m) "
DEVIATION = "q = Mul(d, d) v = ReduceMean(q, a) e = Add(v, epsilon) r = Sqrt(e) "
LAYER_NORM = CENTER + DEVIATION + "y = Div(d, r)"


@pytest.mark.parametrize(
    ("body", "subtracts_mean"),
    [
        (LAYER_NORM, [True]),
        (LAYER_NORM.replace(", a)", ", both)"), [True]),
        (LAYER_NORM.replace("Mul(d, d)", "Pow(d, two)"), [True]),
        (CENTER + DEVIATION + "i = Reciprocal(r) y = Mul(i, d)", [True]),
        ("d = Identity(x) " + DEVIATION + "y = Div(d, r)", [False]),
        (LAYER_NORM.replace("(x, a)", "(x, b)"), [False]),
        (LAYER_NORM.replace("ReduceMean(x", "ReduceMax(x"), [False]),
        (LAYER_NORM.replace("ReduceMean(q", "ReduceSum(q"), []),
        (LAYER_NORM.replace("Mul(d, d)", "Mul(x, x)"), []),
        (LAYER_NORM.replace("Div(d, r)", "Div(x, r)"), []),
        (LAYER_NORM.replace("ReduceMean(q", "ReduceMean<keepdims = 0>(q"), []),
        (CENTER + DEVIATION + "i = Div(two, r) y = Mul(i, d)", []),
    ],
)
def test_only_the_exact_pattern_becomes_one_operation(body, subtracts_mean):
    graph = optimize_and_check(
        body, {"x": random_floats(4, 4, 4)}, a=[2], b=[1], both=[1, 2], epsilon=0.1, two=2.0
    )
    assert [op.subtracts_mean for op in graph.ops if op.kind == "normalize"] == subtracts_mean
