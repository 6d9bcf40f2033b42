"""Operators that rearrange elements by shapes and offsets. Most produce only a view."""

import math
from collections.abc import Sequence

from nbuild.arithmetic import ceil_div
from nbuild.frontend.common import movement
from nbuild.frontend.common.axes import normalize_axes, normalize_axis, squeeze_axes
from nbuild.frontend.common.broadcasting import can_broadcast, stretch_axis
from nbuild.frontend.common.extent_folding import compare_equal, compare_less, select_extent
from nbuild.frontend.common.shape_values import MAX_GRAPH_BOUND
from nbuild.frontend.onnx.limits import MAX_RANK
from nbuild.frontend.onnx.node import OnnxNode, read_integers
from nbuild.frontend.onnx.registry import register
from nbuild.frontend.onnx.values import OnnxValue
from nbuild.ir.dims import (
    Dim,
    Extent,
    divide_exactly,
    get_bounds,
    get_upper_bound,
    is_always_less,
    is_static,
    maximum,
    minimum,
)
from nbuild.ir.shapes import broadcast_shapes
from nbuild.ir.tensor import View, check_size, constant


@register("Identity", accepts_storage_types=True)
def translate_identity(node: OnnxNode, x: OnnxValue) -> OnnxValue:
    return x


@register("Reshape")
def translate_reshape(node: OnnxNode, x: View, shape: View) -> View:
    lengths = requested = node.read_extents("shape", shape, MAX_RANK)
    if not node.get("allowzero"):
        if 0 in lengths[x.rank :]:
            raise ValueError(
                f"shape may copy a length with 0 only on the input's {x.rank} axes; got {requested}"
            )
        copied = [_copy_if_zero(node, *pair) for pair in zip(lengths, x.shape, strict=False)]
        lengths = copied + lengths[x.rank :]
    is_unknown = [n == -1 or node.shape_values.is_data_dependent(n) for n in lengths]
    if sum(is_unknown) != 1:
        is_unknown = [length == -1 for length in lengths]
    lengths = [
        node.bound_extent(length) if isinstance(length, Dim) and not unknown else length
        for length, unknown in zip(lengths, is_unknown, strict=True)
    ]
    if sum(is_unknown) == 1:
        axis = is_unknown.index(True)
        lengths[axis] = _infer_length(node, x.size, lengths, axis)
    size = math.prod(lengths)
    if any(is_always_less(n, 0) for n in lengths) or is_always_less(0, abs(size - x.size)):
        raise ValueError(
            f"shape must have {x.size!r} elements, as the input {list(x.shape)} has; "
            f"got {requested}"
        )
    return movement.reshape_checked(node.builder, x, tuple(lengths))


def _copy_if_zero(node: OnnxNode, length: Extent, input_length: Extent) -> Extent:
    if not isinstance(length, Dim) or length == input_length:
        return length or input_length
    if node.shape_values.is_data_dependent(length):
        return length + input_length * compare_equal(length, 0)
    # Selecting between the two would hide the relations between the shapes of all later tensors.
    message = "a length of 0 in shape copies the input's length {}, which must then be {}"
    node.builder.require_equal(input_length * compare_equal(length, 0), 0, message)
    return length


def _infer_length(node: OnnxNode, size: Extent, lengths: Sequence[Extent], axis: int) -> Extent:
    """Return the length of `axis` that gives `size` elements. `lengths[axis]` is that, or -1."""
    divisor: Extent = 1
    for length in (*lengths[:axis], *lengths[axis + 1 :]):
        if is_always_less(length, 1):
            return lengths[axis] if lengths[axis] == -1 else node.bound_extent(lengths[axis])
        quotient = divide_exactly(size, length)
        size, divisor = (size, divisor * length) if quotient is None else (quotient, divisor)
    inferred = size // divisor
    given = select_extent(compare_equal(lengths[axis], -1), inferred, lengths[axis])
    node.builder.require_equal(inferred, given, f"shape must be {{}} on axis {axis}; got {{}}")
    return inferred


@register("Flatten")
def translate_flatten(node: OnnxNode, x: View) -> View:
    axis = x.rank if node["axis"] == x.rank else node.get_axis(x.rank)
    return node.builder.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@register("Squeeze")
