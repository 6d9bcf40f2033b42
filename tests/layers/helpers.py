"""Random building blocks that several families of layers share."""

import numpy as np
from nbuild.ir import ops
from nbuild.ir.dtypes import F32
from nbuild.ir.expr import arg, call, cast, clamp, const, quantize, where
from nbuild.ir.tensor import constant

WIDTHS = range(1, 18)
CHANNELS = range(1, 36)


def draw_edge_sizes(batch, count=35):
    """Return `count` triples of a width and two channel counts that cover every tile remainder."""
    columns = (batch.shuffled(values, count) for values in (WIDTHS, CHANNELS, CHANNELS))
    return zip(*columns, strict=True)


def draw_window(batch, output_shape, size=None, is_typical=False):
    """Return a window and the spatial input shape that give `output_shape`.

    A typical window has stride 1 or 2, no dilation, and "same" or no padding.
    """
    rank = len(output_shape)
    size = size or tuple(batch.between(1, 4) for _ in output_shape)
    if is_typical:
        strides, dilations = (batch.pick(1, 1, 2),) * rank, (1,) * rank
        pads = batch.pick(tuple(n // 2 for n in size), (0,) * rank)
    else:
        strides = tuple(batch.between(1, 3) for _ in output_shape)
        dilations = tuple(batch.pick(1, 1, 2, 3) for _ in output_shape)
        pads = tuple(batch.between(0, n) for n in size)
    result = ops.Window(size, strides, dilations, pads)
    trailing_pads = pads if is_typical else [batch.between(-1, n) for n in size]
    input_ends = (
        result.get_input_index(i, output_shape[i] - 1, size[i] - 1) + 1 for i in range(rank)
    )
    return result, tuple(
        max(1, end - pad) for end, pad in zip(input_ends, trailing_pads, strict=True)
    )


def finish_layer(batch, name, y, **tolerance):
    """End a layer with a random epilogue, and a dense, concatenated or transposed output."""
    channels = y.shape[-1:]
    epilogues = {
        "none": lambda: y,
        "relu6": lambda: batch.map(lambda v: clamp(v, 0, 6), y),
        "silu": lambda: batch.map(lambda v: v * call("sigmoid", v), y),
        "prelu": lambda: batch.map(
            lambda v, slope: where(v < 0, v * slope, v), y, batch.weights(channels, y.dtype)
        ),
        "gate": lambda: batch.map(lambda v, g: v * g, y, batch.input(channels, y.dtype)),
        "residual": lambda: batch.map(
            lambda v, r: call("max", v + r, -1), y, batch.any_input(y.shape, y.dtype)
        ),
    }
    epilogue = batch.pick(*epilogues)
    result, destination = epilogues[epilogue](), batch.pick("dense", "dense", "concat", "transpose")
    if destination == "concat" and y.rank:
        result = batch.concat([batch.input((*y.shape[:-1], 3), y.dtype), result], -1)
    elif destination == "transpose" and y.rank > 1:
        result = result.move_axis(-1, 1 % (y.rank - 1))
    batch.expect(
        f"{name} -> {y.dtype}{list(y.shape)}, {epilogue}, {destination}", result, **tolerance
    )


def describe_views(*views):
    return " ".join(f"{x.dtype}{list(x.shape)}@{list(x.strides)}" for x in views)


def add_integer_op(batch, kind, inputs, shape, **fields):
    """Add an operation with an int32 accumulator and no epilogue, and return its output."""
    accumulator = np.dtype(np.int32)
    y = batch.empty(shape, accumulator)
    epilogue = arg(0, accumulator)
    batch.add_op(
        kind(inputs=inputs, outputs=(y,), accumulator=accumulator, epilogue=epilogue, **fields)
    )
    return y


def requantize(batch, accumulators, dtype, typical_magnitude):
    """Quantize `accumulators` with per-channel scales at which some values saturate."""
    scales = batch.rng.uniform(30, 120, accumulators.shape[-1]).astype(F32) / F32.type(
        typical_magnitude
    )
    zero_point = const(batch.random((), dtype), dtype)
    return batch.map(
        lambda total, scale: quantize(cast(total, F32) * scale, const(1, F32), zero_point),
        accumulators,
        constant(scales),
    )
