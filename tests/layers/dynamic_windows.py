"""Convolutions and pooling whose batch, height or width is known only at run time."""

import math
from itertools import cycle

from nbuild.ir import ops
from nbuild.ir.dims import make_dim, maximum
from nbuild.ir.dtypes import F16, F32, I8
from support.neon import add_conv, requantize

from layers.helpers import describe_views, finish_layer

BATCH, HEIGHT, WIDTH = make_dim("n", 1, 2), make_dim("h", 1, 9), make_dim("w", 0, 60)
# Every remainder of a tile, rows shorter than a window, and a small run after a large one.
RUNS = [
    {"n": 1 + width % 2, "h": 1 + width % 9, "w": width} for width in (60, *range(14), 23, 44, 53)
]


def draw_image(batch, channel_count, dtype=F32):
    """The width is dynamic in most images, and each other axis in some."""
    height, width = batch.pick((1, WIDTH), (3, WIDTH), (HEIGHT, WIDTH), (HEIGHT, 11), (WIDTH, 1))
    shape = (batch.pick(1, BATCH), height, width, channel_count)
    if batch.between(0, 3):
        return batch.any_input(shape, dtype)
    return batch.input((shape[0], channel_count, height, width), dtype).move_axis(1, -1)


def draw_dynamic_window(batch, x, size, strides=None, dilations=None):
    """Return a window and its output extents. Both edges have less padding than the window."""
    strides = strides or tuple(batch.pick(1, 1, 2, 3) for _ in size)
    dilations = dilations or tuple(batch.pick(1, 1, 2, 5) for _ in size)
    pads, extents = [], []
    for length, taps, stride, dilation in zip(x.shape[1:-1], size, strides, dilations, strict=True):
        span = (taps - 1) * dilation + 1
        leading, trailing = (batch.pick(span // 2, batch.between(0, span - 1)) for _ in range(2))
        extent = (length + leading + trailing - span) // stride + 1
        pads.append(leading)
        extents.append(maximum(extent, int(isinstance(length, int))))
    return ops.Window(size, strides, dilations, tuple(pads)), tuple(extents)


def add_conv_layer(batch, x, size, filter_count, groups=1, **window_options):
    window, extents = draw_dynamic_window(batch, x, size, **window_options)
    y = add_conv(batch, x, filter_count, window, extents, groups)
    name = f"{describe_views(x)} {window} in {groups} groups"
    if x.dtype != I8:
        finish_layer(batch, name, y, tolerance=5e-2 if x.dtype == F16 else None)
    else:
        term_count = math.prod(size) * x.shape[-1] // groups
        batch.expect(name, batch.pick(y, requantize(batch, y, term_count)))


def add_windows(batch, dtypes):
    """Each kind of layer takes one of `dtypes`, in turn."""
    next_dtype = cycle(batch.shuffled(dtypes, len(dtypes))).__next__
    for size in [(1, 1), (3, 3), (1, batch.between(2, 7)), (2, batch.between(1, 9))]:
        depth = batch.pick(batch.between(1, 4), batch.between(5, 12))
        add_conv_layer(batch, draw_image(batch, depth, next_dtype()), size, batch.between(1, 20))
    add_conv_layer(batch, draw_image(batch, 10, next_dtype()), (1, 2), 6, groups=2)
    for size in [(3, 3), (batch.between(1, 3), batch.pick(1, 2, 5, 17))]:
        channel_count = batch.between(2, 20)
        x = draw_image(batch, channel_count, next_dtype())
        add_conv_layer(batch, x, size, channel_count, channel_count)
    for _ in dtypes:
        x = draw_image(batch, batch.between(1, 20), next_dtype())
        window, extents = draw_dynamic_window(batch, x, (batch.between(1, 4), batch.between(2, 4)))
        y = batch.pool(x, "max" if x.dtype == I8 else batch.pick("max", "add"), window, extents)
        batch.expect(f"{describe_views(x)} {window}", y, tolerance=1e-2 if x.dtype == F16 else None)
