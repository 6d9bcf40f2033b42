"""Dynamic input shapes, constant inputs and the selection of outputs."""

import shlex

import numpy as np
import onnx
import pytest
from nbuild import NbuildError
from nbuild.frontend.onnx.importer import convert_model
from nbuild.ir.dims import format_extent
from support.interpreter import interpret
from support.small_models import make_model_from_text

GRAPH = """g (float[N, T, 3] a, float[N, T] b, int64 k) => (y, z) {
    r = Relu(a) y = Neg(r) z = Abs(b) }"""


def get_input_shapes(graph):
    return {tensor.name: tensor.shape for tensor in graph.inputs}


@pytest.mark.parametrize(
    "axis", [{"dim_param": "batch"}, {"dim_param": "?"}, {"dim_value": -1}, {}]
)
def test_dynamic_first_axis_defaults_to_one(axis):
    model = make_model_from_text("g (float[1, 3] x) => (y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].CopyFrom(
        onnx.TensorShapeProto.Dimension(**axis)
    )
    assert convert_model(model).outputs[0].shape == (1, 3)
    assert convert_model(model, {"x": (0, 3)}).outputs[0].shape == (0, 3)


def test_axes_with_the_same_name_get_the_same_length():
    graph = convert_model(make_model_from_text(GRAPH), {"a": (2, 7, 3)})
    assert get_input_shapes(graph) == {"a": (2, 7, 3), "b": (2, 7), "k": ()}


def format_input_shapes(graph):
    return {x.name: "x".join(map(format_extent, x.shape)) for x in graph.inputs}


@pytest.mark.parametrize(
    ("options", "a", "b"),
    [
        ({"dims": {"T": (0, 9)}}, "1x0..9x3", "1x0..9"),
        ({"dims": {"*": (1, 4), "T": 5}}, "1..4x5x3", "1..4x5"),
        ({"shapes": {"a": (2, (1, 9), 3)}}, "2x1..9x3", "2x1..9"),
        ({"shapes": {"b*": (2, 4)}, "dims": {"T": (1, 9)}}, "2x1..9x3", "2x4"),
        ({"sample_shapes": [{"a": (2, 7, 3)}, {"b": (2, 4)}]}, "2x4..7x3", "2x4..7"),
        ({"sample_shapes": [{"a": (2, 7, 3)}], "dims": {"N": (1, 3)}}, "1..3x7x3", "1..3x7"),
        ({"sample_shapes": [{"a": (8, 7, 3)}], "dims": {"T": 7}}, "1x7x3", "1x7"),
    ],
)
def test_open_axes_take_sizes_and_ranges(options, a, b):
    graph = convert_model(make_model_from_text(GRAPH), **options)
    assert format_input_shapes(graph) == {"a": a, "b": b, "k": ""}


def test_only_axes_with_the_same_name_share_an_extent():
    model = make_model_from_text("g (float[T, ?] a, float[T, ?] b) => (a, b) {}")
    a, b = convert_model(model, {"*": ((1, 4), (1, 4))}).inputs
    assert a.shape[0] == b.shape[0] and len({*a.shape, *b.shape}) == 3


def test_samples_that_contradict_an_axis_name_give_independent_extents():
    model = make_model_from_text("g (float[1, S, S] a) => (a) {}")
    graph = convert_model(model, sample_shapes=[{"a": (1, 2, 5)}])
    assert interpret(graph, {"a": np.ones((1, 2, 5), "f")})[0].shape == (1, 2, 5)


def test_one_error_gives_flags_for_all_open_axes():
    caches = ", ".join(f"float[1, ?, 8] cache_{index}" for index in range(60))
    model = make_model_from_text(f"g (float[N, T] a, float[N, ?, W] b, {caches}) => (a) {{}}")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "past + 1"
    with pytest.raises(NbuildError) as error:
        convert_model(model)
    words, options = shlex.split(str(error.value).partition(" in: ")[2]), {}
    for flag, (name, text) in zip(words[::2], (x.split("=") for x in words[1::2]), strict=True):
        axes = [tuple(map(int, x.split(".."))) if ".." in x else int(x) for x in text.split("x")]
        options.setdefault(f"{flag[2:]}s", {})[name] = axes if flag == "--shape" else axes[0]
    assert len(str(error.value)) < 790 and len(convert_model(model, **options).inputs) == 62


def test_error_for_very_many_open_axes_is_short():
    inputs = ", ".join(f"float[1, axis_{index}] x{index}" for index in range(200))
    with pytest.raises(NbuildError, match="--dim axis_0=") as error:
        convert_model(make_model_from_text(f"g ({inputs}) => (x0) {{}}"))
    assert len(str(error.value)) < 790


