"""If, Loop and Scan: their results, and which of them remain as control flow in the IR."""

import pytest
from nbuild import NbuildError
from nbuild.frontend.onnx.importer import convert_model
from support.model_cases import run_together
from support.small_models import (
    RuntimeInput,
    assert_matches_onnx_runtime,
    make_graph_case,
    make_node_case,
    random_floats,
)

FEED = {"x": random_floats(5, 3)}
CONSTANTS = {"zero": 0, "one": 1, "four": 4, "max_int": 2**63 - 1, "true": True, "half": 0.5}


def make_job(name, body, feed=FEED, outputs="y", **options):
    return make_graph_case(name, body, feed, outputs, **CONSTANTS, **options)


def format_branches(then_body, else_body):
    then_branch, else_branch = f"t () => (a) {{ {then_body} }}", f"e () => (b) {{ {else_body} }}"
    return f"<then_branch = {then_branch}, else_branch = {else_branch}>"


def format_body(carried, outputs, body):
    return f"<body = b (int64 i, bool cond, {carried}) => ({outputs}) {{ {body} }}>"


# Each job, with the control-flow operations expected in its IR.
CASES = [
    (
        make_job(
            "constant condition",
            "n = Size(x) c = Greater(n, one) y = If(c)"
            + format_branches("a = Relu(x)", "b = Concat<axis = 0>(x, x)"),
        ),
        [],
    ),
    *(
        (
            make_job(
                "run-time condition",
                "y = If(c)" + format_branches("a = Relu(x)", "b = Identity(x)"),
                FEED | {"c": [value]},
            ),
            ["if"],
        )
        for value in (True, False)
    ),
    (
        make_job(
            "counted loop",
            "last, y = Loop(four, true, half)"
            + format_body(
                "float s",
                "cond, t, row",
                "v = Gather(x, i) row = Mul(v, s) t = ReduceSum<keepdims = 0>(row)",
            ),
            outputs="last, y",
        ),
        ["loop"],
    ),
    (
        make_job(
            "while loop",
            "y = Loop(max_int, true, x)"
            + format_body(
                "float[5, 3] v",
                "next_cond, w",
                "w = Mul(v, half) top = ReduceMax<keepdims = 0>(w) next_cond = Greater(top, tiny)",
            ),
            tiny=0.01,
        ),
        ["loop"],
    ),
    (
        make_job(
            "TensorFlow counter",
            "k, stop, y = Loop(max_int, true, zero, four)"
            + format_body(
                "int64 j, int64 n",
                "next_cond, next, same, row",
                "next = Add(j, one) same = Identity(n) "
                "next_cond = Less(next, same) row = Gather(x, j)",
            ),
            outputs="k, y",
        ),
        ["loop"],
    ),
    (
        make_job(
            "branch in a loop",
            'y = Loop(n, "", x)'
            + format_body(
                "float[5, 3] v",
                "cond, w",
                "c = Equal(i, one) w = If(c)" + format_branches("a = Neg(v)", "b = Add(v, x)"),
            ),
            FEED | {"n": 3},
        ),
        ["loop", "if"],
    ),
    (
        make_job(
            "zero iterations",
            "y = Loop(n, true, x)" + format_body("float[5, 3] v", "cond, w", "w = Neg(v)"),
            FEED | {"n": 0},
        ),
        ["loop"],
    ),
    (
        make_job(
            "growing tensor",
            "y = Loop(four, true, x)"
            + format_body("float[N, 3] v", "cond, w", "w = Concat<axis = 0>(v, x)"),
        ),
        [],
    ),
    (
        make_job(
            "growing sequence",
            "e = SequenceEmpty() s = Loop(four, true, e)"
            + format_body(
                "seq(float[3]) v", "cond, w", "row = Gather(x, i) w = SequenceInsert(v, row)"
            )
            + "y = ConcatFromSequence<axis = 0>(s)",
        ),
        [],
    ),
    (
        make_job(
            "loop that computes a shape",
            "s = Loop(four, true, start)"
            + format_body("int64[1] v", "cond, w", "w = Add(v, one)")
            + "y = Expand(x, s)",
            {"x": random_floats(1)},
            start=[1],
        ),
        [],
    ),
    (
        make_job(
            "opset 8 scan",
            'last, y = Scan("", s, x) <num_scan_inputs = 1, directions = [1],'
            "body = b (float[3] u, float[3] v) => (w, r) { w = Add(u, v) r = Neg(w) }>",
            {"s": random_floats(2, 3), "x": random_floats(2, 4, 3)},
            "last, y",
            opset=8,
        ),
        ["loop", "loop"],
    ),
]


@pytest.fixture(scope="module")
def results():
    return run_together([job for job, _ in CASES])


def list_control_flow(model, **options):
    kinds = (op.kind for op in convert_model(model, **options).walk_ops())
    return [kind for kind in kinds if kind in ("if", "loop")]


@pytest.mark.parametrize("index", range(len(CASES)), ids=[job.name for job, _ in CASES])
def test_result_matches_reference(results, index):
    job, expected_ops = CASES[index]
    assert_matches_onnx_runtime(job, results[index])
    assert list_control_flow(job.model) == expected_ops


def test_branches_with_different_ranks_require_constant_condition():
    body = "c = Equal(rate, four) y = If(c)" + format_branches("a = Relu(x)", "b = Size(x)")
    model = make_job("", body, FEED | {"rate": 4}).model
    with pytest.raises(NbuildError, match="Fix 'rate' with --const"):
        convert_model(model)
    assert convert_model(model, constants={"rate": 5}).outputs[0].shape == ()


def test_constant_loop_that_slices_by_its_counter_has_static_shapes():
    body = "v, y = Loop(four, true, x)" + format_body(
        "float[5, 3] u",
        "cond, w, r",
        "a = Unsqueeze(i, axes) b = Add(a, one) r = Slice(x, a, b) w = Add(u, r)",
    )
    graph = convert_model(make_job("", body, axes=[0]).model)
    assert graph.outputs[0].shape == (4, 1, 3) and not graph.find_defined_symbols()


@pytest.mark.parametrize(("operator", "gate_count"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layer_is_not_unrolled(operator, gate_count):
    def list_op_kinds(step_count):
        weights = random_floats(1, gate_count * 4, 3), random_floats(1, gate_count * 4, 4)
        model = make_node_case(
            operator, RuntimeInput(random_floats(step_count, 1, 3)), *weights, hidden_size=4
        ).model
        return [op.kind for op in convert_model(model).walk_ops()]

    assert list_op_kinds(2) == list_op_kinds(500)
    assert "loop" in list_op_kinds(2)
    assert "loop" not in list_op_kinds(1)
