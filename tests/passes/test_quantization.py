"""Quantized layers become integer operations, with no float tensor intermediates them.

The scales are powers of two, so each quantized result is exact.
"""

from itertools import product

import numpy as np
import pytest
from nbuild import passes
from nbuild.backends.base import Settings
from nbuild.frontend.onnx.importer import convert_model
from nbuild.ir.dtypes import F32, I8, I32, U8
from nbuild.target import load_target
from support.rewrites import list_op_kinds, optimize_and_check
from support.small_models import make_graph_case, random_floats, random_integers

ZERO_POINTS = [np.int8(0), np.int8(-128), np.int8(77), np.uint8(0), np.uint8(131), np.uint8(255)]


def draw_quantized(dtype, *shape):
    return random_integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shape, dtype=dtype)


def assert_integer_graph(graph):
    """Only the last result may be a float tensor."""
    assert all(op.accumulator == I32 for op in graph.ops if op.kind in ("conv", "matmul"))
    results = {view.tensor for view in graph.outputs}
    intermediates = [op.output for op in graph.ops if op.output.tensor not in results]
    assert not [view for view in intermediates if view.dtype == F32 and view.size > 1]
    factors = [view for op in graph.ops if op.kind in ("conv", "matmul") for view in op.inputs[:2]]
    assert {view.dtype for view in factors} == {I8}


def make_qdq_nodes(source, result):
    return (
        f"{result}q = QuantizeLinear({source}, s, z) {result} = DequantizeLinear({result}q, s, z) "
    )


@pytest.mark.parametrize("zero_point", ZERO_POINTS, ids=repr)
@pytest.mark.parametrize(
    "middle",
    [
        "m = Relu(h)",
        "m = Sigmoid(h)",
        "m = Add(h, a)",
        "m = Mul(h, a)",
        "m = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(h)",
        "m = AveragePool<kernel_shape = [2, 2], pads = [1, 1, 0, 0], count_include_pad = 1>(h)",
        "m = GlobalAveragePool(h)",
        "m = Concat<axis = 2>(h, a)",
        "m = Transpose<perm = [0, 1, 3, 2]>(h)",
        "m = Pad(h, pads)",
        'm = Resize<mode = "nearest">(h, , twice)',
        "m = Gather<axis = 2>(h, rows)",
        "m = MatMul(h, a)",
        "k = DequantizeLinear(stack, t, z) m = MatMul(h, k)",
        "k = DequantizeLinear(stack, t, z) m = MatMul(k, h)",
        "m = ConvTranspose<strides = [2, 2]>(h, v)",
        """k = DequantizeLinear(even, t)
        m = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(h, k)""",
    ],
)
def test_operator_between_convolutions_stays_in_int8(middle, zero_point):
    body = f"""v = DequantizeLinear(w, t) {make_qdq_nodes("x", "a")}
    c = Conv<pads = [1, 1, 1, 1]>(a, v) {make_qdq_nodes("c", "h")}
    {middle} {make_qdq_nodes("m", "n")}
    y = Conv<pads = [1, 1, 1, 1]>(n, v)"""
    shapes = {"pads": [0, 0, 1, 0, 0, 0, 0, 2], "twice": [1.0, 1.0, 2.0, 2.0], "rows": [3, 0]}
    parameters = {"s": 2.0**-4, "t": 2.0**-9, "z": zero_point}
    feed = {"x": random_floats(1, 4, 4, 4) * 3}
    weights = {"w": draw_quantized(I8, 4, 4, 3, 3), "even": draw_quantized(I8, 4, 4, 4, 4)}
    weights["stack"] = draw_quantized(zero_point.dtype, 4, 4, 4)
    assert_integer_graph(optimize_and_check(body, feed, **weights, **shapes, **parameters))


@pytest.mark.parametrize(
    ("zero_point", "weight_type", "is_per_channel", "groups"),
    list(product(ZERO_POINTS[1::2], [I8, U8], [False, True], [1, 2, 4])),
    ids=repr,
)
def test_weights_with_zero_points(zero_point, weight_type, is_per_channel, groups):
    parameter_shape = (4,) * is_per_channel
    graph = optimize_and_check(
        f"y = QLinearConv<group = {groups}, pads = [2, 1, 0, 1]>(x, s, z, w, t, u, out, z, b)",
        {"x": draw_quantized(zero_point.dtype, 2, 4, 5, 5)},
        s=0.25,
        z=zero_point,
        out=2.0,
        b=random_integers(-9999, 9999, 4, dtype=I32),
        t=np.exp2(random_integers(-7, -4, *parameter_shape)).astype(F32),
        u=draw_quantized(weight_type, *parameter_shape),
        w=draw_quantized(weight_type, 4, 4 // groups, 3, 3),
    )
    assert_integer_graph(graph)


@pytest.mark.parametrize("weight_type", [I8, U8], ids=str)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("ConvInteger<pads = [1, 2, 1, 0], strides = [2, 1]>", (3, 4, 3, 3)),
        ("ConvInteger<pads = [1, 1, 1, 1], group = 4>", (4, 1, 3, 3)),
        ("MatMulInteger", (6, 7)),
    ],
)
def test_dynamic_zero_point(layer, shape, weight_type):
    graph = optimize_and_check(
        f"q, s, z = DynamicQuantizeLinear(x) y = {layer}(q, w, z, u)",
        {"x": random_floats(1, 4, 5, 6) + 1},
        w=draw_quantized(weight_type, *shape),
        u=draw_quantized(weight_type),
    )
    assert_integer_graph(graph)


