"""Convolution, and transposed convolution by polyphase decomposition.

In a transposed convolution, outputs that are a stride apart use the same taps of the filter. Each
such phase is therefore an ordinary convolution of stride one, and no zeros are inserted into the
input. Either each phase is its own convolution, or one convolution computes all phases as
channels and a depth-to-space interleaves them.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from nbuild.arithmetic import align_up, ceil_div
from nbuild.frontend.common.axes import to_channels_first, to_channels_last
from nbuild.frontend.common.movement import pad, reshape_axes
from nbuild.frontend.common.windows import (
    WindowGeometry,
    ZeroPaddings,
    absorb_zero_padding,
    materialize_dynamic_pads,
)
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent, get_upper_bound, require_static
from nbuild.ir.ops import Window
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import View, constant

# Above this phase count, one zero-padded filter is faster than a small convolution per phase.
_MERGE_PHASES_THRESHOLD = 16
_MAX_SEPARATE_PHASES = 256


def conv(
    builder: Builder,
    x: View,
    weights: View,
    bias: View | None,
    geometry: WindowGeometry,
    groups: int,
    zero_paddings: ZeroPaddings,
) -> View:
    """`weights` is `[output channels, input channels / groups, *kernel]`."""
    x = _require_channels(builder, x, groups * weights.shape[1])
    x = materialize_dynamic_pads(builder, x, geometry)
    x, window = absorb_zero_padding(x, geometry.window, zero_paddings)
    x, weights = to_channels_last(x), to_channels_last(weights)
    return to_channels_first(builder.conv(x, weights, bias, window, geometry.output_size, groups))


def conv_transpose(
    builder: Builder,
    x: View,
    weights: View,
    bias: View | None,
    window: Window,
    output_size: Shape,
    groups: int,
) -> View:
    """`weights` is `[input channels, output channels / groups, *kernel]`.

    `window` is that of the forward convolution, from `compute_transposed_geometry`.
    """
    x = _require_channels(builder, x, weights.shape[0])
    # [groups, output channels per group, *kernel, input channels per group]
    filters = reshape_axes(builder, weights, 0, 1, (groups, x.shape[1] // groups)).move_axis(1, -1)
    bias = (bias or constant(0, x.dtype)).broadcast((groups * weights.shape[1],))
    phase_count = math.prod(window.strides)
    needs_zero_taps = any(n % stride for n, stride in zip(window.size, window.strides, strict=True))
    can_merge = phase_count > 1 and set(window.dilations) == {1}
    should_merge = can_merge and (not needs_zero_taps or phase_count > _MERGE_PHASES_THRESHOLD)
    lower = _lower_merged_phases if should_merge else _lower_separate_phases
    result = lower(builder, to_channels_last(x), filters, bias, window, output_size)
    return to_channels_first(result)


def _require_channels(builder: Builder, x: View, count: Extent) -> View:
    message = "the input has {} channels, and the weights are for {}"
    return x.with_extent(1, builder.require_equal(x.shape[1], count, message))


def _slice_space(starts: Sequence[int], size: Shape, steps: Sequence[int], image: View) -> View:
    """Slice each spatial axis of a channels-last image."""
    for axis, (start, count, step) in enumerate(zip(starts, size, steps, strict=True), 1):
        image = image.slice(axis, start, count, step)
    return image


def _lower_separate_phases(
    builder: Builder, x: View, filters: View, bias: View, window: Window, output_size: Shape
) -> View:
    """Emit one convolution per phase, which writes its strided region of the output."""
    phases_per_axis = [
        range(min(stride, get_upper_bound(length)))
        for stride, length in zip(window.strides, output_size, strict=True)
    ]
    if math.prod(map(len, phases_per_axis)) > _MAX_SEPARATE_PHASES:
        raise ValueError(
            f"with dilations {list(window.dilations)}, the product of strides must be at most "
            f"{_MAX_SEPARATE_PHASES}; got strides {list(window.strides)}"
        )
    parts = []
    for phase in itertools.product(*phases_per_axis):
        per_axis = (_find_phase_taps(window, axis, each) for axis, each in enumerate(phase))
        taps, dilations, pads = zip(*per_axis, strict=True)
        counts = zip(output_size, phase, window.strides, strict=True)
        phase_size = tuple(ceil_div(length - start, stride) for length, start, stride in counts)
        result = bias
        if all(taps):
            phase_filters = filters
            for axis, indices in enumerate(taps, 2):
                phase_filters = phase_filters.slice(axis, indices.start, len(indices), indices.step)
            weights = reshape_axes(builder, phase_filters, 0, 2)
            phase_window = Window(tuple(map(len, taps)), (1,) * len(phase), dilations, pads)
            groups = require_static(filters.shape[0])
            result = builder.conv(x, weights, bias, phase_window, phase_size, groups)
        parts.append((result, partial(_slice_space, phase, phase_size, window.strides)))
    shape = (x.shape[0], *output_size, bias.size)
    return builder.assemble(shape, parts) if len(parts) > 1 else parts[0][0].broadcast(shape)


def _find_phase_taps(window: Window, axis: int, first_output: int) -> tuple[range, int, int]:
    """Return a phase's taps in descending order, and its convolution's dilation and leading pad."""
    stride, dilation = window.strides[axis], window.dilations[axis]
    padded_index, divisor = first_output + window.pads[axis], math.gcd(stride, dilation)
    for tap in reversed(range(window.size[axis])):
        leading_pad, remainder = divmod(tap * dilation - padded_index, stride)
        if remainder == 0:
            return range(tap, -1, -stride // divisor), dilation // divisor, leading_pad
    return range(0), 1, 0


def _lower_merged_phases(
    builder: Builder, x: View, filters: View, bias: View, window: Window, output_size: Shape
) -> View:
    """Emit one convolution whose output channels hold all phases, and a depth-to-space."""
    (groups, group_channels), rank, strides = filters.shape[:2], len(output_size), window.strides
    kernel_size = tuple(map(ceil_div, window.size, strides))
    zero_taps = [align_up(n, stride) - n for n, stride in zip(window.size, strides, strict=True)]
    filters = pad(builder, filters, (0,) * filters.rank, (0, 0, *zero_taps, 0))
    pads, phase_size, starts = [], [], []
    for axis, stride in enumerate(strides):
        tap_axis = 2 + 2 * axis
        filters = reshape_axes(
            builder, filters, tap_axis, tap_axis + 1, (kernel_size[axis], stride)
        ).flip(tap_axis)
        skipped_outputs, start = divmod(window.pads[axis], stride)
        pads.append(kernel_size[axis] - 1 - skipped_outputs)
        phase_size.append(ceil_div(start + output_size[axis], stride))
        starts.append(start)
    # [groups, *phases, output channels per group, *taps, input channels per group]
    order = (0, *range(3, 2 * rank + 2, 2), 1, *range(2, 2 * rank + 3, 2))
    weights = reshape_axes(builder, filters.permute(order), 0, rank + 2)
    biases = builder.reshape(bias, (groups, 1, group_channels))
    biases = biases.broadcast((groups, math.prod(strides), group_channels))
    biases = reshape_axes(builder, biases, 0, 3)
    phase_window = replace(Window.make_pointwise(rank), size=kernel_size, pads=tuple(pads))
    phases = builder.conv(
        x, weights, biases, phase_window, tuple(phase_size), require_static(groups)
    )
    phases = reshape_axes(builder, phases, rank + 1, rank + 2, (groups, *strides, group_channels))
    interleaved = (each for axis in range(1, rank + 1) for each in (axis, rank + 1 + axis))
    phases = phases.permute((0, *interleaved, rank + 1, 2 * rank + 2))
    full_size = (length * stride for length, stride in zip(phase_size, strides, strict=True))
    image = builder.reshape(phases, (x.shape[0], *full_size, bias.size))
    return _slice_space(starts, output_size, (1,) * rank, image)
