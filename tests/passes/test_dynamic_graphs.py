"""A dynamic graph gets the rewrites of the static one, and keeps its results."""

from copy import deepcopy

import numpy as np
import pytest
from nbuild import passes
from nbuild.analysis.outliers import find_outlier_sources
from nbuild.analysis.shape_derived import ShapeDerivedTensors
from nbuild.backends.base import Settings
from nbuild.frontend.onnx.importer import convert_model
from nbuild.ir import ops
from nbuild.ir.dims import get_bounds
from nbuild.ir.dtypes import F16, I32
from nbuild.ir.graph import GraphRewriter
from nbuild.passes.preprocessing import insert_pixel_conversion
from nbuild.target import load_target
from support.case_series import convert_series, make_series
from support.interpreter import ShapeError, interpret
from support.small_models import (
    assert_matches_onnx_runtime,
    random_floats,
    random_integers,
    seed_generator,
)

seed_generator(32)
SETTINGS = Settings(load_target("rpi5"))
SIZES = [(12, 10), (2, 2), (6, 4)]
CONSTANTS = {
    "w": random_floats(8, 8, 3, 3) / 8,
    "v": random_floats(8, 8, 1, 1) / 3,
    "space": [2, 3],
    "twice": [1.0, 1, 2, 2],
    "scale": 0.05,
    "zero_point": np.int8(3),
    "epsilon": 0.1,
}
CONV = "Conv<pads = [1, 1, 1, 1]>"


def make_fake_quantization(source, result):
    return (
        f"{result}_q = QuantizeLinear({source}, scale, zero_point) "
        f"{result} = DequantizeLinear({result}_q, scale, zero_point) "
    )


MODELS = {
    "norm": """m = ReduceMean(x, space) d = Sub(x, m) q = Mul(d, d) s = ReduceMean(q, space)
        e = Add(s, epsilon) r = Sqrt(e) y = Div(d, r)""",
    "softmax": """m = ReduceMax(x, space) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, space)
        y = Div(e, s)""",
    "squeeze and excitation": f"""a = {CONV}(x, w) b = Div(a, scale) m = GlobalAveragePool(b)
        c = Conv(m, v) g = Sigmoid(c) d = Mul(b, g) y = {CONV}(d, w)""",
    "padded average": f"""a = {CONV}(x, w)
        p = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a) y = {CONV}(p, w)""",
    "two inputs": f"""a = {CONV}(x, w) b = Conv(z, v) c = Relu(b) d = Add(c, a)
        y = Concat<axis = 1>(d, z)""",
    "skip connection": f"""a = {CONV}(x, w) b = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(a, w)
        c = Resize(b, "", twice) d = Conv(c, v) y = Add(d, a)""",
    "quantized mean": make_fake_quantization("x", "a") + "y = GlobalAveragePool(a)",
    "quantized maximum": make_fake_quantization("x", "a") + "y = MaxPool<kernel_shape = [2, 2]>(a)",
    "quantized product": make_fake_quantization("x", "a")
    + "t = Transpose<perm = [0, 1, 3, 2]>(a) y = MatMul(a, t)",
}


def make_image_series(body, sizes=SIZES):
    feeds = [{name: random_floats(1, 8, *size) for name in "xz"} for size in sizes]
    return make_series("", body, feeds, **CONSTANTS)


def import_series(series):
    return convert_series(deepcopy(series[0].model), [case.feed for case in series])


def describe_data_ops(graph):
    """What the backends see of each operation that a static graph would not fold."""
    derived, sources = ShapeDerivedTensors(GraphRewriter(graph)), find_outlier_sources(graph.ops)
    return [
        (
            op.kind,
            op.fast_math & ~ops.FastMath.APPROXIMATE,
            op.inputs[0].dtype,
            op in sources,
        )
        for op in graph.ops
        if not isinstance(op, ops.RuntimeOp) and op.output not in derived
    ]


@pytest.mark.parametrize("name", MODELS)
def test_dynamic_graph_is_rewritten_like_the_static_one(name):
    series = make_image_series(MODELS[name])
    graph = passes.optimize(import_series(series), SETTINGS)
    static = passes.optimize(convert_model(series[0].model), SETTINGS)
    assert describe_data_ops(graph) == describe_data_ops(static)
    assert len(find_outlier_sources(graph.ops)) == len(find_outlier_sources(static.ops))
    for case in series:
        assert_matches_onnx_runtime(case, interpret(graph, case.feed))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_quantized_convolution_with_run_time_pads_stays_integer(dtype):
    body = (
        make_fake_quantization("x", "a")
        + 'f = DequantizeLinear(w, scale) y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(a, f)'
    )
    feeds = [{"x": random_floats(1, 8, *size)} for size in ((5, 4), (4, 7), (1, 1))]
    weights = random_integers(-127, 128, 8, 8, 3, 3, dtype=np.int8)
    series = make_series("", body, feeds, w=weights, scale=0.05, zero_point=dtype(100))
    graph = passes.optimize(import_series(series), SETTINGS)
    assert [op.accumulator for op in graph.ops if op.kind == "conv"] == [I32]
    for case in series:
        assert_matches_onnx_runtime(case, interpret(graph, case.feed))


