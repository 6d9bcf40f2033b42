"""The static memory planner. It sees only sizes and live ranges.

Buffers whose live ranges overlap must not overlap in memory. Minimizing the total is NP-hard, so
the planner places buffers first-fit, each at the lowest offset that is free throughout its live
range, and keeps the best of three orders: largest first; those live at the peak first; and in
program order. It stops early at the lower bound, which is the peak of the live bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nbuild.arithmetic import align_up


@dataclass(frozen=True)
class LiveRange:
    nbytes: int
    first_step: int
    last_step: int  # inclusive


def plan_offsets(ranges: Sequence[LiveRange], alignment: int) -> list[int]:
    sizes = np.array([align_up(each.nbytes, alignment) for each in ranges], np.int64)
    first = np.array([each.first_step for each in ranges], np.int64)
    last = np.array([each.last_step for each in ranges], np.int64)
    deltas = np.zeros(last.max(initial=0) + 2, np.int64)
    np.add.at(deltas, first, sizes)
    np.add.at(deltas, last + 1, -sizes)
    live_bytes = np.cumsum(deltas)
    peaks = np.array([live_bytes[a : b + 1].max() for a, b in zip(first, last, strict=True)], int)

    best = None
    for sort_keys in ((first, -sizes), (-sizes, first - last, -peaks), (-sizes, first)):
        offsets = _place_first_fit(np.lexsort(sort_keys), sizes, first, last)
        if best is None or (offsets + sizes).max() < (best + sizes).max():
            best = offsets
        if (best + sizes).max(initial=0) == live_bytes.max():
            break
    assert best is not None
    return best.tolist()


def _place_first_fit(
    order: np.ndarray, sizes: np.ndarray, first: np.ndarray, last: np.ndarray
) -> np.ndarray:
    offsets = np.full(len(sizes), -1, np.int64)
    for index in order:
        conflicts = np.flatnonzero((offsets >= 0) & (first <= last[index]) & (last >= first[index]))
        conflicts = conflicts[np.argsort(offsets[conflicts])]
        gap_starts = np.maximum.accumulate(np.append(0, offsets[conflicts] + sizes[conflicts]))
        fits = np.append(offsets[conflicts] - gap_starts[:-1] >= sizes[index], True)
        offsets[index] = gap_starts[fits.argmax()]
    return offsets
