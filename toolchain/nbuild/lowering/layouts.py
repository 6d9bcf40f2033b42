"""Satisfies each backend's layout requirements with as few copies as possible."""

from dataclasses import replace

from nbuild.backends.registry import get_registry
from nbuild.ir import ops
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.tensor import Tensor, View
from nbuild.target import Target


def insert_copies(graph: GraphRewriter) -> None:
    """Copy each operand whose strides its backend does not admit to or from a dense tensor."""
    dense: dict[View, View] = {}
    for op in graph:
        views, before, after = list(op.operands), [], []
        for index, layout in get_registry().get(op.backend).layouts(op).items():
            view = views[index]
            if layout.is_satisfied_by(view):
                continue
            if view not in dense or index >= len(op.inputs):
                dense[view] = Tensor(view.tensor.name, view.shape, view.dtype).view()
                if view.is_constant and view.is_static:
                    dense[view].tensor.data = view.array.copy()
                elif index < len(op.inputs):
                    before.append(_make_layout_copy(op, view, dense[view]))
                else:
                    after.append(_make_layout_copy(op, dense[view], view))
            views[index] = dense[view]
        if tuple(views) != op.operands:
            graph.replace(op, *before, op.with_operands(views), *after)


def elide_copies(graph: GraphRewriter, target: Target) -> None:
    """Have the producers of a tensor that is copied whole write to the copy's destination."""
    for op in graph:
        _elide_copy(graph, op, target)


def _make_layout_copy(op: ops.Op, source: View, destination: View) -> ops.Op:
    copies = get_registry().get(op.backend).takes(ops.Map)
    backend = op.backend if copies else get_registry().get_default().id
    return replace(ops.make_copy_op(source, destination, op.sources), backend=backend)


def _elide_copy(graph: GraphRewriter, copy: ops.Op, target: Target) -> None:
    if not (isinstance(copy, ops.Map) and copy.is_copy and _can_forward_destination(graph, copy)):
        return
    source = copy.inputs[0]
    tensor = source.tensor
    users = [
        op
        for op in dict.fromkeys(graph.get_writers(tensor) + graph.get_readers(tensor))
        if op is not copy
    ]
    has_other_readers = len(graph.get_readers(tensor)) > 1
    moved = []
    for op in users:
        views = []
        for view in op.operands:
            new = view.compose_view(source, copy.output) if view.tensor is tensor else view
            # A scattered write costs what the copy would. Scattered reads would add to that.
            if new is None or (
                has_other_readers and view.has_dense_rows and not new.has_dense_rows
            ):
                return
            views.append(new)
        moved.append(op.with_operands(views))
    if all(_is_supported(op, target) for op in moved):
        # Its readers may now come before the writers of the destination's other parts.
        copy.output.tensor.is_mutable |= has_other_readers or tensor.is_mutable
        graph.replace(copy)
        for old, new_op in zip(users, moved, strict=True):
            graph.replace(old, new_op)


def _can_forward_destination(graph: GraphRewriter, copy: ops.Map) -> bool:
    source, destination = copy.inputs[0].tensor, copy.output.tensor
    writers = graph.get_writers(source)
    if not writers or graph.is_externally_used(source) or not copy.inputs[0].covers_tensor:
        return False
    overwritten = any(isinstance(op, ops.Scatter) for op in graph.get_writers(destination))
    if overwritten and len(graph.get_readers(source)) > 1:
        return False
    # In a loop, the destination's old value may still be needed.
    first, last = min(map(graph.get_position, writers)), graph.get_position(copy)
    return not any(first <= graph.get_position(op) <= last for op in graph.get_readers(destination))


def _is_supported(op: ops.Op, target: Target) -> bool:
    backend = get_registry().get(op.backend)
    layouts = backend.layouts(op).items()
    admitted = all(layout.is_satisfied_by(op.operands[index]) for index, layout in layouts)
    return admitted and backend.supports(op, target) is None
