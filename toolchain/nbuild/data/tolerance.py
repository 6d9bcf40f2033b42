"""The error bounds of one output, which `verify` and the generated self-test both apply."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Tolerance:
    """An output passes if at most `max_outliers` elements have an error above their bound, and the
    L2 norm of all errors is at most `max_norm`."""

    element_bounds: np.ndarray  # flat, float64
    max_outliers: int = 0
    max_norm: float = np.inf


@dataclass(frozen=True)
class OutputCheck:
    shape: tuple[int, ...]
    indices: np.ndarray  # flat, uint64
    expected: np.ndarray  # the elements at `indices`
    tolerance: Tolerance
