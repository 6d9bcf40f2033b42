"""The acceptance criteria, on synthetic outputs."""

import numpy as np
import pytest
from nbuild.verification.reference_runtime import ReferenceOutput
from nbuild.verification.tolerance import compare_output, compute_tolerance
from support.commands import random_normal

EXPECTED = np.float32([100, -1, np.inf, np.nan])


def is_accepted(actual, expected, arithmetic, is_seeded=False, **fields):
    reference = ReferenceOutput(expected, **fields)
    tolerance = compute_tolerance(reference, arithmetic, is_seeded)
    return compare_output("y", np.asarray(actual, expected.dtype), reference, tolerance).passed


@pytest.mark.parametrize(
    ("actual", "arithmetic", "passed"),
    [
        ([100.02, -1, np.inf, np.nan], "fp32", True),
        ([100.04, -1, np.inf, np.nan], "fp32", False),
        ([100.9, -1, np.inf, np.nan], "fp16", True),
        ([105, -1, np.inf, np.nan], "fp16", False),
        ([100, np.nan, np.inf, np.nan], "int8", False),
        ([100, -1, -np.inf, np.nan], "int8", False),
        ([100, -1, np.inf, 0], "fp32", False),
    ],
)
def test_tolerance_depends_on_arithmetic(actual, arithmetic, passed):
    assert is_accepted(actual, EXPECTED, arithmetic) == passed


def test_large_integers_must_be_equal():
    assert not is_accepted([2**60 + 1], np.int64([2**60]), "fp32")


