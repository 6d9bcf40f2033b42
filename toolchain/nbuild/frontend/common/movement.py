"""Data movement by rules that depend only on shapes. A view is preferred to a copy."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nbuild.frontend.common.axes import check_rank, orient_vector
from nbuild.frontend.common.constants import check_table_size, generate_indices
from nbuild.frontend.common.elementwise import floor_mod
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Dim, Extent, get_upper_bound, is_always_less, is_static, require_static
from nbuild.ir.dtypes import I32, I64
from nbuild.ir.expr import Expr, clamp, const, where
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import View, check_size, constant


class Span(NamedTuple):
    """Consecutive indices along an axis."""

    start: Extent
    length: Extent


Region = Sequence[Span | range]  # the selected indices of each leading axis

_MAX_STRIDED_SLICES = 4  # up to this count, a copy of each slice is faster than a gather


def reshape_axes(
    builder: Builder, x: View, start: int, stop: int, shape: Sequence[Extent] = ()
) -> View:
    """Reshape the axes in [start, stop) to `shape`. By default, flatten them into one."""
    replacement = shape or [math.prod(x.shape[start:stop])]
    return builder.reshape(x, (*x.shape[:start], *replacement, *x.shape[stop:]))


def reshape_checked(builder: Builder, x: View, shape: Shape) -> View:
    """Reshape `x`. If the sizes are different expressions, they are compared at run time."""
    if math.prod(shape) == x.size:
        return builder.reshape(x, shape)
    prefix_rank = _count_equal_extents(x.shape, shape)
    suffix_rank = _count_equal_extents(x.shape[prefix_rank:][::-1], shape[prefix_rank:][::-1])
    flat = reshape_axes(builder, x, prefix_rank, x.rank - suffix_rank)
    size = math.prod(shape[prefix_rank : len(shape) - suffix_rank])
    message = "cannot reshape axes of {} elements to axes of {}"
    builder.require_equal(flat.shape[prefix_rank], size, message)
    return builder.reshape(flat.with_extent(prefix_rank, size), shape)


def _count_equal_extents(a: Shape, b: Shape) -> int:
    return [*(m == n for m, n in zip(a, b, strict=False)), False].index(False)


def split(x: View, axis: int, sizes: Sequence[Extent]) -> list[View]:
    """The caller guarantees that run-time `sizes` are non-negative."""
    if sum(sizes) != x.shape[axis] or any(is_always_less(size, 0) for size in sizes):
        raise ValueError(
            f"split sizes must be non-negative and sum to {x.shape[axis]!r}, the length of axis "
            f"{axis}; got {list(sizes)}"
        )
    starts = accumulate([0, *sizes])
    return [x.slice(axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def stack(builder: Builder, inputs: Sequence[View], axis: int) -> View:
    return builder.concat([x.unsqueeze(axis) for x in inputs], axis)


def repeat(builder: Builder, x: View, repeats: Sequence[Extent]) -> View:
    """Repeat each element `repeats[axis]` times along each axis."""
    return _replicate_axes(builder, x, repeats, is_tile=False)


def tile(builder: Builder, x: View, repeats: Sequence[Extent]) -> View:
    """Concatenate `repeats[axis]` copies of `x` along each axis."""
    return _replicate_axes(builder, x, repeats, is_tile=True)


def _replicate_axes(builder: Builder, x: View, repeats: Sequence[Extent], is_tile: bool) -> View:
    if len(repeats) != x.rank:
        raise ValueError(f"repeats must have {x.rank} values, one per axis; got {list(repeats)}")
    expanded, expanded_shape = x, list[Extent]()
    for axis, (length, count) in enumerate(zip(x.shape, repeats, strict=True)):
        expanded = expanded.unsqueeze(2 * axis + (not is_tile))
        expanded_shape += (count, length) if is_tile else (length, count)
    output_shape = [length * count for length, count in zip(x.shape, repeats, strict=True)]
    check_size("repeated", output_shape, x.dtype)
    return builder.reshape(expanded.broadcast(expanded_shape), output_shape)


def take_constant(builder: Builder, x: View, axis: int, indices: np.ndarray) -> View:
    """NumPy's `take` for a constant vector of indices, as a few strided slices if possible."""
    length, limit = x.shape[axis], get_upper_bound(x.shape[axis])
    if (invalid := indices[(indices < -limit) | (indices >= limit)]).size:
        raise IndexError(f"index {invalid[0]} is outside [{-limit}, {limit - 1}] on axis {axis}")
    indices = indices.astype(I64)
    if not isinstance(length, Dim):
        indices = np.where(indices < 0, indices + length, indices)
    elif indices.size:
        needed = max(int(indices.max()) + 1, -int(indices.min()))
        builder.require_at_most(
            needed, length, f"an index needs {{}} elements on axis {axis}; got {{}}"
        )
    slices, remaining = list[View](), indices
    while remaining.size and len(slices) < _MAX_STRIDED_SLICES:
        steps, first = np.diff(remaining), int(remaining[0])
        breaks = (steps != steps[:1]) | ((remaining[1:] < 0) != (first < 0))
        count = 1 + int(np.argmax(np.append(breaks, True)))
        start = first + length if first < 0 else first
        slices.append(x.slice(axis, start, count, int(steps[0]) if count > 1 else 1))
        remaining = remaining[count:]
    if not remaining.size:
        return builder.concat(slices or [x.slice(axis, 0, 0)], axis)
    return builder.gather(x, axis, orient_vector(constant(indices, I32), axis, x.rank))


