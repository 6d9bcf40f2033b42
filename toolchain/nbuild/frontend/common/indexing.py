"""Gather and scatter. Constant indices in a regular pattern become views and copies."""

import math
from typing import Literal

import numpy as np

from nbuild.frontend.common.axes import broadcast_to, extend_rank, orient_vector, require_shape
from nbuild.frontend.common.constants import MAX_TABLE_ELEMENTS, generate_indices
from nbuild.frontend.common.movement import (
    Span,
    crop_region,
    reshape_axes,
    take_constant,
    update_region,
)
from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent, is_static, require_static
from nbuild.ir.dtypes import F64, FLOATS, I64, U64
from nbuild.ir.expr import Expr, call, cast, where
from nbuild.ir.shapes import Shape, require_static_shape
from nbuild.ir.tensor import View, constant

# How a scatter combines an update with the existing element. None overwrites it.
ScatterReduction = ops.Combine | Literal["mean"] | None


def take(builder: Builder, x: View, axis: int, indices: View) -> View:
    """NumPy's `take`."""
    flat_indices = builder.reshape(indices, (indices.size,))
    if (
        flat_indices.is_constant
        and flat_indices.is_static
        and flat_indices.max_size <= MAX_TABLE_ELEMENTS
    ):
        result = take_constant(builder, x, axis, flat_indices.array)
    else:
        result = builder.gather(x, axis, orient_vector(flat_indices, axis, x.rank))
    return builder.reshape(result, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def gather_nd(builder: Builder, x: View, indices: View, batch_dims: int) -> View:
    """The last axis of `indices` holds index tuples into the axes of `x` after `batch_dims`."""
    if not 0 <= batch_dims < indices.rank:
        raise ValueError(
            f"batch_dims must be in [0, {indices.rank - 1}] for indices of rank {indices.rank}; "
            f"got {batch_dims}"
        )
    stop = batch_dims + require_static(indices.shape[-1])
    linear = _linearize_indices(builder, indices, x.shape[batch_dims:stop])
    table = reshape_axes(builder, x, batch_dims, stop)
    if not batch_dims:
        return take(builder, table, 0, linear)
    row_indices = extend_rank(reshape_axes(builder, linear, batch_dims, linear.rank), table.rank)
    rows = builder.gather(table, batch_dims, row_indices)
    output_shape = (*rows.shape[:batch_dims], *linear.shape[batch_dims:], *x.shape[stop:])
    return builder.reshape(rows, output_shape)


def scatter_nd(
    builder: Builder, x: View, indices: View, updates: View, reduction: ScatterReduction
) -> View:
    """The last axis of `indices` holds index tuples into the leading axes of `x`."""
    indexed_rank = require_static(indices.shape[-1])
    indexed_shape, row_shape = x.shape[:indexed_rank], x.shape[indexed_rank:]
    updates = require_shape(builder, "updates", updates, (*indices.shape[:-1], *row_shape))
    linear = _linearize_indices(builder, indices, indexed_shape)
    if reduction is None and (region := _match_region(linear, indexed_shape)):
        return update_region(
            builder, x, region, builder.reshape(updates, crop_region(x, region).shape)
        )
    table = reshape_axes(builder, x, 0, len(indexed_shape))
    rows = builder.reshape(updates, (linear.size, *row_shape))
    row_indices = extend_rank(builder.reshape(linear, (linear.size,)), table.rank)
    result = scatter_elements(builder, table, 0, row_indices, rows, reduction)
    return builder.reshape(result, x.shape)


def scatter_elements(
    builder: Builder, x: View, axis: int, indices: View, updates: View, reduction: ScatterReduction
) -> View:
    """NumPy's `put_along_axis`, on a copy. A mean includes the element of `x`, and floors."""
    if reduction != "mean":
        return builder.scatter(x, axis, indices, updates, reduction)

    def divide(total: Expr, count: Expr) -> Expr:
        quotient = total / count
        if x.dtype not in FLOATS:
            quotient -= cast(quotient * count > total, total.dtype)
        return cast(quotient, x.dtype)

    accumulator = F64 if x.dtype in FLOATS else U64 if x.dtype == U64 else I64
    initial, terms = builder.cast(x, accumulator), builder.cast(updates, accumulator)
    totals, one = builder.scatter(initial, axis, indices, terms, "add"), constant(1, accumulator)
    counts = builder.scatter(
        one.broadcast(x.shape), axis, indices, one.broadcast(updates.shape), "add"
    )
    return builder.map(divide, totals, counts, dtype=x.dtype)


def _linearize_indices(builder: Builder, indices: View, shape: Shape) -> View:
    """Convert index tuples into row-major indices. A tuple out of range stays out of range."""
    if len(shape) != indices.shape[-1]:
        raise ValueError(
            f"the last axis of indices must have a length of at most {len(shape)}, the number of "
            f"indexable axes; got shape {list(indices.shape)}"
        )
    if len(shape) < 2:
        return indices.index(-1, 0) if shape else constant(0, I64).broadcast(indices.shape[:-1])

    def linearize(*components: Expr) -> Expr:
        components = tuple(cast(component, I64) for component in components)
        wrapped = [where(i < 0, i + n, i) for i, n in zip(components, shape, strict=True)]
        linear, is_valid = wrapped[0], (wrapped[0] >= 0) & (wrapped[0] < shape[0])
        for index, length in zip(wrapped[1:], shape[1:], strict=True):
            linear, is_valid = linear * length + index, is_valid & (index >= 0) & (index < length)
        return where(is_valid, linear, math.prod(shape))

    return builder.map(linearize, *(indices.index(-1, axis) for axis in range(len(shape))))


def _match_region(linear: View, indexed_shape: Shape) -> list[Span] | None:
    """Return the region whose elements the constant indices list in order, if any."""
    if not (linear.is_constant and linear.size and indexed_shape):
        return None
    if not (linear.is_static and is_static(indexed_shape)):
        return None
    indices, shape = linear.array.reshape(-1), require_static_shape(indexed_shape)
    if indices.min() < 0 or indices.max() >= math.prod(shape):
        return None
    first, last = (np.unravel_index(indices[end], shape) for end in (0, -1))
    region = [range(int(start), int(stop) + 1) for start, stop in zip(first, last, strict=True)]
    if math.prod(map(len, region)) != linear.size:
        return None
    expected = np.ravel_multi_index(np.ix_(*region), shape).reshape(-1)
    spans = [Span(each.start, len(each)) for each in region]
    return spans if np.array_equal(expected, indices) else None


def reverse_sequence(
    builder: Builder, x: View, time_axis: int, batch_axis: int, lengths: View
) -> View:
    """Reverse the first `lengths[b]` steps of each sequence `b`."""

    def reverse_index(step: Expr, length: Expr) -> Expr:
        length = cast(length, I64)
        return where(step < length, length - 1 - step, step)

    steps = orient_vector(generate_indices(builder, x.shape[time_axis]), time_axis, x.rank)
    lengths = orient_vector(
        broadcast_to(builder, "sequence_lens", lengths, (x.shape[batch_axis],)), batch_axis, x.rank
    )
    return builder.gather(x, time_axis, builder.map(reverse_index, steps, lengths))


def one_hot(
    builder: Builder, indices: View, axis: int, depth: Extent, off_value: View, on_value: View
) -> View:
    """Insert a one-hot axis of length `depth`. A negative index counts from the end."""

    def select(index: Expr, position: Expr, off: Expr, on: Expr) -> Expr:
        index = cast(index, I64)
        return where(call("eq", where(index < 0, index + depth, index), position), on, off)

    positions = orient_vector(generate_indices(builder, depth), axis, indices.rank + 1)
    operands = indices.unsqueeze(axis), positions, off_value, on_value
    return builder.map(select, *operands, dtype=on_value.dtype)
