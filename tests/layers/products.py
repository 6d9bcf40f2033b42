"""Convolutions and matrix products."""

import math

import numpy as np
from nbuild.ir import ops
from nbuild.ir.dtypes import BF16, F16, F32, F64, I8, I32, I64, U8
from nbuild.ir.tensor import constant

from layers.helpers import (
    add_integer_op,
    describe_views,
    draw_edge_sizes,
    draw_window,
    finish_layer,
    requantize,
)


def _add_conv(
    batch,
    output_shape,
    depth,
    filter_count,
    groups=1,
    size=None,
    is_typical=False,
    dtype=F32,
    has_constant_weights=True,
):
    window, input_shape = draw_window(batch, output_shape, size, is_typical)
    x = batch.any_input((batch.pick(1, 1, 2), *input_shape, depth * groups), dtype)
    make_operand = batch.weights if has_constant_weights else batch.any_input
    weights = make_operand((filter_count, *window.size, depth), dtype)
    bias = make_operand((filter_count,), dtype)
    y = batch.conv(x, weights, batch.pick(bias, bias, None), window, output_shape, groups)
    finish_layer(batch, f"{describe_views(x)} {window} in {groups} groups", y)


def add_pointwise_layers(batch):
    for width, depth, filter_count in draw_edge_sizes(batch):
        _add_conv(
            batch, (batch.between(1, 3), width), depth, filter_count, size=(1, 1), is_typical=True
        )
    for rows, depth, filter_count in [(1, 300, 70), (2, 1, 129), (67, 130, 50), (9, 1100, 20)]:
        x = batch.input((rows, depth))
        finish_layer(
            batch, describe_views(x), batch.matmul(x, batch.weights((depth, filter_count)))
        )


def add_dense_layers(batch):
    for width, depth, filter_count in draw_edge_sizes(batch):
        size = batch.pick((3, 3), None)
        output_shape = (batch.between(1, 6), width)
        _add_conv(batch, output_shape, depth, filter_count, size=size, is_typical=bool(size))
    _add_conv(batch, (9, 13), 3, 16, size=(7, 7), is_typical=True)
    for output_shape, depth, filter_count in [((14, 14), 32, 32), ((11, 19), 20, 35)]:
        x = batch.input((1, *output_shape, depth))
        window = ops.Window((3, 3), (1, 1), (1, 1), (1, 1))
        y = batch.conv(x, batch.weights((filter_count, 3, 3, depth)), None, window, output_shape)
        finish_layer(batch, describe_views(x), y)


def add_depthwise_layers(batch):
    for width, channels, _ in draw_edge_sizes(batch):
        size = batch.pick((3, 3), (3, 3), (5, 5), None)
        output_shape = (batch.between(1, 6), width)
        _add_conv(batch, output_shape, 1, channels, channels, size, is_typical=bool(size))


def add_other_convolutions(batch):
    for width, _, _ in draw_edge_sizes(batch, 12):
        groups, depth = batch.between(2, 5), batch.between(1, 9)
        filters_per_group = batch.between(1, 9)
        _add_conv(batch, (batch.between(1, 3), width), depth, groups * filters_per_group, groups)
    for width, depth, filter_count in draw_edge_sizes(batch, 4):
        _add_conv(batch, (width,), depth, filter_count)
        _add_conv(batch, (2, width), depth, filter_count, has_constant_weights=False)
    _add_conv(batch, (2, 3, 5), 3, 6)
    _add_conv(batch, (3, 2, 4), 1, 5, groups=5)
    _add_conv(batch, (2, 2, 2, 2), 2, 4, groups=2)
    for dtype in (F16, BF16, F64):
        _add_conv(batch, (3, 5), 6, 9, dtype=dtype)
        _add_conv(batch, (3, 5), 1, 9, groups=9, dtype=dtype)
    x = batch.input((3, 0))
    batch.expect("no terms", batch.matmul(x, batch.input((0, 5))))


def add_inverted_residuals(batch):
    """Add expand, depthwise and project convolutions, which a backend may fuse."""
    pointwise_window = ops.Window.make_pointwise()

    def make_weights(*shape):  # activations stay near 1, so that a clamp hides no error
        return constant(batch.random(shape) / F32.type(math.sqrt(math.prod(shape[1:]))))

    for width, depth, filter_count in draw_edge_sizes(batch, 5):
        output_shape, expanded_depth = (batch.between(4, 12), width), 4 * depth
        window, input_shape = draw_window(batch, output_shape, (3, 3), is_typical=True)
        x = batch.input((1, *input_shape, depth))
        weights, bias = make_weights(expanded_depth, 1, 1, depth), batch.weights((expanded_depth,))
        y = batch.conv(x, weights, bias, pointwise_window, input_shape)
        y = batch.map(lambda v: v * v, y)
        weights = make_weights(expanded_depth, 3, 3, 1)
        y = batch.conv(y, weights, None, window, output_shape, expanded_depth)
        weights = make_weights(filter_count, 1, 1, expanded_depth)
        y = batch.conv(y, weights, None, pointwise_window, output_shape)
        finish_layer(batch, f"{describe_views(x)} {window}", y)


