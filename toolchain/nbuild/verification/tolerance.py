"""Derives the error that a correct engine may have, for both `verify` and the self-test.

Each arithmetic has fixed limits on an element's error and on the error's L2 norm. They widen where
the reference itself is unstable, which two kinds of perturbed runs measure:

- Noise runs inject more rounding error than an engine has. They identify near-ties, and widen the
  norm limit on seeded inputs, which are selected for their sensitivity.
- Scale runs move the quantization scales by a millionth. On a user's inputs, only they widen the
  limit on an int8 output as a whole.

Both kinds widen the element bounds. Noise runs also tighten the bound of an element that is stable
and far smaller than its channel's scale, or than the absolute tolerance.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nbuild.data.dtypes import is_float
from nbuild.data.tolerance import Tolerance
from nbuild.verification.reference_runtime import ReferenceOutput

# The coarsest number format that a model computes in.
Arithmetic = Literal["exact", "fp32", "fp16", "int8"]

# An element's error, relative to its channel's largest magnitude, and absolute.
_ELEMENT_RTOL = {"exact": 0, "fp32": 3e-4, "fp16": 0.01, "int8": 0.02}
_ELEMENT_ATOL = {"exact": 0, "fp32": 1e-5, "fp16": 1e-4, "int8": 1e-4}
# The error's L2 norm, relative to that of the expected values, and absolute.
NORM_RTOL, NORM_ATOL = {"fp16": 0.04, "int8": 0.08}, 1e-3
# Multiples of the perturbed runs' deviation. The injected fp16 error is several times the real one.
_ELEMENT_DEVIATIONS, _NORM_DEVIATIONS, _FP16_NORM_DEVIATIONS = 3, 1.5, 0.75
# The error of an 8-bit output. In int8, one step in a logit can move a softmax by a dozen.
_MAX_8_BIT_STEPS = {"fp32": 1, "int8": 16}
_MIN_CHANNEL_SIZE = 16  # fewer elements do not show a channel's scale
_MIN_CHANNEL_SCALE = 0.01  # of the tensor's: a small channel may be a difference of large values
# The multiple of an element's own deviation that replaces its channel's scale and mean deviation.
_OWN_DEVIATIONS = 16
_UNDERFLOW_ERROR = {"fp32": 1e-35, "fp16": 2.0**-22, "int8": 1e-35}
# This quantile of the nonzero magnitudes is a scale that outliers do not affect.
_ROBUST_QUANTILE = 0.1
_OUTLIER_RATIO = 1000  # of the largest magnitude to the robust scale
_TINY_MAGNITUDE = 1e-3  # below it, the absolute tolerance exceeds 1% of an fp32 output


@dataclass(frozen=True)
class OutputComparison:
    output: str
    passed: bool
    largest_error: float
    relative_error: float  # the error's norm over the expected norm; if discrete, the mismatch rate
    allowed: str  # the limit that failed, or else the main one
    only_nan: bool = False  # every expected element is NaN, so any arithmetic would agree
    excused_mismatches: int = 0  # labels or mask elements that differ, but count as near-ties
    only_empty: bool = False  # the expected value has no element, so only its shape is checked
    is_unstable: bool = False  # rounding alone changes its shape, or moves it far
    has_wrong_shape: bool = False

    def __str__(self) -> str:
        if self.has_wrong_shape:
            return f"{self.output!r} has another shape (allowed: {self.allowed})"
        return (
            f"{self.output!r} is off by up to {self.largest_error:.3g}, "
            f"or {self.relative_error:.2%} overall (allowed: {self.allowed})"
        )


def parse_fraction(text: str) -> float:
    """Return the value of "1%" or "0.01", and NaN if `text` is neither."""
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return math.nan


def compute_tolerance(
    reference: ReferenceOutput,
    arithmetic: Arithmetic,
    is_seeded: bool = False,
    indices: np.ndarray | slice = slice(None),
) -> Tolerance:
    """Return the tolerance for the elements at the flat `indices`.

    `is_seeded` says that the input is a generated one, and not the user's.
    """
    expected, kind = reference.expected, reference.kind
    if arithmetic == "exact":
        return Tolerance(np.zeros(expected.size)[indices])
    magnitudes = _get_finite_magnitudes(expected).ravel()[indices]
    fixed_norm = NORM_RTOL.get(arithmetic, 0) * compute_norm(magnitudes) + NORM_ATOL
    max_steps = _MAX_8_BIT_STEPS.get(arithmetic) if _is_8_bit_integer(expected) else None

    def widen_norm(limit: float, runs: Sequence[np.ndarray], factor: float) -> float:
        errors = (run.ravel()[indices] for run in _list_deviations(runs, expected))
        return max([limit, *(factor * compute_norm(x) for x in errors)])

    if kind == "discrete":
        bounds, unseen_tie_count = _find_near_ties(reference, indices)
        if is_seeded:
            return Tolerance(bounds, unseen_tie_count)
        if arithmetic == "fp32":  # the injected error is so much larger that it finds every tie
            return Tolerance(bounds)
        max_norm = widen_norm(max_steps or fixed_norm, reference.scale_runs, _NORM_DEVIATIONS)
        return Tolerance(bounds, unseen_tie_count, max_norm)

    max_bounds = _compute_stable_bounds(reference, arithmetic)
    is_fixed = arithmetic == "fp32" and kind == "continuous" and not is_seeded
    if is_fixed or reference.noise_only_tightens:
        reference = replace(reference, noise_runs=(), scale_runs=())
    noise_runs = reference.noise_runs
    limit_runs = reference.scale_runs if arithmetic == "int8" and not is_seeded else noise_runs
    bounds = np.minimum(_compute_element_bounds(reference, arithmetic), max_bounds).ravel()[indices]
    if arithmetic == "fp32" and is_float(expected.dtype):
        return Tolerance(bounds)
    if max_steps:
        deviations = (x.max(initial=0) for x in _list_deviations(limit_runs, expected))
        bounds = np.minimum(bounds, max(max_steps, _NORM_DEVIATIONS * max(deviations, default=0)))
        limit_runs = noise_runs  # the steps limit it; the norm only detects a systematic error
    if arithmetic == "int8" or kind == "piecewise":
        return Tolerance(bounds, max_norm=widen_norm(fixed_norm, limit_runs, _NORM_DEVIATIONS))
    if is_seeded:
        return Tolerance(bounds, max_norm=widen_norm(fixed_norm, limit_runs, _FP16_NORM_DEVIATIONS))
    return Tolerance(bounds, max_norm=fixed_norm)


def has_extreme_scale(values: np.ndarray) -> bool:
    """Return whether `values` is so small, or has such outliers, that fp32 needs noise runs."""
    if not is_float(values.dtype):
        return False
    magnitudes = _get_finite_magnitudes(values)
    abs_max = float(magnitudes.max(initial=0))
    max_ordinary = _OUTLIER_RATIO * _compute_robust_scale(magnitudes, "fp32")
    return 0 < abs_max < _TINY_MAGNITUDE or abs_max > max_ordinary


def make_relative_tolerance(reference: ReferenceOutput, max_error: float) -> Tolerance:
    """Return a tolerance that bounds `OutputComparison.relative_error` alone."""
    expected = reference.expected
    if reference.kind == "discrete":
        return Tolerance(np.zeros(expected.size), max_outliers=int(max_error * expected.size))
    max_norm = max_error * compute_norm(_get_finite_magnitudes(expected))
    return Tolerance(np.full(expected.size, np.inf), max_norm=max_norm)


def compare_output(
    name: str, actual: np.ndarray, reference: ReferenceOutput, tolerance: Tolerance
) -> OutputComparison:
    """Apply `tolerance`, as `check_output` in the self-test's C source does."""
    expected = reference.expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        allowed = f"only {expected.dtype} {list(expected.shape)}, not {list(actual.shape)}"
        return OutputComparison(name, False, np.inf, np.inf, allowed, has_wrong_shape=True)
    errors, bounds = compute_errors(actual, expected).ravel(), tolerance.element_bounds
    outliers = np.flatnonzero(errors > bounds)
    elements_pass = outliers.size <= tolerance.max_outliers
    excused_count = 0
    if reference.kind == "discrete":
        tie_count = int(np.count_nonzero(errors[np.isinf(bounds)]))
        excused_count = tie_count + (outliers.size if elements_pass else 0)
        overall_error = (outliers.size + tie_count) / max(errors.size, 1)
        checked_errors = errors[np.isfinite(bounds)]  # without the near-ties
        allowed = f"{tolerance.max_outliers} mismatches outside ties"
        if outliers.size and math.isfinite(tolerance.max_norm):
            allowed += f", with a norm of {tolerance.max_norm:.3g}"
    else:
        overall_error, checked_errors = compute_relative_error(actual, expected), errors
        if not elements_pass:
            index = outliers[np.argmax(errors[outliers] - bounds[outliers])]
            position = [int(x) for x in np.unravel_index(index, expected.shape)]
            allowed = f"{bounds[index]:.3g} at {position}"
        elif math.isfinite(tolerance.max_norm):
            allowed = f"a norm of {tolerance.max_norm:.3g}"
        else:
            allowed = f"{bounds.max(initial=0):.3g}"
    return OutputComparison(
        output=name,
        passed=elements_pass and compute_norm(checked_errors) <= tolerance.max_norm,
        largest_error=float(errors.max(initial=0)),
        relative_error=overall_error,
        allowed=allowed,
        only_nan=expected.size > 0 and bool(np.isnan(expected).all()),
        excused_mismatches=excused_count,
        only_empty=not expected.size,
        is_unstable=is_unstable(reference),
    )


