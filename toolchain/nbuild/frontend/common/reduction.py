"""Reductions and prefix scans. A reduced axis stays, with length one."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np

from nbuild.frontend.common.axes import orient_vector
from nbuild.frontend.common.constants import generate_indices
from nbuild.frontend.common.elementwise import extend_to_integers, is_nan, sqrt
from nbuild.frontend.common.movement import pad
from nbuild.ir.builder import Builder
from nbuild.ir.dims import maximum, minimum
from nbuild.ir.dtypes import F64, FLOATS, I32, I64
from nbuild.ir.expr import Expr, call, const, where
from nbuild.ir.tensor import View, constant


def reduce_mean(builder: Builder, x: View, axes: Sequence[int]) -> View:
    """The mean of no elements, which ONNX leaves undefined, is 0 as in ONNX Runtime."""
    total = builder.reduce(x, "add", axes)
    count = maximum(math.prod(x.shape[axis] for axis in axes), 1)
    return total if count == 1 else builder.map(lambda v: v / count, total)


def reduce_l1(builder: Builder, x: View, axes: Sequence[int]) -> View:
    return builder.reduce(builder.map(partial(call, "abs"), x), "add", axes)


def reduce_sum_square(builder: Builder, x: View, axes: Sequence[int]) -> View:
    return builder.reduce(builder.map(lambda v: v * v, x), "add", axes)


def reduce_l2(builder: Builder, x: View, axes: Sequence[int]) -> View:
    scaled, scale = rescale_for_norm(builder, _promote_integers(builder, x), axes)
    total = reduce_sum_square(builder, scaled, axes)
    return builder.cast(builder.map(lambda v, factor: sqrt(v) / factor, total, scale), x.dtype)


def reduce_log_sum(builder: Builder, x: View, axes: Sequence[int]) -> View:
    return builder.map(extend_to_integers(partial(call, "log")), builder.reduce(x, "add", axes))


def reduce_log_sum_exp(builder: Builder, x: View, axes: Sequence[int]) -> View:
    real = _promote_integers(builder, x)
    largest = builder.reduce(real, "max", axes)
    offset = builder.map(lambda v: where(call("abs", v) < math.inf, v, 0), largest)
    exponentials = builder.map(lambda v, shift: call("exp", v - shift), real, offset)
    total = builder.reduce(exponentials, "add", axes)
    result = builder.map(lambda v, shift: call("log", v) + shift, total, offset)
    return builder.cast(result, x.dtype)


def _promote_integers(builder: Builder, x: View) -> View:
    return x if x.dtype in FLOATS else builder.cast(x, F64)


def rescale_for_norm(builder: Builder, x: View, axes: Sequence[int]) -> tuple[View, View]:
    """Return `x * scale` and `scale`, a power of two that keeps squares along `axes` in range.

    `scale` is 1 unless the largest magnitude is outside 2^-40 to 2^40 (in float32).
    """
    exponent = np.finfo(x.dtype).maxexp
    limit, factor = 2.0 ** (exponent * 5 // 16), 2.0 ** (exponent * 11 // 16)

    def select_scale(abs_max: Expr) -> Expr:
        is_tiny = (abs_max > 0) & (abs_max < 1 / limit)
        return where(abs_max > limit, 1 / factor, where(is_tiny, factor, const(1, abs_max.dtype)))

    abs_max = builder.reduce(builder.map(partial(call, "abs"), x), "max", axes)
    scale = builder.map(select_scale, abs_max)
    return builder.map(Expr.__mul__, x, scale), scale


def find_extremum_index(
    builder: Builder, x: View, kind: Literal["min", "max"], axis: int, select_last: bool = False
) -> View:
    """NumPy's `argmin` or `argmax`."""
    return find_index(builder, x, builder.reduce(x, kind, [axis]), axis, select_last)


def find_index(
    builder: Builder, x: View, target: View, axis: int, select_last: bool = False
) -> View:
    """Return the first (or last) int64 index along `axis` where `x` equals `target` or is NaN."""
    length = x.shape[axis]
    if not length:
        raise ValueError(f"the input must not be empty on axis {axis}; got shape {list(x.shape)}")

    def select_match(value: Expr, expected: Expr, index: Expr) -> Expr:
        is_match = call("eq", value, expected)
        if value.dtype in FLOATS:
            is_match |= is_nan(value)
        return where(is_match, index, 0 if select_last else length - 1)

    indices = orient_vector(generate_indices(builder, length, I32), axis, x.rank)
    matches = builder.map(select_match, x, target, indices)
    return builder.cast(builder.reduce(matches, "max" if select_last else "min", [axis]), I64)


def prefix_scan(
    builder: Builder,
    x: View,
    axis: int,
    combine: Literal["add", "mul"],
    is_exclusive: bool,
    is_reversed: bool,
) -> View:
    """Return the cumulative sum or product along `axis`."""
    terms = x.flip(axis) if is_reversed else x
    if is_exclusive and x.size:
        identity = constant(combine == "mul", x.dtype)
        leading = tuple(minimum(n, 1) if other == axis else 0 for other, n in enumerate(x.shape))
        all_but_last = terms.slice(axis, 0, maximum(x.shape[axis] - 1, 0))
        terms = pad(builder, all_but_last, leading, (0,) * x.rank, identity)
    result = builder.cumulate(terms, axis, combine)
    return result.flip(axis) if is_reversed else result
