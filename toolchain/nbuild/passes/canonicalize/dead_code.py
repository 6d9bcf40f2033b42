"""Drops operations whose results reach no output."""

from nbuild.ir.graph import GraphRewriter


def run(graph: GraphRewriter) -> None:
    graph.remove_dead_ops(graph)
