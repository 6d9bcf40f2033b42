"""Results that do not depend on the order of summation stay exact through every rewrite."""

from functools import partial

import numpy as np
import pytest
from nbuild.frontend.onnx.importer import convert_model
from nbuild.lowering.program import JumpStep, RunStep
from support import harness
from support.batch import describe_mismatch
from support.model_cases import compute_expected_outputs, run_together, run_with_guard_pages
from support.small_models import (
    RuntimeInput,
    make_graph_case,
    make_node_case,
    random_floats,
    random_integers,
)

PADS = "<pads = [1, 1, 1, 1]>"
MAGIC = 1.5 * 2**23
ENGINES = {
    "neon": partial(run_with_guard_pages, target="rpi5", backends=("neon", "ref")),
    "ref": partial(run_with_guard_pages, target="host", backends=("ref",)),
    "opencl": partial(run_with_guard_pages, target="host", backends=("opencl", "ref")),
}


def make_ones(*shape):
    return np.ones(shape, np.float32)


def make_learned(output_count, input_count, size=3):
    return random_floats(output_count, input_count, size, size) / np.float32(
        size * input_count**0.5
    )


def make_half_zero(*shape):
    return random_floats(*shape) * (np.arange(shape[-1]) >= shape[-1] // 2)


MASK = {"x": np.pad(make_ones(1, 1, 12, 12), [(0, 0), (0, 0), (2, 2), (2, 2)])}
COUNTER = {"x": np.arange(17e6, 17e6 + 128, 2, dtype=np.float32).reshape(1, 1, -1)}
FLAT = {"x": np.float32([[1], [3], [255], [1013]]).repeat(110, 1)}
BOX = {"w": make_ones(1, 1, 5, 5), "n": 25.0, "one": 1.0}
HALF_ZERO = {"x": make_half_zero(1, 16, 24, 24).astype(np.float32)}

EXACT_JOBS = [
    make_graph_case("box mean", "c = Conv(x, w) y = Div(c, n)", MASK, **BOX),
    make_graph_case("erosion", "c = Conv(x, w) d = Div(c, n) y = Equal(d, one)", MASK, **BOX),
    make_graph_case(
        "root of a deficit", "c = Conv(x, w) d = Div(c, n) s = Sub(one, d) y = Sqrt(s)", MASK, **BOX
    ),
    make_graph_case(
        "blur to bytes",
        "m = Mul(x, k) c = Conv(m, w) d = Div(c, n) y = Cast<to = 2>(d)",
        MASK,
        k=255.0,
        **BOX,
    ),
    make_graph_case(
        "scale before a box", "m = Mul(x, k) y = Conv(m, w)", {"x": MASK["x"] * 49}, k=1 / 49, **BOX
    ),
    make_graph_case(
        "scaled difference", "c = Conv(x, w) y = Mul(c, k)", COUNTER, w=[[[-1.0, 1]]], k=0.1
    ),
    make_graph_case("biased difference", "y = Conv(x, w, b)", COUNTER, w=[[[-1.0, 1]]], b=[0.1]),
    make_graph_case("average pool", "y = AveragePool<kernel_shape = [11, 11]>(x)", MASK),
    make_graph_case(
        "padded average pool",
        "y = AveragePool<kernel_shape = [7, 7], pads = [3, 3, 3, 3]>(x)",
        {"x": make_ones(1, 4, 9, 9) * 255},
    ),
    make_graph_case("centered flat signal", "m = ReduceMean(x, a) y = Sub(x, m)", FLAT, a=[1]),
    make_graph_case("quotient", "y = Div(x, n)", {"x": np.arange(0, 2000, 25, dtype="f")}, n=25.0),
    make_graph_case(
        "standardized square wave",
        "q = Mul(x, x) m = ReduceMean(q, a) v = Add(m, zero) r = Sqrt(v) y = Div(x, r)",
        {"x": np.arange(1, 65, dtype="f")[:, None] * np.float32([1, -1] * 8)},
        a=[1],
        zero=0.0,
    ),
    make_graph_case(
        "floor of a power",
        "p = Pow(x, e) y = Floor(p)",
        {"x": np.arange(1, 65, dtype="f") ** 2},
        e=1.5,
    ),
    make_graph_case("uniform softmax", "y = Softmax(x)", {"x": make_ones(5, 7)}),
    make_graph_case("saturated softmax", "y = Softmax(x)", {"x": np.eye(9, dtype="f") * 1000}),
    make_graph_case(
        "saturated sigmoid",
        "s = Sigmoid(x) t = Add(s, s) y = Floor(t)",
        {"x": [0.0, 50, 1000, -1000]},
    ),
    make_graph_case("saturated tanh", "y = Tanh(x)", {"x": [0.0, 50, 1000, -50]}),
    make_graph_case(
        "integer filter bank",
        f"y = Conv{PADS}(x, w)",
        {"x": random_integers(0, 256, 1, 16, 24, 24, dtype="f")},
        w=random_integers(-2, 3, 16, 16, 3, 3, dtype="f"),
    ),
    make_graph_case(
        "magic rounding",
        "c = Conv(x, w) a = Add(c, k) y = Sub(a, k)",
        {"x": random_floats(1, 8, 3, 3) * 3},
        w=random_floats(8, 8, 1, 1),
        k=MAGIC,
    ),
    make_graph_case(
        "magic bias",
        "c = Conv(x, w, b) y = Sub(c, k)",
        {"x": random_floats(1, 8, 3, 3) * 3},
        w=random_floats(8, 8, 1, 1),
        b=make_ones(8) * MAGIC,
        k=MAGIC,
    ),
    make_graph_case(
        "zero quotient into a learned layer",
        "q = Div(x, n) d = Sub(q, one) m = MatMul(d, w) y = Sign(m)",
        {"x": make_ones(4, 8) * 41},
        n=41.0,
        one=1.0,
        w=random_floats(8, 8),
    ),
    make_graph_case(
        "selector among learned filters",
        "m = MatMul(x, w) q = Div(m, n) y = Floor(q)",
        {"x": np.arange(128, dtype="f").reshape(16, 8) * 41},
        n=41.0,
        w=np.hstack([np.eye(8, dtype="f"), random_floats(8, 8)]),
    ),
    make_graph_case(
        "zeros through learned layers",
        f"c = Conv{PADS}(x, w) r = Relu(c) d = Conv{PADS}(r, w) y = Equal(d, zero)",
        HALF_ZERO,
        w=make_learned(16, 16),
        zero=0.0,
    ),
]
TINY = np.float32([1e-25] * 4 + [1] * 4)
CLOSE_JOBS = [
    make_graph_case(
        "local energy",
        f"s = Mul(x, x) c = Conv{PADS}(s, w) y = Sqrt(c)",
        HALF_ZERO,
        w=np.abs(make_learned(16, 16)),
    ),
    make_graph_case(
        "tiny weights, huge inputs",
        "h = Gemm(x, w, b) r = Relu(h) y = Gemm(r, v, c)",
        {"x": [[2.5e25, 1.9e25, 0, 0]]},
        w=np.abs(random_floats(4, 8)) * TINY * (TINY[2:6, None] == TINY),
        b=random_floats(8),
        v=random_floats(8, 2),
        c=random_floats(2),
    ),
    make_graph_case(
        "shift that cancels",
        "m = Mul(x, s) d = Add(m, t) y = MatMul(d, w)",
        {"x": random_floats(4, 8) / 100 + 1000},
        s=2.0**-10,
        t=-1000 / 1024,
        w=random_floats(8, 8) * 1e5,
    ),
    make_graph_case(
        "subnormal weights",
        "y = MatMul(x, w)",
        {"x": make_ones(2, 8) * 1e38},
        w=random_floats(8, 4) * np.float32(1e-39),
    ),
]

TERM_COUNT = 2**19
TENTHS = np.full(TERM_COUNT, 0.1, np.float32)
LONG_SUMS = [
    make_node_case("MatMul", RuntimeInput(make_ones(1, TERM_COUNT)), TENTHS[:, None].repeat(2, 1)),
    make_node_case("MatMul", RuntimeInput(make_ones(2, TERM_COUNT)), RuntimeInput(TENTHS[:, None])),
    make_node_case(
        "Conv", RuntimeInput(make_ones(1, TERM_COUNT // 64, 8, 8)), TENTHS.reshape(1, -1, 8, 8)
    ),
    make_node_case("Conv", RuntimeInput(make_ones(1, 1, TERM_COUNT)), TENTHS.reshape(1, 1, -1)),
    make_node_case(
        "AveragePool", RuntimeInput(TENTHS.reshape(1, 1, -1)), kernel_shape=[TERM_COUNT - 1]
    ),
    make_node_case("ReduceSum", RuntimeInput(TENTHS)),
    make_node_case("ReduceSum", RuntimeInput(TENTHS[:, None].repeat(4, 1)), [0]),
    make_node_case("ReduceSum", TENTHS[:, None].repeat(4, 1), [0]),
    make_node_case("CumSum", RuntimeInput(TENTHS), 0),
]


@pytest.mark.parametrize("engine", ENGINES)
def test_exact_results_are_unchanged(engine):
    jobs, faults = EXACT_JOBS + CLOSE_JOBS, []
    for job, outputs in zip(jobs, run_together(jobs, ENGINES[engine]), strict=True):
        assert not isinstance(outputs, Exception), f"{job.name}: {outputs}"
        (expected,) = compute_expected_outputs(job.model, job.feed)
        tolerance = 2e-5 if any(job is each for each in CLOSE_JOBS) else 0
        if fault := describe_mismatch(outputs[0], expected, tolerance):
            faults.append(f"{job.name}: {fault}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("engine", ENGINES)
def test_long_sums_keep_their_precision(engine):
    for job, outputs in zip(LONG_SUMS, run_together(LONG_SUMS, ENGINES[engine]), strict=True):
        expected = 0.1 if job.name == "AveragePool" else 0.1 * TERM_COUNT
        np.testing.assert_allclose(outputs[0].flat[-1], expected, rtol=3e-5, err_msg=job.name)


def lower_network(tail, head="i = Identity(x)", dtype=np.float32, **constants):
    """Two learned 3x3 layers between `head` and `tail`."""
    body = f"{head} a = Conv{PADS}(i, w, b) r = Relu(a) c = Conv{PADS}(r, v, b) {tail}"
    weights = {"w": make_learned(16, 16), "v": make_learned(16, 16), "b": random_floats(16)}
    job = make_graph_case(
        "", body, {"x": random_floats(1, 16, 24, 24).astype(dtype)}, **weights, **constants
    )
    return job, harness.lower_graph(convert_model(job.model), "rpi5", ["neon"])


def count_winograd_layers(program):
    stages = (step.stage for step in program.plans[0].steps if isinstance(step, RunStep))
    return sum(stage.code.name.count("winograd_input") for stage in stages)


@pytest.mark.parametrize(
    ("tail", "layer_count", "is_guarded"),
    [
        ("g = GlobalAveragePool(c) y = Conv(g, classifier)", 2, False),
        ("m = Mul(c, x) g = GlobalAveragePool(m) y = Conv(g, classifier)", 2, True),
        ("y = GlobalAveragePool(c)", 2, True),
        ("p = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(c) y = Equal(c, p)", 0, False),
        ("y = Identity(c)", 2, True),
        ("y = LeakyRelu(c)", 2, True),
        ("y = Softsign(c)", 2, True),
        ("s = Sigmoid(c) y = GlobalAveragePool(s)", 2, True),
        ("y = Floor(c)", 1, True),
        ("y = Sqrt(c)", 1, True),
    ],
)
def test_learned_layers_keep_winograd(tail, layer_count, is_guarded):
    _, program = lower_network(tail, classifier=make_learned(10, 16, 1))
    assert count_winograd_layers(program) == layer_count
    assert any(isinstance(step, JumpStep) for step in program.plans[0].steps) == is_guarded


def test_outlier_that_cannot_be_checked_first_disables_winograd():
    _, program = lower_network(f"l = Log(c) y = Conv{PADS}(l, v, b)")
    assert count_winograd_layers(program) == 1


@pytest.mark.parametrize(
    "head",
    [
        "m = Abs(x) i = Log(m)",
        "m = Abs(x) s = Add(m, tiny) q = Div(tenth, s) i = Identity(q)",
        "e = Equal(x, zero) m = Cast<to = 1>(e) p = Mul(m, huge) i = Add(x, p)",
        "e = Equal(x, zero) i = Where(e, huge, x)",
    ],
)
def test_computed_outlier_stays_inside_its_receptive_field(head, tmp_path):
    constants = {"tiny": 1e-12, "tenth": 0.1, "zero": 0.0, "huge": -1e9}
    job, program = lower_network("y = Identity(c)", head, **constants)
    assert count_winograd_layers(program) == 2
    job.feed["x"] = np.abs(job.feed["x"]) + 1
    assert_outlier_is_contained(job, harness.Library(program, tmp_path), 0)


def test_guard_follows_a_source_that_precedes_most_of_the_work(tmp_path):
    head = f"f = Conv{PADS}(x, first) g = Mul(f, tiny) s = Add(g, x) e = Exp(s) i = Mul(e, tenth)"
    constants = {"first": make_learned(16, 16), "tiny": 1e-6, "tenth": 0.1}
    job, program = lower_network("y = Identity(c)", head, **constants)
    assert count_winograd_layers(program) == 2
    assert_outlier_is_contained(job, harness.Library(program, tmp_path), 30)


def test_repeated_mask_is_no_source_of_outliers():
    tail = f"""p = Greater(x, zero) m = Cast<to = 1>(p) d = Mul(c, m) e = Mul(d, m) f = Mul(e, m)
        g = Conv{PADS}(f, v, b) y = Mul(g, m)"""
    assert count_winograd_layers(lower_network(tail, zero=0.0)[1]) == 3


def assert_outlier_is_contained(job, library, value):
    is_clean = np.ones((24, 24), bool)
    is_clean[7:12, 8:13] = False
    job.feed["x"][0, 3, 9, 10] = value
    (expected,) = compute_expected_outputs(job.model, job.feed)
    actual = library.run(job.feed)["y"]
    np.testing.assert_allclose(actual[..., is_clean], expected[..., is_clean], atol=2e-4)


@pytest.mark.parametrize(
    ("dtype", "outliers"),
    [(np.float32, (0, 500, -9999, 1e20, np.inf, np.nan)), (np.int16, (0, -32768))],
)
def test_outlier_stays_inside_its_receptive_field(dtype, outliers, tmp_path):
    job, program = lower_network("y = Identity(c)", "i = Cast<to = 1>(x)", dtype)
    library = harness.Library(program, tmp_path)
    for outlier in outliers:
        assert_outlier_is_contained(job, library, outlier)
