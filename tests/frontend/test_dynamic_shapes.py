"""Operators on run-time extents, and on sizes that are computed, against ONNX Runtime."""

import ast
import re
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
from nbuild import NbuildError, passes
from nbuild.backends.base import Settings
from nbuild.frontend.onnx.importer import convert_model
from nbuild.ir import ops
from nbuild.ir.dims import get_bounds
from nbuild.ir.verifier import verify_graph
from nbuild.target import load_target
from support import harness
from support.batch import describe_mismatch
from support.interpreter import ShapeError, interpret
from support.small_models import make_model_from_text, random_floats

# `n` and `m` are run-time extents. `i` and `j` are run-time data.
INPUT_SHAPES = {"x": ("n", 3), "u": ("m", 3), "z": ("n", "m"), "v": ("n",), "t": (6, 3)}
VARIABLES = {
    "n": (0, 1, 2, 5, 6),
    "m": (0, 1, 3, 6),
    "i": (-7, -2, -1, 0, 1, 3, 6),
    "j": (-1, 0, 2, 5),
}
PRELUDE = {
    "n": "n = Shape<end = 1>(x)",
    "m": "m = Shape<end = 1>(u)",
    "N": "N = Size(v)",
    "F": "size = Size(v) F = Cast<to = 1>(size)",
    "I": "I = Squeeze(i)",
    "J": "J = Squeeze(j)",
}
HUGE = 2**63 - 1


def make_model(body):
    """`$LITERAL` is a constant. The inputs and the values of `PRELUDE` are defined on demand."""
    constants = {}

    def define_constant(match):
        constants[name := f"c{len(constants)}"] = ast.literal_eval(match[1])
        return name

    def find_used(names):
        return [name for name in names if re.search(rf"[( ]{name}[,)]", body)]

    body = re.sub(r"\$(\[[^A-Za-z$)]*\]|[-\d.]+)", define_constant, body)
    body = " ".join([*(PRELUDE[name] for name in find_used(PRELUDE)), body])
    inputs = [f"float[{', '.join(map(str, INPUT_SHAPES[x]))}] {x}" for x in find_used(INPUT_SHAPES)]
    inputs += [f"int64[1] {name}" for name in find_used("ij")]
    return make_model_from_text(f"g ({', '.join(inputs)}) => (y) {{ {body} }}", 19, **constants)


def convert_with_ranges(model, low=0, high=6, max_extent=64):
    axes = {dim.dim_param for x in model.graph.input for dim in x.type.tensor_type.shape.dim}
    dims = dict.fromkeys(axes - {""}, (low, high))
    return convert_model(model, dims=dims, max_extent=max_extent)


def make_feed(model, values):
    return {
        name: random_floats(*(values.get(axis, axis) for axis in INPUT_SHAPES[name]))
        if name in INPUT_SHAPES
        else np.array([values[name]])
        for name in (value.name for value in model.graph.input)
    }


def list_variable_values(model, low):
    used = {x for value in model.graph.input for x in INPUT_SHAPES.get(value.name, value.name)}
    choices = {
        name: [value for value in values if value >= low or name in "ij"]
        for name, values in VARIABLES.items()
        if name in used
    }
    return [dict(zip(choices, each, strict=True)) for each in product(*choices.values())]


def create_reference_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def make_pad_case(mode, pads, source="x"):
    return f'{pads} y = Pad<mode = "{mode}">({source}, p)'


def can_broadcast(n, m):
    return n == m or 1 in (n, m)


SLICE_BOUNDS = [(1, HUGE), (0, -1), (-2, HUGE), (-9, 4), (2, 5), (-3, 2), (-1, -HUGE), (4, 0)]
RUNTIME_PADS = "p = Concat<axis = 0>(i, $[0], j, $[1])"
SHAPE_PADS = "a = Sub(m, $[2]) p = Concat<axis = 0>(a, $[0], m, $[0])"

