"""If and Loop with run-time extents, against ONNX Runtime."""

import numpy as np
import pytest
from frontend.test_control_flow import format_body, format_branches
from nbuild import NbuildError
from nbuild.ir.dims import format_extent
from support.case_series import convert_series, make_series, run_series
from support.harness import Library, lower_graph
from support.small_models import assert_matches_onnx_runtime, random_floats, seed_generator

seed_generator(14)
MAX_EXTENT = 40
CONSTANTS = {"zero": 0, "one": 1, "two": 2, "six": 6, "max_int": 2**63 - 1, "true": True}
CONSTANTS |= {"half": 0.5, "axis": [0], "no_rows": np.zeros((0, 3), np.float32)}
# `x` has a run-time length, `w` a static one, and `n` is data.
FEEDS = [
    {"x": random_floats(length, 3), "w": random_floats(2, 3), "n": n}
    for length, n in [(5, 3), (1, 0), (2, 7), (4, 1)]
]
LENGTH = "shape = Shape(x) length = Gather(shape, zero)"


def make_loop(controls, carried, outputs, body, results="y"):
    return f"{results} = Loop({controls})" + format_body(carried, outputs, body)


# Each model, and the bounds of its first output.
CASES = {
    "branches of different lengths": (
        "c = Greater(n, two) y = If(c)"
        + format_branches("a = Concat<axis = 0>(x, w)", "b = Identity(no_rows)"),
        "0..7 3",
    ),
    "only the shape of a branch is used": (
        "c = Greater(n, two) z = If(c)"
        + format_branches("a = Transpose(w)", "b = Relu(x)")
        + "y = Shape(z)",
        "2",
    ),
    "condition that the bounds decide": (
        f"{LENGTH} c = Less(length, six) y = If(c)"
        + format_branches("a = Relu(x)", "b = ReduceSum<keepdims = 0>(x)"),
        "1..5 3",
    ),
    "size from a branch": (
        "c = Greater(n, two) k = If(c)"
        + format_branches("a = Identity(six)", "b = Identity(two)")
        + "y = Range(zero, k, one)",
        "2..6",
    ),
    "stack until a condition fails": (
        "c = Greater(n, zero)"
        + make_loop(
            "six, c, n",
            "int64 k",
            "more, next, row",
            "next = Div(k, two) more = Greater(next, zero) row = Expand(k, axes)",
            "last, y",
        ),
        "0..6 2",
    ),
    "iteration count from the data": (
        make_loop("n, true, w", "float[2, 3] v", "cond, u, v", "u = Mul(v, half)", "last, y"),
        "0..40 2 3",
    ),
    "iteration count from a shape": (
        LENGTH
        + make_loop("length, true, half", "float s", "cond, s, r", "r = Gather(x, i)", "last, z")
        + "y = Add(z, x)",
        "1..5 3",
    ),
    "counter compared with a shape": (
        f"{LENGTH} c = Less(zero, length)"
        + make_loop(
            "max_int, c, zero",
            "int64 j",
            "more, next, row",
            "next = Add(j, two) a = Less(next, length) b = Less(i, max_int) more = And(a, b) "
            "row = Gather(x, j)",
            "last, y",
        ),
        "1..3 3",
    ),
    "counter that descends": (
        LENGTH
        + make_loop(
            "max_int, true, length",
            "int64 j",
            "more, next, row",
            "next = Sub(j, one) more = GreaterOrEqual(next, one) row = Gather(x, next)",
            "last, y",
        ),
        "1..5 3",
    ),
    "counter whose distance from its limit is constant": (
        "stop = Add(n, two)"
        + make_loop(
            "max_int, true, n, w",
            "int64 j, float[N, 3] v",
            "more, next, u",
            "next = Add(j, one) more = Less(next, stop) u = Concat<axis = 0>(v, w)",
            "last, y",
        ),
        "6 3",
    ),
    "slice at the iteration": (
        LENGTH
        + make_loop(
            "length, true, w",
            "float[2, 3] v",
            "cond, u, row",
            "a = Unsqueeze(i, axis) b = Add(a, one) row = Slice(x, a, b) u = Add(v, row)",
            "y, rows",
        )
        + "z = Identity(rows)",
        "2 3",
    ),
    "growth that the graph bounds": (
        LENGTH
        + make_loop(
            "length, true, no_rows", "float[N, 3] v", "cond, u", "u = Concat<axis = 0>(w, v)"
        ),
        "0..10 3",
    ),
    "growth along an inner axis": (
        "t = Transpose(w)"
        + make_loop(
            "n, true, t",
            "float[3, N] v",
            "cond, u",
            "m = ReduceMean<keepdims = 1>(v, last_axis) h = Neg(v) u = Concat<axis = 1>(h, m)",
        ),
        "3 2..40",
    ),
    "axes that swap": (
        make_loop("n, true, x", "float[M, N] v", "cond, u", "u = Transpose(v)"),
        "1..5 1..5",
    ),
    "value that shrinks until it is empty": (
        "flat = Reshape(x, last_axis)"
        + make_loop(
            "max_int, true, flat",
            "float[N] v",
            "more, u, top",
            "top = ReduceMax<keepdims = 0>(v) lower = Sub(top, half) keep = Less(v, lower) "
            "u = Compress(v, keep) size = Size(u) more = Greater(size, zero)",
            "last, y",
        ),
        "0..40",
    ),
    "rows whose length the body defines": (
        "k = Add(n, one)"
        + make_loop(
            "k, true, x",
            "float[N, 3] v",
            "cond, u, r",
            "u = Add(v, v) p = Greater(v, half_zero) r = NonZero(p)",
            "last, y",
        ),
        "0..40 2 0..15",
    ),
    "nested loops that grow": (
        "k = Min(n, two)"
        + make_loop(
            "k, true, w",
            "float[N, 3] v",
            "cond, u",
            "u = Loop(k, true, v) <body = c (int64 j, bool go, float[M, 3] p) => (go, q) "
            "{ q = Concat<axis = 0>(p, x) }>",
        ),
        "2..40 3",
    ),
    "rows of a sequence of run-time length": (
        "rows = SplitToSequence<keepdims = 0>(x) count = SequenceLength(rows)"
        " first = SequenceAt(rows, zero)"
        + make_loop(
            "count, true, first", "float[3] v", "cond, u", "r = SequenceAt(rows, i) u = Sub(r, v)"
        ),
        "3",
    ),
    "repeat_interleave as PyTorch exports it": (
        f"{LENGTH} z = Abs(x) m = ReduceMax<keepdims = 0>(z, last_axis) k = Cast<to = 7>(m)"
        " size = Shape(k) ones = ConstantOfShape<value = int64[1] {1}>(size)"
        " counts = SplitToSequence(k, ones) rows = SplitToSequence(x, ones) e = SequenceEmpty()"
        " width = Shape<start = 1>(x)"
        + make_loop(
            "length, true, e",
            "seq(float[N, 3]) s",
            "cond, t",
            "c = SequenceAt(counts, i) r = SequenceAt(rows, i) p = Concat<axis = 0>(c, width) "
            "u = Expand(r, p) t = SequenceInsert(s, u)",
            "all",
        )
        + "y = ConcatFromSequence<axis = 0>(all)",
        "0..40 3",
    ),
    **{
        f"appended sequence, {attributes}": (
            "e = SequenceConstruct(x)"
            + make_loop(
                "n, true, e, x",
                "seq(float[N, 3]) s, float[N, 3] v",
                "cond, t, u",
                "u = Mul(v, half) t = SequenceInsert(s, u)",
                "all, last",
            )
            + f"y = ConcatFromSequence<{attributes}>(all)",
            bounds,
        )
        for attributes, bounds in [
            ("axis = -1", "1..5 3..123"),
            ("axis = 1, new_axis = 1", "1..5 1..41 3"),
        ]
    },
}
CONSTANTS |= {"axes": [2], "last_axis": [-1], "half_zero": 0.0}


