"""Operators that round a coordinate or a count, at and near ties."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from nbuild.frontend.onnx.importer import convert_model
from support.interpreter import interpret
from support.model_cases import compute_expected_outputs
from support.small_models import (
    RuntimeInput,
    assert_matches_onnx_runtime,
    make_node_case,
    random_floats,
)

HALF = Fraction(1, 2)
# The specification's formulas, of the output index, the scale and the two lengths.
TRANSFORMS = {
    "asymmetric": lambda i, scale, old, new: i / scale,
    "half_pixel": lambda i, scale, old, new: (i + HALF) / scale - HALF,
    "pytorch_half_pixel": lambda i, scale, old, new: (i + HALF) / scale - HALF if new > 1 else 0,
    "tf_half_pixel_for_nn": lambda i, scale, old, new: (i + HALF) / scale,
    "align_corners": lambda i, scale, old, new: Fraction(i * (old - 1), max(new - 1, 1)),
    "half_pixel_symmetric": lambda i, scale, old, new: (
        old * HALF * (1 - new / (scale * old)) + (i + HALF) / scale - HALF
    ),
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda x: math.ceil(x - HALF),
    "round_prefer_ceil": lambda x: math.floor(x + HALF),
}
MODES = list(itertools.product(TRANSFORMS, ROUNDINGS))
# Float32 arithmetic misses a tie of each pair in some mode.
SIZE_PAIRS = [(14, 2), (14, 1), (20, 26), (20, 6), (20, 24), (30, 9), (40, 26), (200, 260), (7, 21)]


def evaluate_job(job):
    return interpret(convert_model(job.model), job.feed)


def make_resize(shape, scales, sizes, transform, rounding, **attributes):
    x = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    attributes |= {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
    return make_node_case("Resize", RuntimeInput(x), None, scales, sizes, opset=19, **attributes)


def compute_indices(transform, rounding, scale, old, new):
    coordinates = (TRANSFORMS[transform](i, scale, old, new) for i in range(new))
    return np.clip(list(map(ROUNDINGS[rounding], coordinates)), 0, old - 1)


@pytest.mark.parametrize(("transform", "rounding"), MODES)
def test_nearest_resize_by_sizes_is_exact(transform, rounding):
    for old, new in SIZE_PAIRS:
        job = make_resize([old], None, [new], transform, rounding)
        expected = compute_indices(transform, rounding, Fraction(new, old), old, new)
        np.testing.assert_array_equal(evaluate_job(job)[0], expected)
        np.testing.assert_array_equal(compute_expected_outputs(job.model, job.feed)[0], expected)


@pytest.mark.parametrize(("transform", "rounding"), MODES)
def test_nearest_resize_with_fixed_aspect_ratio_is_exact(transform, rounding):
    for policy, sizes in (("not_larger", [26, 99]), ("not_smaller", [26, 5])):
        attributes = {"keep_aspect_ratio_policy": policy, "axes": [2, 1]}
        job = make_resize([1, 33, 20], None, sizes, transform, rounding, **attributes)
        rows, columns = (
            compute_indices(transform, rounding, Fraction(26, 20), *pair)
            for pair in ((33, 43), (20, 26))
        )
        expected = job.feed["x0"][:, rows][:, :, columns]
        np.testing.assert_array_equal(evaluate_job(job)[0], expected)
        np.testing.assert_array_equal(compute_expected_outputs(job.model, job.feed)[0], expected)


@pytest.mark.parametrize(("transform", "rounding"), MODES)
def test_nearest_resize_by_binary_fractions_is_exact(transform, rounding):
    for old, scale in itertools.product((7, 21, 201), (0.75, 1.5, 2.5, 3.0)):
        job = make_resize([old], [scale], None, transform, rounding)
        expected = compute_indices(transform, rounding, Fraction(scale), old, int(old * scale))
        np.testing.assert_array_equal(evaluate_job(job)[0], expected)
        np.testing.assert_array_equal(compute_expected_outputs(job.model, job.feed)[0], expected)


@pytest.mark.parametrize(("transform", "rounding"), MODES)
def test_nearest_resize_by_rounded_scales_matches_reference(transform, rounding):
    for old, scale in itertools.product((20, 63), (0.3, 1 / 3, 0.7, 1.2, 1.3, 64 / 26)):
        job = make_resize([old], [scale], None, transform, rounding)
        assert_matches_onnx_runtime(job, evaluate_job(job), 0)


@pytest.mark.parametrize("opset", [11, 13])
def test_reference_resizes_images_exactly_in_older_opsets(opset):
    x, empty = random_floats(1, 2, 14, 40), np.float32([])
    job = make_node_case("Resize", RuntimeInput(x), empty, empty, [1, 2, 4, 26], opset=opset)
    rows, columns = (
        compute_indices("half_pixel", "round_prefer_floor", Fraction(new, old), old, new)
        for old, new in ((14, 4), (40, 26))
    )
    np.testing.assert_array_equal(
        compute_expected_outputs(job.model, job.feed)[0], x[:, :, rows][..., columns]
    )


@pytest.mark.parametrize("scale", [0.3, 1 / 3, 0.7, 1.2, 1.3, 1.5, 64 / 26])
def test_legacy_nearest_resize_matches_reference(scale):
    operator, opset = ("Upsample", 9) if scale > 1 else ("Resize", 10)
    job = make_node_case(
        operator, RuntimeInput(random_floats(1, 1, 20, 63)), [1.0, 1.0, scale, scale], opset=opset
    )
    assert_matches_onnx_runtime(job, evaluate_job(job), 0)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_nearest_grid_sample_matches_reference_at_ties(padding_mode, align_corners):
    for shape in ((4, 5), (5, 8), (7, 3)):
        axes = [np.arange(-6 * n, 6 * n + 1) / (2 * (n - align_corners)) for n in shape[::-1]]
        grid = np.float32(np.stack(np.meshgrid(*axes), -1)[None])
        attributes = {"padding_mode": padding_mode, "align_corners": align_corners}
        job = make_node_case(
            "GridSample",
            RuntimeInput(random_floats(1, 1, *shape)),
            RuntimeInput(grid),
            mode="nearest",
            **attributes,
        )
        assert_matches_onnx_runtime(job, evaluate_job(job), 0)


def make_boxes(step):
    """Boxes whose corners are multiples of `step`, some outside a 12 x 12 image."""
    corners = np.random.default_rng(0).integers(-3 / step, 14 / step, (150, 2, 2))
    return np.float32(np.sort(corners, 1).reshape(-1, 4) * step)


@pytest.mark.parametrize("step", [0.5, 0.1])
def test_max_roi_pool_matches_reference_at_ties(step):
    boxes = np.pad(make_boxes(step), [(0, 0), (1, 0)])
    job = make_node_case(
        "MaxRoiPool",
        RuntimeInput(random_floats(1, 1, 12, 12)),
        RuntimeInput(boxes),
        pooled_shape=[7, 3],
    )
    assert_matches_onnx_runtime(job, evaluate_job(job), 0)


@pytest.mark.parametrize("step", [0.5, 0.1])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_roi_align_matches_reference_at_ties(step, sampling_ratio):
    boxes, attributes = make_boxes(step), {"output_height": 2, "output_width": 3}
    operands = (
        RuntimeInput(random_floats(1, 1, 12, 12)),
        RuntimeInput(boxes),
        np.zeros(len(boxes), np.int64),
    )
    job = make_node_case("RoiAlign", *operands, sampling_ratio=sampling_ratio, **attributes)
    assert_matches_onnx_runtime(job, evaluate_job(job))


def test_range_count_matches_reference():
    for tenths in itertools.product((-3, 0, 1), (9, 12, 21), (1, 3, 7)):
        job = make_node_case("Range", *(each / 10 for each in tenths))
        assert_matches_onnx_runtime(job, evaluate_job(job))
