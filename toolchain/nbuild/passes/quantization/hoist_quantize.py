"""Moves quantization before a change of layout, so that it fuses into the preceding layer."""

from dataclasses import replace

from nbuild.ir.dtypes import QUANTIZED_TYPES
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Fused, Map, Op, make_copy_op
from nbuild.ir.tensor import Tensor
from nbuild.passes.fusion.merging import merge_into_producer


def run(graph: GraphRewriter) -> None:
    for root in graph:
        op: Op | None = root
        while (
            isinstance(op, Map) and op.output.dtype in QUANTIZED_TYPES and _follows_layer(graph, op)
        ):
            (x,) = op.inputs
            quantized = replace(x, tensor=Tensor(x.tensor.name, x.tensor.shape, op.output.dtype))
            hoisted = replace(op, inputs=(x.tensor.view(),), outputs=(quantized.tensor.view(),))
            graph.replace(op, hoisted, make_copy_op(quantized, op.output, op.sources))
            op = merge_into_producer(graph, hoisted, Fused) or merge_into_producer(
                graph, hoisted, Map
            )


def _follows_layer(graph: GraphRewriter, op: Op | None) -> bool:
    """Whether `op` alone reads at least half of a layer's unquantized result, through copies."""
    while isinstance(op, Map) and len(op.inputs) == 1:
        (x,) = op.inputs
        is_sole_consumer = graph.get_sole_consumer(x.tensor) is op
        if x.dtype in QUANTIZED_TYPES or not is_sole_consumer or 2 * x.max_size < x.tensor.max_size:
            return False
        op = graph.get_sole_producer(x.tensor)
        if isinstance(op, Map) and not op.is_copy:
            return False
    return isinstance(op, Fused)
