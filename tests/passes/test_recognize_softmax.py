import pytest
from nbuild import passes
from nbuild.backends.base import Settings
from nbuild.frontend.onnx.importer import convert_model
from nbuild.target import load_target
from support.interpreter import interpret
from support.small_models import assert_matches_onnx_runtime, make_graph_case, random_floats

START = "top = ReduceMax(x, a) d = Sub(x, top) e = Exp(d) "


@pytest.mark.parametrize(
    ("rest", "is_softmax"),
    [
        ("total = ReduceSum(e, a) y = Div(e, total)", True),
        ("total = ReduceSum(e, a) log = Log(total) y = Sub(d, log)", True),
        ("total = ReduceSum(e, b) y = Div(e, total)", False),
        ("total = ReduceSum(e, a) raw = Exp(x) y = Div(raw, total)", False),
        ("total = ReduceSum(e, a) log = Log(total) y = Sub(x, log)", False),
    ],
)
def test_only_the_exact_pattern_becomes_one_operation(rest, is_softmax):
    job = make_graph_case("", START + rest, {"x": random_floats(2, 4, 4)}, a=[1], b=[2])
    graph = passes.optimize(convert_model(job.model), Settings(load_target("aarch64")))
    assert ([op.kind for op in graph.ops] == ["softmax"]) == is_softmax
    assert_matches_onnx_runtime(job, interpret(graph, job.feed))