# Each body, with a condition that selects the sizes at which the two must agree. Elsewhere the
# model is invalid, or the run may fail.
CASES = {
    **{
        f"y = Slice(x, $[{start}], $[{end}], $[0], $[{step}])": None
        for (start, end), step in product(SLICE_BOUNDS, (1, 2, -1, -2))
        if (end, step < 0) != (HUGE, True)
    },
    "y = Slice(t, $[0], n)": None,
    "a = Neg(m) y = Slice(x, a, $[9])": None,
    "a = Sub(m, $[2]) y = Slice(x, a, m)": None,
    "y = Slice(x, i, j)": None,
    "y = Slice(x, i, j, $[0], $[-2])": None,
    "a = Add(i, $[2]) s = Slice(t, i, a) y = ReduceSum(s, $[0])": None,
    "y = Reshape(x, $[-1])": None,
    "y = Reshape(x, $[0, 1, 3])": None,
    "y = Reshape(x, $[2, -1])": lambda n: n % 2 == 0,
    "a = Transpose(z) y = Reshape(a, $[-1, 3])": lambda n, m: n * m % 3 == 0,
    "s = Concat<axis = 0>($[3], n) y = Reshape(x, s)": lambda n: n,
    "s = Concat<axis = 0>(m, $[-1]) y = Reshape(x, s)": lambda n, m: m and 3 * n % m == 0,
    "s = Concat<axis = 0>(m, n) y = Reshape<allowzero = 1>(z, s)": None,
    "s = Concat<axis = 0>(i, $[3]) y = Reshape(t, s)": lambda i: i in (-1, 0, 6),
    "s = Concat<axis = 0>(i, $[-1]) y = Reshape(t, s)": lambda i: i >= 0,
    "y = Flatten<axis = 0>(z)": None,
    "y = Squeeze(x, $[0])": lambda n: n == 1,
    "a = Unsqueeze(x, $[0]) y = Squeeze(a)": lambda n: n != 1,
    "s = Concat<axis = 0>(m, $[1, 1]) y = Expand(x, s)": None,
    "s = Concat<axis = 0>(m, $[3]) y = Expand(x, s)": can_broadcast,
    "y = Expand(x, $[5, 3])": lambda n: n in (1, 5),
    "s = Concat<axis = 0>(i, j, $[1]) y = Expand($[1.5, 2.5], s)": lambda i, j: min(i, j) >= 0,
    "s = Concat<axis = 0>(m, $[2]) y = Tile(x, s)": None,
    "s = Concat<axis = 0>($[2], i) y = Tile(x, s)": lambda n, i: i >= 0,
    "s = Concat<axis = 0>(n, i) y = ConstantOfShape(s)": lambda n, i: i >= 0,
    "y = Concat<axis = 0>(x, t, u)": None,
    "y = Concat<axis = 1>(x, u)": lambda n, m: n == m,
    "y = Concat<axis = 1>(x, $[[1.0]])": lambda n: n == 1,
    "a, y = Split<num_outputs = 2>(x)": lambda n: n > 1,
    "a = Sub(n, i) s = Concat<axis = 0>(i, a) b, y = Split(x, s)": lambda n, i: 0 <= i <= n,
    "s = Concat<axis = 0>(n, m) c = Concat<axis = 0>(x, u) q = SplitToSequence(c, s)"
    " y = SequenceAt(q, $1)": lambda n, m: n and m,
    "y = Pad(x, $[2, 0, -1, 1], $2.5)": lambda n: n,
    make_pad_case("constant", SHAPE_PADS): lambda n, m: n + m >= 2,
    make_pad_case("constant", RUNTIME_PADS, "t"): lambda i, j: i > -6,
    **{
        make_pad_case(mode, "p = Identity($[1, 0, 1, 0])"): lambda n: n > 1
        for mode in ("reflect", "edge", "wrap")
    },
    **{
        make_pad_case(mode, RUNTIME_PADS, "t"): lambda i, j: 0 <= i < 6 and j >= 0
        for mode in ("reflect", "edge", "wrap")
    },
    "a = Unsqueeze(z, $[0, 1]) y = SpaceToDepth<blocksize = 3>(a)": lambda n, m: (
        n % 3 == m % 3 == 0
    ),
    "a = Expand(z, $[1, 4, 1, 1]) y = DepthToSpace<blocksize = 2>(a)": None,
    "y = Range($0, N, $1)": None,
    "y = Range(N, $-2, $-2)": None,
    "y = Range($0.5, F, $0.75)": None,
    "y = Range(I, J, $2)": None,
    "y = Range(N, I, J)": lambda n, i, j: j,
    "a = Cast<to = 1>(I) y = Range($-1.0, a, $0.5)": None,
    "y = Gather(x, $-1)": lambda n: n,
    "y = Gather(x, $[1, 0, -1, -2])": lambda n: n > 1,
    "y = Gather(x, $[0, 2, 1, 4, 3, 0, -5, 2, 2, -1])": lambda n: n >= 5,
    "a = Range($0, N, $2) y = Gather(t, a)": None,
    "y = GatherElements<axis = 1>(x, $[[2, 0], [1, 1]])": lambda n: n > 1,
    "y = GatherND(z, $[[0, -1], [-2, 1]])": lambda n, m: n > 1 and m > 1,
    "a = Range($0, N, $1) b = Unsqueeze(a, $[1]) y = ScatterND(t, b, x)": None,
    "y = ScatterND(x, $[[1, 2], [-1, 0]], $[7.0, 8.0])": lambda n: n > 1,
    "y = ScatterElements<axis = 1>(x, $[[2], [0]], $[[7.0], [8.0]])": lambda n: n > 1,
    "y = OneHot($[0, -1], N, $[0.5, 2.0])": lambda n: n,
    "y = OneHot($[0, -1], I, $[0.5, 2.0])": lambda i: i > 0,
    "y = Trilu<upper = 0>(z, $1)": None,
    "y = EyeLike<k = 1>(z)": None,
    "s = Expand(n, $[3]) y = ReverseSequence(x, s)": None,
    "y = ReduceMean(z, $[1])": None,
    "y = ReduceSum(z)": None,
    "y = ReduceL2(z, $[0])": None,
    "y = ArgMax<select_last_index = 1>(z)": lambda n, m: n,
    "y = Hardmax(z)": None,
    "y = CumSum<exclusive = 1, reverse = 1>(x, $0)": None,
    "y, a = TopK<axis = 0>(x, $[2])": lambda n: n > 1,
    "a, y = TopK<axis = 0>(x, i)": lambda n, i: 0 <= i <= n,
    "k = Min(n, $[3]) y, a = TopK(v, k)": None,
    "y = Add(x, u)": can_broadcast,
    "y = Max(x, t)": lambda n: n in (1, 6),
    "a = Unsqueeze(v, $[1]) b = Mul(a, u) c = Sub(b, x) y = Sum(c, u, a)": can_broadcast,
    "a = Slice(v, $[0], $[-1]) b = Concat<axis = 0>($[0.0], a) y = Less(v, b)": None,
    "a = Unsqueeze(x, $[1]) b = Unsqueeze(u, $[2]) y = MatMul(a, b)": can_broadcast,
    "y = MatMul(z, u)": None,
    "y = Gemm<transB = 1>(x, u, z)": None,
    'y = Einsum<equation = "ij,ik->jk">(x, u)': lambda n, m: n == m > 0,
}
# Integers that are computed from extents. Each is checked as a value and as a size.
ARITHMETIC = [
    "a = Sub(n, m) k = Abs(a)",
    "a = Sub(n, $[3]) b = Div(a, $[2]) k = Add(b, $[1])",
    "a = Sub(n, $[3]) k = Mod(a, $[4])",
    "a = Add(m, $[1]) k = Mod(n, a)",
    "a = Sub($[3], n) b = Mod<fmod = 1>(a, $[2]) k = Add(b, $[1])",
    "k = Pow(n, $[2])",
    "a = Less(n, m) k = Where(a, m, n)",
    "a = Equal(n, $[2]) b = Greater(m, $[1]) c = Xor(a, b) k = Where(c, $[5], m)",
    "a = Shape(z) k = ReduceProd(a)",
    "a = Shape(z) b = Gather(a, $[1, 1, 0, 1, 0, 0, 1, 0, 1, 1]) k = ReduceSum(b)",
    "a = Cast<to = 6>(n) b = Add(a, a) k = Cast<to = 7>(b)",
    "a = Div(F, $[4.0]) b = Ceil(a) c = Mul(b, $4.0) k = Cast<to = 7>(c)",
    "a = Mul(F, $[0.7]) b = Floor(a) k = Cast<to = 7>(b)",
    "a = Sub(F, $[2.5]) b = Cast<to = 7>(a) k = Add(b, $[2])",
]


