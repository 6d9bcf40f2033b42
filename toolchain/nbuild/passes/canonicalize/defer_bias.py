"""Adds a convolution's bias after its sum, where starting the sum from it would lose bits.

Kernels initialize their accumulators with the bias. A large one would round every term, and any
one would make a hand-written filter's exact sum inexact.
"""

from dataclasses import replace

import numpy as np

from nbuild.analysis.weights import MAX_ACCUMULATOR_BIAS, is_learned_layer
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dtypes import FLOATS
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Conv
from nbuild.ir.tensor import constant


def run(graph: GraphRewriter) -> None:
    for op in graph:
        if isinstance(op, Conv) and op.accumulator in FLOATS and _needs_deferral(op):
            x, weights, bias = op.inputs[:3]
            epilogue = BoundExpr.from_op(op).add_to_result(
                bias.broadcast(op.output.shape), op.accumulator
            )
            zeros = constant(0, bias.dtype).broadcast(bias.shape)
            graph.replace(op, epilogue.apply_to(replace(op, inputs=(x, weights, zeros))))


def _needs_deferral(op: Conv) -> bool:
    bias = op.inputs[2]
    if not (bias.is_constant and op.inputs[1].is_constant):
        return False
    limit = MAX_ACCUMULATOR_BIAS if is_learned_layer(op) else 0
    return bool(np.any(np.abs(bias.array) > limit))