def test_inputs_cut_the_graph_from_the_front():
    model = make_model_from_text(
        """g (float[1, T, 4] a, float[2] b) => (y) {
            r = Relu(a) left, right = Split<axis = 2, num_outputs = 2>(r)
            sum = Add(left, b) y = Mul(sum, w) z = Add(y, right) }""",
        w=[2.0, 3.0],
    )
    graph = convert_model(model, inputs=["lef*"], dims={"T": (1, 9)})
    assert format_input_shapes(graph) == {"left": "1x1..9x2", "b": "2"}
    feed = {"left": np.ones((1, 3, 2), "f"), "b": np.ones(2, "f")}
    assert interpret(graph, feed)[0].tolist() == [[[4, 6]] * 3]
    graph = convert_model(model, {"left": (7, 2)}, inputs=["left", "w"])
    assert format_input_shapes(graph) == {"left": "7x2", "w": "2", "b": "2"}
    graph = convert_model(model, outputs=["z"], inputs=["left"], dims={"T": 3})
    assert list(format_input_shapes(graph)) == ["left", "a", "b"]


def test_cut_takes_a_shape_that_onnx_cannot_infer_from_the_imported_front():
    model = make_model_from_text(
        """g (float[1, T, 4] a) => (y) {
            s = Shape(a) t = Mul(s, one) r = Reshape(a, t) y = Neg(r) }""",
        opset=11,
        one=[1],
    )
    graph = convert_model(model, inputs=["r"], dims={"T": (1, 9)})
    assert format_input_shapes(graph) == {"r": "1x1..9x4"}
    with pytest.raises(NbuildError, match="--shape r="):
        convert_model(model, inputs=["r"])


def test_output_glob_prefers_a_name_and_then_declared_outputs():
    model = make_model_from_text(
        "g (float[2] x) => (y2, y1) { y0 = Neg(x) y1 = Abs(y0) y2 = Exp(y0) }"
    )
    assert convert_model(model, outputs=["y*"]).output_names == ("y2", "y1")
    assert convert_model(model, outputs=["*0"]).output_names == ("y0",)
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = model.graph.node[2].input[0] = (
        "y*"
    )
    assert convert_model(model, outputs=["y*"]).output_names == ("y*",)


def test_selecting_outputs_drops_unused_inputs():
    graph = convert_model(make_model_from_text(GRAPH), {"a": (2, 7, 3)}, outputs=["r"])
    assert (list(get_input_shapes(graph)), graph.output_names, len(graph.ops)) == (["a"], ("r",), 1)


def test_constant_removes_input_and_overrides_initializer():
    model = make_model_from_text(
        "g (float[6] x, int64[2] s, int64 k) => (y) { y = Reshape(x, s) }", s=[2, 3]
    )
    assert convert_model(model).outputs[0].shape == (2, 3)
    graph = convert_model(model, constants={"s": np.array([3, 2]), "k": np.array(4.0)})
    assert (graph.outputs[0].shape, list(get_input_shapes(graph))) == ((3, 2), ["x"])


def test_stale_shapes_and_unused_opsets_are_ignored():
    model = make_model_from_text(
        "g (float[N] x) => (float[9] y) <float[5, 5] r> { r = Relu(x) y = Neg(r) }"
    )
    model.opset_import.add(domain="ai.onnx.ml", version=99)
    model.opset_import.add(domain="org.pytorch.aten", version=1)
    assert convert_model(model, {"x": (4,)}).outputs[0].shape == (4,)


def test_unsorted_nodes_and_unsupported_dead_nodes_are_accepted():
    model = make_model_from_text(
        "g (float[2] x) => (y) { y = Neg(r) unused = local.Debug(x) r = Relu(x) }"
    )
    assert [op.sources[0].operator for op in convert_model(model).ops] == ["Relu", "Neg"]


def test_function_uses_attributes_and_their_defaults():
    model = make_model_from_text(
        "g () => (y, z) { y = local.Leak<slope = 0.5>(x) z = local.Leak(x) }", x=[-8.0]
    )
    function = onnx.parser.parse_function("""<domain: "local", opset_import: ["" : 18]>
        Leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""")
    model.functions.append(function)
    assert [x.array.item() for x in convert_model(model).outputs] == [-4, -2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"dynamic shape \[N, T, 3\].*--dim T=1..256$"),
        ({"shapes": {"A": (1, 2, 3)}}, "--shape names 'A', but the model's inputs are 'a', 'b'"),
        ({"shapes": {"a": (1, 2, 4)}}, r"\[N, T, 3\], which \[1, 2, 4\] does not fit"),
        ({"constants": {"k": np.array(0.5)}}, "'k' is int64, which cannot hold"),
        ({"dims": {"t": 3}}, "--dim names 't', which is not an axis.* Did you mean 'T'"),
        ({"dims": {"T": (5, 2)}}, "low <= high; got 5..2"),
        ({"shapes": {"a": (1, 2, (3, 4))}}, r"which \[1, 2, 3..4\] does not fit"),
        ({"inputs": ["rr"]}, "--inputs names 'rr'.* Did you mean 'r'"),
        ({"outputs": ["yy"]}, "not a tensor of the model. Did you mean 'y'"),
    ],
)
def test_invalid_option_reports_error(options, message):
    with pytest.raises(NbuildError, match=message):
        convert_model(make_model_from_text(GRAPH), **options)
