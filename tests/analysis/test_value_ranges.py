import numpy as np
import pytest
from nbuild.analysis.value_ranges import Interval, bound_expression
from nbuild.ir.dtypes import BOOL, F32, I8, I32
from nbuild.ir.evaluate import evaluate
from nbuild.ir.expr import BINARY, UNARY, arg, call, cast, clamp, const, quantize, where

X, Y = arg(0, F32), arg(1, F32)
EXPRESSIONS = [
    *(call(name, X) for name in sorted(UNARY - {"not"})),
    *(call(name, X, Y) for name in sorted(BINARY - {"and", "or", "xor", "shl", "shr"})),
    X * X,
    X * call("sigmoid", X),
    where(X < Y, X, -Y),
    cast(X, BOOL),
    cast(X * 99, I8),
    cast(X * 1e8, I32) * cast(Y, I32),
    quantize(X, Y, const(3, I8)),
]


@pytest.mark.parametrize("expr", EXPRESSIONS, ids=repr)
def test_interval_contains_every_finite_result(expr):
    random = np.random.default_rng(0)
    ends = np.sort(random.standard_normal((2, 2, 200)).astype(F32) * 4, axis=1)
    fractions = random.integers(0, 17, (2, 300, 1)).astype(F32) / 16
    points = [np.clip(a + t * (b - a), a, b) for (a, b), t in zip(ends, fractions, strict=True)]
    low, high = bound_expression(expr, [Interval(*pair) for pair in ends])[expr]
    values = evaluate(expr, points)
    assert np.all((low <= values) & (values <= high) | ~np.isfinite(values))


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (clamp(X, 0, 6) * 2, (0, 12)),
        (call("tanh", X), (-1, 1)),
        (cast(arg(0, I8), F32), (-128, 127)),
    ],
)
def test_bounded_expression_has_tight_interval(expr, expected):
    assert bound_expression(expr)[expr] == expected
