import numpy as np
import pytest
from support.rewrites import optimize_and_check
from support.small_models import random_floats, random_integers

PADS = "<pads = [1, 1, 1, 1]>"


def count_live_channels(
    middle="m = Relu(h)", last="y = Conv(m, v, c)", outputs="y", first="Tanh", **changes
):
    """How many of 12 channels stay. The first four have decayed weights, and read `first(x)`."""
    w = random_floats(12, 5, 1, 1)
    w[:4] *= np.float32(1e-32)
    constants = {
        "w": w,
        "b": np.abs(random_floats(12)),
        "v": random_floats(6, 12, 3, 3),
        "c": random_floats(6),
    }
    feed = {"x": changes.pop("x", random_floats(2, 5, 7, 7))}
    body = f"t = {first}(x) h = Conv(t, w, b) {middle} {last}"
    graph = optimize_and_check(body, feed, outputs, **constants | changes)
    return next(op for op in graph.ops if op.kind == "conv").output.shape[-1]


def scale_rows(values, rows, factor):
    values[rows] *= np.float32(factor)
    return values


@pytest.mark.parametrize(
    "middle",
    [
        "m = Relu(h)",
        "s = Sigmoid(h) m = Mul(h, s)",
        "m = Conv<group = 12>(h, d)",
        f"m = MaxPool<kernel_shape = [3, 3], {PADS[1:]}(h)",
        "m = AveragePool<kernel_shape = [2, 2]>(h)",
    ],
)
def test_constant_channel_is_folded_into_the_bias(middle):
    assert count_live_channels(middle, d=random_floats(12, 1, 3, 3)) == 8


def test_channel_is_removed_through_a_global_pool():
    assert count_live_channels("m = GlobalAveragePool(h)", v=random_floats(6, 12, 1, 1)) == 8


def test_channel_with_zero_outgoing_weights_is_removed():
    v = scale_rows(random_floats(6, 12, 3, 3), np.s_[:, 4:8], 0)
    assert count_live_channels(last=f"y = Conv{PADS}(m, v, c)", v=v) == 8


def test_padding_keeps_a_nonzero_constant_channel():
    assert count_live_channels(last=f"y = Conv{PADS}(m, v, c)") == 12
    assert count_live_channels(last=f"y = Conv{PADS}(m, v, c)", b=-np.ones(12, np.float32)) == 8
    assert (
        count_live_channels(f"m = Conv<group = 12, {PADS[1:]}(h, d)", d=random_floats(12, 1, 3, 3))
        == 12
    )


@pytest.mark.parametrize(
    ("middle", "outputs"),
    [
        ("m = Relu(h)", "y, m"),
        ("m = Relu(h) z = Neg(m)", "y, z"),
        ("m = Add(h, by_pixel)", "y"),
        ("m = Softmax<axis = 1>(h)", "y"),
        ("m = Conv<group = 6>(h, pairs)", "y"),
        ("m = Sign(h)", "y"),
    ],
)
def test_channel_is_kept_where_the_pattern_does_not_match(middle, outputs):
    assert (
        count_live_channels(
            middle, outputs=outputs, by_pixel=random_floats(7, 7), pairs=random_floats(12, 2, 1, 1)
        )
        == 12
    )


def test_tiny_weights_stay_if_large_ones_follow():
    v = scale_rows(random_floats(6, 12, 3, 3), np.s_[:, :4], 1e32)
    assert count_live_channels(v=v, b=np.zeros(12, np.float32)) == 12


def test_tiny_weights_stay_where_they_scale_an_input_in_large_units():
    w = np.eye(12, 5, dtype=np.float32)[..., None, None]
    w[4:, 4] = 1
    x = scale_rows(random_floats(2, 5, 7, 7), np.s_[:, :4], 1e19)
    assert count_live_channels(w=scale_rows(w, np.s_[:4], 1e-19), x=x, first="Identity") == 12


def test_tiny_weights_stay_if_the_input_is_unbounded():
    assert count_live_channels(first="Identity") == 12


def test_channel_is_removed_if_no_finite_input_affects_the_output():
    assert (
        count_live_channels(
            first="Identity", v=scale_rows(random_floats(6, 12, 3, 3), np.s_[:, :4], 1e-30)
        )
        == 8
    )


def test_one_huge_channel_does_not_make_the_others_negligible():
    assert (
        count_live_channels("m = Tanh(h)", w=scale_rows(random_floats(12, 5, 1, 1), 0, 1e30)) == 12
    )


def test_non_monotonic_epilogue_keeps_a_padded_channel():
    middle = f"p = Conv<group = 12, {PADS[1:]}(h, d) a = Abs(p) s = Sub(top, a) m = Relu(s)"
    ones = {"d": np.ones((12, 1, 3, 3), np.float32), "b": np.ones(12, np.float32)}
    assert count_live_channels(middle, top=7.0, **ones) == 12


def test_product_reduction_keeps_channels():
    v = scale_rows(random_floats(6, 12, 1, 1), np.s_[:, :4], 1e-30)
    b = np.where(np.arange(12) < 4, 4, 0).astype(np.float32)
    assert count_live_channels("m = ReduceProd(h, axes)", v=v, b=b, axes=[2, 3]) == 12


@pytest.mark.parametrize(
    ("pads", "bias", "expected_count"), [("", 900, 8), (PADS, 900, 16), (PADS, -900, 8)]
)
def test_quantized_channel_is_compared_with_its_zero_point(pads, bias, expected_count):
    w = random_integers(-99, 99, 16, 5, 1, 1, dtype=np.int8)
    w[:8] = 0
    graph = optimize_and_check(
        f"""xq = QuantizeLinear(x, s, z) xd = DequantizeLinear(xq, s, z)
        wd = DequantizeLinear(w, s) vd = DequantizeLinear(v, s)
        h = Conv(xd, wd, b) r = Relu(h) q = QuantizeLinear(r, s, z) m = DequantizeLinear(q, s, z)
        y = Conv{pads}(m, vd)""",
        {"x": random_floats(1, 5, 6, 6)},
        s=2.0**-5,
        z=np.int8(-19),
        w=w,
        b=np.full(16, bias / 1024, np.float32),
        v=random_integers(-128, 128, 3, 16, 3, 3, dtype=np.int8),
    )
    assert [op.inputs[0].shape[-1] for op in graph.ops if op.kind == "conv"] == [5, expected_count]