def test_pixel_conversion_of_a_dynamic_image_stays_channels_last():
    feeds = [{"x": random_floats(1, 3, *size)} for size in SIZES]
    series = make_series("", f"y = {CONV}(x, w)", feeds, w=random_floats(8, 3, 3, 3))
    scale, bias = np.float32([0.01, 0.02, 0.03]), np.float32([-1, -2, -3])
    graph = insert_pixel_conversion(
        import_series(series), "x", (0, 2, 3, 1), True, (scale, bias), None
    )
    graph = passes.optimize(graph, SETTINGS)
    assert all(op.inputs[0].is_dense for op in graph.ops if op.kind in ("map", "conv"))
    for case, size in zip(series, SIZES, strict=True):
        pixels = random_integers(0, 256, 1, *size, 3, dtype=np.uint8)
        case.feed["x"] = np.moveaxis(pixels[..., ::-1] * scale + bias, -1, 1)
        assert_matches_onnx_runtime(case, interpret(graph, {"x": pixels}))


def test_mean_by_another_extent_is_no_norm():
    body = """q = Mul(x, x) t = ReduceSum(q, space) n = Shape<start = 3>(x) f = Cast<to = 1>(n)
        s = Div(t, f) e = Add(s, epsilon) r = Sqrt(e) y = Div(x, r)"""
    series = make_image_series(body)
    graph = passes.optimize(import_series(series), SETTINGS)
    assert_matches_onnx_runtime(series[0], interpret(graph, series[0].feed))


@pytest.mark.parametrize(
    ("name", "feed", "message"),
    [
        ("two inputs", {"x": (1, 8, 6, 4), "z": (1, 8, 5, 4)}, "extents 5 and 6"),
        ("skip connection", dict.fromkeys("xz", (1, 8, 5, 4)), "extents 6 and 5"),
    ],
)
def test_unified_extents_are_still_checked(name, feed, message):
    imported = import_series(make_image_series(MODELS[name]))
    graph = passes.optimize(imported, SETTINGS)
    assert graph.inputs == imported.inputs
    assert all(len(set(op.extents)) == 2 for op in graph.ops if isinstance(op, ops.AssertExtents))
    assert [*map(get_bounds, graph.outputs[0].shape)] == [
        *map(get_bounds, imported.outputs[0].shape)
    ]
    with pytest.raises(ShapeError, match=message):
        interpret(graph, {key: random_floats(*shape) for key, shape in feed.items()})


def test_extent_of_the_data_is_unified_after_its_definition():
    body = """p = Greater(x, epsilon) i = NonZero(p) f = Cast<to = 1>(i) a = Neg(f) b = Exp(z)
        y = Concat<axis = 0>(a, b)"""
    feeds = [
        {"x": np.float32(x), "z": random_floats(1, n)} for x, n in (([1, 0, 1], 2), ([0, 1], 1))
    ]
    series = make_series("", body, feeds, epsilon=0.1)
    graph = passes.optimize(import_series(series), SETTINGS)
    for case in series:
        assert_matches_onnx_runtime(case, interpret(graph, case.feed))
    with pytest.raises(ShapeError, match="extents 2 and 1"):
        interpret(graph, {**feeds[0], "z": feeds[1]["z"]})


def test_table_of_positions_stays_in_float32():
    """The samples, whose ranges decide on fp16, may be far shorter than the upper bound."""
    body = """s = Shape<end = 1>(x) n = Squeeze(s) i = Range(first, n, step) f = Cast<to = 1>(i)
        p = Unsqueeze(f, last) angles = MatMul(p, frequencies) r = Sin(angles) a = Mul(x, r)
        y = MatMul(a, w)"""
    feeds = [{"x": random_floats(length, 8)} for length in (3, 5000)]
    parameters = {"frequencies": np.abs(random_floats(1, 8)), "w": random_floats(8, 8)}
    series = make_series("", body, feeds, first=0, step=1, last=[1], **parameters)
    ranges = dict.fromkeys(["x", "f", "p", "angles", "r", "a", "y"], 3.0)
    graph = passes.optimize(import_series(series), Settings(SETTINGS.target, 1, "fp16", ranges))
    assert [op.inputs[0].dtype == F16 for op in graph.ops if op.kind == "conv"] == [False, True]
    assert_matches_onnx_runtime(series[1], interpret(graph, series[1].feed), tolerance=3e-3)
