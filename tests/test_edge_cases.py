"""Values and shapes at the edges, where a fusion or a fast kernel could change the answer."""

import nbuild
import numpy as np
import onnx
import pytest
from support.batch import describe_mismatch
from support.model_cases import compute_expected_outputs, run_together, run_with_guard_pages
from support.small_models import (
    RuntimeInput,
    make_graph_case,
    make_node_case,
    random_floats,
    random_integers,
)

INF, NAN = np.inf, np.nan
EDGES = np.array(
    [NAN, INF, -INF, 0, -0.0, 1, -1, 3e38, -3e38, 90, -90, 1e-20, 0.5, 2.5, -1.5, 200], "f"
)
FINITE = EDGES[3:]
LOW, HIGH = np.iinfo(np.int64).min, np.iinfo(np.int64).max
IMAGE = {"x": random_floats(1, 8, 5, 6)}
FILTERS = {"w": random_floats(8, 8, 3, 3), "b": random_floats(8)}
PADS = "<pads = [1, 1, 1, 1]>"
QPARAMS = {"s": 0.05, "z": np.uint8(128)}
QIMAGE = {"q": random_integers(0, 256, 1, 8, 5, 6, dtype="u1")}
INT8_FILTERS = {"wq": np.full((8, 8, 3, 3), -128, "i1"), "ws": 2.0**-9, "wz": np.int8(0)}
CONV = f"c = Conv{PADS}(x, w, b) "
DQ_CONV = f"x = DequantizeLinear(q, s, z) w = DequantizeLinear(wq, ws, wz) c = Conv{PADS}(x, w)"


