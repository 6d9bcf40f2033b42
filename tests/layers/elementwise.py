"""Elementwise math, copies, gathers and scatters."""

from functools import partial

import numpy as np
from nbuild.ir.dtypes import ALL_TYPES, BOOL, F16, F32, I8, I32, I64, INTEGERS, U8
from nbuild.ir.expr import (
    BINARY,
    COMPARISONS,
    UNARY,
    call,
    cast,
    const,
    dequantize,
    quantize,
    where,
)
from support.batch import LAYOUTS

from layers.helpers import describe_views, draw_edge_sizes, finish_layer

_BITWISE = {"not", "and", "or", "xor", "shl", "shr"}
_EDGE_MAGNITUDES = [
    0,
    1e-30,
    1e-4,
    0.3,
    0.5,
    1,
    1.5,
    2,
    2.5,
    7,
    19,
    87,
    89,
    105,
    3e4,
    7e4,
    1e30,
    np.inf,
]
EDGE_VALUES = np.array([np.nan, *_EDGE_MAGNITUDES, *(-x for x in _EDGE_MAGNITUDES)], F32)


def add_maps(batch):
    for width, channels, _ in draw_edge_sizes(batch, 24):
        shape = (batch.between(1, 3), width, channels)
        broadcast_shape = tuple(batch.pick(length, 1) for length in shape)
        views = batch.any_input(shape), batch.any_input(shape), batch.any_input(broadcast_shape)
        finish_layer(batch, describe_views(*views), batch.map(lambda a, b, c: a * b - c, *views))
    batch.expect("rank 0", batch.map(lambda a: a + 1, batch.input(())))
    mask, x = batch.input((5, 1, 13), BOOL), batch.input((5, 3, 13))
    batch.expect("a mask", batch.map(lambda m, v: where(m, v, -1e9), mask, x), each=True)


def add_float_operators(batch):
    """Add every float32 operator, on ordinary and on edge-case arguments."""
    for name in sorted(UNARY - _BITWISE):
        x = batch.given(np.concatenate([EDGE_VALUES, batch.random(200) * 3]))
        batch.expect(name, batch.map(partial(call, name), x), tolerance=3e-6, each=True)
    for name in sorted((BINARY | COMPARISONS) - _BITWISE):
        a, b = (batch.given(x.ravel()) for x in np.meshgrid(EDGE_VALUES, EDGE_VALUES))
        batch.expect(name, batch.map(partial(call, name), a, b), tolerance=1e-5, each=True)


def add_conversions(batch):
    for dtype in ALL_TYPES:
        convert = partial(cast, dtype=dtype)
        y = batch.map(convert, batch.given(EDGE_VALUES), dtype=dtype)
        batch.expect(f"to {dtype}", y, tolerance=0)
        y = batch.map(partial(cast, dtype=F32), batch.input((37,), dtype), dtype=F32)
        batch.expect(f"from {dtype}", y, tolerance=0)
    for dtype in (I8, U8):
        parameters = {"scale": const(0.25, F32), "zero_point": const(3, dtype)}
        x = batch.given(np.concatenate([EDGE_VALUES, np.arange(-300, 600, dtype=F32) / 8]))
        batch.expect(f"quantize to {dtype}", batch.map(partial(quantize, **parameters), x))
        y = batch.map(partial(dequantize, **parameters), batch.input((3, 37), dtype))
        batch.expect(f"dequantize {dtype}", y, tolerance=0)


def add_integer_operators(batch):
    for name in sorted(BINARY | COMPARISONS):
        dtype = batch.pick(I8, U8, I32, I64, *INTEGERS)
        limits = np.iinfo(dtype)
        extremes = np.array([limits.min, limits.min + 1, limits.max], dtype)
        values = np.append(np.array([0, 1, 2, 7, 8, 33, 64, -1, -2]).astype(dtype), extremes)
        a, b = (batch.given(x.ravel()) for x in np.meshgrid(values, values))
        batch.expect(f"{name} of {dtype}", batch.map(partial(call, name), a, b))
    for name in ("and", "or", "xor", "eq", "lt", "le"):
        a, b = batch.input((3, 11), BOOL), batch.input((3, 11), BOOL)
        batch.expect(f"{name} of bools", batch.map(lambda x, y, f=name: ~call(f, x, y), a, b))
    for dtype in (F32, I8, I64):
        x, y = batch.input((19,), dtype), batch.input((19,), dtype)
        batch.expect(
            f"cast comparison of {dtype}", batch.map(lambda v, w: cast(v < w, v.dtype), x, y)
        )
        x, y = batch.input((19,), dtype), batch.input((19,), BOOL)
        batch.expect(
            f"select of {dtype}", batch.map(lambda v, c: where(c, call("abs", v), -v), x, y)
        )


def add_copies(batch):
    for width, channels, _ in draw_edge_sizes(batch, 24):
        dtype = batch.pick(F32, F32, F32, F16, I8, I64, BOOL)
        x = batch.input((2, width, channels), dtype, batch.pick("transposed", *LAYOUTS))
        batch.expect(describe_views(x), x, tolerance=0)
    for dtype in ALL_TYPES:
        parts = [batch.input((3, 5), dtype), batch.weights((1, 1), dtype).broadcast((3, 2))]
        batch.expect(f"padded {dtype}", batch.concat(parts, 1), tolerance=0)


def _draw_indices(batch, shape, extent):
    return batch.given(batch.rng.integers(-extent, extent, shape).astype(batch.pick(I32, I64)))


def add_lookups(batch):
    for width, channels, count in draw_edge_sizes(batch, 10):
        dtype, axis = batch.pick(F32, F32, F32, F16, U8, I64), batch.pick(0, 1)
        table = batch.pick(batch.any_input, batch.weights)((width, channels), dtype)
        other_extent = batch.pick(1, table.shape[1 - axis])
        indices = _draw_indices(
            batch, (other_extent, count) if axis else (count, other_extent), table.shape[axis]
        )
        batch.expect(
            f"gather {describe_views(table, indices)}",
            batch.gather(table, axis, indices),
            tolerance=0,
        )
    for combine in (None, "add", "mul", "min", "max"):
        for dtype in (F32, batch.pick(F16, I8, I64)):
            x, updates = batch.any_input((5, 6), dtype), batch.any_input((4, 9), dtype)
            y = batch.scatter(x, 1, _draw_indices(batch, (4, 9), 6), updates, combine)
            batch.expect(f"scatter {combine} {describe_views(x, updates)}", y)


FAMILIES = {
    "maps": add_maps,
    "functions": add_float_operators,
    "conversions": add_conversions,
    "integers": add_integer_operators,
    "copies": add_copies,
    "lookups": add_lookups,
}
