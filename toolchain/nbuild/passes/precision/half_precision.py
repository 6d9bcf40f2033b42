"""Stores in fp16 the operands of the GEMMs whose values fit it, and the tensors between them.

A backend may then multiply in fp16. All else keeps float32: the model's inputs and outputs, what
norms and softmax read, and whatever determines an index, an order or a rounding.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nbuild.analysis.exactness import Exactness
from nbuild.analysis.measured_ranges import MeasuredRanges
from nbuild.analysis.shape_derived import ShapeDerivedTensors
from nbuild.ir.dims import Dim
from nbuild.ir.dtypes import F16, F32, FP16_BLOCK_TERMS, MAX_FP16_TERMS
from nbuild.ir.expr import arg
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Conv, Fused, Map, MatMul, Normalize, Op, Softmax, make_cast_op
from nbuild.ir.tensor import Tensor, View, constant

# The largest fp16 is 65,504. The margin is for inputs unlike the samples and for partial sums.
_MAX_MAGNITUDE = 2048.0
_MAX_INTERMEDIATE = 32768.0  # for intermediate values of an expression, which have no partial sums
_MIN_ABS_MAX = 1e-3  # of a tensor's largest value: much below, most of the others are subnormal


def run(graph: GraphRewriter, ranges: Mapping[str, float]) -> None:
    exactness, measured = Exactness(graph), MeasuredRanges(graph, ranges)
    fp32_tensors = {
        x.tensor for op in graph for x in op.outputs if exactness.requires_float32(x.tensor)
    }
    derived, fp16_ops = ShapeDerivedTensors(graph), set[Op]()
    for op in graph:
        if isinstance(op, Conv | MatMul) and op.accumulator == F32:
            if reason := _find_fp32_reason(op, measured, fp32_tensors, derived):
                graph.replace(op, replace(op, notes=(f"Stays in fp32: {reason}.",)))
            else:
                fp16_ops.add(op)
        elif isinstance(op, Softmax | Normalize) and op.inputs[0].dtype == F32:
            note = "Stays in fp32: softmax and norms magnify small differences."
            graph.replace(op, replace(op, notes=(note,)))
    fp16_tensors = {
        t: Tensor(t.name, t.shape, F16)
        for t in _select_fp16_tensors(graph, fp16_ops, measured, fp32_tensors)
    }
    retyped: dict[View, View] = {}
    for op in graph:
        views = [
            replace(view, tensor=fp16_tensors.get(view.tensor, view.tensor)) for view in op.operands
        ]
        casts: list[Op] = []
        if isinstance(op, Conv | MatMul) and op.accumulator == F32:
            dtype = F16 if op in fp16_ops else F32
            for index, view in enumerate(views[: op.ARITY]):
                if view.dtype != dtype and view.dtype in (F16, F32):
                    distinct = view.unbroadcast()
                    if distinct not in retyped and distinct.is_constant:
                        retyped[distinct] = constant(distinct.array, dtype)
                    elif distinct not in retyped:
                        casts.append(make_cast_op(op, distinct, dtype, arg(0, F32)))
                        retyped[distinct] = casts[-1].output
                    views[index] = retyped[distinct].broadcast(view.shape)
        if tuple(views) != op.operands:
            graph.replace(op, *casts, op.with_operands(views))


def _find_fp32_reason(
    op: Conv | MatMul,
    measured: MeasuredRanges,
    fp32_tensors: set[Tensor],
    derived: ShapeDerivedTensors,
) -> str | None:
    if op.output.tensor in fp32_tensors:
        return "its result decides a position, an order or a rounding"
    factors = [view for view in op.inputs[: op.ARITY] if not view.is_constant]
    if factors and all(view in derived for view in factors):
        return "it depends only on shapes, which the samples may not cover"
    terms = op.multiply_adds // op.output.max_size
    if terms > MAX_FP16_TERMS and not _can_split_sum(op, terms):
        return f"it sums {terms:,} terms"
    if all(view.dtype == F16 for view in op.inputs[: op.ARITY]):
        return None  # the model itself is in fp16 here
    for view in op.inputs[: op.ARITY]:
        if view.is_constant:
            abs_max = float(np.abs(view.unbroadcast().array).max(initial=0))
            bias = view is op.inputs[2] if isinstance(op, Conv) else False
            if not _fits_fp16(abs_max) and not (bias and abs_max < _MAX_MAGNITUDE):
                return f"its largest weight is {abs_max:.3g}"
        elif reason := _describe_range_problem(measured.get_tensor_abs_max(view.tensor)):
            return f"its input {reason}"
    reason = _describe_range_problem(measured.get_op_abs_max(op))
    return reason and f"its result {reason}"


def _can_split_sum(op: Conv | MatMul, term_count: int) -> bool:
    """A backend splits a dense convolution's sum by channel, and a run-time depth into blocks."""
    if isinstance(op, MatMul):
        return isinstance(op.inputs[0].shape[-1], Dim) and term_count <= FP16_BLOCK_TERMS**2
    return op.groups == 1 and max(op.window.size) <= 7 and op.window.tap_count <= 49


def _describe_range_problem(abs_max: float | None) -> str | None:
    if abs_max is None:
        return "has no measured range"
    return None if _fits_fp16(abs_max) else f"peaks at {abs_max:.3g} on the samples"


def _fits_fp16(abs_max: float) -> bool:
    return abs_max == 0 or _MIN_ABS_MAX <= abs_max <= _MAX_MAGNITUDE


def _select_fp16_tensors(
    graph: GraphRewriter, fp16_ops: set[Op], measured: MeasuredRanges, fp32_tensors: set[Tensor]
) -> set[Tensor]:
    downstream: set[Tensor] = set()
    for op in graph:
        if op in fp16_ops or any(view.tensor in downstream for view in op.inputs):
            downstream.update(view.tensor for view in op.outputs)

    def accepts_fp16(op: Op, tensor: Tensor) -> bool:
        if not isinstance(op, Fused) or all(x.tensor is not tensor for x in op.inputs[: op.ARITY]):
            return isinstance(op, Map | Fused)
        return op in fp16_ops or not isinstance(op, Conv | MatMul | Softmax | Normalize)

    def can_store_in_fp16(tensor: Tensor) -> bool:
        writers = graph.get_writers(tensor)
        if (
            tensor.dtype != F32
            or tensor in fp32_tensors
            or graph.is_externally_used(tensor)
            or not writers
        ):
            return False
        if not all(isinstance(op, Map | Fused) for op in writers):
            return False
        readers_accept = all(accepts_fp16(op, tensor) for op in graph.get_readers(tensor))
        # An expression that ends in fp16 may be computed in it throughout.
        intermediates = (measured.get_op_abs_max(op) or 0 for op in writers if isinstance(op, Map))
        return (
            readers_accept
            and not _describe_range_problem(measured.get_tensor_abs_max(tensor))
            and max(intermediates, default=0) < _MAX_INTERMEDIATE
        )

    fp16_tensors: set[Tensor] = set()
    for op in reversed(list(graph)):
        if op in fp16_ops or any(view.tensor in fp16_tensors for view in op.outputs):
            factors = op.inputs[: op.ARITY] if isinstance(op, Fused) and op in fp16_ops else ()
            candidates = (x.tensor for x in op.inputs if x in factors or x.tensor in downstream)
            fp16_tensors.update(filter(can_store_in_fp16, candidates))
    return fp16_tensors
