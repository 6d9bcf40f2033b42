"""Scan, as a counted loop over the rows of its scan inputs."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from nbuild.frontend.common.axes import normalize_axis
from nbuild.frontend.common.loops import LoopResults, emit_loop, select_row
from nbuild.frontend.onnx.node import OnnxNode, read_integers
from nbuild.frontend.onnx.registry import register
from nbuild.frontend.onnx.scope import GraphScope, ScopedNode
from nbuild.frontend.onnx.values import require_tensors
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent
from nbuild.ir.tensor import View


@register("Scan")
def scan(node: ScopedNode, *inputs: View | None) -> Sequence[View]:
    if node.opset >= 9:
        return _emit_scan(node, node.scope, require_tensors("the inputs", inputs))
    # Opset 8 has sequence lengths, and a batch axis on every input and output.
    lengths, batched = inputs[0], require_tensors("the inputs", inputs[1:])
    for length in set(read_integers("sequence_lens", lengths.unbroadcast()) if lengths else ()):
        message = "each of sequence_lens must be the full length, {}; got {}"
        node.builder.require_equal(batched[-1].shape[1], length, message)
    batch_size = _require_row_count(node.builder, batched, "batch size")

    def emit_batch_item(builder: Builder, index: View, _: list[View]) -> LoopResults:
        rows = [select_row(builder, x, index) for x in batched]
        return [], _emit_scan(node, node.scope.with_builder(builder).for_iteration(index), rows)

    return emit_loop(node.builder, batch_size, [], emit_batch_item)[1]


def _emit_scan(node: OnnxNode, scope: GraphScope, inputs: list[View]) -> list[View]:
    scan_input_count = node["num_scan_inputs"]
    if not 1 <= scan_input_count <= len(inputs):
        raise ValueError(f"num_scan_inputs must be in [1, {len(inputs)}]; got {scan_input_count}")
    initial = inputs[:-scan_input_count]
    scan_inputs = [
        (x.flip(axis) if is_reversed else x).move_axis(axis, 0)
        for x, axis, is_reversed in _decode_axes(node, "input", inputs[-scan_input_count:])
    ]
    length = _require_row_count(scope.builder, scan_inputs, "length")

    def emit_iteration(builder: Builder, iteration: View, carried: list[View]) -> LoopResults:
        rows = [select_row(builder, x, iteration) for x in scan_inputs]
        body_scope = scope.with_builder(builder).for_iteration(iteration)
        results = body_scope.translate_subgraph(node["body"], [*carried, *rows])
        outputs = require_tensors("the outputs of body", results)
        return outputs[: len(initial)], outputs[len(initial) :]

    final, stacked = emit_loop(scope.builder, length, initial, emit_iteration)
    scan_outputs = (
        (x.flip(0) if is_reversed else x).move_axis(0, axis)
        for x, axis, is_reversed in _decode_axes(node, "output", stacked)
    )
    return [*final, *scan_outputs]


def _require_row_count(builder: Builder, inputs: Sequence[View], noun: str) -> Extent:
    message = f"the scan inputs must have the same {noun}; got {{}} and {{}}"
    return reduce(partial(builder.require_equal, message=message), (x.shape[0] for x in inputs))


def _decode_axes(
    node: OnnxNode, role: str, tensors: Sequence[View]
) -> Iterator[tuple[View, int, bool]]:
    """Yield each scan input or scan output with its axis, and True if its direction is reversed."""
    is_legacy = node.opset < 9 and role == "input"
    names = f"scan_{role}_axes", "directions" if is_legacy else f"scan_{role}_directions"
    axes, directions = (node.get(name) or [0] * len(tensors) for name in names)
    for name, values in zip(names, (axes, directions), strict=True):
        if len(values) != len(tensors):
            raise ValueError(f"{name} must have {len(tensors)} values; got {values}")
    for x, axis, direction in zip(tensors, axes, directions, strict=True):
        yield x, normalize_axis(axis, x.rank, names[0]), bool(direction)
