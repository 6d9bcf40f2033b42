"""Random distributions, as functions of uniform numbers.

Element `i` of a result, in row-major order, depends only on the stream and on `i`.
"""

import math
from dataclasses import dataclass

import numpy as np

from nbuild.frontend.common.axes import check_rank
from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent, get_upper_bound
from nbuild.ir.dtypes import F32, I64, U64, DType, get_compute_type
from nbuild.ir.expr import Expr, call, cast, const, where
from nbuild.ir.random import make_derived_key
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import View, constant

_SINE_TERM_COUNT = 6  # the Taylor series is then within 6e-8 on [-pi / 2, pi / 2]


@dataclass(frozen=True)
class RandomStream:
    key: View  # a uint64 scalar, which differs between runs and between iterations
    id: int  # it differs between nodes


def draw_key(builder: Builder) -> View:
    key = builder.empty((), U64)
    builder.add_op(ops.DrawRandomKey(inputs=(), outputs=(key,)))
    return key


def derive_iteration_key(builder: Builder, key: View, iteration: View) -> View:
    return builder.map(lambda key, index: make_derived_key(key, cast(index, U64)), key, iteration)


def draw_uniform(
    builder: Builder, shape: Shape, dtype: DType, low: float, high: float, stream: RandomStream
) -> View:
    """Uniform in [low, high)."""
    largest = np.nextafter(dtype.type(high), dtype.type(low)) if low < high else low

    def scale(u: Expr) -> Expr:
        return call("min", cast(u, get_compute_type(dtype)) * (high - low) + low, float(largest))

    return builder.map(scale, *_draw_unit_uniforms(builder, shape, stream), dtype=dtype)


def draw_normal(
    builder: Builder, shape: Shape, dtype: DType, mean: float, scale: float, stream: RandomStream
) -> View:
    """As `ir.random.generate_normal`, scaled and shifted."""

    def transform(u: Expr, v: Expr) -> Expr:
        u, v = (cast(each, get_compute_type(dtype)) for each in (u, v))
        radius = call("sqrt", call("log", 1 - u) * -2)
        return radius * _approximate_sine((v - 0.5) * math.pi) * scale + mean

    return builder.map(transform, *_draw_unit_uniforms(builder, shape, stream, 2), dtype=dtype)


def draw_bernoulli(
    builder: Builder, probabilities: View, dtype: DType, stream: RandomStream
) -> View:
    (uniform,) = _draw_unit_uniforms(builder, probabilities.shape, stream)
    return builder.map(
        lambda u, p: cast(cast(u, p.dtype) < p, dtype), uniform, probabilities, dtype=dtype
    )


def draw_categorical(
    builder: Builder, logits: View, sample_count: Extent, stream: RandomStream
) -> View:
    """`sample_count` int64 classes for each row of `logits`. One that is not finite is never drawn.

    Each sample is a binary search in the cumulative distribution.
    """
    check_rank("the logits", logits, 2)
    batch_size, class_count = logits.shape
    builder.require_at_most(1, class_count, "the class count must be at least {}; got {}")
    logits = builder.map(
        lambda x: where(call("abs", x) < math.inf, x, -math.inf),
        logits,
        dtype=get_compute_type(logits.dtype),
    )
    cumulative = builder.cumulate(builder.softmax(logits, 1), 1, "add")
    (uniform,) = _draw_unit_uniforms(builder, (batch_size, sample_count), stream)
    total = cumulative.slice(1, class_count - 1, 1)
    target = builder.map(lambda u, total: cast(u, total.dtype) * total, uniform, total)

    def advance_search(classes: View, step: int) -> View:
        probe = builder.map(lambda i: call("min", i + (step - 1), class_count - 1), classes)
        bound = builder.gather(cumulative, 1, probe)
        return builder.map(lambda i, b, t: where(b <= t, i + step, i), classes, bound, target)

    classes = constant(0, I64).broadcast(target.shape)
    for bit in reversed(range((get_upper_bound(class_count) - 1).bit_length())):
        classes = advance_search(classes, 1 << bit)
    return classes


def apply_dropout(
    builder: Builder, x: View, ratio: View, stream: RandomStream
) -> tuple[View, View]:
    """Return the result and the mask of the elements that it keeps. `ratio` is a scalar."""
    (uniform,) = _draw_unit_uniforms(builder, x.shape, stream)
    mask = builder.map(lambda u, ratio: u >= cast(ratio, F32), uniform, ratio)

    def scale(value: Expr, is_kept: Expr, ratio: Expr) -> Expr:
        return value * cast(is_kept, value.dtype) * (1 / (1 - cast(ratio, value.dtype)))

    return builder.map(scale, x, mask, ratio, dtype=x.dtype), mask


def _draw_unit_uniforms(
    builder: Builder, shape: Shape, stream: RandomStream, count: int = 1
) -> list[View]:
    """`count` independent float32 tensors that are uniform in [0, 1)."""
    results = [builder.empty(shape, F32) for _ in range(count)]
    for index, result in enumerate(results):
        flat = builder.reshape(result, (result.size,))
        builder.add_op(ops.Random(inputs=(stream.key,), outputs=(flat,), stream=stream.id ^ index))
    return results


def _approximate_sine(x: Expr) -> Expr:
    """A polynomial, which every backend vectorizes."""
    series, square = const(0, x.dtype), x * x
    for index in reversed(range(_SINE_TERM_COUNT)):
        series = series * square + (-1) ** index / math.factorial(2 * index + 1)
    return series * x
