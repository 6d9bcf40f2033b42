"""Pooling, reductions, normalizations, resampling, scans and sorts."""

import numpy as np
from nbuild.ir import ops
from nbuild.ir.dtypes import ALL_TYPES, BF16, BOOL, F16, F32, F64, I8, I32, U8
from nbuild.ir.expr import call
from nbuild.ir.tensor import constant

from layers.helpers import (
    add_integer_op,
    describe_views,
    draw_edge_sizes,
    draw_window,
    finish_layer,
)


def add_pools(batch):
    for width, channels, _ in draw_edge_sizes(batch, 20):
        output_shape, combine = (batch.between(1, 4), width), batch.pick("add", "max")
        size = batch.pick((2, 2), (3, 3), None, None)
        window, input_shape = draw_window(batch, output_shape, size, is_typical=bool(size))
        x = batch.any_input((batch.pick(1, 2), *input_shape, channels))
        finish_layer(
            batch,
            f"{combine} {describe_views(x)} {window}",
            batch.pool(x, combine, window, output_shape),
        )
    for output_shape, dtype in [
        ((7,), F32),
        ((2, 3, 4), F32),
        ((3, 4), F16),
        ((3, 4), I8),
        ((3, 4), U8),
    ]:
        window, input_shape = draw_window(batch, output_shape)
        x = batch.input((1, *input_shape, 19), dtype)
        batch.expect(
            f"max {describe_views(x)} {window}", batch.pool(x, "max", window, output_shape)
        )
    for dtype in (I8, U8):
        window, input_shape = draw_window(batch, (3, 4))
        x = batch.input((1, *input_shape, 19), dtype)
        options = {"window": window, "combine": "add", "input_zero_point": 37}
        batch.expect(
            describe_views(x), add_integer_op(batch, ops.Pool, (x,), (1, 3, 4, 19), **options)
        )


def add_reductions(batch):
    for width, channels, _ in draw_edge_sizes(batch, 24):
        x = batch.any_input((batch.between(1, 3), width, channels))
        combine = batch.pick("add", "add", "min", "max")
        axes = batch.pick([0], [1], [2], [0, 1], [1, 2], [0, 2], [0, 1, 2])
        finish_layer(
            batch, f"{combine} {axes} of {describe_views(x)}", batch.reduce(x, combine, axes)
        )
    for dtype in ALL_TYPES:
        x, combine = batch.input((3, 6), dtype), batch.pick("add", "mul")
        if dtype != BOOL:
            batch.expect(f"{combine} of {dtype}", batch.reduce(x, combine, [1]))
        x, combine = batch.input((3, 6), dtype), batch.pick("min", "max")
        batch.expect(f"{combine} of {dtype}", batch.reduce(x, combine, [0]))
    for combine in ("add", "mul", "min", "max"):
        batch.expect(f"{combine} of an empty axis", batch.reduce(batch.input((3, 0)), combine, [1]))
        for axis in (0, 1):
            x = batch.given(np.where(np.eye(9, 11, 3), np.nan, batch.random((9, 11))))
            batch.expect(f"{combine} with NaN along {axis}", batch.reduce(x, combine, [axis]))
    for shape, axis in [((200_000,), 0), ((30_000, 4), 0)]:
        x = batch.given(np.full(shape, 0.1, F32))
        batch.expect(f"a long sum of {shape}", batch.reduce(x, "add", [axis]))


def add_normalizations(batch):
    for width, channels, _ in draw_edge_sizes(batch, 14):
        x, axis = batch.any_input((width, channels)), batch.pick(0, 1, 1)
        is_log = batch.pick(False, False, True)
        finish_layer(
            batch, f"softmax {axis} {is_log} of {describe_views(x)}", batch.softmax(x, axis, is_log)
        )
        x, subtracts_mean = batch.any_input((width, channels + 2)), batch.pick(True, True, False)
        y = batch.normalize(x, 1, 1e-3, subtracts_mean)
        finish_layer(batch, f"normalize {subtracts_mean} of {describe_views(x)}", y)
    for dtype in (F16, BF16, F64):
        batch.expect(f"softmax of {dtype}", batch.softmax(batch.input((3, 21), dtype), 1))
        batch.expect(f"norm of {dtype}", batch.normalize(batch.input((3, 21), dtype), 0, 1e-5))
    masked = np.where(np.tri(9, 21), batch.random((9, 21)) * 200, -np.inf).astype(F32)
    for is_log in (False, True):
        batch.expect(f"masked softmax {is_log}", batch.softmax(batch.given(masked), 1, is_log))
    logs = batch.softmax(batch.given(np.eye(3, 9, dtype=F32) * 20), 1, log=True)
    y = batch.map(lambda v: call("max", v * 1e8, -2), logs)
    batch.expect("a log probability near zero", y, tolerance=1e-4)
    batch.expect("a long softmax", batch.softmax(batch.input((2, 5001)), 1))
    x = batch.given(batch.random((3, 385)) + 1000)
    batch.expect("a norm with a large mean", batch.normalize(x, 1, 1e-5), tolerance=2e-4)
    batch.expect("a norm of one element", batch.normalize(batch.input((3, 1)), 1, 1e-5))


def add_resamples(batch):
    for width, channels, output_count in draw_edge_sizes(batch, 16):
        x = batch.any_input((2, width, channels), batch.pick(F32, F32, F32, F32, F16))
        axis, tap_count = batch.between(0, 2), batch.pick(1, 2, 4)
        indices = batch.rng.integers(0, x.shape[axis], (output_count, tap_count))
        weights = constant(batch.random((output_count, tap_count)))
        y = batch.resample(x, axis, constant(indices), weights)
        finish_layer(batch, f"{tap_count} taps along {axis} of {describe_views(x)}", y)


def add_scans(batch):
    for dtype in (F32, F32, F16, F64, I32, U8):
        x, axis = batch.any_input((4, 9), dtype), batch.pick(0, 1)
        combine = batch.pick("add", "mul")
        batch.expect(
            f"{combine} along {axis} of {describe_views(x)}", batch.cumulate(x, axis, combine)
        )
    for dtype in ALL_TYPES:
        x, axis = batch.any_input((7, 40), dtype), batch.pick(0, 1)
        count, descending = batch.between(1, x.shape[axis]), batch.pick(False, True)
        batch.expect(f"{count} of {describe_views(x)}", batch.argsort(x, axis, count, descending))
    ties = batch.rng.choice(np.array([0, -0.0, 1, np.inf, -np.inf, np.nan], F32), (3, 50))
    for count in (1, 17, 50):
        for descending in (False, True):
            y = batch.argsort(batch.given(ties), 1, count, descending)
            batch.expect(f"{count} ties, descending {descending}", y)


FAMILIES = {
    "pools": add_pools,
    "reductions": add_reductions,
    "normalizations": add_normalizations,
    "resamples": add_resamples,
    "scans": add_scans,
}
