"""Operators whose results are constants, or depend only on shapes and sizes."""

import math

from nbuild.arithmetic import ceil_div
from nbuild.frontend.common.axes import check_rank
from nbuild.frontend.common.constants import arange, generate_indices
from nbuild.frontend.onnx.node import OnnxNode, read_scalar
from nbuild.frontend.onnx.registry import register
from nbuild.frontend.onnx.tensors import decode_element_type, decode_tensor
from nbuild.ir.dims import Extent, maximum
from nbuild.ir.dtypes import F32, F64, FLOATS, I64
from nbuild.ir.expr import Expr, call, cast
from nbuild.ir.tensor import View, check_size, constant


@register("Constant")
def translate_constant(node: OnnxNode) -> View:
    if len(node.attributes) != 1:
        raise ValueError(f"exactly one value attribute is required; got {list(node.attributes)}")
    (name,) = node.attributes
    if name.endswith("value"):
        return decode_tensor(node[name])
    return constant(node[name], F32 if "float" in name else I64)


@register("ConstantOfShape")
def constant_of_shape(node: OnnxNode, shape: View) -> View:
    value = decode_tensor(node["value"]) if "value" in node.attributes else constant(0, F32)
    output_shape = node.read_shape("the shape", shape)
    check_size(node.outputs[0], output_shape, value.dtype)
    return node.builder.reshape(value, ()).broadcast(output_shape)


@register("Shape", accepts_storage_types=True)
def translate_shape(node: OnnxNode, x: View) -> View:
    return node.builder.evaluate_extents(x.shape[node.get("start") : node.get("end")])


@register("Size", accepts_storage_types=True)
def translate_size(node: OnnxNode, x: View) -> View:
    return node.builder.evaluate_extents([x.size]).index(0, 0)


@register("Range", in_float32=True)
def translate_range(node: OnnxNode, start: View, limit: View, delta: View) -> View:
    if not (start.is_constant and limit.is_constant and delta.is_constant):
        return _emit_runtime_range(node, start, limit, delta)
    first, stop, step = map(read_scalar, ("start", "limit", "delta"), (start, limit, delta))
    if step == 0:
        raise ValueError("delta must be nonzero; got 0")
    is_float = start.dtype in FLOATS
    count = math.ceil((stop - first) / step) if is_float else ceil_div(stop - first, step)
    indices = arange(max(count, 0), F64 if is_float else I64)
    return node.builder.map(lambda i: cast(i * step + first, start.dtype), indices)


def _emit_runtime_range(node: OnnxNode, start: View, limit: View, delta: View) -> View:
    builder, dtype = node.builder, start.dtype
    start, limit, delta = (builder.reshape(x, ()) for x in (start, limit, delta))
    count = node.bound_extent(maximum(_count_range_elements(node, start, limit, delta), 0))
    if start.is_constant and delta.is_constant and start.array == 0 and delta.array == 1:
        return generate_indices(builder, count, dtype)
    indices = generate_indices(builder, count, F64 if dtype in FLOATS else dtype)

    def compute_element(index: Expr, first: Expr, step: Expr) -> Expr:
        return cast(index * cast(step, index.dtype) + cast(first, index.dtype), dtype)

    return builder.map(compute_element, indices, start, delta)


def _count_range_elements(node: OnnxNode, start: View, limit: View, delta: View) -> Extent:
    """The count is negative if `delta` points away from `limit`."""
    is_zero = node.builder.map(lambda step: cast(call("eq", step, 0), I64), delta)
    message = "delta must be nonzero: the count of zero deltas must be {}; got {}"
    node.builder.require_equal(0, node.read_extent("delta", is_zero), message)
    if delta.is_constant and delta.dtype not in FLOATS:
        distance = node.read_extent("limit", limit) - node.read_extent("start", start)
        return ceil_div(distance, node.read_extent("delta", delta))

    def count_steps(first: Expr, stop: Expr, step: Expr) -> Expr:
        return cast(call("ceil", cast(stop - first, F64) / cast(step, F64)), I64)

    count = node.builder.map(count_steps, start, limit, delta)
    return node.read_extents("limit", count, saturates=True)[0]


@register("EyeLike")
def eye_like(node: OnnxNode, x: View) -> View:
    check_rank("input", x, 2)
    dtype = decode_element_type(node["dtype"]) if "dtype" in node.attributes else x.dtype
    rows, columns = (generate_indices(node.builder, length) for length in x.shape)
    mask = node.builder.map(lambda i, j: call("eq", j - i, node["k"]), rows.unsqueeze(1), columns)
    return node.builder.cast(mask, dtype)
