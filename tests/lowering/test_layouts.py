import pytest
from nbuild.frontend.onnx.importer import convert_model
from support.harness import lower_graph
from support.model_cases import run_together, run_with_guard_pages
from support.small_models import assert_matches_onnx_runtime, make_graph_case, random_floats

# A name, the nodes, the outputs, and how many copies must run.
CASES = [
    ("an output", "y = MatMul(x, x)", "y", 0),
    ("a transposed output", "p = MatMul(x, x) y = Transpose(p)", "y", 0),
    ("parts", "p = MatMul(x, x) q = MatMul(x, x) y = Concat<axis = 1>(p, q)", "y", 0),
    ("a part twice", "p = MatMul(x, x) y = Concat<axis = 0>(p, p)", "y", 1),
    ("an input", "y = Identity(x)", "y", 1),
    ("an output twice", "y = MatMul(x, x) z = Identity(y)", "y, z", 1),
    ("half of a result", "p = MatMul(x, x) y, z = Split<num_outputs = 2>(p)", "y", 1),
    ("columns, once", "t = Transpose(x) p = MatMul(x, t) y = MatMul(p, t)", "y", 1),
    ("a table", "p = MatMul(x, x) y = ScatterElements(p, at, row)", "y", 0),
    ("a table in use", "p = MatMul(x, x) s = ScatterElements(p, at, row) y = MatMul(s, p)", "y", 1),
]
JOBS = [
    make_graph_case(
        name,
        body,
        {"x": random_floats(6, 6)},
        outputs,
        at=[[1, 0, 5, 2, 2, 3]],
        row=random_floats(1, 6),
    )
    for name, body, outputs, _ in CASES
]


@pytest.fixture(scope="module")
def results():
    return run_together(
        JOBS, lambda *model: run_with_guard_pages(*model, "aarch64", ["neon", "ref"])
    )


@pytest.mark.parametrize("index", range(len(CASES)), ids=[case[0] for case in CASES])
def test_redundant_copies_are_elided(results, index):
    job = JOBS[index]
    assert_matches_onnx_runtime(job, results[index])
    (plan,) = lower_graph(convert_model(job.model), "aarch64", ["neon", "ref"]).plans
    assert [each.kind for each in plan.decisions].count("map") == CASES[index][-1]
