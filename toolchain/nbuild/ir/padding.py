"""Materializes a window's padding, for kernels that cannot skip taps."""

from collections.abc import Sequence
from dataclasses import replace

from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.expr import Expr
from nbuild.ir.ops import Map, Op, Window, make_copy_op
from nbuild.ir.shapes import Permutation, Shape, invert_permutation
from nbuild.ir.tensor import Tensor, View


def materialize_padding(
    x: View,
    window: Window,
    space: Shape,
    fill: BoundExpr,
    axes: Sequence[int] | None = None,
    order: Permutation | None = None,
) -> tuple[list[Op], View, Window]:
    """Operations that pad an image, their result, and the adjusted window.

    `space` is the output's extent, `fill` a scalar, and `axes` are those of the window to pad.
    With `order`, the result has that memory order, even if there is nothing to pad.
    """
    paddings = {
        axis: window.get_padding(axis, x.shape[axis + 1], space[axis])
        for axis in (range(len(space)) if axes is None else axes)
    }
    if not order and not any(map(any, paddings.values())):
        return [], x, window
    order = order or x.get_memory_order()
    shape = [n + sum(paddings.get(axis - 1, ())) for axis, n in enumerate(x.shape)]
    tensor = Tensor(x.tensor.name, tuple(shape[axis] for axis in order), x.dtype)
    interior = padded = tensor.view().permute(invert_permutation(order))
    fills: list[Op] = []
    pads = list(window.pads)
    for axis, (before, after) in paddings.items():
        length = x.shape[axis + 1]
        sides = (
            interior.slice(axis + 1, 0, before),
            interior.slice(axis + 1, before + length, after),
        )
        fills += (_make_fill_op(side, fill.expr, fill.operands) for side in sides if side.size)
        interior = interior.slice(axis + 1, before, length)
        pads[axis] -= before
    return [*fills, make_copy_op(x, interior)], padded, replace(window, pads=tuple(pads))


def _make_fill_op(destination: View, expr: Expr, scalars: Sequence[View]) -> Map:
    inputs = tuple(scalar.broadcast(destination.shape) for scalar in scalars)
    return Map(inputs=inputs, outputs=(destination,), expr=expr)
