"""Broadcasts run-time extents that can be 1 where their counterparts are not.

Such an axis gets a stride that is zero at run time if it is broadcast. Where the bounds exclude
that, the extents are only asserted to be equal, and the strides stay as they are.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from nbuild.frontend.common.extent_folding import compare_equal, select_extent
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent, get_bounds, get_upper_bound, is_static, maximum, minimum
from nbuild.ir.tensor import View


class Broadcaster:
    """Remembers the operands of each result, so that a chain of operators nests no expression."""

    def __init__(self) -> None:
        self._operands: dict[Extent, frozenset[Extent]] = {}

    def align_views(
        self, builder: Builder, views: Sequence[View], skipped_axis_count: int = 0
    ) -> list[View]:
        """Give `views` one expression for each run-time extent, except on their last axes."""
        aligned = list(views)
        for axis in range(-max((view.rank for view in views), default=0), -skipped_axis_count):
            indices = [i for i, x in enumerate(views) if x.rank >= -axis and x.shape[axis] != 1]
            extents = [views[index].shape[axis] for index in indices]
            if len(set(extents)) > 1 and not is_static(extents):
                message = f"the extents {{}} and {{}} on axis {axis} do not broadcast"
                common = self.merge_extents(builder, extents, message)
                for index in indices:
                    aligned[index] = stretch_axis(aligned[index], axis, common)
        # A kernel reads a small operand many times, and is faster with a static stride.
        largest = max((view.unbroadcast().max_size for view in aligned), default=0)
        return [
            builder.make_dense(new.unbroadcast()).broadcast(new.shape)
            if new.strides != old.strides and new.unbroadcast().max_size < largest
            else new
            for old, new in zip(views, aligned, strict=True)
        ]

    def merge_extents(self, builder: Builder, extents: Sequence[Extent], message: str) -> Extent:
        """Return the extent that `extents` broadcast to. `message` has a `{}` for two of them."""

        def merge_pair(a: Extent, b: Extent) -> Extent:
            match can_broadcast(a, b), can_broadcast(b, a):
                case False, False:
                    return builder.require_equal(a, b, message)
                case True, True:
                    common = self._make_common_extent(a, b)
                case stretches_first, _:
                    common = b if stretches_first else a
            for extent in (a, b):
                stretched = select_extent(compare_equal(extent, 1), common, extent)
                builder.require_equal(stretched, common, message)
            return common

        return reduce(merge_pair, dict.fromkeys(extents))

    def _make_common_extent(self, a: Extent, b: Extent) -> Extent:
        """The largest of the operands, or 0 if one of them is 0."""
        operands = frozenset[Extent]().union(*(self._operands.get(x, [x]) for x in (a, b)))
        ordered = sorted(operands, key=repr)
        largest, smallest = reduce(maximum, ordered), reduce(minimum, ordered)
        if get_bounds(smallest)[0] < 1:
            largest = minimum(largest, smallest * get_upper_bound(largest))
        self._operands.setdefault(largest, operands)
        return largest


def can_broadcast(extent: Extent, other: Extent) -> bool:
    """Whether the bounds allow `extent` to be 1 while `other` is not."""
    low, high = get_bounds(extent)
    if not low <= 1 <= high:
        return False
    return get_upper_bound(compare_equal(extent, 1) * (1 - compare_equal(other, 1))) > 0


def stretch_axis(x: View, axis: int, extent: Extent) -> View:
    """The length of `axis` must be `extent` or 1 at run time."""
    strides = list(x.strides)
    if x.shape[axis] != extent and can_broadcast(x.shape[axis], extent):
        strides[axis] *= compare_equal(x.shape[axis], extent)
    return replace(x.with_extent(axis, extent), strides=tuple(strides))
