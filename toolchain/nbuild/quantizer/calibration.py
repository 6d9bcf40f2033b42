"""Collects statistics of a model's activations, and chooses their clipping ranges.

A clipping range minimizes the expected squared error over a histogram of the tensor's values: the
rounding error of a uniform 8-bit quantizer, plus the error of the values that it clips.
"""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx

from nbuild.data.arrays import NamedArrays
from nbuild.quantizer.runner import run_samples
from nbuild.verification.onnx_reference.editing import expose_intermediates

ValueRange = tuple[float, float]

MIN_RANGE_WIDTH = 1e-30  # a narrower range counts as zero

_BIN_COUNT = 1024
_BOUND_FRACTIONS = np.linspace(1, 0.3, 15)  # the candidates for each bound, of the observed one
_CLIPPING_WEIGHT = 4  # clipping errors are biased, and new inputs exceed the samples' range


@dataclass
class TensorStatistics:
    """Per-channel statistics, along axis 1. Each channel's range includes zero."""

    rank: int
    minimums: np.ndarray
    maximums: np.ndarray
    means: np.ndarray

    @property
    def range(self) -> ValueRange:
        return float(self.minimums.min()), float(self.maximums.max())

    def merge(self, other: Self) -> Self:
        """If axis 1 is dynamic, it holds no channels, and the result has one channel."""
        if self.means.shape != other.means.shape:
            return self._merge_channels().merge(other._merge_channels())
        return replace(
            self,
            minimums=np.minimum(self.minimums, other.minimums),
            maximums=np.maximum(self.maximums, other.maximums),
            means=self.means + other.means,
        )

    def _merge_channels(self) -> Self:
        return replace(
            self,
            minimums=self.minimums.min(keepdims=True),
            maximums=self.maximums.max(keepdims=True),
            means=self.means.mean(keepdims=True),
        )


@np.errstate(invalid="ignore")
def collect_statistics(
    model: onnx.ModelProto, samples: Sequence[NamedArrays]
) -> dict[str, TensorStatistics]:
    """Return statistics of the float32 activations that are finite on every sample."""
    statistics: dict[str, TensorStatistics] = {}
    for name, value in _compute_activations(model, samples):
        channels = np.atleast_3d(
            value.reshape(len(value), value.shape[1], -1) if value.ndim > 1 else value[None, None]
        )
        minimums, maximums = channels.min((0, 2), initial=0), channels.max((0, 2), initial=0)
        means = channels.mean((0, 2), np.float64) / len(samples)
        new = TensorStatistics(value.ndim, minimums, maximums, means)
        statistics[name] = statistics[name].merge(new) if name in statistics else new
    return {name: entry for name, entry in statistics.items() if np.isfinite(entry.range).all()}


def clip_ranges(
    model: onnx.ModelProto, samples: Sequence[NamedArrays], ranges: Mapping[str, ValueRange]
) -> dict[str, ValueRange]:
    """Return `ranges`, narrowed where that lowers the expected error.

    Inputs keep their full range, in which an image's 256 levels are exact.
    """
    input_names = {value.name for value in model.graph.input}
    histograms = {
        name: np.zeros(_BIN_COUNT)
        for name, (low, high) in ranges.items()
        if high - low > MIN_RANGE_WIDTH and name not in input_names
    }
    for name, value in _compute_activations(model, samples):
        if name in histograms:
            low, high = ranges[name]
            nonzero = value[value != 0]  # zero is exact in any range
            positions = (nonzero / np.float64(high - low) - low / (high - low)) * _BIN_COUNT
            bins = np.clip(positions, 0, _BIN_COUNT - 1).astype(np.intp)
            histograms[name] += np.bincount(bins, minlength=_BIN_COUNT)
    clipped = {name: _minimize_error(counts, *ranges[name]) for name, counts in histograms.items()}
    return {**ranges, **clipped}


def _minimize_error(histogram: np.ndarray, low: float, high: float) -> ValueRange:
    centers = low + (np.arange(_BIN_COUNT) + 0.5) * (high - low) / _BIN_COUNT
    lows, highs = low * _BOUND_FRACTIONS[:, None], high * _BOUND_FRACTIONS[:, None]
    below, above = np.maximum(lows - centers, 0), np.maximum(centers - highs, 0)
    clipping_error = (below**2 @ histogram)[:, None] + above**2 @ histogram
    rounding_error = histogram.sum() * ((highs.T - lows) / 255) ** 2 / 12
    error = _CLIPPING_WEIGHT * clipping_error + rounding_error
    low_index, high_index = np.unravel_index(np.argmin(error), error.shape)
    return lows[low_index].item(), highs[high_index].item()


def _compute_activations(
    model: onnx.ModelProto, samples: Sequence[NamedArrays]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each float32 input and node result, for one sample after another."""
    exposed = deepcopy(model)
    expose_intermediates(exposed)
    for feed, result in zip(samples, run_samples(exposed, samples), strict=True):
        for name, value in (feed | result).items():
            if isinstance(value, np.ndarray) and value.dtype == np.float32 and value.size:
                yield name, value