def draw_with(value, *shape):
    x = random_floats(*shape)
    x.flat[x.size // 2] = value
    return x


JOBS = [
    *(
        make_node_case(name, RuntimeInput(EDGES))
        for name in (
            "Relu",
            "Tanh",
            "Erf",
            "Exp",
            "Log",
            "Sqrt",
            "Abs",
            "Sign",
            "Round",
            "Floor",
            "Ceil",
            "Reciprocal",
            "LeakyRelu",
            "Elu",
            "IsNaN",
            "IsInf",
            "Atan",
            "Asinh",
            "Softplus",
            "Sigmoid",
        )
    ),
    *(
        make_node_case(name, RuntimeInput(FINITE), opset=20)
        for name in ("HardSwish", "Mish", "Gelu", "Softsign")
    ),
    *(
        make_node_case(name, RuntimeInput(EDGES), RuntimeInput(EDGES[:, None]))
        for name in ("Min", "Max", "Less", "Equal")
    ),
    *(
        make_node_case("Pow", RuntimeInput(EDGES), power)
        for power in (0.0, 1.0, 2.0, 3.0, -1.0, 2.5)
    ),
    make_node_case("Pow", RuntimeInput(FINITE), 0.5),
    make_node_case("Div", RuntimeInput(EDGES), 0.0),
    make_node_case("Mul", RuntimeInput(EDGES), 0.0),
    make_node_case("Clip", RuntimeInput(FINITE), 2.0, -1.0),
    make_node_case("Clip", RuntimeInput(EDGES), -1.0, 2.0),
    make_node_case("Where", RuntimeInput(EDGES > 0), 1.0, RuntimeInput(EDGES)),
    make_node_case("Cast", RuntimeInput(EDGES), to=onnx.TensorProto.FLOAT16),
    make_node_case("Cast", RuntimeInput(EDGES), to=onnx.TensorProto.BOOL),
    make_node_case("Cast", RuntimeInput([LOW, HIGH, 2**53 + 1, -257]), to=onnx.TensorProto.INT8),
    make_node_case("Add", RuntimeInput([1, -1]), [LOW, HIGH]),
    make_node_case("Max", RuntimeInput([1, -1]), LOW),
    make_node_case("Equal", RuntimeInput([2**53, 2**53 + 1]), 2**53 + 1),
    make_node_case("Div", RuntimeInput(np.int32([7, -7, 7, -7])), np.int32([2, 2, -2, -2])),
    make_node_case("Sub", RuntimeInput(random_integers(0, 256, 40, dtype="u1")), np.uint8(200)),
    make_node_case("Add", RuntimeInput(np.float64([1, 1e300])), np.float64(1e-12)),
    make_node_case("QuantizeLinear", RuntimeInput(EDGES[1:]), 0.5, np.int16(-7), opset=21),
    make_node_case("QuantizeLinear", RuntimeInput(EDGES[1:]), 1.0, np.int8(3)),
    make_node_case("DequantizeLinear", RuntimeInput(np.int32([2**31 - 1, -(2**31), 5])), 0.5),
    make_node_case(
        "Softmax", RuntimeInput([[0, -INF, 1, -INF, -INF], [-3e38] * 5, [1e30, 0, 0, 1e30, 0]])
    ),
    make_node_case("LogSoftmax", RuntimeInput([[0.0, -200, 1, -1e4, 3]])),
    make_node_case("ReduceLogSumExp", RuntimeInput([[1e3, 1e3, -1e3], [-1e3, -1e3, -1e3]]), [1]),
    make_node_case("ReduceMax", RuntimeInput(np.full((2, 9), -INF, "f")), [1]),
    make_node_case("ReduceMean", RuntimeInput(np.full((1, 300, 300), 0.1, "f"))),
    make_node_case(
        "MaxPool",
        RuntimeInput(np.full((1, 5, 4, 4), -3e38, "f")),
        kernel_shape=[3, 3],
        pads=[1] * 4,
    ),
    make_node_case(
        "MaxPool",
        RuntimeInput(random_integers(-128, -99, 1, 17, 4, 4, dtype="i1")),
        kernel_shape=[2, 2],
        pads=[1] * 4,
    ),
    make_node_case("ArgMax", RuntimeInput([[1.0, 3, 3, 2, 3], [0, 0, 0, 0, 0]]), axis=1),
    make_node_case("TopK", RuntimeInput([1.0, 3, 3, 2, 3, 1]), [4], outputs=2),
    make_node_case(
        "InstanceNormalization",
        RuntimeInput(random_floats(1, 5, 9, 7) + 300),
        random_floats(5),
        random_floats(5),
    ),
    make_node_case("LpNormalization", RuntimeInput(np.zeros((2, 5), "f"))),
    make_node_case(
        "Conv",
        RuntimeInput(random_floats(1, 3, 1, 1)),
        random_floats(4, 3, 5, 5),
        random_floats(4),
        pads=[4] * 4,
    ),
    make_node_case(
        "Conv",
        RuntimeInput(random_floats(1, 8, 3, 3)),
        random_floats(4, 8, 1, 1),
        random_floats(4),
        pads=[2] * 4,
    ),
    make_node_case(
        "Conv",
        RuntimeInput(random_floats(1, 8, 2, 2)),
        random_floats(8, 1, 3, 3),
        group=8,
        dilations=[6, 6],
        pads=[6] * 4,
    ),
    make_node_case("Conv", RuntimeInput(random_floats(0, 3, 4, 4)), random_floats(4, 3, 3, 3)),
    make_node_case("Conv", RuntimeInput(draw_with(NAN, 1, 3, 9, 9)), random_floats(4, 3, 3, 3)),
    make_node_case(
        "ConvTranspose",
        RuntimeInput(random_floats(1, 3, 2, 3)),
        random_floats(3, 2, 1, 1),
        random_floats(2),
        strides=[3, 2],
    ),
    make_node_case(
        "ConvTranspose",
        RuntimeInput(random_floats(1, 3, 4)),
        random_floats(3, 2, 4),
        auto_pad="SAME_LOWER",
        strides=[3],
    ),
    *(  # Their phases are convolutions that start inside the input.
        make_node_case(
            "ConvTranspose",
            RuntimeInput(random_floats(1, depth, 9, 12)),
            random_floats(depth, 16, *size) / 8,
            strides=strides,
            pads=pads,
        )
        for depth, size, strides, pads in (
            (3, (3, 3), [2, 3], [2, 1, 0, 1]),
            (16, (3, 3), [1, 1], [4, 3, 0, 5]),
            (2, (1, 9), [1, 1], [1, 10, 0, 0]),
        )
    ),
    make_node_case("MatMul", RuntimeInput(random_floats(3)), random_floats(3)),
    make_node_case("MatMul", RuntimeInput(random_floats(3, 0)), random_floats(0, 4)),
    make_node_case("MatMul", RuntimeInput(draw_with(INF, 5, 7)), np.abs(random_floats(7, 9))),
    make_node_case(
        "Gemm",
        RuntimeInput(random_floats(2, 3)),
        random_floats(3, 4),
        np.full(4, NAN, "f"),
        beta=0.0,
    ),
    make_node_case(
        "Gather", RuntimeInput(random_floats(3, 2)), RuntimeInput(np.zeros((0, 2), "i8"))
    ),
    make_node_case("Squeeze", RuntimeInput(random_floats(1, 3, 1))),
    make_node_case("Reshape", RuntimeInput(random_floats(2, 3, 4)), [0, -1]),
    make_node_case("Pad", RuntimeInput(random_floats(2, 3)), [1, 0, 0, 2], -INF),
    make_node_case(
        "Resize",
        RuntimeInput(random_floats(1, 2, 1, 3)),
        None,
        None,
        [1, 2, 4, 1],
        mode="linear",
        coordinate_transformation_mode="align_corners",
    ),
    make_graph_case(
        "batch norm of zero scale",
        CONV + "y = BatchNormalization(c, g, b, b, g)",
        IMAGE,
        g=np.float32([0, 1] * 4),
        **FILTERS,
    ),
    make_graph_case("infinite scale", CONV + "y = Mul(c, big)", IMAGE, big=INF, **FILTERS),
    make_graph_case(
        "scale after relu", CONV + "r = Relu(c) y = Mul(r, m)", IMAGE, m=-2.0, **FILTERS
    ),
    make_graph_case(
        "shift ahead of padding", f"a = Add(x, m) y = Conv{PADS}(a, w, b)", IMAGE, m=3.0, **FILTERS
    ),
    make_graph_case(
        "bias along the width",
        f"c = Conv{PADS}(x, w) y = Add(c, b)",
        {"x": random_floats(1, 8, 8, 8)},
        **FILTERS,
    ),
    make_graph_case(
        "add that broadcasts up",
        "c = MatMul(x, w) y = Add(c, b)",
        {"x": random_floats(1, 4)},
        w=random_floats(4, 1),
        b=random_floats(3, 1, 5),
    ),
    make_graph_case(
        "pad before an average",
        "p = Pad(x, n)y = AveragePool<kernel_shape = [3, 3], pads = [1, 0, 0, 1]>(p)",
        IMAGE,
        n=[0, 0, 1, 1, 0, 0, 1, 1],
    ),
    make_graph_case(
        "sum with its transpose",
        "r = Relu(x) t = Transpose(r) y = Add(r, t)",
        {"x": random_floats(9, 9)},
    ),
    make_graph_case(
        "round trip through half",
        "h = Cast<to = 10>(x) y = Cast<to = 1>(h)",
        {"x": random_floats(9)},
    ),
    make_graph_case(
        "round trip through int",
        "h = Cast<to = 6>(x) y = Cast<to = 1>(h)",
        {"x": random_floats(9) * 9},
    ),
    make_graph_case(
        "floor of a quotient",
        "q = Div(x, d) y = Floor(q)",
        {"x": np.arange(200, dtype="f")},
        d=49.0,
    ),
    make_graph_case(
        "mask of minus infinity",
        "m = Where(k, zero, low) a = Add(x, m) y = Softmax(a)",
        {"x": random_floats(3, 9), "k": random_floats(9) > -0.5},
        zero=0.0,
        low=-INF,
    ),
    make_graph_case(
        "largest int8 products",
        DQ_CONV + "y = Identity(c)",
        {"q": QIMAGE["q"] * 0},
        **QPARAMS,
        **INT8_FILTERS,
    ),
    make_graph_case(
        "relu on a grid",
        DQ_CONV + "r = Relu(c) y = QuantizeLinear(r, t, z)",
        QIMAGE,
        t=0.3731,
        **QPARAMS,
        **INT8_FILTERS,
    ),
    make_graph_case(
        "bias far above the products",
        DQ_CONV.replace("(x, w)", "(x, w, b)") + "y = QuantizeLinear(c, t, z)",
        QIMAGE,
        t=3.7313,
        **QPARAMS,
        **INT8_FILTERS,
        b=np.float32([-4e6, -3e6, -1, 0, 1, 3e6, 4e6, 2.5e6]) * np.float32(0.05 * 2**-9),
    ),
    make_graph_case(
        "requantization",
        "x = DequantizeLinear(q, s, z) y = QuantizeLinear(x, t, u)",
        QIMAGE,
        t=0.031,
        u=np.int8(-9),
        **QPARAMS,
    ),
    make_graph_case(
        "negative grid before a pool",
        "x = DequantizeLinear(q, s, z)y = MaxPool<kernel_shape = [2, 2]>(x)",
        QIMAGE,
        s=-0.5,
        z=np.uint8(3),
    ),
    make_graph_case(
        "branches with the same names",
        "y = If(c) <"
        "then_branch = t () => (a) <float[1] w = {5}> { a = Add(x, w) },"
        "else_branch = e () => (a) <float[1] w = {7}> { a = Mul(x, w) }>",
        {"x": random_floats(3), "c": False},
    ),
]


@pytest.fixture(scope="module", params=["aarch64", "rpi5"])
def results(request):
    return run_together(
        JOBS, lambda *job: run_with_guard_pages(*job, request.param, ("neon", "ref"))
    )


@pytest.mark.parametrize("index", range(len(JOBS)), ids=[job.name for job in JOBS])
def test_edge_case_matches_onnx_runtime(results, index):
    job, actual = JOBS[index], results[index]
    assert not isinstance(actual, Exception), actual
    for x, expected in zip(actual, compute_expected_outputs(job.model, job.feed), strict=True):
        assert not describe_mismatch(
            x, expected, 2e-4 if expected.dtype.kind == "f" else 0, each=True
        )


def test_unusual_inputs_and_outputs():
    feed = {
        "x": random_floats(2),
        "unread": random_floats(3),
        "flag": True,
        "none": random_floats(0, 2),
    }
    body = "y = Relu(x) copy = Identity(y) flipped = Not(flag)"
    job = make_graph_case("", body, feed, "y, copy, x, y, w, flipped, none", w=[1.5])
    actual = nbuild.build(job.model).run(job.feed)
    y = np.maximum(feed["x"], 0)
    expected = {
        "y": y,
        "copy": y,
        "x": feed["x"],
        "w": [1.5],
        "flipped": False,
        "none": feed["none"],
    }
    assert {k: x.tolist() for k, x in actual.items()} == {
        k: np.array(x).tolist() for k, x in expected.items()
    }


def test_model_without_inputs():
    assert nbuild.build(make_graph_case("", "y = Neg(w)", {}, w=[2]).model).run({})[
        "y"
    ].tolist() == [-2]