def is_unstable(reference: ReferenceOutput) -> bool:
    """Return whether a near-tie changes the output's shape, or moves it far, as by a new order."""
    if reference.other_outcomes or reference.kind == "continuous":
        return bool(reference.other_outcomes)
    errors = (compute_relative_error(x, reference.expected) for x in reference.noise_runs)
    return any(error > NORM_RTOL["int8"] for error in errors)


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    error = compute_norm(compute_errors(actual, expected))
    norm = compute_norm(_get_finite_magnitudes(expected))
    return error / norm if norm else np.inf if error else 0.0


def compute_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return absolute errors. NaN and infinity have none where they match, and else infinity."""
    with np.errstate(all="ignore"):
        errors = np.abs(actual.astype(np.float64) - expected.astype(np.float64))
    if not is_float(expected.dtype):
        return np.asarray(np.maximum(errors, actual != expected))  # float64 rounds large integers
    is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(is_equal, 0, np.where(np.isnan(errors), np.inf, errors))


def compute_norm(values: np.ndarray) -> float:
    abs_max = float(np.abs(values).max(initial=0))  # scaling keeps the squares from overflowing
    if not 0 < abs_max < np.inf:
        return abs_max
    return abs_max * float(np.linalg.norm(np.ravel(values) / abs_max))


def _compute_element_bounds(reference: ReferenceOutput, arithmetic: Arithmetic) -> np.ndarray:
    expected = reference.expected
    noise_deviations = _list_deviations(reference.noise_runs, expected)
    deviations = noise_deviations + _list_deviations(reference.scale_runs, expected)
    max_deviation = np.max(deviations, axis=0) if deviations else np.zeros(expected.shape)
    bounds = np.zeros(expected.shape)
    if is_float(expected.dtype) or arithmetic != "fp32":
        scales = _compute_channel_scales(_get_finite_magnitudes(expected))
        bounds = _ELEMENT_RTOL[arithmetic] * scales + _ELEMENT_ATOL[arithmetic]
    if arithmetic == "fp32":
        return np.maximum(bounds, _ELEMENT_DEVIATIONS * max_deviation)
    # A few runs underestimate some elements' deviation, so none is below its channel's mean.
    max_deviation = np.maximum(max_deviation, _reduce_channels(max_deviation, np.mean))
    step = _estimate_step(noise_deviations) if is_float(expected.dtype) else 1
    return bounds + step + _ELEMENT_DEVIATIONS * max_deviation


def _compute_stable_bounds(
    reference: ReferenceOutput, arithmetic: Arithmetic
) -> np.ndarray | float:
    """Return bounds from each element's own magnitude and deviation; infinity if unmeasured."""
    expected, rtol = reference.expected, _ELEMENT_RTOL[arithmetic]
    if not reference.noise_runs or not is_float(expected.dtype):
        return np.inf
    if arithmetic == "fp32" and not has_extreme_scale(expected):
        return np.inf
    magnitudes = _get_finite_magnitudes(expected)
    abs_max = magnitudes.max(initial=0)
    noise_deviations = _list_deviations(reference.noise_runs, expected)
    deviations = np.max(noise_deviations + _list_deviations(reference.scale_runs, expected), axis=0)
    max_deviation = deviations.max(initial=0)
    if reference.kind == "piecewise" and max_deviation > _ELEMENT_DEVIATIONS * rtol * abs_max:
        return np.inf  # a discontinuity is near, and may move elements that no run has moved
    atol = _ELEMENT_ATOL[arithmetic]
    if _OWN_DEVIATIONS * max_deviation < abs_max and not reference.has_absolute_error:
        underflow_error = _UNDERFLOW_ERROR["fp16" if expected.itemsize == 2 else arithmetic]
        atol = min(atol, rtol * abs_max + underflow_error)
    min_scale = min(_MIN_CHANNEL_SCALE * abs_max, _compute_robust_scale(magnitudes, arithmetic))
    bounds = rtol * np.maximum(magnitudes, min_scale) + atol + _OWN_DEVIATIONS * deviations
    if arithmetic == "int8":
        bounds += _compute_step_bounds(magnitudes, _estimate_step(noise_deviations), max_deviation)
    return np.asarray(bounds)


