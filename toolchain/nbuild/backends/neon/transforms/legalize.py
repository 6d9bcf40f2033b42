"""Rewrites operations into the axis order and the operand types that the microkernels take."""

from dataclasses import replace

from nbuild.backends.neon.kernels.im2col import MAX_WINDOW_ROWS, lacks_integer_kernel
from nbuild.backends.neon.kernels.iteration_space import select_window_axes
from nbuild.backends.neon.settings import NeonSettings
from nbuild.backends.neon.sizes import TYPICAL
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dtypes import F32, I8, I32
from nbuild.ir.expr import arg, cast
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Conv, Map, MatMul, Op, Pool, make_cast_op
from nbuild.ir.tensor import constant

_MIN_ROW_PIXELS = 4


def legalize(graph: GraphRewriter, settings: NeonSettings) -> None:
    for op in graph:
        if op.backend == settings.backend_id and (ops := _legalize_op(op, settings)) != [op]:
            graph.replace(op, *ops)


def _legalize_op(op: Op, settings: NeonSettings) -> list[Op]:
    casts: list[Op] = []
    if isinstance(op, Conv | Pool):
        op = _transpose_short_rows(op)
    if isinstance(op, Conv) and lacks_integer_kernel(op):
        to_float, op = _convert_to_float(op)
        casts.append(to_float)
    if isinstance(op, MatMul) or (isinstance(op, Conv) and not op.is_depthwise):
        return [*casts, *_cast_gemm_operands(op, settings)]
    return [*casts, op]


def _transpose_short_rows(op: Conv | Pool) -> Conv | Pool:
    """If rows are very short, make the longest spatial axis the row."""
    extents = [*map(TYPICAL.evaluate, op.output.shape[1:-1])]
    longest = max(reversed(range(len(extents))), key=extents.__getitem__)
    is_short = extents[-1] < _MIN_ROW_PIXELS and extents[longest] >= 2 * extents[-1]
    if not is_short or op.window.tap_count > MAX_WINDOW_ROWS:
        return op
    axes = [*(axis for axis in range(len(extents)) if axis != longest), longest]
    order = (0, *(axis + 1 for axis in axes), -1)
    views = [view.permute(order) if view.rank > 1 else view for view in op.operands]
    return replace(op.with_operands(views), window=select_window_axes(op.window, axes))


def _convert_to_float(op: Conv) -> tuple[Map, Conv]:
    """Compute an int8 convolution in float32. The constraints ensure that its sums are exact."""
    x, filters, bias = op.inputs[:3]
    to_float = make_cast_op(op, x, F32, cast(arg(0, I8), F32) - op.input_zero_point)
    epilogue = BoundExpr.from_op(op).add_to_result(
        bias.broadcast(op.output.shape), F32, lambda result: cast(result, I32)
    )
    inputs = (to_float.output, constant(filters.array, F32), constant(0, F32).broadcast(bias.shape))
    conv = replace(op, inputs=inputs, accumulator=F32, input_zero_point=0)
    return to_float, epilogue.apply_to(conv)


def _cast_gemm_operands(op: Conv | MatMul, settings: NeonSettings) -> list[Op]:
    """Store the run-time operands in the type that the multiply-accumulate takes."""
    if op.accumulator == I32:
        return [op]
    operands = op.inputs[: 2 if isinstance(op, MatMul) else 1]
    dtypes = {settings.get_arithmetic_type(view.dtype) for view in operands}
    dtype = dtypes.pop() if len(dtypes) == 1 else F32
    views, casts = list(op.operands), []
    for index, view in enumerate(operands):
        if view.dtype != dtype:
            casts.append(make_cast_op(op, view.unbroadcast(), dtype, arg(0, F32)))
            views[index] = casts[-1].output.broadcast(view.shape)
    return [*casts, op.with_operands(views)] if casts else [op]
