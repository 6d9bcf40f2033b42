"""Measures an output's error against its variation over the samples.

An error relative to the norm misses a lost signal where a constant offset, a background label or
another part of the tensor dominates that norm. By this measure, a model that ignores its input has
an error of about 100%.
"""

import math
from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import onnx

from nbuild.arithmetic import ceil_div
from nbuild.data.arrays import NamedArrays
from nbuild.errors import NbuildError
from nbuild.quantizer.accuracy import compute_mismatch_rate, concatenate_pairs
from nbuild.quantizer.runner import Columns, run_model
from nbuild.quantizer.samples import DEGENERATE_DATA_REMEDY

_MAX_CALIBRATION_SAMPLES = 32
_MAX_SHIFTS = 128
_LAYOUT_OPERATORS = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


class VariationBaseline:
    """The float model's outputs on the held-out samples, and their variance over more samples."""

    def __init__(
        self,
        model: onnx.ModelProto,
        calibration: Sequence[NamedArrays],
        held_out: Sequence[NamedArrays],
        pinned: Sequence[str],
    ) -> None:
        self._held_out = held_out
        graph = model.graph
        self._parts = {output.name: _list_parts(graph, output.name) for output in graph.output}
        step = ceil_div(len(calibration), _MAX_CALIBRATION_SAMPLES)
        values = self._compute_parts(model, [*held_out, *calibration[::step]], {})
        self._expected = {name: arrays[: len(held_out)] for name, arrays in values.items()}
        self._pinned = {name: self._expected[name] for name in pinned}
        self._variances = {name: _compute_variance(_stack_rows(x)) for name, x in values.items()}
        if not any(self._variances.values()):
            raise NbuildError(
                "the calibration data is degenerate: the model gives the same outputs on every "
                f"sample, so no error can be measured. {DEGENERATE_DATA_REMEDY} "
                "For pictures, check --mean and --scale."
            )

    def measure_errors(self, model: onnx.ModelProto) -> dict[str, float]:
        """Return the largest ratio among the parts of each output that varies."""
        ratios = {}
        for name, actual in self._compute_parts(model, self._held_out, self._pinned).items():
            if variance := self._variances[name]:
                ratio = (
                    _compute_mean_square(*concatenate_pairs(actual, self._expected[name]))
                    / variance
                )
                ratios[name] = ratio**0.5 if actual[0].dtype.kind == "f" else ratio
        return {
            output: max(errors)
            for output, parts in self._parts.items()
            if (errors := [ratios[name] for name in parts if name in ratios])
        }

    def _compute_parts(
        self, model: onnx.ModelProto, samples: Sequence[NamedArrays], pinned: Columns
    ) -> Columns:
        exposed = deepcopy(model)
        parts = {name for names in self._parts.values() for name in names}
        computed = {name for node in model.graph.node for name in node.output}
        for name in sorted(parts & computed - self._parts.keys()):
            exposed.graph.output.add(name=name)
        return run_model(exposed, samples, pinned)


def _list_parts(graph: onnx.GraphProto, output: str) -> list[str]:
    """Return `output` and the tensors concatenated into it, such as boxes and their scores."""
    producers = {name: node for node in graph.node for name in node.output}
    parts, pending = [output], [output]
    while pending:
        if (node := producers.get(pending.pop())) is None:
            continue
        if node.op_type == "Concat":
            added = [name for name in node.input if name not in parts]
            parts += added
            pending += added
        elif node.op_type in _LAYOUT_OPERATORS:
            pending.append(node.input[0])
    return parts


def _compute_mean_square(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the mean squared difference where `expected` is finite. Labels differ by 0 or 1."""
    if expected.dtype.kind != "f":
        return compute_mismatch_rate(actual, expected)
    finite = np.isfinite(expected)
    squares = np.square(actual[finite].astype(np.float64) - expected[finite])
    return float(np.nan_to_num(squares.sum(), nan=np.inf)) / max(squares.size, 1)


def _stack_rows(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Stack the samples. Each position along an axis whose extent varies counts as a sample."""
    extents = list(zip(*(array.shape for array in arrays), strict=True))
    varying_axes = [axis for axis, each in enumerate(extents) if len(set(each)) > 1]
    rows = (np.moveaxis(x, varying_axes, range(len(varying_axes))) for x in arrays)
    row_size = math.prod(each[0] for axis, each in enumerate(extents) if axis not in varying_axes)
    return np.concatenate([x.reshape(x.size // max(row_size, 1), row_size) for x in rows])


def _compute_variance(values: np.ndarray) -> float:
    """Return the variance along axis 0, averaged over the elements. For labels, its analog."""
    if not values.size or len(values) == 1:
        return 0
    if values.dtype.kind == "f":
        finite = values[:, np.isfinite(values).all(axis=0)]
        return float(finite.var(axis=0, dtype=np.float64, ddof=1).mean()) if finite.size else 0
    # Half the mean squared difference of pairs of samples.
    shifts = range(1, len(values), ceil_div(len(values), _MAX_SHIFTS))
    shifted = (np.roll(values, shift, axis=0) for shift in shifts)
    return float(np.mean([_compute_mean_square(x, values) for x in shifted])) / 2
