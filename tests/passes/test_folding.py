"""Folding of scales and shifts into the preceding or the following convolution."""

import numpy as np
import pytest
from support.rewrites import collect_operators, list_op_kinds, optimize_and_check
from support.small_models import random_floats, random_integers


def optimize_conv_graph(body, outputs="y", **changes):
    constants = {
        "w": random_floats(4, 4, 3, 3),
        "half": random_floats(4, 2, 3, 3),
        "b": random_floats(4),
    }
    constants |= {
        "s": np.abs(random_floats(4, 1, 1)) + 1,
        "t": random_floats(4, 1, 1) / 9,
        "row": random_floats(4),
    }
    return optimize_and_check(
        body, {"x": random_floats(2, 4, 6, 6)}, outputs, **constants | changes
    )


@pytest.mark.parametrize(
    "rest",
    [
        "y = BatchNormalization(c, b, b, b, variance)",
        "p = Mul(c, s) y = Sub(t, p)",
        "p = Add(c, c) y = Div(p, s)",
    ],
)
def test_affine_is_folded_into_the_preceding_convolution(rest):
    graph = optimize_conv_graph(f"c = Conv(x, w, b) {rest}", variance=np.abs(random_floats(4)))
    assert list_op_kinds(graph) == ["conv"] and not collect_operators(graph)


@pytest.mark.parametrize(
    ("rest", "outputs"),
    [
        ("y = Mul(c, row)", "y"),
        ("y = Mul(c, c)", "y"),
        ("y = Div(s, c)", "y"),
        ("y = Mul(c, s)", "y, c"),
        ("y = Mul(c, infinity)", "y"),
    ],
)
def test_non_affine_expression_is_not_folded(rest, outputs):
    assert collect_operators(
        optimize_conv_graph(f"c = Conv(x, w, b) {rest}", outputs, infinity=np.inf)
    )


def test_quantized_weights_are_not_rescaled():
    body = """q = QuantizeLinear(x, g) d = DequantizeLinear(q, g) v = DequantizeLinear(integers, g)
    c = Conv(d, v) y = Mul(c, s)"""
    graph = optimize_conv_graph(
        body, g=0.02, integers=random_integers(-128, 128, 4, 4, 1, 1, dtype=np.int8)
    )
    assert graph.ops[-1].inputs[1].dtype == np.int8


@pytest.mark.parametrize(
    ("last", "shift", "expected_operators"),
    [
        ("Conv(a, w, b)", 0.5, {"tanh"}),
        ("Conv<group = 2>(a, half, b)", 0.5, {"tanh"}),
        ("Conv<pads = [0, 0, 0, 1]>(a, w, b)", 0.5, {"tanh", "add"}),
        ("Conv<pads = [1, 0, 0, 0]>(a, w, b)", random_floats(4, 1, 1) / 9, {"tanh", "add"}),
        ("Conv(a, w, b)", 300.0, {"tanh", "add"}),
    ],
)
def test_affine_is_folded_into_the_following_convolution(last, shift, expected_operators):
    assert (
        collect_operators(
            optimize_conv_graph(f"h = Tanh(x) m = Mul(h, s) a = Add(m, t) y = {last}", t=shift)
        )
        == expected_operators
    )


@pytest.mark.parametrize(
    ("rest", "outputs", "scale"),
    [
        ("y = Conv(m, w)", "y", random_floats(6)),
        ("y = Conv(m, w)", "y", np.float32([1, 0, 2, 3]).reshape(4, 1, 1)),
        ("y = Conv(m, w)", "y, m", 3.0),
        ("c = Conv<pads = [1, 1, 1, 1]>(m, w) y = Add(c, m)", "y", 3.0),
    ],
)
def test_unfoldable_scale_is_kept(rest, outputs, scale):
    assert "mul" in collect_operators(
        optimize_conv_graph(f"h = Tanh(x) m = Mul(h, s) {rest}", outputs, s=scale)
    )


@pytest.mark.parametrize(
    ("step", "groups", "is_adopted"), [(1, 1, True), (-1, 1, True), (-1, 3, False)]
)
def test_interleaved_pixels_stay_channels_last(step, groups, is_adopted):
    graph = optimize_and_check(
        f"""t = Transpose<perm = [0, 3, 1, 2]>(x) r = Slice(t, first, end, axis, step)
        f = Cast<to = 1>(r) m = Sub(f, mean) y = Conv<group = {groups}>(m, w)""",
        {"x": random_integers(0, 256, 1, 5, 6, 3, dtype=np.uint8)},
        first=[min(step, 0)],
        end=[9 * step],
        axis=[1],
        step=[step],
        mean=random_floats(3, 1, 1) * 99,
        w=random_floats(6, 3 // groups, 3, 3),
    )
    convert, conv = graph.ops
    assert conv.inputs[0].is_dense and convert.inputs[0].is_dense == is_adopted