def translate_squeeze(node: OnnxNode, x: View, axes: View | None = None) -> View:
    requested = node.get_integers("axes", axes) or _find_unit_axes(node, x)
    removed_axes = [normalize_axis(axis, x.rank, "axes") for axis in requested]
    for axis in removed_axes:
        if compare_equal(x.shape[axis], 1) == 0:
            raise ValueError(f"axes must have length 1 in shape {list(x.shape)}; got {requested}")
        node.builder.require_equal(1, x.shape[axis], f"axis {axis} must have length {{}}; got {{}}")
    return squeeze_axes(x, removed_axes)


def _find_unit_axes(node: OnnxNode, x: View) -> list[int]:
    """The rank is fixed at build time, so an axis that can be longer than 1 must never be 1."""
    unit_axes = [axis for axis, length in enumerate(x.shape) if get_upper_bound(length) == 1]
    kept = (length for axis, length in enumerate(x.shape) if axis not in unit_axes)
    message = (
        "without axes, it would remove {} more axes of length 1 than the {} that it was built for"
    )
    node.builder.require_equal(sum(compare_equal(length, 1) for length in kept), 0, message)
    return unit_axes


@register("Unsqueeze")
def translate_unsqueeze(node: OnnxNode, x: View, axes: View | None = None) -> View:
    new_axes = node["axes"] if axes is None else read_integers("axes", axes)
    for axis in sorted(normalize_axes(new_axes, x.rank + len(new_axes))):
        x = x.unsqueeze(axis)
    return x


@register("Transpose", accepts_storage_types=True)
def translate_transpose(node: OnnxNode, x: View) -> View:
    permutation = node.get("perm") or range(x.rank)[::-1]
    if sorted(permutation) != list(range(x.rank)):
        raise ValueError(f"perm must be a permutation of {list(range(x.rank))}; got {permutation}")
    return x.permute(permutation)


@register("Expand")
def translate_expand(node: OnnxNode, x: View, shape: View) -> View:
    lengths = node.read_extents("shape", shape, MAX_RANK)
    broadcaster = node.shape_values.broadcaster
    for axis in range(-len(lengths), 0):
        length, old_length = lengths[axis], x.shape[axis] if -axis <= x.rank else 1
        if is_static((length, old_length)) or length == 1:
            continue
        if old_length == 1:
            lengths[axis] = node.bound_extent(length)
            continue
        message = f"the extents {{}} and {{}} on axis {axis} do not broadcast"
        if can_broadcast(old_length, length) and get_upper_bound(length) <= MAX_GRAPH_BOUND:
            extents = [old_length, node.bound_extent(length)]
            lengths[axis] = broadcaster.merge_extents(node.builder, extents, message)
        else:
            expanded = select_extent(compare_equal(length, 1), old_length, length)
            node.builder.require_equal(old_length, expanded, message)
            lengths[axis] = old_length if isinstance(length, Dim) else length
        x = stretch_axis(x, axis, lengths[axis])
    check_size(node.outputs[0], lengths, x.dtype)
    return x.broadcast(broadcast_shapes(x.shape, lengths))


@register("Tile")
def translate_tile(node: OnnxNode, x: View, repeats: View) -> View:
    return movement.tile(node.builder, x, node.read_shape("repeats", repeats))


@register("Concat")
def translate_concat(node: OnnxNode, first: View, *others: View) -> View:
    inputs = [x for x in (first, *others) if x.size] or [first, *others]
    if len(ranks := {x.rank for x in inputs}) != 1:
        raise ValueError(f"the inputs must have the same rank; got ranks {sorted(ranks)}")
    return node.builder.concat(inputs, node.get_axis(inputs[0].rank))


@register("Split")
def translate_split(node: OnnxNode, x: View, sizes: View | None = None) -> list[View]:
    axis, output_count = node.get_axis(x.rank), len(node.outputs)
    if node.get("num_outputs", output_count) != output_count:
        raise ValueError(
            f"num_outputs must be {output_count}, the output count; got {node['num_outputs']}"
        )
    default_sizes = [ceil_div(x.shape[axis], output_count)] * (output_count - 1)
    default_sizes.append(x.shape[axis] - sum(default_sizes))
    return split_checked(node, x, axis, node.get_extents("split", sizes) or default_sizes)


def split_checked(node: OnnxNode, x: View, axis: int, sizes: Sequence[Extent]) -> list[View]:
    """Split `x` by `sizes`, which may be computed at run time."""
    length = x.shape[axis]
    if not is_static((length, *sizes)):
        message = f"split sizes must sum to {{}}, the length of axis {axis}; got {{}}"
        node.builder.require_equal(length, sum(sizes), message)
        sizes = [node.bound_extent(minimum(size, get_upper_bound(length))) for size in sizes]
        x = x.with_extent(axis, sum(sizes))
    return movement.split(x, axis, sizes)


