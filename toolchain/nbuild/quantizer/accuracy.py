"""Measures the error of a quantized model's outputs against the float model's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from nbuild.data.arrays import NamedArrays
from nbuild.quantizer.runner import run_model
from nbuild.verification.tolerance import compute_relative_error


@dataclass(frozen=True)
class OutputAccuracy:
    output: str
    error: float  # the relative L2 error; for integers, the mismatch rate
    same_choice: float | None  # for a row of scores, the top-1 agreement
    variation_error: float | None = None  # see `variation`; None if the output does not vary


class AccuracyEvaluator:
    """Compares models with `float_model` on `samples`."""

    def __init__(
        self, float_model: onnx.ModelProto, samples: Sequence[NamedArrays], pinned: Sequence[str]
    ) -> None:
        """`pinned` names the outputs from which the models continue with the float values."""
        self._samples = samples
        self._expected = run_model(float_model, samples)
        self._pinned = {name: self._expected[name] for name in pinned}

    def measure_outputs(self, model: onnx.ModelProto) -> list[OutputAccuracy]:
        actual = run_model(model, self._samples, self._pinned)
        outputs = [_compare_output(name, actual[name], x) for name, x in self._expected.items()]
        # The scores of a selection's candidates are not those of classes.
        return [replace(x, same_choice=None) for x in outputs] if self._pinned else outputs

    def measure_max_error(self, model: onnx.ModelProto) -> float:
        return max(output.error for output in self.measure_outputs(model))


def concatenate_pairs(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return two vectors of corresponding elements. One that an array lacks counts as zero."""

    def pad(array: np.ndarray, other: np.ndarray) -> np.ndarray:
        padded = np.zeros(tuple(map(max, array.shape, other.shape)), array.dtype)
        padded[tuple(map(slice, array.shape))] = array
        return padded.ravel()

    return np.concatenate([*map(pad, actual, expected)]), np.concatenate(
        [*map(pad, expected, actual)]
    )


def compute_mismatch_rate(actual: np.ndarray, expected: np.ndarray) -> float:
    return np.count_nonzero(actual != expected) / max(expected.size, 1)


def _compare_output(
    name: str, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]
) -> OutputAccuracy:
    vectors = concatenate_pairs(actual, expected)
    if expected[0].dtype.kind != "f":
        return OutputAccuracy(name, compute_mismatch_rate(*vectors), None)
    shape, *other_shapes = {x.shape for x in (*actual, *expected)}
    agreement = None
    if shape and not other_shapes and math.prod(shape) == shape[-1] > 1:
        agreement = float(np.mean(np.argmax(actual, -1) == np.argmax(expected, -1)))
    return OutputAccuracy(name, compute_relative_error(*vectors), agreement)