def make_cases(name):
    return make_series(name, CASES[name][0], FEEDS, **CONSTANTS)


def convert_case(name, **options):
    cases = make_cases(name)
    return convert_series(cases[0].model, [case.feed for case in cases], **options)


@pytest.fixture(scope="module", params=["interpreter", "aarch64"])
def results(request):
    runs = run_series(list(map(make_cases, CASES)), request.param, max_extent=MAX_EXTENT)
    return dict(zip(CASES, runs, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_result_matches_reference(results, name):
    for case, outputs in zip(make_cases(name), results[name], strict=True):
        assert_matches_onnx_runtime(case, outputs)


@pytest.mark.parametrize("name", CASES)
def test_output_bounds(name):
    (output,) = convert_case(name, max_extent=MAX_EXTENT).outputs
    assert " ".join(map(format_extent, output.shape)) == CASES[name][1]


@pytest.mark.parametrize("name", ["iteration count from a shape", "slice at the iteration"])
def test_counted_loop_needs_no_checks(name):
    assert not {op.kind for op in convert_case(name).walk_ops()} & {"assert_extents"}


@pytest.mark.parametrize("name", ["iteration count from the data", "growth along an inner axis"])
def test_unbounded_loop_requires_max_extent_and_never_exceeds_it(name, tmp_path):
    with pytest.raises(NbuildError, match=r"\(Loop\).*--max-extent 1024, or fix 'n' with --const"):
        convert_case(name)
    library = Library(lower_graph(convert_case(name, max_extent=5), "host", ["ref"]), tmp_path)
    cases = make_cases(name)
    *_, error, result = library.try_run_all([case.feed for case in cases])
    assert error.status == 9 and "6" in str(error) and "5" in str(error)
    assert_matches_onnx_runtime(cases[-1], list(result.values()))


def test_scan_output_that_changes_shape_fails_the_run(tmp_path):
    body = make_loop(
        "n, true, w", "float[2, 3] v", "cond, v, r", "r = Range(zero, i, one)", "v2, y"
    )
    cases = make_series("", body, FEEDS, **CONSTANTS)
    feeds = [case.feed for case in cases]
    program = lower_graph(convert_series(cases[0].model, feeds, max_extent=9), "host", ["ref"])
    error, empty, _, single = Library(program, tmp_path).try_run_all(feeds)
    assert "the extent 0 in one iteration, and 1 in a later one" in str(error)
    assert (empty["y"].shape, single["y"].shape) == ((0, 0), (1, 0))
