"""Samples an image at coordinates that are computed at run time.

Each point expands into its neighborhood of taps. One gather reads all taps at clamped indices, and
a weighted reduction combines them. A tap outside the image has weight zero.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nbuild.frontend.common.movement import reshape_axes
from nbuild.frontend.common.resize import compute_cubic_weight
from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent
from nbuild.ir.dtypes import I32
from nbuild.ir.expr import Expr, call, cast, clamp, where
from nbuild.ir.shapes import broadcast_shapes
from nbuild.ir.tensor import View, constant

_TAPS_PER_AXIS = {"nearest": 1, "linear": 2, "cubic": 4}
_CUBIC_COEFFICIENT = -0.75


def sample_image(
    builder: Builder,
    image: View,
    coordinates: Sequence[View],
    mode: str = "linear",
    map_border: Callable[[Expr, Extent], Expr] = lambda tap, length: tap,
    combine: ops.Combine = "add",
) -> View:
    """Sample `image` `[batch, *spatial, channels]` into `[batch, *points, channels]`.

    `coordinates` has a `[batch, *points]` view per spatial axis. `mode` is "nearest", "linear" or
    "cubic". `map_border` may move a tap from outside an axis of `length` into it.
    """
    size, tap_count = image.shape[1:-1], _TAPS_PER_AXIS[mode]
    rank = len(size)
    for length in size:
        builder.require_at_most(1, length, "the image's spatial size must be at least {}; got {}")
    batch_shape = image.shape[:1] + (1,) * (coordinates[0].rank - 1)
    points_shape = broadcast_shapes(batch_shape, *(x.shape for x in coordinates))

    def locate_taps(operands: Sequence[Expr]) -> Iterator[tuple[Expr, Expr, Extent]]:
        """Yield for each axis the tap's index, its distance from the point, and the length."""
        for center, offset, length in zip(operands[:rank], operands[rank:], size, strict=True):
            if tap_count == 1:
                tap = call("round", center)
            else:
                tap = call("floor", center) + offset - (tap_count // 2 - 1)
            yield map_border(tap, length), call("abs", tap - center), length

    def compute_pixel_index(*operands: Expr) -> Expr:
        first, *others = (
            clamp(cast(tap, I32), 0, length - 1) * math.prod(size[axis + 1 :])
            for axis, (tap, _, length) in enumerate(locate_taps(operands))
        )
        return sum(others, first)

    def compute_weight(*operands: Expr) -> Expr:
        factors = []
        for tap, distance, length in locate_taps(operands):
            if mode == "cubic":
                factor = compute_cubic_weight(distance, _CUBIC_COEFFICIENT)
            else:
                factor = 1 - distance * (tap_count - 1)
            factors.append(where((tap >= 0) & (tap < length), factor, 0))
        return math.prod(factors[1:], start=factors[0])

    offsets = constant(np.indices((tap_count,) * rank).reshape(rank, -1), coordinates[0].dtype)
    operands = [each.broadcast(points_shape).unsqueeze(-1) for each in coordinates]
    operands += [offsets.index(0, axis) for axis in range(rank)]
    indices = builder.map(compute_pixel_index, *operands)
    weights = builder.map(compute_weight, *operands)
    pixels = reshape_axes(builder, image, 1, image.rank - 1)
    taps = builder.gather(pixels, 1, reshape_axes(builder, indices, 1, indices.rank).unsqueeze(-1))
    terms = builder.map(
        lambda v, w: where(call("eq", w, 0), 0, v * cast(w, v.dtype)),
        reshape_axes(builder, taps, 1, 2, indices.shape[1:]),
        weights.unsqueeze(-1),
    )
    return builder.reduce(terms, combine, [-2]).index(-2, 0)
