"""The reference matches NumPy where ONNX Runtime's kernels are inaccurate."""

import nbuild
import numpy as np
import onnx
import pytest
from nbuild.quantizer.accuracy import AccuracyEvaluator
from nbuild.verification.onnx_reference.session import OnnxSession
from support.commands import random_normal
from support.small_models import RuntimeInput, make_graph_case, make_model_from_text, make_node_case

ACTIVATIONS, WEIGHTS = np.full((4, 64), 255, np.uint8), np.full((64, 16), 127, np.int8)
PRODUCT = 64 * 255 * 127
ONE, SCALE, UINT8_ZERO, INT8_ZERO = (
    np.float32(1),
    np.float32(PRODUCT / 200),
    np.uint8(0),
    np.int8(0),
)


def run_case(case):
    return next(iter(OnnxSession(case.model).run(case.feed).values()))


def make_qlinear_case(operator, activations, weights):
    operands = (
        RuntimeInput(activations),
        ONE,
        UINT8_ZERO,
        weights,
        ONE,
        INT8_ZERO,
        SCALE,
        UINT8_ZERO,
    )
    return make_node_case(operator, *operands)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (make_node_case("MatMulInteger", RuntimeInput(ACTIVATIONS), WEIGHTS), PRODUCT),
        (
            make_node_case(
                "MatMulInteger", RuntimeInput(ACTIVATIONS), RuntimeInput(WEIGHTS), None, np.int8(27)
            ),
            1632000,
        ),
        (make_qlinear_case("QLinearMatMul", ACTIVATIONS, WEIGHTS), 200),
        (make_qlinear_case("QLinearConv", ACTIVATIONS[..., None], WEIGHTS.T[..., None]), 200),
        (
            make_graph_case(
                "qdq",
                "a = DequantizeLinear(x, one) b = DequantizeLinear(w, one) c = MatMul(a, b)"
                " y = QuantizeLinear(c, scale)",
                {"x": ACTIVATIONS},
                w=WEIGHTS,
                one=ONE,
                scale=SCALE,
            ),
            200,
        ),
    ],
)
def test_uint8_by_int8_products_do_not_saturate(case, expected):
    np.testing.assert_array_equal(run_case(case), expected)


def test_quantize_measures_without_saturation():
    feed = {"x": ACTIVATIONS}
    float_case = make_graph_case(
        "f", "a = Cast <to = 1> (x) y = MatMul(a, w)", feed, w=np.float32(WEIGHTS)
    )
    int8_case = make_graph_case(
        "q", "a = MatMulInteger(x, w) y = Cast <to = 1> (a)", feed, w=WEIGHTS
    )
    evaluator = AccuracyEvaluator(float_case.model, [feed], pinned=())
    assert evaluator.measure_max_error(int8_case.model) == 0


@pytest.mark.parametrize("opset", [13, 18])
def test_long_sums_are_accurate(opset):
    image = np.float32(200 + random_normal(1, 1, 1080, 1920))
    wide = image.astype(np.float64)
    column = np.full((image.size, 1), 0.1, np.float32)
    cases = [
        (make_node_case("ReduceMean", RuntimeInput(image), opset=opset), wide.mean()),
        (make_node_case("GlobalAveragePool", RuntimeInput(image), opset=opset), wide.mean()),
        (
            make_node_case("MatMul", RuntimeInput(image.reshape(1, -1)), column, opset=opset),
            wide.sum() * 0.1,
        ),
        (
            make_node_case("InstanceNormalization", RuntimeInput(image), [2.0], [1.0], opset=opset),
            2 * (wide - wide.mean()) / np.sqrt(wide.var() + 1e-5) + 1,
        ),
    ]
    for case, expected in cases:
        np.testing.assert_allclose(
            run_case(case), expected, rtol=1e-6, atol=1e-6, err_msg=case.name
        )


def test_newest_opset_builds_verifies_and_quantizes(tmp_path):
    text = "net (float[1, 8] x) => (float[1, 8] y) { a = Gemm(x, w) y = Relu(a) }"
    model = make_model_from_text(text, onnx.defs.onnx_opset_version(), w=random_normal(8, 8))
    model.ir_version = onnx.IR_VERSION
    onnx.save(model, tmp_path / "net.onnx")
    bundle = nbuild.build(tmp_path / "net.onnx", "host")
    assert bundle.report["selftest"] and nbuild.verify(bundle)
    assert nbuild.quantize(tmp_path / "net.onnx", {"x": random_normal(50, 8)}).path.exists()


@pytest.mark.parametrize(
    ("operator", "function"),
    [("Log1p", np.log1p), ("Expm1", np.expm1), ("LogCumSumExp", np.logaddexp.accumulate)],
)
def test_operator_of_a_newer_opset_is_expanded(operator, function):
    x = np.float32([1e-6, 0.5, 2])
    case = make_node_case(operator, RuntimeInput(x), opset=29)
    np.testing.assert_allclose(run_case(case), function(x), rtol=1e-6, atol=1e-7)
