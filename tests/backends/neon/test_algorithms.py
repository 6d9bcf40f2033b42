"""Split-K, im2col for wide or shallow windows, and run-time packing of int8 matrices."""

from unittest import mock

import numpy as np
import pytest
from layers.helpers import add_integer_op, describe_views, finish_layer
from nbuild.backends.neon.transforms import direct as direct_algorithm
from nbuild.ir import ops
from nbuild.ir.dtypes import F32, I8, I32
from nbuild.ir.tensor import constant
from support.neon import (
    TARGETS,
    add_conv,
    build_and_check,
    force_direct,
    force_most_kernels,
    make_batch,
    make_random_window,
    requantize,
    write_tiny_cache_target,
)

pytestmark = pytest.mark.parametrize("target", TARGETS)


def add_conv_layer(batch, x, size, filters, groups=1, steps=(1,)):
    strides, dilations = ((batch.pick(*steps), batch.pick(*steps)) for _ in range(2))
    window, space = make_random_window(batch, x, size, strides, dilations)
    y, name = (
        add_conv(batch, x, filters, window, space, groups),
        f"{describe_views(x)} {window} {groups}",
    )
    if x.dtype != I8:
        finish_layer(batch, name, y)
    else:
        term_count = window.tap_count * x.shape[-1] // groups
        batch.expect(name, requantize(batch, y, term_count) if batch.pick(True, False) else y)


def test_split_k(target, tmp_path):
    batch = make_batch(target)
    for dtype, size in [(F32, (1, 1)), (F32, (2, 3)), (I8, (1, 1)), (I8, (3, 2))]:
        x = batch.any_input((2, 5, 6, batch.between(32, 60)), dtype)
        add_conv_layer(batch, x, size, batch.between(3, 20), steps=(1, 2))
    stages = build_and_check(
        batch, write_tiny_cache_target(target, tmp_path), tmp_path, force_most_kernels()
    )
    assert sum(name.startswith(("conv", "pointwise")) for name in stages) >= 2 * len(batch.layers)


def test_cache_blocks_and_panel_groups(target, tmp_path):
    batch = make_batch(target)
    for dtype in (F32, I8):
        for size, groups in [((1, 1), 1), ((3, 1), 1), ((1, 2), 3), ((2, 2), 150)]:
            x = batch.input((2, batch.between(1, 9), 17, max(24, groups)), dtype)
            add_conv_layer(batch, x, size, 150, groups)
    build_and_check(batch, write_tiny_cache_target(target, tmp_path), tmp_path, force_direct())


def test_wide_windows(target, tmp_path):
    batch = make_batch(target)
    for dtype in (F32, I8):
        for channels, groups, taps in [(1, 1, 11), (5, 1, 8), (8, 2, 9), (6, 6, 17), (3, 3, 70)]:
            x = batch.any_input((batch.pick(1, 2), 3, taps + batch.between(5, 30), channels), dtype)
            add_conv_layer(batch, x, (2, taps), 6 if groups != 3 else 3, groups, steps=(1, 1, 2))
        x = batch.any_input((2, 3, 25, 7), dtype)
        window = ops.Window((2, 19), (1, 2), (1, 1), (1, 9))
        combine = "max" if dtype == I8 else batch.pick("add", "max")
        batch.expect(f"{combine} {describe_views(x)}", batch.pool(x, combine, window, (3, 13)))
    with mock.patch.object(
        direct_algorithm, "pad_input_rows", wraps=direct_algorithm.pad_input_rows
    ) as spy:
        build_and_check(batch, target, tmp_path)
    assert spy.call_count >= len(batch.layers) - 2  # short rows may be transposed


def test_longest_window_is_not_transposed(target, tmp_path):
    batch = make_batch(target)
    window = ops.Window((1, 3000), (1, 1), (1, 1), (0, 0))
    batch.expect("long", add_conv(batch, batch.input((1, 9, 3001, 1)), 5, window, (9, 2)))
    build_and_check(batch, target, tmp_path)


