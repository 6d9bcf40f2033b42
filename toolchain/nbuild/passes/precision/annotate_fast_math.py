"""Records on each operation which inexact rewrites its backend may apply."""

from dataclasses import replace

from nbuild.analysis.exactness import Exactness
from nbuild.analysis.outliers import find_exposed_ops
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import FastMath


def run(graph: GraphRewriter) -> None:
    exactness, exposed = Exactness(graph), find_exposed_ops(graph)
    for op in graph:
        flags = FastMath.NONE
        if exactness.allows_approximate_power(op):
            flags |= FastMath.APPROXIMATE
        if exactness.allows_reassociation(op):
            flags |= FastMath.REASSOCIATE
        if exactness.allows_transform(op):
            flags |= FastMath.GUARDED_TRANSFORM if op in exposed else FastMath.TRANSFORM
        graph.replace(op, replace(op, fast_math=flags))
