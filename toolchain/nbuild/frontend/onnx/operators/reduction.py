"""Reductions, softmax, top-k and prefix scans."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from nbuild.frontend.common import reduction
from nbuild.frontend.common.axes import normalize_axis, orient_vector, squeeze_axes
from nbuild.frontend.common.constants import generate_indices
from nbuild.frontend.common.indexing import take
from nbuild.frontend.common.movement import reshape_axes, stack
from nbuild.frontend.onnx.node import OnnxNode, read_integer
from nbuild.frontend.onnx.registry import register
from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.dims import get_upper_bound, is_always_less, minimum
from nbuild.ir.expr import call
from nbuild.ir.tensor import View

_PRIMITIVE_REDUCTIONS: dict[str, ops.Combine] = {
    "ReduceSum": "add",
    "ReduceProd": "mul",
    "ReduceMin": "min",
    "ReduceMax": "max",
}
_COMPOSITE_REDUCTIONS: dict[str, Callable[[Builder, View, Sequence[int]], View]] = {
    "ReduceMean": reduction.reduce_mean,
    "ReduceL1": reduction.reduce_l1,
    "ReduceL2": reduction.reduce_l2,
    "ReduceSumSquare": reduction.reduce_sum_square,
    "ReduceLogSum": reduction.reduce_log_sum,
    "ReduceLogSumExp": reduction.reduce_log_sum_exp,
}


@register(*_PRIMITIVE_REDUCTIONS)
@register(*_COMPOSITE_REDUCTIONS, in_float32=True)
def translate_reduce(node: OnnxNode, x: View, axes: View | None = None) -> View:
    default_axes = range(0 if node.get("noop_with_empty_axes") else x.rank)
    requested_axes = node.get_integers("axes", axes) or default_axes
    reduced_axes = sorted({normalize_axis(axis, x.rank, "axes") for axis in requested_axes})
    if node.op_type in _PRIMITIVE_REDUCTIONS:
        result = node.builder.reduce(x, _PRIMITIVE_REDUCTIONS[node.op_type], reduced_axes)
    else:
        result = _COMPOSITE_REDUCTIONS[node.op_type](node.builder, x, reduced_axes)
    return result if node["keepdims"] else squeeze_axes(result, reduced_axes)


@register("ArgMax", "ArgMin", in_float32=True)
def arg_extremum(node: OnnxNode, x: View) -> View:
    kind: Literal["min", "max"] = "max" if node.op_type == "ArgMax" else "min"
    axis, select_last = node.get_axis(x.rank), bool(node.get("select_last_index"))
    indices = reduction.find_extremum_index(node.builder, x, kind, axis, select_last)
    message = f"the input must have at least {{}} element on axis {axis}; got {{}}"
    node.builder.require_at_most(minimum(indices.size, 1), x.shape[axis], message)
    return indices if node["keepdims"] else indices.index(axis, 0)


@register("Softmax", "LogSoftmax", "Hardmax", in_float32=True)
def softmax(node: OnnxNode, x: View) -> View:
    builder, axis = node.builder, node.get_axis(x.rank)
    rows = x if node.opset >= 13 else reshape_axes(builder, x, axis, x.rank)
    if node.op_type == "Hardmax":
        max_index = reduction.find_extremum_index(builder, rows, "max", axis)
        indices = orient_vector(generate_indices(builder, rows.shape[axis]), axis, rows.rank)
        result = builder.cast(builder.map(partial(call, "eq"), max_index, indices), x.dtype)
    else:
        result = builder.softmax(rows, axis, node.op_type == "LogSoftmax")
    return builder.reshape(result, x.shape)


@register("TopK")
def top_k(node: OnnxNode, x: View, k: View | None = None) -> list[View]:
    axis, count = node.get_axis(x.rank), node.read_extent("K", k) if k else node["k"]
    length = x.shape[axis]
    if is_always_less(count, 0) or is_always_less(length, count):
        raise ValueError(f"K must be in [0, {length!r}], the length of the axis; got {count!r}")
    node.builder.require_at_most(count, length, "K is {}, and the length of the axis only {}")
    count = node.bound_extent(minimum(count, get_upper_bound(length)))
    indices = node.builder.argsort(x, axis, count, descending=bool(node.get("largest", 1)))
    return [node.builder.gather(x, axis, indices), indices]


@register("CumSum", "CumProd", in_float32=True)
def prefix_scan(node: OnnxNode, x: View, axis: View) -> View:
    builder = node.builder
    scan_axis = partial(
        reduction.prefix_scan,
        builder,
        x,
        combine="add" if node.op_type == "CumSum" else "mul",
        is_exclusive=bool(node["exclusive"]),
        is_reversed=bool(node["reverse"]),
    )
    if axis.is_constant or not x.rank:
        return scan_axis(normalize_axis(read_integer("axis", axis), x.rank))
    # A run-time axis selects among the scans of all axes.
    candidates = stack(builder, [scan_axis(each) for each in range(x.rank)], 0)
    return take(builder, candidates, 0, builder.reshape(axis, ()))
