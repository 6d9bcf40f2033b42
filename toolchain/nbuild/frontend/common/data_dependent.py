"""Operators whose result has a length that depends on the values of their inputs."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from nbuild.frontend.common.axes import broadcast_to, check_rank, require_shape
from nbuild.frontend.common.constants import check_table_size, generate_indices
from nbuild.frontend.common.indexing import take
from nbuild.frontend.common.loops import LoopResults, emit_loop, select_row
from nbuild.frontend.common.movement import stack
from nbuild.frontend.common.shape_values import ShapeValues
from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.dims import maximum, minimum
from nbuild.ir.dtypes import BOOL, F32, I32, I64
from nbuild.ir.expr import Expr, call
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import View, constant


class UniqueResult(NamedTuple):
    values: View
    first_indices: View  # for each of `values`, its first index in the input
    inverse: View  # for each element of the input, its index in `values`
    counts: View


def find_nonzero(shape_values: ShapeValues, x: View) -> View:
    """The indices of the nonzero elements in row-major order, as `[x.rank, count]`."""
    return _unravel_indices(shape_values.builder, _find_flat_nonzero(shape_values, x), x.shape)


def compress(shape_values: ShapeValues, x: View, axis: int, condition: View) -> View:
    """Select the indices of `axis` at which the vector `condition` exists and is true."""
    builder = shape_values.builder
    condition = builder.reshape(condition, (condition.size,))
    condition = condition.slice(0, 0, minimum(condition.size, x.shape[axis]))
    return take(builder, x, axis, _find_flat_nonzero(shape_values, condition))


def find_unique(shape_values: ShapeValues, x: View, axis: int, is_sorted: bool) -> UniqueResult:
    """The distinct slices along `axis`, sorted or in order of first occurrence. NaN equals NaN."""
    builder, count, slices = shape_values.builder, x.shape[axis], x.move_axis(axis, 0)
    rows = builder.reshape(slices, (count, math.prod(slices.shape[1:])))
    order = _sort_rows(builder, rows)
    is_first = _mark_first_rows(builder, take(builder, rows, 0, order))
    starts = _find_flat_nonzero(shape_values, is_first)
    stops = builder.concat([starts, builder.evaluate_extents([count])], 0).slice(0, 1, starts.size)
    counts = builder.map(lambda stop, start: stop - start, stops, starts)
    first_indices = take(builder, order, 0, starts)
    ordinals = builder.cumulate(builder.cast(is_first, I64), 0, "add")
    groups = builder.map(lambda ordinal: ordinal - 1, ordinals)
    inverse = take(builder, groups, 0, _argsort(builder, order))
    if not is_sorted:
        reordering = _argsort(builder, first_indices)
        first_indices, counts = (take(builder, y, 0, reordering) for y in (first_indices, counts))
        inverse = take(builder, _argsort(builder, reordering), 0, inverse)
    return UniqueResult(take(builder, x, axis, first_indices), first_indices, inverse, counts)


def convert_centers_to_corners(builder: Builder, boxes: View) -> View:
    """The last axis holds the center and then the size. A negative size gives an empty box."""
    center, size = boxes.slice(-1, 0, 2), boxes.slice(-1, 2, 2)

    def find_corner(sign: int, center: Expr, size: Expr) -> Expr:
        return center + call("max", size, 0) * (sign / 2)

    corners = [builder.map(partial(find_corner, sign), center, size) for sign in (-1, 1)]
    return builder.concat(corners, -1)


def suppress_non_maxima(
    shape_values: ShapeValues,
    boxes: View,
    scores: View,
    is_candidate: View,
    max_count: View,
    iou_threshold: View,
) -> View:
    """The rows (batch, class, box) of the selected boxes, in that order and then by score.

    `boxes` is `[batch, N, 4]`, as in `ops.Suppress`. `scores` is `[batch, classes, N]`, and
    `is_candidate` broadcasts to it. The scalar `max_count` applies to each class.
    """
    check_rank("scores", scores, 3)
    builder, (batch_size, class_count, box_count) = shape_values.builder, scores.shape
    boxes = require_shape(builder, "boxes", boxes, (batch_size, box_count, 4)).unsqueeze(1)
    (limit,) = shape_values.read_extents(builder.reshape(max_count, ()), saturates=True)
    limit = shape_values.bound_extent(minimum(maximum(limit, 0), box_count))
    selected = builder.empty((batch_size, class_count, limit), I32)
    inputs = (
        builder.cast(boxes, F32).broadcast((*scores.shape, 4)),
        builder.cast(scores, F32),
        broadcast_to(builder, "is_candidate", is_candidate, scores.shape),
        builder.cast(builder.reshape(iou_threshold, ()), F32),
    )
    builder.add_op(ops.Suppress(inputs=inputs, outputs=(selected,)))
    slots = _find_flat_nonzero(shape_values, builder.map(lambda index: index >= 0, selected))
    box_indices = take(builder, builder.reshape(selected, (selected.size,)), 0, slots)
    columns = [_unravel_axis(builder, slots, selected.shape, axis) for axis in range(2)]
    return stack(builder, [*columns, builder.cast(box_indices, I64)], 1)


def _find_flat_nonzero(shape_values: ShapeValues, x: View) -> View:
    builder = shape_values.builder
    if x.size == 0 or (x.is_constant and not x.unbroadcast().array.any()):
        return constant([], I64)
    if x.is_constant and x.unbroadcast().array.all():
        return generate_indices(builder, x.size)
    if x.is_constant and x.is_static:
        check_table_size(x.rank, x.max_size)
        return constant(np.flatnonzero(x.array), I64)
    return builder.compact(x, shape_values.make_unique_name())


def _unravel_indices(builder: Builder, flat_indices: View, shape: Shape) -> View:
    if not shape:
        return flat_indices.broadcast((0, flat_indices.size))
    rows = [_unravel_axis(builder, flat_indices, shape, axis) for axis in range(len(shape))]
    return stack(builder, rows, 0)


def _unravel_axis(builder: Builder, flat_indices: View, shape: Shape, axis: int) -> View:
    """The indices along `axis` of row-major indices into `shape`."""
    if shape[axis] == 1:
        return constant(0, I64).broadcast(flat_indices.shape)
    outer_size, inner_size = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])

    def unravel_index(index: Expr) -> Expr:
        index = index if inner_size == 1 else index / inner_size
        return index if outer_size == 1 else call("rem", index, shape[axis])

    return builder.map(unravel_index, flat_indices)


def _argsort(builder: Builder, vector: View) -> View:
    return builder.argsort(vector, 0, vector.size, descending=False)


def _sort_rows(builder: Builder, rows: View) -> View:
    """The stable lexicographic order of a matrix's rows: a radix sort from the last column."""
    row_count, column_count = rows.shape
    if column_count == 0 or row_count == 0:
        return generate_indices(builder, row_count)
    if column_count == 1:
        return _argsort(builder, rows.index(1, 0))
    columns = rows.move_axis(1, 0).flip(0)
    if rows.is_constant and rows.is_static:
        return constant(np.lexsort(columns.array), I64)

    def sort_by_column(body: Builder, column_index: View, carried: list[View]) -> LoopResults:
        (order,) = carried
        keys = take(body, select_row(body, columns, column_index), 0, order)
        return [take(body, order, 0, _argsort(body, keys))], []

    (order,), _ = emit_loop(
        builder, column_count, [generate_indices(builder, row_count)], sort_by_column
    )
    return order


def _mark_first_rows(builder: Builder, rows: View) -> View:
    """Whether each row of a matrix is the first, or differs from its predecessor."""

    def compare_elements(a: Expr, b: Expr) -> Expr:
        return ~call("eq", a, b) & (call("eq", a, a) | call("eq", b, b))

    indices = generate_indices(builder, rows.shape[0])
    predecessors = take(builder, rows, 0, builder.map(lambda index: index - 1, indices))
    differences = builder.map(compare_elements, rows, predecessors, dtype=BOOL)
    differs = builder.reduce(differences, "max", [1]).index(1, 0)
    return builder.map(lambda index, differs: call("eq", index, 0) | differs, indices, differs)
