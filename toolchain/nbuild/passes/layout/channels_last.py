"""Keeps a convolution's input channels-last, and in the channel order of its source.

Interleaved pixels would otherwise be transposed to the model's layout just for the first layer.
"""

from dataclasses import replace

from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Conv, Map
from nbuild.ir.tensor import Tensor, constant


def run(graph: GraphRewriter) -> None:
    for op in graph:
        if isinstance(op, Conv) and graph.get_sole_consumer((x := op.inputs[0]).tensor) is op:
            source = graph.get_sole_producer(x.tensor)
            if isinstance(source, Map) and op.reads_once(x.tensor) and x.covers_tensor:
                _adopt_source_layout(graph, source, op)


def _adopt_source_layout(graph: GraphRewriter, source: Map, op: Conv) -> None:
    x, weights = op.inputs[:2]
    operands = [view for each in source.inputs if (view := x.compose_view(source.output, each))]
    channel_strides = {view.strides[-1] for view in operands if not view.is_constant}
    if len(operands) < len(source.inputs) or channel_strides not in ({1}, {-1}):
        return
    if channel_strides == {-1}:
        if op.groups > 1 or not weights.is_constant:
            return
        operands, weights = [view.flip(-1) for view in operands], constant(weights.flip(-1).array)
    elif x.is_dense:
        return
    image = Tensor(x.tensor.name, x.shape, x.dtype).view()
    graph.replace(source, source.with_operands([*operands, image]))
    graph.replace(op, replace(op, inputs=(image, weights, *op.inputs[2:])))