def test_shallow_windows(target, tmp_path):
    batch = make_batch(target)
    for taps in (1, 2, 3, 5):
        for channels in (1, 2, 3):
            shape = (batch.pick(1, 2), batch.between(1, 5), batch.between(1, 12), channels)
            planes = batch.input((shape[0], channels, *shape[1:3]), I8).move_axis(1, -1)
            x = planes if batch.pick(True, False) else batch.any_input(shape, I8)
            add_conv_layer(
                batch, x, (batch.between(1, 3), taps), batch.between(1, 9), steps=(1, 1, 1, 2)
            )
    assert sum("_i8_" in name for name in build_and_check(batch, target, tmp_path)) >= len(
        batch.layers
    )


def test_long_shallow_sums_are_exact(target, tmp_path):
    """float32 would round these sums, so they are left to `ref`."""
    batch = make_batch(target)
    x = batch.given(batch.rng.integers(120, 128, (1, 31, 34, 2), I8))
    weights = constant(batch.rng.integers(120, 128, (2, 31, 31, 1), I8))
    options = {"window": ops.Window((31, 31), (1, 1), (1, 1), (0, 0)), "groups": 2}
    inputs = (x, weights, constant([0, 0], I32))
    y = add_integer_op(batch, ops.Conv, inputs, (1, 1, 4, 2), input_zero_point=-128, **options)
    batch.expect("depthwise", y)
    build_and_check(batch, target, tmp_path)


def test_int8_matmul(target, tmp_path):
    batch = make_batch(target)
    for depth, columns in zip(batch.shuffled(range(4, 24), 6), [1, 2, 4, 7, 16, 21], strict=True):
        stack, rows = batch.pick((), (3,), (2, 2)), batch.between(1, 9)
        a = batch.any_input((*stack, rows, depth), I8)
        b = batch.any_input((*stack, depth, columns), I8)
        y = add_integer_op(batch, ops.MatMul, (a, b), (*stack, rows, columns))
        batch.expect(describe_views(a, b), y)
    a, b = (batch.given(np.full(shape, -128, I8)) for shape in [(2, 37), (37, 5)])
    batch.expect("-128 times -128", add_integer_op(batch, ops.MatMul, (a, b), (2, 5)))
    stages = build_and_check(batch, target, tmp_path)
    assert sum(name.startswith("matmul_i8") for name in stages) == len(batch.layers)


def test_adjacent_weights_of_minus_128(target, tmp_path):
    batch = make_batch(target)
    x = batch.given(np.full((1, 3, 5, 6), -128, I8))
    for groups, minimum_indices in [(1, (0, 2)), (1, (3, 5)), (1, (0, 1)), (6, (0,))]:
        weights = np.full((6, 3, 3, 6 // groups), -127, I8)
        weights[..., minimum_indices] = -128
        options = {"window": ops.Window((3, 3), (1, 1), (1, 1), (1, 1)), "groups": groups}
        inputs = (x, constant(weights), constant(np.zeros(6, I32)))
        batch.expect(
            str(minimum_indices), add_integer_op(batch, ops.Conv, inputs, x.shape, **options)
        )
    build_and_check(batch, target, tmp_path)


def test_separable_pooling(target, tmp_path):
    batch = make_batch(target)
    for dtype, combine in [(F32, "add"), (F32, "max"), (I8, "max")]:
        x = batch.any_input((2, 9, 14, batch.between(1, 20)), dtype)
        window = ops.Window((4, 5), (batch.pick(1, 2), 2), (1, batch.pick(1, 2)), (1, 2))
        batch.expect(f"{describe_views(x)} {window}", batch.pool(x, combine, window, (5, 6)))
    stages = build_and_check(batch, target, tmp_path, force_most_kernels())
    assert sum(name.count("pool") for name in stages) == 2 * len(batch.layers)
