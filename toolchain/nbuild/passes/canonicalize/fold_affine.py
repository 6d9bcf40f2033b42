"""Folds a per-channel scale and shift, such as batch norm, into the learned layer ahead."""

from dataclasses import replace

import numpy as np

from nbuild.analysis.exactness import Exactness
from nbuild.analysis.weights import MAX_ACCUMULATOR_BIAS, is_learned_layer
from nbuild.ir.dtypes import F32, F64
from nbuild.ir.expr import Expr
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Conv, Map
from nbuild.ir.tensor import View, constant
from nbuild.passes.fusion.merging import append_map, find_sole_view

Affine = tuple[np.ndarray, np.ndarray]  # scale and shift


def run(graph: GraphRewriter) -> None:
    exactness = Exactness(graph)
    for op in graph:
        if isinstance(op, Map) and not op.is_copy:
            run_time_inputs = {view.tensor for view in op.inputs if not view.is_constant}
            conv = (
                graph.get_sole_producer(run_time_inputs.pop())
                if len(run_time_inputs) == 1
                else None
            )
            if isinstance(conv, Conv) and (folded := _fold_into_conv(graph, conv, op, exactness)):
                graph.replace(conv)
                graph.replace(op, folded)


def _fold_into_conv(graph: GraphRewriter, conv: Conv, op: Map, exactness: Exactness) -> Conv | None:
    x, weights, bias = conv.inputs[:3]
    if conv.has_epilogue or conv.accumulator not in (F32, F64) or conv.accumulator != x.dtype:
        return None
    if not (
        is_learned_layer(conv)
        and bias.is_constant
        and graph.get_sole_consumer(conv.output.tensor) is op
    ):
        return None
    read = find_sole_view(op, conv.output)
    merged = append_map(conv, op, read) if read else None
    if not isinstance(merged, Conv):
        return None
    with np.errstate(all="ignore"):
        affine = _match_affine(merged.epilogue, merged.epilogue_operands)
    if affine is None or not all(np.isfinite(each).all() for each in affine):
        return None
    scale, shift = affine
    if np.abs(bias.array).max() > MAX_ACCUMULATOR_BIAS:
        return None
    if np.any(scale != 1):
        # Scaled, quantized weights would no longer be integers.
        if weights.tensor.quant or not exactness.allows_reassociation(op):
            return None
        factors = scale.reshape(-1, *[1] * (weights.rank - 1)).astype(conv.accumulator)
        with np.errstate(over="ignore"):
            weights = constant(weights.array * factors, conv.accumulator)
        if not np.isfinite(weights.array).all():
            return None
    bias = constant(bias.array.astype(F64) * scale + shift, conv.accumulator)
    return replace(merged, inputs=(x, weights, bias), epilogue=conv.epilogue)


def _match_affine(expr: Expr, operands: tuple[View, ...]) -> Affine | None:
    """`expr` as `x0 * scale + shift`, per channel. `operands` are the arguments after `x0`."""
    zero, one = np.zeros(1), np.ones(1)
    affines: dict[Expr, Affine] = {}
    for node in expr.list_nodes():
        args = [affines[operand] for operand in node.args]
        match node.op, args:
            case _ if node.dtype not in (F32, F64):
                return None
            case ("arg", _) if node.value == 0:
                affines[node] = one, zero
            case ("arg", _) if (values := operands[node.value - 1].channel_values) is not None:
                affines[node] = zero, values.astype(F64)
            case ("const", _):
                affines[node] = zero, one * node.value
            case ("add", [(a, b), (c, d)]):
                affines[node] = a + c, b + d
            case ("sub", [(a, b), (c, d)]):
                affines[node] = a - c, b - d
            case ("mul", [(a, b), (c, d)]) if not (a.any() and c.any()):
                affines[node] = a * d + b * c, b * d
            case ("div", [(a, b), (c, d)]) if not c.any() and d.all():
                affines[node] = a / d, b / d
            case _:
                return None
        if node.op in ("add", "sub") and np.abs(affines[node][1]).max() > MAX_ACCUMULATOR_BIAS:
            return None  # a sum this large rounds its other operand, which may be its purpose
    return affines[expr]