def add_matmuls(batch):
    for rows, depth, columns in draw_edge_sizes(batch):
        batch_shape = batch.pick((), (), (3,), (2, 2))
        a = batch.any_input((*batch_shape, rows, depth))
        b = batch.any_input((*batch.pick(batch_shape, ()), depth, columns))
        finish_layer(batch, describe_views(a, b), batch.matmul(a, b))
    for dtype in (F16, F64, I32, I64):
        a, b = batch.input((5, 7), dtype), batch.input((7, 3), dtype)
        batch.expect(describe_views(a, b), batch.matmul(a, b))


def add_fp16_products(batch):
    """These are built with precision fp16, so a backend may multiply in fp16."""
    for width, depth, filter_count in [*draw_edge_sizes(batch, 18), (5, 200, 24)]:
        kind = batch.pick("pointwise", "dense", "depthwise", "matmul")
        size = (1, 1) if kind == "pointwise" else batch.pick((3, 3), None)
        groups, depth = (filter_count, 1) if kind == "depthwise" else (1, depth)
        if kind == "matmul":
            x = batch.any_input((2, width, depth), F16)
            y = batch.matmul(x, batch.any_input((2, depth, filter_count), F16))
        else:
            output_shape = (batch.between(1, 4), width)
            window, input_shape = draw_window(batch, output_shape, size, is_typical=bool(size))
            x = batch.any_input((1, *input_shape, depth * groups), F16)
            weights = batch.random((filter_count, *window.size, depth)) / math.sqrt(
                window.tap_count * depth
            )
            bias = batch.weights((filter_count,), F16)
            y = batch.conv(x, constant(weights, F16), bias, window, output_shape, groups)
        finish_layer(batch, f"{kind} {describe_views(x)}", y, tolerance=1e-2)


def add_integer_products(batch):
    for width, depth, filter_count in draw_edge_sizes(batch):
        kind, dtype = batch.pick("pointwise", "dense", "depthwise"), batch.pick(I8, U8)
        size = (1, 1) if kind == "pointwise" else batch.pick((3, 3), None)
        groups, depth = (filter_count, 1) if kind == "depthwise" else (1, depth)
        output_shape = (batch.between(1, 3), width)
        window, input_shape = draw_window(batch, output_shape, size, is_typical=bool(size))
        x = batch.any_input((1, *input_shape, depth * groups), dtype)
        weights = batch.weights((filter_count, *window.size, depth), I8)
        bias = constant(batch.rng.integers(-9999, 9999, filter_count), I32)
        options = {
            "window": window,
            "groups": groups,
            "input_zero_point": int(batch.random((), dtype)),
        }
        y = add_integer_op(
            batch, ops.Conv, (x, weights, bias), (1, *output_shape, filter_count), **options
        )
        name = f"{describe_views(x, weights)} {options}"
        if batch.between(0, 3):
            typical_magnitude = 8000 * math.sqrt(window.tap_count * depth)
            batch.expect(name, requantize(batch, y, dtype, typical_magnitude), tolerance=1)
        else:
            batch.expect(name, y)
    for value in (-128, 127):
        x = batch.given(np.full((1, 1, 5, 520), value, I8))
        inputs = (x, constant(np.full((9, 1, 1, 520), -128, I8)), constant(np.zeros(9, I32)))
        y = add_integer_op(
            batch, ops.Conv, inputs, (1, 1, 5, 9), window=ops.Window.make_pointwise()
        )
        batch.expect(f"{value} times -128", y)
    a, b = batch.input((6, 19), U8), batch.input((19, 5), I8)
    batch.expect(describe_views(a, b), add_integer_op(batch, ops.MatMul, (a, b), (6, 5)))


FAMILIES = {
    "pointwise": add_pointwise_layers,
    "dense": add_dense_layers,
    "depthwise": add_depthwise_layers,
    "other_convolutions": add_other_convolutions,
    "inverted_residuals": add_inverted_residuals,
    "matmuls": add_matmuls,
    "fp16": add_fp16_products,
    "integer_products": add_integer_products,
}
