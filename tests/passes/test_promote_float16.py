import numpy as np
from nbuild import passes
from nbuild.backends.base import Settings
from nbuild.frontend.onnx.importer import convert_model
from nbuild.target import load_target
from support.interpreter import interpret
from support.small_models import make_graph_case

# 2049 is no float16, so each compute_output says whether the sum was rounded on its way.
FEED = {"x": np.array([[2048, 1]], np.float16), "z": np.array([[2048]], np.float16)}


def compute_output(body):
    job = make_graph_case("", body, FEED, "y")
    graph = passes.optimize(convert_model(job.model), Settings(load_target("rpi5")))
    return np.asarray(interpret(graph, job.feed)[0]).item()


def test_intermediate_result_stays_in_float32():
    assert compute_output("s = ReduceSum(x) p = MatMul(s, z) q = Div(p, z) y = Sub(q, z)") == 1


def test_explicit_cast_still_rounds():
    body = "w = Cast<to=1>(x) s = ReduceSum(w) h = Cast<to=10>(s) y = Sub(h, z)"
    assert compute_output(body) == 0
