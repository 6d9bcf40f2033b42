"""Validates calibration samples, and splits off those on which the error is measured."""

import hashlib
from collections.abc import Sequence

import numpy as np

from nbuild.arithmetic import ceil_div
from nbuild.data.arrays import NamedArrays
from nbuild.errors import NbuildError

_HELD_OUT_INTERVAL, _MAX_HELD_OUT = 5, 64
DEGENERATE_DATA_REMEDY = "Calibrate on varied, real inputs."


def check_samples(samples: Sequence[NamedArrays]) -> None:
    """Raise NbuildError if a sample has NaN, or if every array holds one repeated value."""
    for index, sample in enumerate(samples):
        if names := [name for name, array in sample.items() if np.isnan(array).any()]:
            raise NbuildError(f"calibration sample {index} has NaN in {names[0]!r}. Leave it out.")
    arrays = [array for sample in samples for array in sample.values() if array.size > 1]
    if arrays and all((array == array.flat[0]).all() for array in arrays):
        raise NbuildError(
            "the calibration data is degenerate: each sample is one constant value, such as "
            f"{arrays[0].flat[0]}. {DEGENERATE_DATA_REMEDY}"
        )


def remove_duplicates(samples: Sequence[NamedArrays]) -> list[NamedArrays]:
    """Return the distinct samples, so that no held-out sample is also a calibration sample."""

    def compute_digest(sample: NamedArrays) -> bytes:
        parts = (repr(array.shape).encode() + array.tobytes() for array in sample.values())
        return hashlib.sha256(b"".join(parts)).digest()

    distinct = list({compute_digest(sample): sample for sample in samples}.values())
    if len(distinct) == 1 < len(samples):
        raise NbuildError(
            f"the calibration data is degenerate: its {len(samples)} samples are identical. "
            f"{DEGENERATE_DATA_REMEDY}"
        )
    return distinct


def split_samples(samples: Sequence[NamedArrays]) -> tuple[list[NamedArrays], list[NamedArrays]]:
    """Return the calibration samples, and evenly spaced held-out ones."""
    count = min(ceil_div(len(samples), _HELD_OUT_INTERVAL), _MAX_HELD_OUT, len(samples) - 1)
    held_out = {(step + 1) * len(samples) // count - 1 for step in range(count)}
    calibration = [sample for index, sample in enumerate(samples) if index not in held_out]
    return calibration, [samples[index] for index in sorted(held_out)]
