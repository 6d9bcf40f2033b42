"""The steps of batch, layer, Lp and local response normalization."""

from collections.abc import Sequence

from nbuild.frontend.common.axes import check_min_rank, extend_rank
from nbuild.frontend.common.elementwise import raise_to_constant, sqrt
from nbuild.frontend.common.movement import reshape_axes
from nbuild.frontend.common.reduction import (
    reduce_l1,
    reduce_mean,
    reduce_sum_square,
    rescale_for_norm,
)
from nbuild.ir.builder import Builder
from nbuild.ir.expr import call, where
from nbuild.ir.ops import Window
from nbuild.ir.shapes import invert_permutation
from nbuild.ir.tensor import View

_MAX_LRN_SIZE = (1 << 30) - 1  # indices must fit 32 bits


def apply_affine(builder: Builder, x: View, scale: View, bias: View | None) -> View:
    x, *parameters = builder.align_extents([x, *filter(None, (scale, bias))])
    operands = [builder.cast(each, x.dtype).broadcast(x.shape) for each in parameters]
    return builder.map(lambda v, a, b=None: v * a if b is None else v * a + b, x, *operands)


def standardize(
    builder: Builder, x: View, axis: int, epsilon: float, subtracts_mean: bool = True
) -> View:
    """Normalize over `axis` and all later axes."""
    # The order of the elements does not matter, so flatten the axes in their memory order.
    order = [*range(axis), *(each for each in x.get_memory_order() if each >= axis)]
    permuted = x.permute(order)
    rows = reshape_axes(builder, permuted, axis, x.rank)
    normalized = builder.normalize(rows, axis, epsilon, subtracts_mean)
    return builder.reshape(normalized, permuted.shape).permute(invert_permutation(order))


def compute_moments(builder: Builder, x: View, axes: Sequence[int]) -> tuple[View, View]:
    """Return the mean and the biased variance."""
    mean = reduce_mean(builder, x, axes)
    squared_deviations = builder.map(lambda v, m: (v - m) * (v - m), x, mean)
    return mean, reduce_mean(builder, squared_deviations, axes)


def batch_norm(
    builder: Builder, x: View, scale: View, bias: View, mean: View, variance: View, epsilon: float
) -> View:
    """The axes of the parameters start at axis 1 of `x`."""
    factor = builder.map(lambda s, v: s / sqrt(v + epsilon), scale, variance)
    shift = builder.map(lambda b, m, f: b - m * f, bias, mean, factor)
    return apply_affine(builder, x, extend_rank(factor, x.rank - 1), extend_rank(shift, x.rank - 1))


def lp_normalize(builder: Builder, x: View, axis: int, p: int) -> View:
    """Divide `x` by its L1 or L2 norm along `axis`. A zero norm gives zeros."""
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2; got {p}")
    scaled, _ = rescale_for_norm(builder, x, [axis])
    if p == 1:
        norm = reduce_l1(builder, scaled, [axis])
    else:
        norm = builder.map(sqrt, reduce_sum_square(builder, scaled, [axis]))
    return builder.map(lambda v, n: where(call("eq", n, 0), 0, v / n), scaled, norm)


def local_response_norm(
    builder: Builder, x: View, size: int, alpha: float, beta: float, bias: float
) -> View:
    """Return `x * (bias + alpha * s) ** -beta`, where `s` sums the squares of `size` channels."""
    if not 1 <= size <= _MAX_LRN_SIZE:
        raise ValueError(f"size must be in [1, {_MAX_LRN_SIZE}]; got {size}")
    check_min_rank("the input", x, 2)
    squares = reshape_axes(builder, builder.map(lambda v: v * v, x), 2, x.rank)
    window = Window((size,), (1,), (1,), ((size - 1) // 2,))
    sums = builder.reshape(builder.pool(squares, "add", window, x.shape[1:2]), x.shape)
    return builder.map(lambda v, s: v * raise_to_constant(s * alpha + bias, -beta), x, sums)