def crop_region(x: View, region: Region) -> View:
    for axis, span in enumerate(region):
        x = (
            x.slice(axis, span.start, len(span), span.step)
            if isinstance(span, range)
            else x.slice(axis, *span)
        )
    return x


def make_selector(region: Region) -> Callable[[View], View]:
    """Return the function with which `Builder.assemble` selects `region` of its result."""
    return lambda x: crop_region(x, region)


def update_region(builder: Builder, x: View, region: Sequence[Span], update: View) -> View:
    """Return `x` with `region` replaced by `update`."""
    if update.shape == x.shape or not update.size:
        return update if update.size else x
    parts = [(update, make_selector(region))]
    for axis, (start, length) in enumerate(region):
        for margin in (Span(0, start), Span(start + length, x.shape[axis] - start - length)):
            if get_upper_bound(margin.length) > 0:
                unchanged = [*region[:axis], margin]
                parts.append((crop_region(x, unchanged), make_selector(unchanged)))
    return builder.assemble(x.shape, parts)


def pad(
    builder: Builder, x: View, leading: Shape, trailing: Shape, fill_value: View | None = None
) -> View:
    """Pad each axis with the scalar `fill_value`, or with zero."""
    region = [Span(*each) for each in zip(leading, x.shape, strict=True)]
    shape = [sum(span) + count for span, count in zip(region, trailing, strict=True)]
    return update_region(builder, (fill_value or constant(0, x.dtype)).broadcast(shape), region, x)


def pad_from_input(
    builder: Builder, x: View, axis: int, leading: Extent, trailing: Extent, mode: str
) -> View:
    """Pad `axis` with elements of `x`. `mode` is "reflect", "edge" or "wrap", as in NumPy."""
    length = x.shape[axis]
    if is_static((length, leading, trailing)):
        check_table_size(leading + length + trailing)
        widths = require_static(leading), require_static(trailing)
        indices = np.pad(np.arange(require_static(length)), widths, mode)  # type: ignore[call-overload]
        return take_constant(builder, x, axis, indices)
    if leading == trailing == 0:
        return x
    if all(is_always_less(count, length) for count in (leading, trailing)):
        # The index of each margin's first element, and the step to the next.
        before, after, step = {
            "reflect": (leading, length - 2, -1),
            "edge": (0, length - 1, 0),
            "wrap": (length - leading, 0, 1),
        }[mode]
        margins = x.slice(axis, before, leading, step), x.slice(axis, after, trailing, step)
        return builder.concat([margins[0], x, margins[1]], axis)

    def find_source_index(position: Expr) -> Expr:
        if mode == "edge":
            return clamp(position - leading, 0, length - 1)
        period = const(length if mode == "wrap" else 2 * length - 2, position.dtype)
        phase = floor_mod(position - leading, period)
        return where(phase < length, phase, period - phase)

    positions = generate_indices(builder, leading + length + trailing)
    sources = builder.map(find_source_index, positions)
    return builder.gather(x, axis, orient_vector(sources, axis, x.rank))


def depth_to_space(builder: Builder, x: View, block_size: int, is_block_major: bool) -> View:
    """If `is_block_major`, the offset in the block is the outer part of the channel index."""
    check_rank("input", x, 4)
    batch_size, input_channels, height, width = x.shape
    channels, remainder = divmod(require_static(input_channels), block_size**2)
    if remainder:
        raise ValueError(
            f"the square of the block size must divide the {input_channels} channels; "
            f"got block size {block_size}"
        )
    if is_block_major:
        blocks = reshape_axes(builder, x, 1, 2, (block_size, block_size, channels)).move_axis(3, 1)
    else:
        blocks = reshape_axes(builder, x, 1, 2, (channels, block_size, block_size))
    output_shape = (batch_size, channels, height * block_size, width * block_size)
    return builder.reshape(blocks.permute((0, 1, 4, 2, 5, 3)), output_shape)


def space_to_depth(builder: Builder, x: View, block_size: int, is_block_major: bool) -> View:
    """The inverse of `depth_to_space`."""
    check_rank("input", x, 4)
    if any(is_always_less(0, length % block_size) for length in x.shape[2:]):
        raise ValueError(
            f"the block size must divide the spatial size {list(x.shape[2:])}; got {block_size}"
        )
    height, width = (length // block_size for length in x.shape[2:])
    for axis, length in ((2, height * block_size), (3, width * block_size)):
        message = "the block size must divide the spatial size {}, which rounds down to {}"
        builder.require_equal(x.shape[axis], length, message)
        x = x.with_extent(axis, length)
    blocks = builder.reshape(x, (*x.shape[:2], height, block_size, width, block_size))
    channel_axes = (3, 5, 1) if is_block_major else (1, 3, 5)
    return reshape_axes(builder, blocks.permute((0, *channel_axes, 2, 4)), 1, 4)
