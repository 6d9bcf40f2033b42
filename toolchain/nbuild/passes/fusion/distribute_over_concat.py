"""Applies an elementwise operation to each part of a concatenation, where it can fuse further."""

from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Map
from nbuild.ir.tensor import View
from nbuild.passes.fusion.merging import append_map, find_sole_view, is_within_fusion_limits

_MAX_PARTS = 16


def run(graph: GraphRewriter) -> None:
    for op in graph:
        if isinstance(op, Map) and not op.is_copy:
            any(_distribute_map(graph, op, view) for view in op.inputs)


def _distribute_map(graph: GraphRewriter, op: Map, view: View) -> bool:
    parts = graph.get_writers(view.tensor)
    if not 1 < len(parts) <= _MAX_PARTS or graph.get_sole_consumer(view.tensor) is not op:
        return False
    if not find_sole_view(op, view) or not all(isinstance(part, Map) for part in parts):
        return False
    merged = [
        new
        for part in parts
        if (new := append_map(part, op, view)) and is_within_fusion_limits(new)
    ]
    if len(merged) < len(parts):
        return False
    for part in parts:
        graph.replace(part)
    graph.replace(op, *merged)
    return True
