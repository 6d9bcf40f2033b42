"""Finds the convolutions in which Winograd's transforms would spread an outlier.

A transform mixes all inputs of a tile, so a no-data value such as -9999, 1e20 or NaN leaks into
outputs whose window does not contain it. That is harmless where a learned layer then sums all
pixels and channels, as in a classifier: the outlier dominates that sum in any engine. It shows
where elements reach an output separately, or where the outlier can be saturated or masked first.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from nbuild.analysis.shape_derived import ShapeDerivedTensors
from nbuild.analysis.value_ranges import Interval, bound_expression, get_dtype_range
from nbuild.analysis.weights import is_learned_layer
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dims import get_bounds
from nbuild.ir.dtypes import BOOL, FLOATS, get_compute_type
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Conv, Fused, Map, MatMul, Op, Pool, Reduce, Resample
from nbuild.ir.tensor import Tensor, View

# Next to a value of this magnitude, Winograd's error is about 1e-4 of a result of magnitude one.
OUTLIER_THRESHOLD = 512.0

# An operation amplifies if operands of this magnitude can give a result above the second one.
_ORDINARY_MAGNITUDE, _AMPLIFIED_MAGNITUDE = 16.0, 8192.0
_UNSATURATED = frozenset({"arg", "const", "add", "sub", "mul", "div", "neg", "abs", "max"})


def find_exposed_ops(graph: GraphRewriter) -> set[Op]:
    """The operations after which an error confined to a few pixels can still be observed."""
    tensors, exposed = set(graph.output_tensors), set[Op]()
    derived = ShapeDerivedTensors(graph)
    for op in reversed(list(graph)):
        if _may_saturate(op, derived) or any(view.tensor in tensors for view in op.outputs):
            exposed.add(op)
        mixed = op.inputs[:1] if _mixes_all_pixels(op) else ()
        tensors.update(
            view.tensor
            for view in op.inputs
            if (op in exposed and view not in mixed) or _may_skip_elements(view)
        )
    return exposed


def find_outlier_sources(ops: Sequence[Op]) -> set[Op]:
    """Those that can give an outlier from ordinary operands: a logarithm, a quotient, a fill."""
    writer_counts = Counter(view.tensor for op in ops for view in op.outputs)
    masks = {
        op.output.tensor for op in ops if _is_mask(op) and writer_counts[op.output.tensor] == 1
    }
    return {op for op in ops if _may_create_outlier(op, masks)}


def _is_mask(op: Op) -> bool:
    """Whether `op` converts a condition to 0 or 1."""
    return isinstance(op, Map) and op.expr.op == "cast" and op.expr.args[0].dtype == BOOL


def _may_create_outlier(op: Op, masks: set[Tensor]) -> bool:
    if not isinstance(op, Map | Fused) or op.output.dtype not in FLOATS:
        return False
    bound = BoundExpr.from_op(op)
    result_type = op.accumulator if isinstance(op, Fused) else op.output.dtype
    if result_type not in FLOATS:
        return False  # a dequantized sum
    arguments = [_bound_ordinary_operand(view, result_type, masks) for view in bound.views]
    abs_max = bound_expression(bound.expr, arguments)[bound.expr].abs_max
    is_fill = all(view and view.is_constant for view in bound.views)
    return not abs_max <= (OUTLIER_THRESHOLD if is_fill else _AMPLIFIED_MAGNITUDE)


def _bound_ordinary_operand(
    view: View | None, result_type: np.dtype, masks: set[Tensor]
) -> Interval:
    dtype = get_compute_type(view.dtype if view else result_type)
    if view and view.is_constant and view.size:
        values = view.unbroadcast().array.astype(dtype, copy=False)
        return Interval(values.min(), values.max())
    if view and view.tensor in masks:
        return Interval(np.array(0, dtype), np.array(1, dtype))
    if dtype.itemsize == 1:
        return get_dtype_range(dtype)
    low = 0 if dtype.kind == "u" else -_ORDINARY_MAGNITUDE
    return Interval(np.array(low, dtype), np.array(_ORDINARY_MAGNITUDE, dtype))


def _may_skip_elements(view: View) -> bool:
    return get_bounds(view.size - view.tensor.size)[0] < 0


def _mixes_all_pixels(op: Op) -> bool:
    """Whether each output depends on each input element."""
    if not is_learned_layer(op) or op.output.size != op.output.shape[-1]:
        return False
    weights = op.inputs[1]
    is_dense = weights.size == op.output.size * op.inputs[0].size
    return is_dense and (bool(weights.tensor.quant) or bool(weights.array.any(0).all()))


def _may_saturate(op: Op, derived: ShapeDerivedTensors) -> bool:
    """Whether `op` can bound or mask an outlier in all channels."""
    if not isinstance(op, Map | Conv | MatMul | Pool | Reduce | Resample):
        return True
    bound = BoundExpr.from_op(op)
    operators = {node.op for node in bound.expr.list_nodes()}
    views = [x for x in bound.views if not (x and x in derived and not any(x.strides[:-1]))]
    varies_by_pixel = sum(not view or view.channel_values is None for view in views) > 1
    return not operators <= _UNSATURATED or (varies_by_pixel and bool(operators & {"mul", "div"}))