@pytest.mark.parametrize("body", CASES)
def test_operator_matches_onnx_runtime(body):
    model, is_valid = make_model(body), CASES[body] or (lambda **values: True)
    session, settings = create_reference_session(model), Settings(load_target("aarch64"))
    for low in (0, 2):  # a higher lower bound decides more at build time
        sizes = list_variable_values(model, low)
        if not any(is_valid(**values) for values in sizes):
            assert low > 0
            continue
        graph = convert_with_ranges(model, low)
        verify_graph(graph)
        graph = passes.optimize(graph, settings)
        for values in sizes:
            feed = make_feed(model, values)
            if is_valid(**values):
                (actual,), (expected,) = interpret(graph, feed), session.run(None, feed)
                assert not describe_mismatch(actual, expected, 1e-5), values


def merge_models(bodies):
    """One model with the outputs of all `bodies`, which share their inputs."""
    merged, *others = (
        onnx.compose.add_prefix(make_model(body), f"{index}.", rename_inputs=False)
        for index, body in enumerate(bodies)
    )
    for model in others:
        merged.graph.MergeFrom(model.graph)
    inputs = {value.name: value for value in merged.graph.input}
    merged.graph.ClearField("input")
    merged.graph.input.extend(inputs.values())
    return merged


def check_compiled_model(bodies, sizes, target, directory):
    model = merge_models(bodies)
    program = harness.lower_graph(convert_with_ranges(model), target, ["neon", "ref"])
    feeds, session = [make_feed(model, values) for values in sizes], create_reference_session(model)
    results = harness.Library(program, directory).run_all(feeds)
    for values, feed, result in zip(sizes, feeds, results, strict=True):
        outputs = zip(bodies, result.values(), session.run(None, feed), strict=True)
        for body, actual, expected in outputs:
            assert not describe_mismatch(actual, expected, 1e-5), (body, values)


