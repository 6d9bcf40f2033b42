"""Shapes, strides and permutations."""

import math
from collections.abc import Sequence
from itertools import zip_longest

from nbuild.ir.dims import Extent, get_bounds, get_upper_bound, require_static

Shape = tuple[Extent, ...]
Permutation = tuple[int, ...]
AxisBounds = int | tuple[int, int]  # an extent, or an inclusive range of extents


def compute_dense_strides(shape: Sequence[Extent]) -> Shape:
    return tuple(0 if n in (0, 1) else math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape))


def require_static_shape(shape: Sequence[Extent]) -> tuple[int, ...]:
    return tuple(map(require_static, shape))


def get_min_shape(shape: Sequence[Extent]) -> tuple[int, ...]:
    return tuple(get_bounds(extent)[0] for extent in shape)


def get_max_shape(shape: Sequence[Extent]) -> tuple[int, ...]:
    return tuple(map(get_upper_bound, shape))


def broadcast_shapes(*shapes: Sequence[Extent]) -> Shape:
    """NumPy's rule. Run-time extents must be structurally equal: see `Builder.align_extents`."""
    result: list[Extent] = []
    for extents in zip_longest(*map(reversed, shapes), fillvalue=1):
        extent, *others = set(extents) - {1} or {1}
        if others:
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise ValueError(f"the shapes {listed} do not broadcast")
        result.append(extent)
    return tuple(reversed(result))


def invert_permutation(order: Sequence[int]) -> Permutation:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