def _compute_step_bounds(magnitudes: np.ndarray, step: float, max_deviation: float) -> np.ndarray:
    """Return the quantization error of elements that no run has moved.

    Concatenated tensors have different steps, but no step exceeds a nonzero element's magnitude.
    """
    max_steps = np.where(magnitudes > 0, magnitudes, np.inf)
    is_shared = max_steps.min(initial=np.inf) > step / 2
    own_bounds = _NORM_DEVIATIONS * np.minimum(max_steps, max_deviation)
    return np.maximum(own_bounds, _ELEMENT_DEVIATIONS * step if is_shared else 0)


def _compute_robust_scale(magnitudes: np.ndarray, arithmetic: Arithmetic) -> float:
    """Return a low quantile of `magnitudes`, or the scale at which both tolerances are equal."""
    nonzero = magnitudes[magnitudes > 0]
    quantile = float(np.quantile(nonzero, _ROBUST_QUANTILE)) if nonzero.size else 0.0
    return max(quantile, _ELEMENT_ATOL[arithmetic] / _ELEMENT_RTOL[arithmetic])


def _find_near_ties(
    reference: ReferenceOutput, indices: np.ndarray | slice
) -> tuple[np.ndarray, int]:
    """Return element bounds, infinite where a noise run differs, and a limit on unseen ties."""
    expected = reference.expected
    bounds = np.zeros(expected.size)[indices]
    if is_float(expected.dtype):
        bounds += _ELEMENT_RTOL["fp32"] * _get_finite_magnitudes(expected).ravel()[indices]
    if not reference.noise_runs:
        return bounds, 0
    changes = [compute_errors(x, expected).ravel()[indices] > bounds for x in reference.noise_runs]
    change_counts = np.sum(changes, axis=0)
    # The Good-Turing estimate of the ties that one more run would find, with a margin of 3 sigma.
    unseen_ties = np.count_nonzero(change_counts == 1) / len(changes)
    return np.where(change_counts, np.inf, bounds), int(unseen_ties + 3 * math.sqrt(unseen_ties))