def test_runtime_extents_of_one_broadcast_in_c(tmp_path):
    bodies = [
        "y = Add(x, u)",
        "a = Transpose(x) b = Transpose(u) c = Exp(b) y = Mul(a, c)",
        "a = Sub(z, v) y = Softmax(a)",
        "a = Unsqueeze(x, $[1]) b = Unsqueeze(u, $[2]) y = MatMul(a, b)",
    ]
    sizes = [{"n": n, "m": m} for n, m in ((6, 6), (1, 5), (6, 1), (1, 0), (0, 1), (1, 1))]
    check_compiled_model(bodies, sizes, "rpi4", tmp_path)


def test_views_with_runtime_offsets_and_strides_run_in_c(tmp_path):
    bodies = [
        "y = Slice(x, i, j, $[0], $[-2])",
        "a = Transpose(z) y = Reshape(a, $[-1])",
        "s = Concat<axis = 0>(m, $[2]) y = Tile(x, s)",
        "y = Concat<axis = 0>(x, t, u)",
        "y = Range(I, J, $2)",
        make_pad_case("constant", RUNTIME_PADS, "t"),
    ]
    sizes = [(6, 6, 6, 5), (0, 1, -2, 0), (1, 0, 0, 2), (5, 3, -1, -1)]
    sizes = [dict(zip("nmij", each, strict=True)) for each in sizes]
    check_compiled_model(bodies, sizes, "rpi4", tmp_path)