@register("Slice")
def translate_slice(
    node: OnnxNode,
    x: View,
    starts: View | None = None,
    ends: View | None = None,
    axes: View | None = None,
    steps: View | None = None,
) -> View:
    start_indices = node.get_extents("starts", starts, saturates=True) or []
    end_indices, count = node.get_extents("ends", ends, saturates=True) or [], len(start_indices)
    sliced_axes = normalize_axes(node.get_integers("axes", axes) or range(count), x.rank)
    step_sizes = node.get_integers("steps", steps) or [1] * count
    for name, values in (("ends", end_indices), ("axes", sliced_axes), ("steps", step_sizes)):
        if len(values) != count:
            raise ValueError(f"{name} must have {count} values, as starts has; got {values}")
    if 0 in step_sizes:
        raise ValueError(f"steps must be nonzero; got {step_sizes}")
    for axis, start, end, step in zip(
        sliced_axes, start_indices, end_indices, step_sizes, strict=True
    ):
        first, length = _resolve_slice(x.shape[axis], start, end, step)
        length = node.bound_extent(length)
        x = x.slice(axis, first, length, step if get_upper_bound(length) > 1 else 1)
    return x


def _resolve_slice(length: Extent, start: Extent, end: Extent, step: int) -> tuple[Extent, Extent]:
    """Return the first index and the element count. The index is arbitrary if the count is 0."""
    limit = get_upper_bound(length) + 1

    def wrap_index(index: Extent) -> Extent:
        index = index if isinstance(index, Dim) else min(max(index, -limit), limit)
        return index + length * compare_less(index, 0)

    # Unlike Python, ONNX clamps a start before the axis to its first element.
    first = maximum(wrap_index(start), 0)
    if step > 0:
        distance = minimum(wrap_index(end), length) - first
        low, high = get_bounds(end - start)
        distance = minimum(distance, high) if low >= 0 and high < limit else distance
    else:
        first = minimum(first, length - 1)
        distance = first - maximum(wrap_index(end), -1)
    return first, ceil_div(maximum(distance, 0), min(abs(step), limit))


@register("Pad")
def translate_pad(
    node: OnnxNode,
    x: View,
    pads: View | None = None,
    value: View | None = None,
    axes: View | None = None,
) -> View:
    builder, mode = node.builder, node.get_choice("mode", "constant", "reflect", "edge", "wrap")
    padded_axes = normalize_axes(read_integers("axes", axes) if axes else range(x.rank), x.rank)
    amounts = node.get_extents("pads", pads) or []
    if len(amounts) != 2 * len(padded_axes):
        raise ValueError(f"pads must have {2 * len(padded_axes)} values; got {amounts}")
    leading: list[Extent] = [0] * x.rank
    trailing, output_shape = list(leading), list(x.shape)
    for axis, start, end in zip(padded_axes, amounts, amounts[len(padded_axes) :], strict=False):
        length = x.shape[axis]
        if is_always_less(length + start + end, 0):
            raise ValueError(
                f"pads may remove at most {length!r} elements from axis {axis}; got {amounts}"
            )
        output_shape[axis] = node.bound_extent(length + start + end)
        kept_length = node.bound_extent(maximum(length + minimum(start, 0) + minimum(end, 0), 0))
        x = x.slice(axis, maximum(-start, 0), kept_length)
        leading[axis] = node.bound_extent(
            minimum(maximum(start, 0), maximum(output_shape[axis], 0))
        )
        trailing[axis] = output_shape[axis] - leading[axis] - kept_length
    check_size(node.outputs[0], output_shape, x.dtype)
    if mode != "constant":
        for axis in padded_axes:
            x = movement.pad_from_input(builder, x, axis, leading[axis], trailing[axis], mode)
        return x
    fill = value if value and value.size else constant(node.get("value", 0), x.dtype)
    result = movement.pad(builder, x, tuple(leading), tuple(trailing), builder.reshape(fill, ()))
    if fill.is_constant and not fill.array.any() and x.size and is_static(leading):
        node.zero_paddings[result] = x, tuple(leading)
    return result


@register("DepthToSpace", "SpaceToDepth")
def move_blocks(node: OnnxNode, x: View) -> View:
    lower = movement.depth_to_space if node.op_type == "DepthToSpace" else movement.space_to_depth
    is_block_major = node.get_choice("mode", "DCR", "CRD") == "DCR"
    return lower(node.builder, x, node.get_positive("blocksize"), is_block_major)