@pytest.mark.parametrize(
    ("first", "second"), list(product(ZERO_POINTS[::2] + ZERO_POINTS[3:4], repeat=2)), ids=repr
)
def test_matmul_of_two_run_time_operands(first, second):
    graph = optimize_and_check(
        "y = QLinearMatMul(a, s, z, b, s, u, out, z)",
        {"a": draw_quantized(first.dtype, 2, 3, 9), "b": draw_quantized(second.dtype, 9, 5)},
        s=0.25,
        z=first,
        u=second,
        out=32.0,
    )
    assert_integer_graph(graph)


def optimize_gemm(weights, bias, axis=1, scale=1.0):
    body = f"""d = DequantizeLinear(x, s, z) v = DequantizeLinear<axis = {axis}>(w, t)
    y = Gemm(d, v, b)"""
    feed = {"x": np.full((2, len(weights)), -128, I8)}
    graph = optimize_and_check(body, feed, s=1.0, z=np.int8(127), w=weights, t=scale, b=bias)
    return next(op for op in graph.ops if op.kind == "conv")


def test_accumulator_that_could_overflow_stays_in_float():
    bias = np.zeros(2, F32)
    assert optimize_gemm(np.full((65_000, 2), -128, I8), bias).accumulator == I32
    assert optimize_gemm(np.full((66_000, 2), -128, I8), bias).accumulator == F32


@pytest.mark.parametrize("bias", [[0.5, 3.0], [3e9, 1.0], [2147483000.0, 0.0], [np.inf, 0.0]])
def test_non_integral_bias_is_added_in_the_epilogue(bias):
    conv = optimize_gemm(np.full((4, 2), -1, I8), np.array(bias, F32))
    assert conv.accumulator == I32 and not conv.inputs[2].array.any()


def test_scales_along_the_reduction_axis_stay_in_float():
    scales = [1.0, 2.0, 4.0, 8.0]
    assert optimize_gemm(draw_quantized(I8, 4, 4), random_floats(4), 0, scales).accumulator == F32
    assert optimize_gemm(draw_quantized(I8, 4, 4), random_floats(4), 1, scales).accumulator == I32


@pytest.mark.parametrize(("scale", "compared"), [(0.5, I8), (-0.5, F32)])
def test_max_pool_reads_int8_only_for_a_positive_scale(scale, compared):
    body = "d = DequantizeLinear(x, s) y = MaxPool<kernel_shape = [2, 2]>(d)"
    graph = optimize_and_check(body, {"x": draw_quantized(I8, 1, 3, 4, 4)}, s=scale)
    assert [op.accumulator for op in graph.ops if op.kind == "pool"] == [compared]


def test_quantization_is_hoisted_above_a_layout_change():
    body = f"""v = DequantizeLinear(w, s) {make_qdq_nodes("x", "a")} c = Conv(a, v)
    m = DepthToSpace<blocksize = 2>(c) y = QuantizeLinear(m, s, z)"""
    graph = optimize_and_check(
        body,
        {"x": random_floats(1, 4, 3, 3)},
        w=draw_quantized(I8, 8, 4, 1, 1),
        s=0.125,
        z=ZERO_POINTS[2],
    )
    assert_integer_graph(graph)
    assert "conv" in list_op_kinds(graph)


def test_quantized_weights_are_never_dequantized():
    body = f"v = DequantizeLinear<axis = 0>(w, t) {make_qdq_nodes('x', 'a')} y = Conv(a, v)"
    constants = {"w": draw_quantized(I8, 8, 4, 1, 1), "t": np.full(8, 0.3, F32)}
    job = make_graph_case(
        "", body, {"x": random_floats(1, 4, 3, 3)}, s=0.1, z=ZERO_POINTS[2], **constants
    )
    graph = convert_model(job.model)
    conv = passes.optimize(graph, Settings(load_target("rpi5"))).ops[-1]
    assert graph.ops[-1].inputs[1].tensor.data is None
    np.testing.assert_array_equal(conv.inputs[1].array.ravel(), constants["w"].ravel())
