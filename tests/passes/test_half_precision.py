import numpy as np
import onnx
import pytest
from nbuild import passes
from nbuild.backends.base import Settings
from nbuild.frontend.onnx.importer import convert_model
from nbuild.ir.dtypes import F16, F32
from nbuild.target import load_target
from nbuild.verification.onnx_reference.worker import OnnxWorker
from nbuild.verification.reference_runtime import ReferenceModel
from support.interpreter import interpret
from support.small_models import assert_matches_onnx_runtime, make_graph_case, random_floats

TWO_LAYERS = "a = Conv(x, w) {} y = Conv(m, v)"


@pytest.fixture
def optimize_for_fp16(tmp_path):
    """The graph in fp16, with ranges as a build measures them, once its answers are checked."""

    def build(body, size=1, outputs="y", opset=18, **changes):
        constants = {
            "w": random_floats(4, 4, 1, 1) / 2,
            "v": random_floats(4, 4, 1, 1) / 2,
        } | changes
        job = make_graph_case(
            "", body, {"x": random_floats(1, 4, 5, 5) * size}, outputs, opset, **constants
        )
        onnx.save(job.model, tmp_path / "model.onnx")
        ranges = OnnxWorker(ReferenceModel(tmp_path / "model.onnx")).measure_ranges([job.feed])
        settings = Settings(load_target("rpi5"), precision="fp16", ranges=ranges)
        graph = passes.optimize(convert_model(job.model), settings)
        assert_matches_onnx_runtime(job, interpret(graph, job.feed), 5e-3)
        return graph

    return build


def list_gemm_ops(graph):
    return [op for op in graph.walk_ops() if op.kind in ("conv", "matmul")]


def test_intermediate_tensor_is_stored_in_fp16(optimize_for_fp16):
    first, second = list_gemm_ops(optimize_for_fp16(TWO_LAYERS.format("m = Relu(a)")))
    assert {view.dtype for view in first.operands + second.inputs} == {F16}
    assert second.output.dtype == F32 and not first.notes


@pytest.mark.parametrize(
    ("size", "weight", "reason"),
    [
        (1e5, 1, "its input peaks at"),
        (1e-6, 1, "its input peaks at"),
        (1, 1e5, "its largest weight is"),
        (1, 1e-6, "its largest weight is"),
        (300, 300, "its result peaks at"),
    ],
)
def test_out_of_range_layer_stays_in_fp32_with_a_note(optimize_for_fp16, size, weight, reason):
    (conv,) = list_gemm_ops(
        optimize_for_fp16("y = Conv(x, w)", size, w=random_floats(4, 4, 1, 1) * weight)
    )
    assert {view.dtype for view in conv.operands} == {F32} and reason in conv.notes[0]


def test_softmax_and_norms_read_float32(optimize_for_fp16):
    for middle in ("m = Softmax<axis = 1>(a)", "m = InstanceNormalization(a, ones, ones)"):
        graph = optimize_for_fp16(TWO_LAYERS.format(middle), ones=np.ones(4, F32))
        (op,) = (op for op in graph.ops if op.kind in ("softmax", "normalize"))
        assert op.inputs[0].dtype == F32 and "fp32" in op.notes[0]


@pytest.mark.parametrize("step", ["y = Floor(a)", "y = Cast<to = 7>(a)", "y = ArgMax(a)"])
def test_operand_of_a_step_function_stays_in_fp32(optimize_for_fp16, step):
    graph = optimize_for_fp16(
        f"t = Conv(x, w) a = Add(t, offset) z = Conv(a, v) {step}", 1e-2, "y, z", offset=900.2
    )
    assert list_gemm_ops(graph)[0].output.dtype == F32


@pytest.mark.parametrize(
    "middle",
    [
        "m = LRN<size = 3>(a)",
        "m = ReduceL2(a, rows)",
        "m = LpNormalization<axis = 1>(a)",
        "m = LpPool<kernel_shape = [2, 2]>(a)",
        "m = MeanVarianceNormalization(a)",
    ],
)
def test_squares_inside_a_node_do_not_overflow(optimize_for_fp16, middle):
    """Only the results of nodes are measured."""
    assert F16 in {
        view.dtype
        for view in list_gemm_ops(optimize_for_fp16(TWO_LAYERS.format(middle), 200, rows=[2]))[
            1
        ].inputs
    }


def test_squares_inside_an_expression_are_not_computed_in_half(optimize_for_fp16):
    body = """a = Conv(x, w) q = Mul(a, a) m = Mul(q, small) y = Conv(m, v) z = Conv(a, v)"""
    (square_op,) = (
        op for op in optimize_for_fp16(body, 200, "y, z", small=2e-3).ops if len(op.sources) == 2
    )
    assert square_op.output.dtype == F32


def test_attention_scores_do_not_take_the_range_of_the_output(optimize_for_fp16):
    graph = optimize_for_fp16("y = Attention(x, x, x)", 400, opset=23)
    assert list_gemm_ops(graph)[0].inputs[0].dtype == F32


@pytest.mark.parametrize(
    "control",
    [
        "If<then_branch = t () => (r) { BODY }, else_branch = e () => (s) { s = Neg(a) }>(c)",
        """Loop<body = b (int64 i, bool g, float[1, 4, 5, 5] s) => (h, r) { h = Identity(g) BODY }>
        (iteration_count, c, a)""",
    ],
    ids=["if", "loop"],
)
def test_nested_graph_stays_in_fp32(optimize_for_fp16, control):
    """Its node has the name of one outside, which ONNX allows."""
    inner = "[twin] big = Conv(a, large_weights) tanh = Tanh(big) r = Conv(tanh, v)"
    body = f"""[twin] a = Conv(x, w) top = ReduceMax<keepdims = 0>(x) c = Equal(top, top)
    m = {control.replace("BODY", inner)} y = Conv(m, v)"""
    graph = optimize_for_fp16(
        body,
        100,
        large_weights=np.eye(4, dtype=F32)[..., None, None] * 1000,
        iteration_count=np.int64(99),
    )
    nested = [op for op in list_gemm_ops(graph) if op not in graph.ops]
    assert nested and all(op.inputs[0].dtype == F32 and op.notes for op in nested)
