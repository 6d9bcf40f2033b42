import operator
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nbuild.ir.dims import (
    UndecidableDimError,
    collect_symbols,
    divide_exactly,
    evaluate_extent,
    get_bounds,
    make_dim,
    maximum,
    minimum,
)

M, N = make_dim("m", 0, 9), make_dim("n", 2, 13)
SYMBOLS = sorted(collect_symbols([M, N]), key=str)
POINTS = list(product(range(10), range(2, 14)))
OPERATORS = {
    "+": (operator.add,) * 2,
    "-": (operator.sub,) * 2,
    "*": (operator.mul,) * 2,
    "min": (minimum, min),
    "max": (maximum, max),
    "//": (operator.floordiv,) * 2,
    "%": (operator.mod,) * 2,
}
trees = st.recursive(
    st.sampled_from("mn") | st.integers(-7, 7),
    lambda operands: (
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), operands, operands)
        | st.tuples(st.sampled_from(["//", "%"]), operands, st.sampled_from([2, 3, 4, 6, -2, "n"]))
    ),
    max_leaves=8,
)


def evaluate_tree(tree, m, n, is_reference):
    if not isinstance(tree, tuple):
        return {"m": m, "n": n}.get(tree, tree)
    operands = (evaluate_tree(each, m, n, is_reference) for each in tree[1:])
    return OPERATORS[tree[0]][is_reference](*operands)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(trees)
def test_symbolic_arithmetic_matches_integers_and_bounds_are_exact(tree):
    extent = evaluate_tree(tree, M, N, False)
    expected = [evaluate_tree(tree, *point, True) for point in POINTS]
    actual = [evaluate_extent(extent, dict(zip(SYMBOLS, point, strict=True))) for point in POINTS]
    assert actual == expected
    assert get_bounds(extent) == (min(expected), max(expected))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(trees)
def test_bounds_hold_where_symbols_are_too_wide_to_enumerate(tree):
    limit = 1 << 21
    extent = evaluate_tree(tree, make_dim("m", -limit, limit), make_dim("n", 2, limit), False)
    low, high = get_bounds(extent)
    for m, n in product([-limit, *range(-9, 10), limit], [*range(2, 10), limit]):
        assert low <= evaluate_tree(tree, m, n, True) <= high


def test_bounds_of_wide_symbols_follow_correlations():
    i, h, w = make_dim("i", -(10**9), 10**9), make_dim("h", 3, 4000), make_dim("w", 3, 4000)
    assert get_bounds(minimum(i + 1, 2000) - i)[1] == 1
    assert get_bounds(i % 7) == (0, 6)
    assert get_bounds((h - 2) * (w - 2)) == (1, 3998**2)


def test_equal_expressions_have_one_canonical_form():
    assert (M + 1) * (N - 2) == N * M + N - 2 * M - 2
    assert ((N - 1) // 2 + 1 - 1) // 2 + 1 == (N + 3) // 4
    assert (6 * N + 4) // 4 == (3 * N + 2) // 2
    assert (minimum(N, 512), maximum(N, 1), N * 4 % 2, N - N, np.int64(2) * N) == (
        N,
        N,
        0,
        0,
        N + N,
    )


def test_exact_division_by_a_polynomial():
    assert divide_exactly((M + 1) * (N // 2 + 3) * 6, 2 * (N // 2) + 6) == 3 * M + 3
    assert divide_exactly(M * N + 1, N) is None


@pytest.mark.parametrize("ask", [lambda: N > 5, lambda: M < N, lambda: N * 0.5])
def test_undecidable_question_raises(ask):
    with pytest.raises(UndecidableDimError):
        ask()


def test_bounds_decide_what_they_can():
    assert N > 1 and N // 2 < N and not M > 9
    with pytest.raises(TypeError):
        range(N)
