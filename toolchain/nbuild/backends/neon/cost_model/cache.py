"""The stall cycles of cache misses."""

from functools import cache

from nbuild.target import CacheSpec, CoreSpec

CACHE_LINE_BYTES = 64
_PAGE_KIB = 4


def get_cache_bytes(core: CoreSpec, level: int) -> int:
    """Level 0 is L1. A level that `core` lacks is its last level."""
    return core.caches[min(level, len(core.caches) - 1)].kib << 10


def estimate_usable_bytes(level: CacheSpec) -> float:
    """Return the working set that a cache holds without significant conflict misses."""
    return (level.kib << 10) * (0.45 if level.ways <= 2 else 0.6)


def estimate_stall_cycles(
    core: CoreSpec, byte_count: float, reuse_distance: float, level_count: int | None = None
) -> float:
    """Return the stalls of reading `byte_count` bytes, in the first `level_count` cache levels.

    `reuse_distance` is the bytes that were accessed since their previous use.
    """
    per_line = _estimate_line_stall(core.caches[:level_count], round(reuse_distance / 1024))
    return byte_count / CACHE_LINE_BYTES * per_line


@cache
def _estimate_line_stall(levels: tuple[CacheSpec, ...], reuse_distance_kib: int) -> float:
    page_count = reuse_distance_kib / _PAGE_KIB - 1
    return sum(level.miss_cycles * _estimate_miss_rate(level, page_count) for level in levels)


def _estimate_miss_rate(level: CacheSpec, other_page_count: float) -> float:
    """Physical pages are placed at random, so the pages that share a line's set are binomial.

    The line is evicted if there are at least `level.ways` of them.
    """
    if other_page_count <= level.ways - 1:
        return 0
    same_set = min(_PAGE_KIB * level.ways / level.kib, 0.999)
    probability, hit_rate = (1 - same_set) ** other_page_count, 0.0
    for conflicts in range(level.ways):
        hit_rate += probability
        probability *= (other_page_count - conflicts) / (conflicts + 1) * same_set / (1 - same_set)
    return max(0, 1 - hit_rate)
