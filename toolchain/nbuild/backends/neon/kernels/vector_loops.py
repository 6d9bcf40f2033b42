"""Covers an axis with loops of decreasing width, none of which accesses memory past its extent."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from nbuild.ir.dims import Dim, Extent


@dataclass(frozen=True)
class VectorLoop:
    """The indices `range(start, end, step)`. An iteration covers `step` elements.

    A masked loop has at most one iteration, over the fewer than `step` elements that remain.
    """

    start: Extent
    end: Extent
    step: int
    is_masked: bool = False


@cache
def split_into_loops(length: Extent, step: int, vector_size: int) -> Sequence[VectorLoop]:
    """Return a loop of `step` elements, then those of the remainder, without the empty ones.

    `step` is a multiple of `vector_size`.
    """
    end = length // step * step
    loops = [VectorLoop(0, end, step)] if end else []
    if isinstance(remainder := length - end, Dim):
        return loops + split_into_vectors(end, length, vector_size)
    return [*loops, VectorLoop(end, length, remainder)] if remainder else loops


def split_into_vectors(start: Extent, end: Extent, vector_size: int) -> list[VectorLoop]:
    """Return a loop of full vectors, then a masked one. `start` is a multiple of `vector_size`."""
    vectors_end = end // vector_size * vector_size
    loops = (
        VectorLoop(start, vectors_end, vector_size),
        VectorLoop(vectors_end, end, vector_size, is_masked=True),
    )
    return [loop for loop in loops if loop.start != loop.end]
