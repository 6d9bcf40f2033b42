"""Maps the elements of an output to work-items and work-groups.

It follows Arm's guidance for Mali: vector operations, a tile of results in registers, many
work-items, and neither local memory nor barriers.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from nbuild.arithmetic import align_up, ceil_div
from nbuild.backends import indexing
from nbuild.ir.dims import require_static
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import View

_MAX_GROUP_SIZE = 64
_MIN_GROUP_COUNT = 8  # so that every shader core has work


@dataclass(frozen=True)
class AxisBlocking:
    """Splits an axis into blocks of `size` adjacent elements, one for each work-item.

    The last block is shifted back to overlap its predecessor, so that every load is in bounds.
    It stores only the elements outside the overlap.
    """

    axis: int
    extent: int
    size: int

    @classmethod
    def choose_cheapest(cls, shape: Shape, axis: int, sizes: Iterable[int]) -> Self:
        """Return the cheapest of `sizes`. A block costs its elements, plus 2 for shared work."""
        extent = require_static(shape[axis])
        candidates = (cls(axis % len(shape), extent, size) for size in sizes if size <= extent)
        return min(candidates, key=lambda blocking: blocking.block_count * (blocking.size + 2))

    @property
    def block_count(self) -> int:
        return ceil_div(self.extent, self.size)

    @property
    def overlap(self) -> int:
        return self.block_count * self.size - self.extent

    @property
    def block_index(self) -> str:
        return f"block{self.axis}" if self.block_count > 1 else "0"

    @property
    def not_last_condition(self) -> str:
        return f"{self.block_index} < {self.block_count - 1}"

    def move_to_last_axis(self) -> "AxisBlocking":
        """Return the same blocking for an operand of another rank."""
        return AxisBlocking(-1, self.extent, self.size)


def choose_lanes(
    view: View, axis: int | None = None, max_width: int | None = None
) -> AxisBlocking | None:
    """Vectorize along `axis`; by default along the view's unit-stride axis, if it has one."""
    if axis is None:
        axis = next((axis for axis, stride in enumerate(view.strides) if stride == 1), None)
    if axis is None:
        return None
    max_width = max_width or (8 if view.dtype.itemsize < 4 else 4)
    return AxisBlocking.choose_cheapest(
        view.shape, axis, (n for n in (1, 2, 4, 8) if n <= max_width)
    )


@dataclass(frozen=True)
class WorkItemTile:
    """A work-item computes `rows.size` vectors of `lanes.size` elements of an output of `shape`."""

    shape: Shape
    lanes: AxisBlocking | None = None
    rows: AxisBlocking | None = None

    @property
    def width(self) -> int:
        return self.lanes.size if self.lanes else 1

    @property
    def height(self) -> int:
        return self.rows.size if self.rows else 1

    @property
    def indices(self) -> list[str]:
        """The output indices of the first lane, in terms of the loop variable `row`."""
        names = indexing.make_index_names(self.shape)
        if self.rows and self.height > 1:
            names[self.rows.axis] = f"({names[self.rows.axis]} + row)"
        return names

    @property
    def item_counts(self) -> tuple[int, int]:
        """The number of work-items along the innermost axis (x), and along all the others (y)."""
        *outer_counts, inner_count = [count for _, count in self._item_axes] or [1]
        return inner_count, math.prod(outer_counts)

    @property
    def local_size(self) -> tuple[int, int]:
        """The work-group shape. Tiles of several rows reuse both operands, so they prefer x = 4."""
        count_x, count_y = self.item_counts
        size_limit = max(1, count_x * count_y // _MIN_GROUP_COUNT)
        size = min(_MAX_GROUP_SIZE, 1 << size_limit.bit_length() - 1)
        preferred_x = 4 if self.height > 1 else size

        def estimate_cost(size_x: int) -> float:
            padded_count = align_up(count_x, size_x) * align_up(count_y, size // size_x)
            return padded_count * (1 + 0.02 * abs(math.log2(size_x / preferred_x)))

        size_x = min((1 << shift for shift in range(size.bit_length())), key=estimate_cost)
        return size_x, size // size_x

    @property
    def global_size(self) -> tuple[int, int]:
        size_x, size_y = map(align_up, self.item_counts, self.local_size)
        return size_x, size_y

    @property
    def coordinates(self) -> list[tuple[str, str]]:
        """The name and value of each index, in terms of the global ids `id_x` and `id_y`."""
        names, counts = zip(*self._item_axes, strict=True) if self.shape else ((), ())
        definitions = indexing.unravel_index("id_y", names[:-1], counts[:-1])
        definitions += indexing.unravel_index("id_x", names[-1:], counts[-1:])
        for axis, blocking in self._blocking_by_axis.items():
            start = indexing.format_affine_index([(blocking.block_index, blocking.size)])
            if blocking.overlap:
                start = f"min({start}, {blocking.extent - blocking.size})"
            definitions.append((f"i{axis}", start))
        return definitions

    @property
    def _blocking_by_axis(self) -> dict[int, AxisBlocking]:
        blockings = filter(None, (self.rows, self.lanes))
        return {blocking.axis: blocking for blocking in blockings if blocking.extent > 1}

    @property
    def _item_axes(self) -> list[tuple[str, int]]:
        """The index name and work-item count of each axis. The vectorized axis is innermost."""
        blockings, innermost = self._blocking_by_axis, self.lanes.axis if self.lanes else None
        order = sorted(range(len(self.shape)), key=lambda axis: axis == innermost)
        return [
            (blockings[axis].block_index, blockings[axis].block_count)
            if axis in blockings
            else (f"i{axis}", require_static(self.shape[axis]))
            for axis in order
        ]
