"""Gathers, scatters and other operators that select elements by index."""

from nbuild.frontend.common import indexing
from nbuild.frontend.common.axes import (
    check_min_rank,
    check_rank,
    extend_rank,
    orient_vector,
    require_shape,
)
from nbuild.frontend.common.constants import generate_indices
from nbuild.frontend.common.movement import Span, crop_region
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.registry import register
from nbuild.ir.dims import is_always_less
from nbuild.ir.dtypes import I64
from nbuild.ir.expr import Expr, call, where
from nbuild.ir.tensor import View, constant

_REDUCTIONS: dict[str, indexing.ScatterReduction] = {
    "none": None,
    "add": "add",
    "mul": "mul",
    "min": "min",
    "max": "max",
    "mean": "mean",
}


@register("Gather")
def translate_gather(node: OnnxNode, x: View, indices: View) -> View:
    return indexing.take(node.builder, x, node.get_axis(x.rank), indices)


@register("GatherElements")
def gather_elements(node: OnnxNode, x: View, indices: View) -> View:
    axis = node.get_axis(x.rank)
    check_rank("indices", indices, x.rank)
    region = [Span(0, length) for length in indices.shape]
    region[axis] = Span(0, x.shape[axis])
    for other, span in enumerate(region):
        message = f"indices has length {{}} on axis {other}, where data has only {{}}"
        node.builder.require_at_most(span.length, x.shape[other], message)
    return node.builder.gather(crop_region(x, region), axis, indices)


@register("GatherND")
def gather_nd(node: OnnxNode, x: View, indices: View) -> View:
    check_min_rank("indices", indices, 1)
    return indexing.gather_nd(node.builder, x, indices, node.get("batch_dims", 0))


@register("ScatterElements", "Scatter")
def scatter_elements(node: OnnxNode, x: View, indices: View, updates: View) -> View:
    check_rank("indices", indices, x.rank)
    updates = require_shape(node.builder, "updates", updates, indices.shape)
    axis, reduction = node.get_axis(x.rank), _decode_reduction(node)
    return indexing.scatter_elements(node.builder, x, axis, indices, updates, reduction)


@register("ScatterND")
def scatter_nd(node: OnnxNode, x: View, indices: View, updates: View) -> View:
    check_min_rank("indices", indices, 1)
    return indexing.scatter_nd(node.builder, x, indices, updates, _decode_reduction(node))


def _decode_reduction(node: OnnxNode) -> indexing.ScatterReduction:
    return _REDUCTIONS[node.get_choice("reduction", *_REDUCTIONS)]


@register("TensorScatter")
def tensor_scatter(
    node: OnnxNode, cache: View, update: View, write_indices: View | None = None
) -> View:
    axis = node.get_axis(cache.rank)
    is_circular = node.get_choice("mode", "linear", "circular") == "circular"
    indices = node.builder.map(
        lambda start, i: call("rem", start + i, cache.shape[axis]) if is_circular else start + i,
        extend_rank(write_indices or constant(0, I64), cache.rank),
        orient_vector(generate_indices(node.builder, update.shape[axis]), axis, cache.rank),
    )
    return node.builder.scatter(cache, axis, indices, update)


@register("OneHot")
def one_hot(node: OnnxNode, indices: View, depth: View, values: View) -> View:
    axis = node.get_axis(indices.rank + 1)
    class_count = node.bound_extent(node.read_extent("depth", depth))
    if values.rank < 1 or is_always_less(values.shape[0], 2):
        raise ValueError(f"values must be [off_value, on_value]; got shape {list(values.shape)}")
    node.builder.require_at_most(2, values.shape[0], "values must have {} elements; got {}")
    off_value, on_value = values.index(0, 0), values.index(0, 1)
    return indexing.one_hot(node.builder, indices, axis, class_count, off_value, on_value)


@register("Trilu")
def translate_trilu(node: OnnxNode, x: View, k: View | None = None) -> View:
    def mask_triangle(value: Expr, row: Expr, column: Expr, diagonal: Expr) -> Expr:
        offset = column - row
        return where(offset >= diagonal if node["upper"] else offset <= diagonal, value, 0)

    check_min_rank("input", x, 2)
    rows, columns = (generate_indices(node.builder, length) for length in x.shape[-2:])
    diagonal = node.builder.reshape(k or constant(0, I64), ())
    return node.builder.map(mask_triangle, x, rows.unsqueeze(1), columns, diagonal)


@register("ReverseSequence")
def reverse_sequence(node: OnnxNode, x: View, lengths: View) -> View:
    time_axis, batch_axis = node.get_axis(x.rank, "time_axis"), node.get_axis(x.rank, "batch_axis")
    return indexing.reverse_sequence(node.builder, x, time_axis, batch_axis, lengths)
