"""Finds a minimal set of layers to leave in float, in few evaluations of the model.

An exponential search and a bisection find the shortest sufficient prefix of the ranking. Members
are then removed one at a time, the lowest ranked first, for as long as the rest suffices.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

T = TypeVar("T")


def find_minimal_subset(
    ranked: Sequence[T], is_sufficient: Callable[[frozenset[T]], bool]
) -> frozenset[T]:
    """Return a sufficient subset from which no single member can be removed.

    `ranked` has the most important members first. As a whole, it is assumed to be sufficient.
    """

    @cache
    def check_subset(subset: frozenset[T]) -> bool:
        return len(subset) == len(ranked) or is_sufficient(subset)

    def check_prefix(length: int) -> bool:
        return check_subset(frozenset(ranked[:length]))

    insufficient_length, length = -1, 0
    while not check_prefix(length):
        insufficient_length, length = length, min(2 * length + 1, len(ranked))
    lengths = range(insufficient_length + 1, length + 1)
    length = lengths[bisect_left(lengths[:-1], True, key=check_prefix)]

    subset, previous = frozenset(ranked[:length]), None
    while subset != previous:
        previous = subset
        for member in reversed(ranked):
            if member in subset and check_subset(subset - {member}):
                subset -= {member}
    return subset