@pytest.mark.parametrize("arithmetic", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("kind", ["discrete", "piecewise"])
def test_erased_mask_fails(arithmetic, kind):
    mask = np.uint8(random_normal(32, 32) > 1)
    assert is_accepted(mask, mask, arithmetic, kind=kind)
    assert not is_accepted(0 * mask, mask, arithmetic, kind=kind)


@pytest.mark.parametrize("arithmetic", ["fp32", "fp16", "int8"])
def test_scores_have_their_own_scale_beside_boxes(arithmetic):
    detections = np.float32(np.random.default_rng(0).random((100, 5)) * [640, 640, 640, 640, 1])
    assert is_accepted(detections * 1.0001, detections, arithmetic)
    assert not is_accepted(detections * [1, 1, 1, 1, -1], detections, arithmetic)


@pytest.mark.parametrize("arithmetic", ["fp16", "int8"])
def test_erased_detection_fails(arithmetic):
    background = np.tile(np.float32([0.99, 0.01]), (4420, 1))
    expected = background.copy()
    expected[1234] = 0.1, 0.9
    assert not is_accepted(background, expected, arithmetic, noise_runs=[expected * 1.01])


def test_label_may_differ_only_at_a_tie():
    fields = {"kind": "discrete", "noise_runs": [np.int64([3, 9, 5])] * 2}
    assert is_accepted([3, 0, 5], np.int64([3, 4, 5]), "fp32", **fields)
    assert not is_accepted([3, 4, 6], np.int64([3, 4, 5]), "fp32", **fields)


def test_fp16_norm_limit_is_fixed_on_real_inputs():
    expected = random_normal(100)
    arguments = expected * 1.1, expected, "fp16"
    assert is_accepted(*arguments, is_seeded=True, noise_runs=[expected * 1.3])
    assert not is_accepted(*arguments, noise_runs=[expected * 1.3])


@pytest.mark.parametrize("kind", ["continuous", "piecewise"])
def test_only_scale_runs_widen_the_int8_norm_limit_on_real_inputs(kind):
    expected = random_normal(100)
    arguments, fields = (expected * 1.1, expected, "int8"), {"noise_runs": [expected * 1.3]}
    assert is_accepted(*arguments, is_seeded=True, kind=kind, **fields)
    assert not is_accepted(*arguments, kind=kind, scale_runs=[expected * 1.06], **fields)
    assert is_accepted(*arguments, kind=kind, scale_runs=[expected * 1.07], **fields)


def test_only_scale_runs_widen_the_step_limit_on_real_inputs():
    expected, unstable = np.uint8([100, 100]), [np.uint8([130, 70])]
    assert is_accepted([116, 84], expected, "int8", noise_runs=unstable)
    assert not is_accepted([117, 83], expected, "int8", noise_runs=unstable)
    assert is_accepted([117, 83], expected, "int8", noise_runs=unstable, scale_runs=unstable)


def test_fp32_truncation_may_differ_by_one_step():
    fields = {"kind": "piecewise", "noise_runs": [np.uint8([6, 6, 6, 6])]}
    assert is_accepted([6, 7, 7, 7], np.uint8([7] * 4), "fp32", **fields)
    assert not is_accepted([5, 7, 7, 7], np.uint8([7] * 4), "fp32", **fields)


@pytest.mark.parametrize("arithmetic", ["fp32", "fp16", "int8"])
def test_tie_does_not_excuse_another_label_on_real_inputs(arithmetic):
    expected = np.int64([3, 4, 5])
    fields = {"kind": "discrete", "noise_runs": [np.int64([3, 9, 5]), expected]}
    assert is_accepted([3, 9, 5], expected, arithmetic, **fields)
    assert not is_accepted([3, 4, 6], expected, arithmetic, **fields)


def make_noise_runs(expected, arithmetic):
    level = 2**-17 if arithmetic == "fp32" else 2**-8
    return [expected * np.float32(1 + level), expected * np.float32(1 - level)]


@pytest.mark.parametrize("arithmetic", ["fp16", "int8"])
@pytest.mark.parametrize("kind", ["continuous", "piecewise"])
def test_scores_of_a_single_detection_have_their_own_scale(arithmetic, kind):
    expected = np.float32([[[310, 280, 330, 295, 0.4, 0.7]]])
    fields = {"kind": kind, "noise_runs": make_noise_runs(expected, arithmetic)}
    assert is_accepted(expected * 1.003, expected, arithmetic, **fields)
    assert not is_accepted(expected * [1, 1, 1, 1, -1, -1], expected, arithmetic, **fields)


def test_int8_step_of_boxes_does_not_apply_to_scores():
    expected = np.float32([310, 280, 5, 295, 0.4, 0.7])
    runs = [expected + np.float32([2.5, 0, 0, 0, 0, 0])]
    assert is_accepted([310, 280, 7.5, 295, 0.41, 0.7], expected, "int8", noise_runs=runs)
    assert not is_accepted(expected * [1, 1, 1, 1, -1, -1], expected, "int8", noise_runs=runs)


@pytest.mark.parametrize("arithmetic", ["fp32", "fp16", "int8"])
def test_tiny_output_has_its_own_scale_unless_it_cancels(arithmetic):
    expected = random_normal(8) * np.float32(1e-6)
    runs = make_noise_runs(expected, arithmetic)
    assert is_accepted(expected * 1.0001, expected, arithmetic, noise_runs=runs)
    assert not is_accepted(-expected, expected, arithmetic, noise_runs=runs)
    assert is_accepted(-expected, expected, arithmetic, noise_runs=[expected * 2])
    assert is_accepted(-expected, expected, arithmetic, noise_runs=runs, has_absolute_error=True)


@pytest.mark.parametrize("arithmetic", ["fp32", "fp16", "int8"])
def test_outlier_does_not_set_the_scale_of_other_elements(arithmetic):
    expected = random_normal(4, 64)
    expected[:, 0] = 7e8
    runs, actual = make_noise_runs(expected, arithmetic), expected * 1.0001
    assert is_accepted(actual, expected, arithmetic, noise_runs=runs)
    actual[1, 1] += 5
    assert not is_accepted(actual, expected, arithmetic, noise_runs=runs)


def test_noise_runs_for_extreme_scales_widen_nothing():
    expected = np.float32([1e6, 1, 1])
    arguments, runs = (expected * 1.01, expected, "fp32", True), [expected * 1.01]
    assert is_accepted(*arguments, noise_runs=runs)
    assert not is_accepted(*arguments, noise_runs=runs, noise_only_tightens=True)
