import numpy as np
import pytest
from layers.helpers import add_integer_op, describe_views, finish_layer
from nbuild.backends.neon.toom_cook import (
    list_float_transforms,
    list_integer_transforms,
    list_long_transforms,
)
from nbuild.ir import ops
from nbuild.ir.dtypes import F16, F32, I8, I32
from nbuild.ir.tensor import constant
from support.neon import (
    TARGETS,
    add_conv,
    build_and_check,
    force_winograd,
    make_batch,
    make_random_window,
    requantize,
)

TRANSFORMS = [transform for taps in range(1, 6) for transform in list_float_transforms(taps)]
TRANSFORMS += [transform for taps in range(3, 10) for transform in list_long_transforms(taps)]


@pytest.mark.parametrize("transform", TRANSFORMS + list_integer_transforms(3), ids=repr)
def test_transform_computes_correlation(transform):
    random = np.random.default_rng(0)
    x, taps = (
        random.standard_normal(transform.point_count),
        random.standard_normal(transform.tap_count),
    )

    def combine(terms):
        return sum(factor * value for factor, value in terms)

    products = transform.compute_filter_matrix() @ taps * transform.transform_input(x, combine)
    expected = np.correlate(x, taps) * transform.gain
    np.testing.assert_allclose(transform.transform_output(products, combine), expected, atol=1e-10)


def add_conv_layer(batch, size, dtype):
    min_extent = 13 if dtype == F16 else 1  # in fp16, a small image never takes six points
    space = (batch.between(min_extent, min_extent + 10), batch.between(min_extent, min_extent + 12))
    shape = (batch.pick(1, 2), *space, batch.between(8, 19))
    x = batch.any_input(shape, dtype)
    window, space = make_random_window(batch, x, size)
    return f"{describe_views(x)} {window}", add_conv(batch, x, batch.between(8, 19), window, space)


def count_winograd_stages(stages):
    return sum("winograd_input" in name for name in stages)


@pytest.mark.parametrize(("target", "dtype"), [("aarch64", F32), ("rpi5", F16)])
def test_floats(target, dtype, tmp_path):
    batch = make_batch(target)
    for size in [(3, 3), (3, 3), (1, 3), (3, 1), (2, 2), (4, 2), (5, 5), (1, 4), (5, 1)]:
        finish_layer(
            batch, *add_conv_layer(batch, size, dtype), tolerance=5e-2 if dtype == F16 else None
        )
    precision = "fp16" if dtype == F16 else "fp32"
    stages = build_and_check(batch, target, tmp_path, force_winograd(batch), precision=precision)
    assert count_winograd_stages(stages) == len(batch.layers)


@pytest.mark.parametrize("target", TARGETS)
def test_integers_are_exact(target, tmp_path):
    batch = make_batch(target)
    for index, size in enumerate([(3, 3), (3, 3), (1, 3), (3, 1)]):
        name, accumulators = add_conv_layer(batch, size, I8)
        batch.expect(name, requantize(batch, accumulators, 100) if index % 2 else accumulators)
    # The largest transformed inputs and filters, and the largest sum that Winograd accepts.
    signs = np.outer([1, 1, -1, -1, 1, 1], [1, 1, -1, -1, 1, 1])
    for values, zero_point in [
        (np.where(signs > 0, 127, -128), -128),
        (np.full((6, 6), -128), 127),
    ]:
        x = batch.given(np.broadcast_to(values[None, ..., None], (1, 6, 6, 114)).astype(I8))
        inputs = (x, constant(np.full((8, 3, 3, 114), -128, I8)), constant(np.zeros(8, I32)))
        options = {
            "window": ops.Window((3, 3), (1, 1), (1, 1), (0, 0)),
            "input_zero_point": zero_point,
        }
        batch.expect("extremes", add_integer_op(batch, ops.Conv, inputs, (1, 4, 4, 8), **options))
    assert count_winograd_stages(
        build_and_check(batch, target, tmp_path, force_winograd(batch))
    ) == len(batch.layers)


def test_int8_sum_that_could_wrap_uses_direct_convolution(tmp_path):
    batch = make_batch("aarch64")
    x = batch.given(np.full((1, 6, 6, 120), -128, I8))
    inputs = (x, constant(np.full((8, 3, 3, 120), -128, I8)), constant(np.zeros(8, I32)))
    options = {"window": ops.Window((3, 3), (1, 1), (1, 1), (0, 0)), "input_zero_point": 127}
    batch.expect("long", add_integer_op(batch, ops.Conv, inputs, (1, 4, 4, 8), **options))
    assert not count_winograd_stages(
        build_and_check(batch, "aarch64", tmp_path, force_winograd(batch))
    )
