"""Checks the memory plan of every build. It shares no logic with the planner."""

from collections.abc import Iterable, Mapping
from operator import attrgetter

from nbuild.lowering.program import Allocation


class OverlapError(AssertionError):
    """A bug in nbuild, never in the model."""


def check_allocations(allocations: Iterable[Allocation], memory_bytes: Mapping[str, int]) -> None:
    live: list[Allocation] = []
    for current in sorted(filter(attrgetter("nbytes"), allocations), key=attrgetter("first_step")):
        end, size = current.offset + current.nbytes, memory_bytes[current.memory]
        if current.offset < 0 or end > size:
            raise OverlapError(f"{current} is outside its memory of {size} bytes")
        live = [other for other in live if other.last_step >= current.first_step]
        for other in live:
            is_disjoint = other.offset >= end or other.offset + other.nbytes <= current.offset
            if other.memory == current.memory and not is_disjoint:
                raise OverlapError(f"{current} overlaps {other}")
        live.append(current)