@pytest.mark.parametrize("body", ARITHMETIC)
def test_shape_arithmetic_folds_without_new_symbols(body):
    model = make_model(f"{body} a1 = ConstantOfShape<value = int64[1] {{1}}>(k) y = Mul(a1, k)")
    session, graph = create_reference_session(model), convert_with_ranges(model)
    assert not any(isinstance(op, ops.DefineSymbol) for op in graph.ops)
    for feed in (make_feed(model, values) for values in list_variable_values(model, 0)):
        np.testing.assert_array_equal(interpret(graph, feed)[0], session.run(None, feed)[0])


@pytest.mark.parametrize("body", ["a = Sqrt(F)", "b = Div(F, $41.0) a = Mul(b, $41.0)"])
def test_float_arithmetic_that_no_extent_expresses_is_computed_at_run_time(body):
    model = make_model(f"{body} k = Cast<to = 7>(a) y = Range($0, k, $1)")
    session, graph = create_reference_session(model), convert_with_ranges(model, 0, 40, None)
    assert any(isinstance(op, ops.DefineSymbol) for op in graph.ops)
    for feed in (make_feed(model, {"n": n}) for n in range(41)):
        np.testing.assert_array_equal(interpret(graph, feed)[0], session.run(None, feed)[0])


@pytest.mark.parametrize(
    ("body", "values", "message"),
    [
        ("y = Reshape(x, $[2, -1])", {"n": 3}, "cannot reshape axes of 9 elements to axes of 8"),
        ("s = Concat<axis = 0>(n, n) y = Reshape(x, s)", {"n": 0}, "copies the input's length 3"),
        ("s = Concat<axis = 0>(i, $[3]) y = Reshape(t, s)", {"i": 5}, "must be 6 on axis 0; got 5"),
        ("y = Add(x, u)", {"n": 2, "m": 3}, "extents 2 and 3 on axis -2 do not broadcast"),
        ("y = Add(x, u)", {"n": 0, "m": 3}, "extents 3 and 0"),
        ("y = Expand(x, $[5, 3])", {"n": 2}, "extents 2 and 5"),
        ("y = Squeeze(x, $[0])", {"n": 2}, "must have length 1; got 2"),
        ("y = Squeeze(x)", {"n": 1}, "without axes"),
        ("y = Gather(x, $[-3])", {"n": 2}, "needs 3 elements on axis 0; got 2"),
        ("y = GatherElements<axis = 1>(x, $[[0], [1]])", {"n": 1}, "data has only 1"),
        ("y = ScatterElements<axis = 1>(x, $[[2], [0]], $[[7.0], [8.0]])", {"n": 1}, "only 1"),
        ("y, a = TopK(v, i)", {"n": 2, "i": 3}, "K is 3"),
        ("y = ArgMax(x)", {"n": 0}, "at least 1 element"),
        ("a, y = Split(x, $[1, 2])", {"n": 4}, "must sum to 4"),
        ("y = Pad(x, $[-2, 0, -1, 0])", {"n": 2}, "at least 0; got -1"),
        ("y = ConstantOfShape(i)", {"i": -1}, "at least 0; got -1"),
        ("y = ConstantOfShape(i)", {"i": 65}, "is 65, outside 0..64"),
        ("y = Range($0, $5, I)", {"i": 0}, "delta must be nonzero"),
        ("a = Sub(i, j) y = ConstantOfShape(a)", {"i": 2**40 + 1, "j": 2**40}, "magnitude"),
    ],
)
def test_invalid_size_fails_the_run(body, values, message):
    model = make_model(body)
    with pytest.raises(ShapeError, match=message):
        interpret(convert_with_ranges(model), make_feed(model, values))


def test_huge_runtime_slice_bounds_are_clamped():
    model = make_model("y = Slice(t, i, j)")
    feed = make_feed(model, {"i": -HUGE, "j": HUGE})
    np.testing.assert_array_equal(interpret(convert_with_ranges(model), feed)[0], feed["t"])


