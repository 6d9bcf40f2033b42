"""Makes elementwise operations the epilogues of the convolutions and reductions that feed them."""

from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Fused, Map
from nbuild.passes.fusion.merging import merge_into_producer


def run(graph: GraphRewriter) -> None:
    for op in graph:
        if isinstance(op, Map) and not op.is_copy:  # copies are elided in lowering
            merge_into_producer(graph, op, Fused)
