"""The microkernel of elementwise expressions and copies, which is only an epilogue."""

from dataclasses import replace

import numpy as np

from nbuild.arithmetic import ceil_div
from nbuild.backends.neon.isa.vector_types import VECTOR_TYPES
from nbuild.backends.neon.kernels.base import Microkernel
from nbuild.backends.neon.kernels.iteration_space import IterationSpace
from nbuild.backends.neon.settings import NeonSettings
from nbuild.backends.neon.sizes import TYPICAL
from nbuild.ir.dims import Dim
from nbuild.ir.ops import Map
from nbuild.ir.tensor import View, coalesce_axes, constant

ELEMENTWISE_PANEL_CHANNELS = 16


class ElementwiseKernel(Microkernel):
    """It has no input rows and no accumulators."""


def describe_elementwise(op: Map, settings: NeonSettings) -> ElementwiseKernel:
    return _make_kernel(op, _select_axes(op), settings)


def describe_elementwise_by_rows(
    op: Map, image: View, settings: NeonSettings
) -> ElementwiseKernel | None:
    """Return a kernel whose outer axes are those of `image`, a view that covers `op.output`."""
    composed = [image.compose_view(op.output, view) for view in op.operands]
    views = [view for view in composed if view and not (view.is_constant and any(view.strides[:2]))]
    if len(views) < len(composed):
        return None
    row = _select_axes(op.with_operands([view.index(0, 0).index(0, 0) for view in views]))
    if row.outer_shape:
        return None
    outer_strides = (view.strides[:2] for view in (views[-1], *views[:-1]))  # the output first
    space = row.with_views(
        [
            replace(view, shape=(*image.shape[:2], *view.shape), strides=(*strides, *view.strides))
            for view, strides in zip(row.views, outer_strides, strict=True)
        ]
    )
    return _make_kernel(op, space, settings)


def _make_kernel(op: Map, space: IterationSpace, settings: NeonSettings) -> ElementwiseKernel:
    family = "copy" if op.is_copy else "map"
    return ElementwiseKernel(family=family, space=space, settings=settings, accumulator_type=None)


def _select_axes(op: Map) -> IterationSpace:
    """Order the axes for the fullest vectors and the cheapest loads and stores."""
    space = IterationSpace.from_op(op)
    order = op.output.get_memory_order()
    views = _merge_short_rows(coalesce_axes(view.permute(order) for view in space.views))
    while views[0].rank < 2:
        views = [view.unsqueeze(0) for view in views]
    axes = range(views[0].rank)
    channel_axis = min(reversed(axes), key=lambda axis: _estimate_element_cost(views, axis))
    transposed_axes = (
        axis
        for view in views
        for axis in axes
        if view.strides[axis] == 1 and view.strides[channel_axis] not in (0, 1)
    )
    pixel_axis = next(transposed_axes, max(axis for axis in axes if axis != channel_axis))
    inner_axes = (pixel_axis, channel_axis)
    order = (*(axis for axis in axes if axis not in inner_axes), *inner_axes)
    return space.with_views([view.permute(order) for view in views])


def _estimate_element_cost(views: list[View], axis: int) -> float:
    extent, total = views[0].shape[axis], 2.0
    length = TYPICAL.evaluate(extent)
    for view in views:
        lane_count = VECTOR_TYPES[view.dtype].lane_count
        is_contiguous = view.strides[axis] in (0, 1) or view.is_constant
        vector_accesses = ceil_div(length, lane_count) + bool(extent % lane_count)
        total += vector_accesses if is_contiguous else length
    return (total + 2 * ceil_div(length, 4)) / length


def _merge_short_rows(views: list[View]) -> list[View]:
    """Coalesce pixels with few channels, by repeating the per-channel constants that prevent it."""
    if views[0].rank < 2:
        return views
    *outer, pixel_count, channel_count = views[0].shape
    if isinstance(channel_count, Dim) or channel_count >= ELEMENTWISE_PANEL_CHANNELS:
        return views
    repeats = ELEMENTWISE_PANEL_CHANNELS
    while pixel_count % repeats != 0:
        repeats //= 2
    shape = (*outer, pixel_count // repeats, repeats * channel_count)
    merged = []
    for view in views:
        if (values := view.channel_values) is not None:
            row = np.broadcast_to(values, (repeats, channel_count))
            merged.append(constant(row.ravel()).broadcast(shape))
        elif reshaped := view.try_reshape(shape):
            merged.append(reshaped)
        else:
            return views
    return merged
