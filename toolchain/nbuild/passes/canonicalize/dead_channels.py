"""Drops channels that cannot change an output. Weight decay leaves many in small networks.

A channel runs from a dense convolution, through operations that keep channels apart, into another.
Interval arithmetic bounds its value there, for every finite input that the first convolution can
get. The channel is dropped, or folded into the second one's bias as a constant, if the error that
this can cause is below the rounding error of that bias.
"""

from dataclasses import replace

import numpy as np

from nbuild.analysis.value_ranges import Interval, bound_expression, bound_tensor, convert_interval
from nbuild.ir.dims import get_bounds, is_always_less
from nbuild.ir.dtypes import F32, F64, I8, I32
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Conv, Fused, Op, Pool, Reduce, Windowed
from nbuild.ir.tensor import Tensor, View, constant

_UNIT_ROUNDOFF = 2.0**-24


def run(graph: GraphRewriter) -> None:
    for op in graph:
        if isinstance(op, Conv) and _is_dense(op) and (path := _find_channel_path(graph, op)):
            keep, bias = _find_live_channels(path, bound_tensor(graph, op.inputs[0].tensor))
            if not keep.all():
                for old, new in zip(path, _remove_channels(path, keep, bias), strict=True):
                    graph.replace(old, new)


def _is_dense(op: Conv) -> bool:
    return op.groups == 1 and _has_constant_parameters(op)


def _has_constant_parameters(op: Conv) -> bool:
    is_constant = op.inputs[1].is_constant and op.inputs[2].is_constant and op.inputs[1].size > 0
    return is_constant and op.inputs[1].dtype in (F32, I8)


def _find_channel_path(graph: GraphRewriter, head: Conv) -> list[Fused] | None:
    path: list[Fused] = [head]
    while all(view.channel_values is not None for view in path[-1].epilogue_operands):
        tensor, channel_count = path[-1].output.tensor, head.output_channels
        op = graph.get_sole_consumer(tensor)
        if not isinstance(op, Fused) or graph.get_sole_producer(tensor) is not path[-1]:
            return None
        read = op.inputs[0]
        views = ((path[-1].output, -1), (read, _get_channel_axis(op)))
        if not all(_is_channels_last(view, axis, channel_count) for view, axis in views):
            return None
        if not op.reads_once(tensor) or read.tensor is not tensor:
            return None
        if isinstance(op, Reduce) and op.combine != "add" and not is_always_less(0, op.row_length):
            return None  # the result may be the identity
        path.append(op)
        if isinstance(op, Conv) and _is_dense(op):
            return path
        if not (
            (isinstance(op, Pool | Reduce) and op.combine != "mul")
            or (isinstance(op, Conv) and op.is_depthwise and _has_constant_parameters(op))
        ):
            return None
    return None


def _get_channel_axis(op: Op) -> int:
    return op.output.rank - 1 if isinstance(op, Reduce) else -1


def _is_channels_last(view: View, axis: int, channel_count: int) -> bool:
    return (
        view.rank > 0
        and view.covers_tensor
        and (view.shape[axis], view.strides[axis]) == (channel_count, 1)
    )


def _bound_output(op: Fused, x: Interval) -> Interval:
    """The interval of each output channel, given that of each input channel."""
    low, high = _bound_terms(op, x)
    if isinstance(op, Conv):
        filters = op.inputs[1].array.reshape(op.output_channels, -1)
        positive, negative = (filters.clip(*ends).sum(1, F64) for ends in ((0, None), (None, 0)))
        bias = op.inputs[2].array
        low, high = bias + positive * low + negative * high, bias + positive * high + negative * low
    elif isinstance(op, Pool | Reduce) and op.combine == "add":
        counts = get_bounds(op.window.tap_count if isinstance(op, Pool) else op.row_length)
        low, high = np.minimum(*(low * n for n in counts)), np.maximum(*(high * n for n in counts))
    constants = (view.unbroadcast().array.ravel() for view in op.epilogue_operands)
    arguments = [convert_interval(Interval(low, high), op.accumulator)]
    arguments += (Interval(values, values) for values in constants)
    result = bound_expression(op.epilogue, arguments)[op.epilogue]
    return Interval(*(np.broadcast_to(end.astype(op.output.dtype), low.shape) for end in result))


