"""Each size limit is enforced before allocation, and build work is linear in the graph size."""

import sys
import tracemalloc

import onnx
import pytest
from nbuild import NbuildError
from nbuild.frontend.base import import_model
from nbuild.frontend.onnx import limits
from nbuild.frontend.onnx.importer import convert_model
from onnx import helper
from support import harness
from support.small_models import make_graph_case, make_model_from_text, random_floats

FEED = {"x": random_floats(1)}


@pytest.fixture
def check_peak_memory():
    tracemalloc.start()
    yield
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 64 << 20


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("y = Expand(x, s)", {"s": [2**20, 2**20]}),
        ("y = ConstantOfShape(s)", {"s": [2**62, 2**62]}),
        ("y = Tile(x, s)", {"s": [2**40]}),
        ('y = Pad<mode = "edge">(x, s)', {"s": [0, 2**28]}),
        ('y = Resize(x, "", s)', {"s": [1e12]}),
        ("y = Range(a, b, a)", {"a": 1, "b": 2**27}),
        ("y = OneHot(x, a, b)", {"a": 2**40, "b": [0, 1]}),
        ("y = DFT(a, b)", {"a": random_floats(1, 200, 1), "b": 2**20}),
        ("y = Reshape(x, s)", {"s": [1] * 17}),
        ("y = ConstantOfShape(s)", {"s": [1] * 40}),
        (
            "v0 = Expand(x, row) "
            + "".join(f"w{i} = ConstantOfShape(s) v{i + 1} = MatMul(v{i}, w{i}) " for i in range(3))
            + "y = Neg(v3)",
            {"row": [1, 2**14], "s": [2**14, 2**14]},
        ),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_oversized_tensor_is_rejected(check_peak_memory, body, constants):
    with pytest.raises(NbuildError, match="limit"):
        convert_model(make_graph_case("", body, FEED, **constants).model)


def test_constant_folding_stops_at_its_budget(check_peak_memory):
    body = (
        "r = Range(a, b, a) c = Unsqueeze(r, last) p = Mul(r, c) q = MatMul(p, p) y = ReduceMax(q)"
    )
    graph = convert_model(make_graph_case("", body, FEED, a=1.0, b=9000.0, last=[1]).model)
    assert [op.kind for op in graph.ops] == ["map", "matmul", "reduce"]


def test_oversized_file_is_rejected_before_reading(tmp_path, check_peak_memory):
    with (tmp_path / "m.onnx").open("wb") as file:
        file.truncate(limits.MAX_MODEL_BYTES + 1)
    with pytest.raises(NbuildError, match="too large: the limit is 2 GiB"):
        import_model(tmp_path / "m.onnx")


def make_call_chain(depth, body):
    """Function `i` runs `body`, in which `next` calls function `i + 1`."""
    model = make_graph_case("", "y = local.F0(x)", FEED).model
    for index in range(depth + 1):
        text = body.replace("next", f"local.F{index + 1}") if index < depth else "b = Neg(a)"
        signature = f'<domain: "local", opset_import: ["" : 18, "local" : 1]> F{index} (a) => (b)'
        model.functions.append(onnx.parser.parse_function(f"{signature} {{ {text} }}"))
    return model


def test_maximum_nesting_depth_is_accepted():
    assert len(convert_model(make_call_chain(limits.MAX_NESTING_DEPTH - 1, "b = next(a)")).ops) == 1


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (make_call_chain(limits.MAX_NESTING_DEPTH, "b = next(a)"), "nest past the limit"),
        (make_call_chain(1, "b = local.F0(a)"), "recursive"),
        (make_call_chain(20, "c = next(a) b = next(c)"), "limit is 100,000 nodes"),
    ],
    ids=["deep", "recursive", "doubling"],
)
def test_limits_apply_to_inlined_functions(model, message):
    with pytest.raises(NbuildError, match=message):
        convert_model(model)


def test_unbounded_unrolling_is_rejected(monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNROLLED_NODES", 300)
    body = """y = Loop("", true, x) <body = b (int64 i, bool cond, float[N] v) => (cond, w) {
        w = Cast<to = 11>(v) }>"""
    with pytest.raises(NbuildError, match="evaluated at build time, and exceed the limit of 300"):
        convert_model(make_graph_case("", body, FEED, true=True).model)


def count_lowering_calls(operators, node_count):
    """Count the profiler events of lowering: a machine-independent measure of work."""
    model = make_model_from_text(
        f"g (float[1, 4, 3, 3] v0) => (v{node_count}) {{}}", w=random_floats(4, 4, 1, 1)
    )
    for i in range(node_count):
        operator = operators[i % len(operators)]
        extra_inputs = {"Conv": ["w"], "Add": [f"v{max(i - 3, 0)}"], "Sub": ["v0"]}.get(
            operator, []
        )
        model.graph.node.append(helper.make_node(operator, [f"v{i}", *extra_inputs], [f"v{i + 1}"]))
    call_count = 0

    def count_call(frame, event, argument):
        nonlocal call_count
        call_count += 1

    sys.setprofile(count_call)
    try:
        harness.lower_graph(convert_model(model), "aarch64", ("neon", "ref"))
    finally:
        sys.setprofile(None)
    return call_count


@pytest.mark.parametrize("operators", [("Conv", "Relu", "Add"), ("Tanh", "Sub")], ids="-".join)
def test_work_is_linear_in_node_count(operators):
    count_lowering_calls(operators, 6)  # warms up imports and caches
    assert count_lowering_calls(operators, 800) < 5 * count_lowering_calls(operators, 200)