def _list_deviations(runs: Sequence[np.ndarray], expected: np.ndarray) -> list[np.ndarray]:
    """Return each run's absolute errors, with 0 for those that are not finite."""
    return [_get_finite_magnitudes(compute_errors(run, expected)) for run in runs]


def _is_8_bit_integer(values: np.ndarray) -> bool:
    return values.dtype in (np.int8, np.uint8)


def _get_finite_magnitudes(values: np.ndarray) -> np.ndarray:
    wide = values.astype(np.float64)
    return np.where(np.isfinite(wide), np.abs(wide), 0)


def _compute_channel_scales(magnitudes: np.ndarray) -> np.ndarray:
    min_scale = _MIN_CHANNEL_SCALE * magnitudes.max(initial=0)
    return np.maximum(_reduce_channels(magnitudes, np.max), min_scale)


def _reduce_channels(values: np.ndarray, reduce: Callable[..., np.ndarray]) -> np.ndarray:
    """For each element, reduce the tensor and each slice through it, and return the smallest.

    The channel axis is not known, so each axis is tried.
    """
    result = np.full(values.shape, reduce(values) if values.size else 0.0)
    for axis, extent in enumerate(values.shape):
        if extent > 1 and values.size >= _MIN_CHANNEL_SIZE * extent:
            other_axes = tuple(x for x in range(values.ndim) if x != axis)
            result = np.minimum(result, reduce(values, other_axes, keepdims=True))
    return result


def _estimate_step(deviations: Sequence[np.ndarray]) -> float:
    """Return the smallest change in any run: the quantization step of a dequantized output."""
    return min((float(x[x > 0].min()) for x in deviations if x.any()), default=0)