def _bound_terms(op: Fused, x: Interval) -> Interval:
    """`x` less the zero point. Padding adds zeros to a sum."""
    low, high = (end.astype(F64) for end in x)
    if not isinstance(op, Windowed):
        return Interval(low, high)
    low, high = low - op.input_zero_point, high - op.input_zero_point
    if op.has_padding and not (isinstance(op, Pool) and op.combine == "max"):
        return Interval(np.minimum(low, 0), np.maximum(high, 0))
    return Interval(low, high)


@np.errstate(all="ignore")
def _find_live_channels(path: list[Fused], x: Interval) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the channels that stay, and the last convolution's bias without the others."""
    *leading, last = path
    assert isinstance(last, Conv)
    for op in leading:
        x = _bound_output(op, x)
    low, high = _bound_terms(last, x)
    value = np.zeros_like(low) if last.has_padding else np.clip(0, low, high)
    deviation = np.maximum(high - value, value - low)
    weights, bias = (
        last.inputs[1].array.reshape(-1, last.window.tap_count, len(low)),
        last.inputs[2].array,
    )
    gains = np.abs(weights.astype(F32, copy=False)).sum(1)
    budget = np.abs(bias) * _UNIT_ROUNDOFF / len(low) if last.accumulator == F32 else 0 * bias
    # The deviation that each channel may have. It is NaN, and ignored, where 0 meets 0.
    allowed = np.fmin.reduce(budget.astype(F32)[:, None] / gains, initial=np.inf)
    keep = ~(deviation <= allowed) | ~np.isfinite(gains).all(0)
    # Whole vectors cost no more than partial ones.
    lane_count = 8 if last.accumulator == I32 else 4
    keep[np.flatnonzero(~keep)[: -keep.sum() % lane_count or lane_count * (not keep.any())]] = True
    return keep, bias + weights[..., ~keep].sum(1, F64) @ value[~keep]


def _remove_channels(path: list[Fused], keep: np.ndarray, bias: np.ndarray) -> list[Op]:
    channel_count, kept_count = len(keep), int(keep.sum())
    tensors = {
        op.output.tensor: Tensor(
            op.output.tensor.name, (op.output.size // channel_count, kept_count), op.output.dtype
        )
        for op in path[:-1]
    }

    def prune_view(view: View, axis: int) -> View:
        shape = list(view.shape)
        shape[axis] = kept_count
        if view.is_constant:
            values = view.unbroadcast().array
            return constant(
                values.compress(keep, axis) if view.strides[axis] else values
            ).broadcast(shape)
        strides = tuple(stride // channel_count * kept_count or stride for stride in view.strides)
        return View(tensors[view.tensor], tuple(shape), strides)

    new_ops: list[Op] = []
    for op in path[:-1]:
        x = op.inputs[0] if op is path[0] else prune_view(op.inputs[0], _get_channel_axis(op))
        parameters = (prune_view(view, 0) for view in op.inputs[1 : op.ARITY])
        new = op.with_operands(
            [x, *parameters, *(prune_view(view, -1) for view in (*op.epilogue_operands, op.output))]
        )
        new_ops.append(
            replace(new, groups=kept_count) if isinstance(new, Conv) and new.groups > 1 else new
        )
    tail = path[-1]
    last_inputs = (
        prune_view(tail.inputs[0], -1),
        prune_view(tail.inputs[1], -1),
        constant(bias, tail.inputs[2].dtype),
    )
    return [*new_ops, replace(tail, inputs=last_inputs + tail.epilogue_operands)]
