"""Det, by Gaussian elimination with partial pivoting. Each loop iteration eliminates a column."""

from nbuild.frontend.common.axes import check_min_rank, extend_rank
from nbuild.frontend.common.constants import arange
from nbuild.frontend.common.loops import LoopResults, emit_loop, select_row
from nbuild.frontend.common.reduction import find_extremum_index
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.registry import register
from nbuild.ir.builder import Builder
from nbuild.ir.expr import Expr, call, where
from nbuild.ir.tensor import View, constant


@register("Det", in_float32=True)
def determinant(node: OnnxNode, x: View) -> View:
    check_min_rank("X", x, 2)
    size = node.builder.require_equal(
        x.shape[-2], x.shape[-1], "X must be square; got {} rows and {} columns"
    )
    x = x.with_extent(-2, size).with_extent(-1, size)
    initial = x.move_axis(-1, 0).move_axis(-1, 0), constant(1, x.dtype).broadcast(x.shape[:-2])
    (_, product), _ = emit_loop(node.builder, size, initial, _eliminate_column)
    return product


def _eliminate_column(builder: Builder, step: View, state: list[View]) -> LoopResults:
    """`state` is the matrices, `[row, column, *batch]`, and the signed product of the pivots."""

    def mask_eliminated(value: Expr, row: Expr, step: Expr) -> Expr:
        return where(row < step, -1, call("abs", value))

    def swap_rows(row: Expr, step: Expr, pivot_index: Expr) -> Expr:
        swapped = where(call("eq", row, pivot_index), step, row)
        return where(call("eq", row, step), pivot_index, swapped)

    def subtract_pivot_row(value: Expr, in_column: Expr, in_row: Expr, pivot: Expr) -> Expr:
        return where(call("eq", pivot, 0), value, value - in_column / pivot * in_row)

    def multiply_pivot(product: Expr, pivot: Expr, step: Expr, pivot_index: Expr) -> Expr:
        return product * where(call("eq", step, pivot_index), pivot, -pivot)

    matrices, product = state
    rows = extend_rank(arange(matrices.shape[0]), matrices.rank - 1)
    column = select_row(builder, matrices.move_axis(1, 0), step)
    magnitudes = builder.map(mask_eliminated, column, rows, step)
    pivot_index = find_extremum_index(builder, magnitudes, "max", 0)
    permutation = builder.map(swap_rows, rows, step, pivot_index)
    matrices = builder.gather(matrices, 0, permutation.unsqueeze(1))
    pivot_column = select_row(builder, matrices.move_axis(1, 0), step).unsqueeze(1)
    pivot_row = select_row(builder, matrices, step)
    pivot = select_row(builder, pivot_row, step)
    product = builder.map(multiply_pivot, product, pivot, step, pivot_index.index(0, 0))
    return [builder.map(subtract_pivot_row, matrices, pivot_column, pivot_row, pivot), product], []