@pytest.mark.parametrize(
    ("body", "bounds"),
    [
        ("a = Add(I, $1) y = Range(I, a, $1)", (1, 1)),
        ("a = Clip(i, $0, $5) b = Add(a, $[1]) y = Slice(t, a, b)", (1, 1)),
        ("a = Add(i, $[2]) y = Slice(t, i, a)", (0, 2)),
        ("a = Add(I, $1) b = Min(a, $2000) y = Range(I, b, $1)", (0, 1)),
        ("a = Clip(t, $0.0, $6.0) b = Ceil(a) c = ReduceSum(b) y = Range($0.0, c, $1.0)", (0, 108)),
        ("a = ArgMax(x) k = ReduceMax(a, $[1]) b = Squeeze(k) y = Range($0, b, $1)", (0, 5)),
        (
            "a = Greater(v, $0.0) b = Cast<to = 7>(a) k = ReduceSum(b) y = ConstantOfShape(k)",
            (0, 6),
        ),
    ],
)
def test_graph_bounds_a_data_dependent_extent(body, bounds):
    graph = convert_with_ranges(make_model(body), low=1, max_extent=None)
    assert get_bounds(graph.outputs[0].shape[0]) == bounds


@pytest.mark.parametrize(
    "padding",
    ["a = Neg(n) k = Mod(a, $[4])", "a = Mod(n, $[4]) b = Sub($[4], a) k = Mod(b, $[4])"],
)
def test_padding_to_a_multiple_is_known_to_divide(padding):
    model = make_model(
        f"{padding} p = Concat<axis = 0>($[0, 0], k, $[0]) q = Pad(x, p)"
        " y = Reshape(q, $[-1, 4, 3])"
    )
    graph = convert_with_ranges(model, 1, 10**7)
    assert not any(isinstance(op, ops.AssertExtents) for op in graph.ops)
    assert interpret(graph, make_feed(model, {"n": 5}))[0].shape == (2, 4, 3)


def test_lower_bound_survives_a_cast_and_is_checked():
    model = make_model(
        "a = ReduceSum(v) b = Max(a, $1.0) k = Cast<to = 7>(b) y = ConstantOfShape(k)"
    )
    graph = convert_with_ranges(model)
    assert get_bounds(graph.outputs[0].shape[0]) == (1, 64)
    with pytest.raises(ShapeError, match="is 0, outside 1"):
        interpret(graph, {"v": np.float32([np.nan])})


def test_one_runtime_value_gives_one_extent():
    graph = convert_with_ranges(
        make_model(
            "a = Range($0, I, $1) b = Concat<axis = 0>($[7], i) c = Gather(b, $[1])"
            " d = ConstantOfShape<value = int64[1] {1}>(c) y = Add(a, d)"
        )
    )
    assert not [op for op in graph.ops if op.sources[0].operator == "Add" and op.kind != "map"]


def test_long_range_stores_no_table():
    model = make_model("y = Range($0, N, $1)")
    graph = convert_with_ranges(model, high=10**6)
    assert max(x.tensor.nbytes for op in graph.ops for x in op.inputs if x.tensor.is_constant) <= 8
    assert interpret(graph, make_feed(model, {"n": 4}))[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Unsqueeze(t, n)", r"'y' \(Unsqueeze\).*extent of 'n'.*--dim"),
        ("y = Range($0, I, $1)", r"'y' \(Range\).*--max-extent"),
        ("a = Cast<to = 7>(v) y = Reshape(t, a)", r"'y' \(Reshape\): shape must have a static"),
        (
            "s = SplitToSequence(x) e = SequenceErase(s) y = SequenceAt(e, $0)",
            r"\(SequenceErase\): .*a sequence of run-time length",
        ),
        ("w = Unsqueeze(x, $0) y = Conv(w, w)", r"\(Conv\): .*axis 1 of input 0 is n.*--dim"),
    ],
)
def test_unsupported_runtime_value_is_refused(body, message):
    with pytest.raises(NbuildError, match=message):
        convert_with_ranges(make_model(body), max_extent=None)
