"""Packs the right-hand matrix of an int8 MatMul at run time, in the layout of constant weights."""

import math
from dataclasses import fields, replace
from itertools import product

from nbuild.arithmetic import ceil_div
from nbuild.backends.neon.isa.multiply_accumulate import select_instruction
from nbuild.backends.neon.isa.vector_types import VECTOR_BYTES
from nbuild.backends.neon.kernels.gemm import PackedMatMul
from nbuild.backends.neon.settings import NeonSettings
from nbuild.ir.dims import Dim, Extent
from nbuild.ir.dtypes import I8, I32
from nbuild.ir.expr import const
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Map, MatMul, Op, make_copy_op
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import Tensor, View


def pack_int8_matrices(graph: GraphRewriter, settings: NeonSettings) -> None:
    emulates_dot = select_instruction(I8, settings.target).emulates_dot
    for op in graph:
        if op.backend == settings.backend_id and isinstance(op, MatMul) and op.accumulator == I32:
            graph.replace(op, *_pack_matrix(op, emulates_dot))


def _pack_matrix(op: MatMul, emulates_dot: bool) -> list[Op]:
    """Return strided copies, then the product with their result.

    Its second input is then `[*batch, steps, vectors * 16]`; a vector is 4 rows of 4 columns.
    """
    matrix = op.inputs[1]
    *batch, depth, column_count = matrix.shape
    stored_batch = [n if stride else 1 for n, stride in zip(batch, matrix.strides, strict=False)]
    source = replace(matrix, shape=(*stored_batch, depth, column_count))
    step_count, step_size = ceil_div(depth, 4), ceil_div(column_count, 4) * VECTOR_BYTES
    packed = Tensor(matrix.tensor.name, (*stored_batch, step_count, step_size), I8).view()
    copies: list[Op] = []
    if depth % 4 or column_count % 4:
        copies.append(Map(inputs=(), outputs=(packed,), expr=const(0, I8)))
    pair_stride, column_stride = (8, 2) if emulates_dot else (2, 4)
    strides = (*packed.strides[:-2], step_size, pair_stride, 1, VECTOR_BYTES, column_stride)
    # (first column, [vectors, columns of a vector])
    column_ranges = [(0, (column_count // 4, 4)), (column_count // 4 * 4, (1, column_count % 4))]
    for (first_row, position, rows), (first_column, columns) in product(
        _list_row_ranges(depth), column_ranges
    ):
        if not all((*rows, *columns)):
            continue
        block = source.slice(-2, first_row, math.prod(rows))
        block = block.slice(-1, first_column, math.prod(columns))
        reshaped = block.try_reshape((*stored_batch, *rows, *columns))
        assert reshaped
        offset = first_row // 4 * step_size + position // 2 * pair_stride + position % 2
        destination = View(packed.tensor, reshaped.shape, strides, offset + first_column * 4)
        copies.append(make_copy_op(reshaped, destination))
    copies = [replace(copy, sources=op.sources, backend=op.backend) for copy in copies]
    inputs = (op.inputs[0], packed.broadcast((*batch, *packed.shape[-2:])), *op.epilogue_operands)
    attributes = {field.name: getattr(op, field.name) for field in fields(op)}
    return [*copies, replace(PackedMatMul(**attributes), inputs=inputs)]


def _list_row_ranges(depth: Extent) -> list[tuple[Extent, Extent, Shape]]:
    """Return (first row, its position in its step, [steps, pairs, rows of a pair]) for each."""
    end, remainder = depth // 4 * 4, depth % 4
    ranges: list[tuple[Extent, Extent, Shape]] = [(0, 0, (depth // 4, 2, 2))]
    if isinstance(depth, Dim):  # the kernel masks its inputs of a partial last step
        pair_count = remainder // 2
        last_row = (end + 2 * pair_count, 2 * pair_count, (1, 1, depth % 2))
        return [*ranges, (end, 0, (1, pair_count, 2)), last_row]
    # A partial last step overlaps the previous one, so its rows are at the end of the lane.
    return ranges + [(row, 4 - depth + row, (1, 1, 1)) for row in range(depth // 4 * 4, depth)]
