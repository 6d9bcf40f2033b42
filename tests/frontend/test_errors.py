"""A model that cannot be compiled gets a short error with the cause and the remedy."""

import re
import shlex

import nbuild
import numpy as np
import pytest
from nbuild import NbuildError
from nbuild.frontend.onnx.importer import convert_model
from support.small_models import make_graph_case, make_model_from_text, random_floats


def get_error_message(model, **options):
    with pytest.raises(NbuildError) as exception_info:
        convert_model(model, **options)
    assert len(str(exception_info.value)) <= 790
    return str(exception_info.value)


def test_all_unsupported_operators_are_listed_with_counts():
    body = """[first] a = local.Warp(x) b = local.Warp(a) y = If(c) <
        then_branch = t () => (r) { [split] r = StringSplit(b) },
        else_branch = e () => (b) {}>"""
    message = get_error_message(make_graph_case("", body, {"x": random_floats(2), "c": True}).model)
    assert "local.Warp (2x, as in node 'first'), StringSplit (1x, as in node 'split')" in message


def test_long_operator_list_is_truncated():
    body = " ".join(f"[{'n' * 90}{i}] v{i + 1} = local.Op{i}(v{i})" for i in range(200))
    assert "200 unsupported" in get_error_message(
        make_graph_case("", body, {"v0": random_floats(2)}, "v200").model
    )


def test_data_dependent_rank_error_suggests_valid_outputs():
    body = "boxes = Exp(x) axes = Neg(n) z = Unsqueeze(boxes, axes) y = Neg(z) mask = Relu(x)"
    model = make_graph_case("", body, {"x": random_floats(1, 5, 4), "n": [1]}, "y, mask").model
    (outputs,) = shlex.split(
        re.search("depends on the data.*--outputs (.*)", get_error_message(model))[1]
    )
    assert outputs == "boxes,axes,mask"
    assert convert_model(model, outputs=outputs.split(",")).output_names == tuple(
        outputs.split(",")
    )


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ("y = Add(x, missing)", "reads 'missing', which is not defined"),
        ("a = Add(x, y) y = Relu(a)", "cycle"),
        ("y = Relu(x) y = Neg(x)", "defined twice"),
        ("y = Unsqueeze(x, n)", "Fix 'n' with --const"),
        ("y = ConstantOfShape(n)", "--max-extent 1024, or fix 'n' with --const"),
        ("y = Add(x, n)", "'B' must be float32.*got int64"),
        ("y = MatMul(x, x)", r"cannot multiply shapes \[2, 3\] and \[2, 3\]"),
        ("y = Gather(x, two)", r"index 2 is outside \[-2, 1\] on axis 0"),
        ("y = LRN<size = 3>(half)", r"must have rank 2 or more; got shape \[\]"),
        ("y = Softmax<axis = 2>(x)", r"axis must be in \[-2, 1\] for rank 2; got 2"),
        ("y = Relu<slope = 1.0>(x)", "no attribute 'slope'"),
        ('y = Ceil("")', "cannot take 0 operands"),
        ("y = Cast<to = 8>(x)", "string is not supported"),
        ("y = SequenceConstruct(x)", "output 'y' has the unsupported sequence"),
        ("r = Add(half, half) y = Dropout(x, r, true)", r"ratio must be in \[0, 1\); got 1.0"),
        ("y = com.microsoft.DequantizeLinear(n, two)", "the result must be float32"),
        ("y = Transpose<perm = [0, 0]>(x)", r"perm must be a permutation of \[0, 1\]; got \[0, 0"),
        ("y = Slice(x, two, two, zero, zero)", r"steps must be nonzero; got \[0\]"),
        ("y, i = TopK<axis = 0>(x, three)", r"K must be in \[0, 2\].*got 3"),
        ("y = Softmax<axis = 1.0>(x)", "'axis' must have type INT; got FLOAT"),
        ("y = Relu(x, x)", "input count must be 1 in opset 29; got 2"),
        ("y = com.microsoft.FusedMatMul(x)", "input 'b' must be a tensor; got no value"),
        ("s = SequenceConstruct(x) y = Flatten(s)", "'x' must be a tensor; got a sequence"),
        ("b = Cast<to = 2>(x) y = Pack<bits = 9>(b)", "bits must be between"),
    ],
)
def test_invalid_node_reports_error(body, pattern):
    feed = {"x": random_floats(2, 3), "n": [6]}
    constants = {"zero": [0], "two": [2], "three": [3], "half": 0.5, "true": True}
    model = make_graph_case("", body, feed, opset=29, **constants).model
    assert re.search(pattern, get_error_message(model))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_of_empty_axis_to_nonzero_length_is_rejected(mode):
    body = f'y = Resize<mode = "{mode}">(x, "", "", sizes)'
    model = make_graph_case("", body, {"x": random_floats(0, 3)}, sizes=[2, 3]).model
    assert "the output length of an empty axis must be 0; got 2" in get_error_message(model)


@pytest.mark.parametrize("opset", [6, 30])
def test_unsupported_opset_is_rejected(opset):
    model = make_model_from_text("g (float[2] x) => (y) { y = Add(x, x) }", opset)
    assert f"uses opset {opset}, and nbuild reads opsets 7 to" in get_error_message(model)


def test_invalid_indices_fail_the_run_and_zero_divisors_do_not_trap():
    body = "y = Gather(table, i) z = GatherND(table, pair) q = Div(a, b) r = Mod(a, b)"
    lowest = np.iinfo(np.int64).min
    feed = {"i": [-4], "pair": [[3, -2]], "a": [7, lowest], "b": [0, -1]}
    bundle = nbuild.build(
        make_graph_case("", body, feed, "y, z, q, r", table=random_floats(4, 2)).model,
        selftest=False,
    )
    results = bundle.run(feed)
    assert (results["q"].tolist(), results["r"].tolist()) == ([0, lowest], [0, 0])
    for invalid_inputs in ({"i": [4]}, {"i": [-5]}, {"i": [2**32]}, {"pair": [[0, 2]]}):
        with pytest.raises(NbuildError, match="index"):
            bundle.run(feed | invalid_inputs)
