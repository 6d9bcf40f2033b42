"""The representative values of run-time extents, at which the cost model ranks candidates."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import geometric_mean

from nbuild.ir.dims import Dim, Extent, evaluate_extent
from nbuild.ir.tensor import Tensor, View


@dataclass(frozen=True)
class SizeSample:
    """Every symbol at the same `fraction` of its range."""

    fraction: float

    def evaluate(self, extent: Extent) -> int:
        """A run-time extent is at least 1, because an empty stage does not run."""
        return max(1, _evaluate_dim(extent, self.fraction)) if isinstance(extent, Dim) else extent

    def count_elements(self, shape: Iterable[Extent]) -> int:
        return math.prod(map(self.evaluate, shape))

    def count_bytes(self, data: Tensor | View) -> int:
        return self.count_elements(data.shape) * data.dtype.itemsize


SMALL, TYPICAL, LARGEST = SizeSample(1 / 32), SizeSample(1 / 5), SizeSample(1)


def select_samples(extents: Iterable[Extent]) -> tuple[SizeSample, ...]:
    """Leave out the samples at which one of `extents` is zero."""
    dims = {extent for extent in extents if isinstance(extent, Dim)}
    smaller = (SMALL, TYPICAL) if dims else ()
    nonempty = (x for x in smaller if all(_evaluate_dim(dim, x.fraction) > 0 for dim in dims))
    return (*nonempty, LARGEST)


def average_cost(samples: Sequence[SizeSample], estimate: Callable[[SizeSample], float]) -> float:
    """Return the geometric mean, in which a relative gain counts the same at every size."""
    if len(samples) == 1:
        return estimate(samples[0])
    return geometric_mean(max(estimate(sample), 1e-3) for sample in samples)


@lru_cache(maxsize=1 << 14)
def _evaluate_dim(dim: Dim, fraction: float) -> int:
    if fraction == 1:
        return dim.bounds[1]
    values = {each: round(each.low + (each.high - each.low) * fraction) for each in dim.symbols}
    return int(evaluate_extent(dim, values))
