"""The tile sizes that cover a dynamic row of any length."""

from collections import Counter
from functools import cache
from typing import NamedTuple

from nbuild.arithmetic import ceil_div
from nbuild.backends.neon.sizes import SMALL, SizeSample
from nbuild.ir.dims import Dim, Extent, get_bounds

_LONG_ROW_TILES = 32  # after this many full tiles, the speed of the remainder does not matter


class LadderStep(NamedTuple):
    pixel_count: int
    # It is skipped if exactly one pixel would remain, which is slower than two smaller tiles.
    avoids_single_pixel: bool = False


TileLadder = tuple[LadderStep, ...]  # descending; each repeats for as long as it fits


@cache
def find_remainder(length: Extent, size: int) -> int | None:
    """Return `length % size`, if that is the same for every run-time length."""
    remainder = length % size
    return None if isinstance(remainder, Dim) else remainder


@cache
def make_ladder(length: Extent, size: int, has_fixed_origins: bool) -> TileLadder:
    """With `has_fixed_origins`, one tile takes the whole remainder."""
    if (remainder := find_remainder(length, size)) is not None:
        return tuple(LadderStep(each) for each in (size, remainder) if each)
    if has_fixed_origins:
        return tuple(map(LadderStep, range(size, 0, -1)))
    if SMALL.evaluate(length) >= _LONG_ROW_TILES * size:
        return LadderStep(size), LadderStep(1)
    sizes = [size]
    while sizes[-1] > 1:
        sizes.append(ceil_div(sizes[-1], 2) if sizes[-1] > 4 else sizes[-1] - 1)
    return tuple(LadderStep(each, avoids_single_pixel=each > 2) for each in sizes)


@cache
def count_ladder_tiles(ladder: TileLadder, length: Extent, sample: SizeSample) -> dict[int, float]:
    """Return the tiles of a row by their pixel count, averaged over the possible remainders."""
    longest, full_size = sample.evaluate(length), ladder[0].pixel_count
    shortest = max(1, get_bounds(length)[0], longest - full_size + 1)
    lengths = range(shortest if find_remainder(length, full_size) is None else longest, longest + 1)
    counts = Counter[int]()
    for remaining in lengths:
        for size, avoids_single_pixel in ladder:
            count = remaining // size
            count -= avoids_single_pixel and count > 0 and remaining % size == 1
            counts[size] += count
            remaining -= count * size
    return {size: count * longest / sum(lengths) for size, count in counts.items()}
