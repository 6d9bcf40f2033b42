"""Sequences and optionals inside a model. Their items are views, or parts of one tensor."""

from nbuild.frontend.common.indexing import take
from nbuild.frontend.common.movement import reshape_axes, split, stack
from nbuild.frontend.onnx.node import OnnxNode, read_integer
from nbuild.frontend.onnx.operators.movement import split_checked
from nbuild.frontend.onnx.registry import register
from nbuild.frontend.onnx.values import (
    ConcatenatedSequence,
    OnnxValue,
    StackedSequence,
    TensorSequence,
)
from nbuild.ir.dims import Dim, require_static
from nbuild.ir.tensor import View, constant

_INTERNAL_ONLY = "the result must not be a model output"
_MAX_SEQUENCE_LENGTH = 1 << 16


def _stack_items(node: OnnxNode, sequence: StackedSequence) -> View:
    return node.builder.concat([*(x.unsqueeze(0) for x in sequence.items), sequence.stack], 0)


def _read_position(position: View | None, minimum: int, maximum: int) -> int:
    """An absent `position` is `maximum`."""
    index = read_integer("position", position) if position else maximum
    if not minimum <= index <= maximum:
        raise IndexError(f"position must be in [{minimum}, {maximum}]; got {index}")
    return index


@register("SequenceConstruct", "SequenceEmpty", restriction=_INTERNAL_ONLY)
def sequence_construct(node: OnnxNode, *items: View) -> TensorSequence:
    return TensorSequence(items)


@register("SequenceLength")
def count_items(node: OnnxNode, sequence: TensorSequence | StackedSequence) -> View:
    row_count = sequence.stack.shape[0] if isinstance(sequence, StackedSequence) else 0
    return node.builder.evaluate_extents([len(sequence.items) + row_count]).index(0, 0)


@register("SequenceAt", restriction="the position must be constant if the sequence's length is")
def get_item(node: OnnxNode, sequence: TensorSequence | StackedSequence, position: View) -> View:
    if isinstance(sequence, StackedSequence):
        return take(
            node.builder, _stack_items(node, sequence), 0, node.builder.reshape(position, ())
        )
    items = sequence.items
    return items[_read_position(position, -len(items), len(items) - 1)]


@register("SequenceInsert", restriction=_INTERNAL_ONLY)
def sequence_insert(
    node: OnnxNode,
    sequence: TensorSequence | ConcatenatedSequence,
    item: View,
    position: View | None = None,
) -> OnnxValue:
    if isinstance(sequence, ConcatenatedSequence):
        if position:
            raise ValueError("position must be absent for a sequence of run-time length")
        tensor = node.builder.concat([sequence.tensor, item], sequence.axis)
        return ConcatenatedSequence(tensor, sequence.axis)
    items = sequence.items
    index = _read_position(position, -len(items), len(items))
    return TensorSequence((*items[:index], item, *items[index:]))


@register("SequenceErase", restriction=_INTERNAL_ONLY)
def sequence_erase(
    node: OnnxNode, sequence: TensorSequence, position: View | None = None
) -> TensorSequence:
    items = list(sequence.items)
    del items[_read_position(position, -len(items), len(items) - 1)]
    return TensorSequence(tuple(items))


@register("SplitToSequence", restriction=_INTERNAL_ONLY)
def split_to_sequence(node: OnnxNode, x: View, sizes: View | None = None) -> OnnxValue:
    axis = node.get_axis(x.rank)
    length = x.shape[axis]
    if sizes and sizes.is_constant and not sizes.is_static and sizes.unbroadcast().size == 1:
        chunk_size = read_integer("split", sizes.unbroadcast())
        message = f"split sizes must sum to {{}}, the length of axis {axis}; got {{}}"
        node.builder.require_equal(length, sizes.size * chunk_size, message)
        x = x.with_extent(axis, sizes.size * chunk_size)
        rows = reshape_axes(node.builder, x, axis, axis + 1, (sizes.size, chunk_size))
        return StackedSequence((), rows.move_axis(axis, 0))
    if sizes and sizes.rank:
        return TensorSequence(
            tuple(split_checked(node, x, axis, node.read_extents("split", sizes)))
        )
    chunk_size = read_integer("split", sizes) if sizes else 1
    if chunk_size < 1:
        raise ValueError(f"split must be positive; got {chunk_size}")
    keeps_axis = sizes or node["keepdims"]
    if isinstance(length, Dim) and chunk_size == 1:
        return StackedSequence((), (x.unsqueeze(axis + 1) if keeps_axis else x).move_axis(axis, 0))
    chunk_count, remainder = divmod(require_static(length), chunk_size)
    if chunk_count > _MAX_SEQUENCE_LENGTH:
        raise ValueError(
            f"the sequence would have {chunk_count:,} tensors, and the limit is "
            f"{_MAX_SEQUENCE_LENGTH:,}"
        )
    chunks = split(x, axis, [chunk_size] * chunk_count + [remainder] * bool(remainder))
    return TensorSequence(tuple(each if keeps_axis else each.index(axis, 0) for each in chunks))


@register("ConcatFromSequence")
def concat_from_sequence(
    node: OnnxNode, sequence: TensorSequence | StackedSequence | ConcatenatedSequence
) -> View:
    if isinstance(sequence, ConcatenatedSequence):
        if node["new_axis"] or node.get_axis(sequence.tensor.rank) != sequence.axis:
            raise ValueError(
                f"the items may differ on axis {sequence.axis}, so axis must be {sequence.axis} "
                f"and new_axis 0; got {node['axis']} and {node['new_axis']}"
            )
        return sequence.tensor
    if isinstance(sequence, StackedSequence):
        rows, items = sequence.stack, sequence.items
        if node["new_axis"]:
            rows = _stack_items(node, sequence)
            return rows.move_axis(0, node.get_axis(rows.rank))
        axis = node.get_axis(rows.rank - 1)
        appended = reshape_axes(node.builder, rows.move_axis(0, axis), axis, axis + 2)
        return node.builder.concat([*items, appended], axis)
    if not (items := sequence.items):
        raise ValueError("input_sequence must have at least one tensor; got an empty sequence")
    if node["new_axis"]:
        return stack(node.builder, items, node.get_axis(items[0].rank + 1))
    return node.builder.concat(items, node.get_axis(items[0].rank))


@register("Optional", restriction=_INTERNAL_ONLY)
def translate_optional(node: OnnxNode, value: OnnxValue = None) -> OnnxValue:
    return value


@register("OptionalHasElement")
def optional_has_element(node: OnnxNode, value: OnnxValue = None) -> View:
    return constant(value is not None)


@register("OptionalGetElement")
def optional_get_element(node: OnnxNode, value: View | TensorSequence) -> OnnxValue:
    return value
