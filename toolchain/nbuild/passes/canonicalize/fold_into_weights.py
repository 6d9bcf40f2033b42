"""Folds a scale and shift that end an expression into the learned layer that reads its result."""

from dataclasses import replace

import numpy as np

from nbuild.analysis.exactness import Exactness
from nbuild.analysis.weights import MAX_ACCUMULATOR_BIAS
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dtypes import F32, F64
from nbuild.ir.expr import Expr, arg, const
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Conv, Fused, Map, Op
from nbuild.ir.tensor import View, constant

_MIN_SCALE, _MAX_MAGNITUDE = 1e-6, 1e6


def run(graph: GraphRewriter) -> None:
    exactness = Exactness(graph)
    eligible = {op.output for op in graph if exactness.allows_transform(op)}
    for op in graph:
        if (
            isinstance(op, Conv)
            and op.output in eligible
            and (producer := _find_sole_producer(graph, op))
        ):
            _fold_affine_suffix(graph, producer, op)


def _find_sole_producer(graph: GraphRewriter, op: Conv) -> Op | None:
    x, weights, bias = op.inputs[:3]
    has_float_constants = (
        x.dtype == weights.dtype == F32 and weights.is_constant and bias.is_constant
    )
    if not (
        has_float_constants
        and op.reads_once(x.tensor)
        and weights.size
        and graph.get_sole_consumer(x.tensor) is op
    ):
        return None
    producer = graph.get_sole_producer(x.tensor)
    return producer if isinstance(producer, Map | Fused) and x.covers_tensor else None


def _fold_affine_suffix(graph: GraphRewriter, producer: Op, op: Conv) -> None:
    x, weights, bias = op.inputs[:3]
    bound = BoundExpr.from_op(producer)

    def get_channel_values(node: Expr) -> np.ndarray | None:
        if node.op == "const":
            return np.full(op.input_channels, node.value, F64)
        view = bound.views[node.value] if node.op == "arg" else None
        view = view and x.compose_view(producer.output, view)
        values = view.channel_values if view else None
        return None if values is None else np.broadcast_to(values, op.input_channels).astype(F64)

    value, scale, shift = bound.expr, np.ones(op.input_channels), np.zeros(op.input_channels)
    while value.op in ("mul", "add") and (operand := get_channel_values(value.args[1])) is not None:
        scale, shift = (
            (scale * operand, shift) if value.op == "mul" else (scale, shift + scale * operand)
        )
        value = value.args[0]
    is_in_range = np.all(
        (abs(scale) > _MIN_SCALE) & (abs(scale) < _MAX_MAGNITUDE) & (abs(shift) < _MAX_MAGNITUDE)
    )
    if not is_in_range or np.all(scale == 1):
        return
    views = bound.views
    # A large shift would cancel in the sum, and padding must stay zero.
    if shift.any() and (op.has_padding or _is_large_shift(abs(shift).max(), weights)):
        if not (shifted := _add_shift(value, views, shift / scale, x, producer.output)):
            return
        (value, views), shift = shifted, 0 * shift
    filters = weights.array.reshape(
        op.groups, -1, op.window.tap_count, op.input_channels // op.groups
    )
    factors, terms = (each.reshape(op.groups, 1, 1, -1) for each in (scale, shift))
    parameters = (
        constant((filters * factors.astype(F32)).reshape(weights.shape)),
        constant(
            bias.array + (filters.sum(2, F64, keepdims=True) * terms).sum((2, 3)).ravel(), F32
        ),
    )
    graph.replace(producer, BoundExpr(value, views).apply_to(producer))
    graph.replace(op, replace(op, inputs=(x, *parameters, *op.epilogue_operands)))


def _is_large_shift(abs_max: float, weights: View) -> bool:
    gain = np.abs(weights.array).sum(tuple(range(1, weights.rank))).max()
    return abs_max > 1 or abs_max * gain > MAX_ACCUMULATOR_BIAS


def _add_shift(
    value: Expr, views: tuple[View | None, ...], shift: np.ndarray, x: View, written: View
) -> tuple[Expr, tuple[View | None, ...]] | None:
    if np.all(shift == shift[0]):
        return value + const(shift[0], F32), views
    view = written.compose_view(x, constant(shift, F32).broadcast(x.shape))
    return (value + arg(len(views), F32), (*views, view)) if view else None
