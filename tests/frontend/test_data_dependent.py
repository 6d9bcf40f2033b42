"""NonZero, Compress, Unique and NonMaxSuppression, against ONNX Runtime."""

import numpy as np
import pytest
from nbuild import NbuildError
from nbuild.frontend.onnx.importer import convert_model
from nbuild.ir.dims import get_bounds
from support.case_series import convert_series, make_series, run_series
from support.interpreter import interpret
from support.small_models import (
    assert_matches_onnx_runtime,
    make_graph_case,
    random_floats,
    random_integers,
    seed_generator,
)

seed_generator(13)
LENGTHS = [19, 0, 1, 8]
UNIQUE_OUTPUTS = "y, first, inverse, counts"


def make_values(*shape, dtype=np.float32):
    return random_integers(-1, 2, *shape).astype(dtype)


def make_detections(batch_size, class_count, box_count, **others):
    """Coarse values, for ties between scores and with the thresholds. Corners may be flipped."""
    return {
        "boxes": random_integers(-1, 5, batch_size, box_count, 4).astype(np.float32),
        "scores": random_floats(batch_size, class_count, box_count).round(1),
        **others,
    }


SERIES = [
    make_series("nonzero", "y = NonZero(x)", [{"x": make_values(2, n, 1, 3)} for n in LENGTHS]),
    make_series(
        "nonzero of a transposed mask",
        "t = Transpose(x) y = NonZero(t)",
        [{"x": random_floats(3, 4) > threshold} for threshold in (0, 9, -9, 1)],
    ),
    make_series(
        "nonzero of a constant mask",
        "s = Shape(x) mask = ConstantOfShape<value = int64[1] {1}>(s) y = NonZero(mask)",
        [{"x": make_values(n, 2)} for n in LENGTHS],
    ),
    make_series(
        "compress with a condition of another length",
        "y = Compress<axis = -2>(x, c) z = Compress(x, c)",
        [
            {"x": random_floats(2, n, 3), "c": random_floats(m) > 0}
            for n, m in zip(LENGTHS, [12, 0, 5, 8], strict=True)
        ],
        "y, z",
    ),
    *(
        make_series(
            f"unique {attributes} {np.dtype(dtype)}",
            f"{UNIQUE_OUTPUTS} = Unique<{attributes}>(x)",
            [{"x": make_values(2, n or min_length, 2, dtype=dtype)} for n in LENGTHS],
            UNIQUE_OUTPUTS,
        )
        for attributes, dtype, min_length in [
            ("sorted = 1", np.float32, 0),
            ("sorted = 0", np.int8, 0),
            ("sorted = 1, axis = 1", np.int64, 2),
            ("sorted = 0, axis = -2", np.float32, 2),
            ("sorted = 1, axis = 2", np.float32, 2),
        ]
    ),
    *(
        make_series(
            f"suppression with run-time settings, center_point_box {is_centered}",
            f"y = NonMaxSuppression<center_point_box = {is_centered}>(boxes, scores, k, iou, low)",
            [
                make_detections(2, 3, 40, k=[2**63 - 1], iou=[0.25], low=[-0.5]),
                make_detections(1, 3, 9, k=[-1], iou=[0.5], low=[0.0]),
                make_detections(2, 1, 0, k=[4], iou=[0.5], low=[0.0]),
                make_detections(2, 2, 33, k=[4], iou=[0.0], low=[0.1]),
            ],
        )
        for is_centered in (0, 1)
    ),
    make_series(
        "suppression with absent settings",
        "y = NonMaxSuppression(boxes, scores, k) z = NonMaxSuppression(boxes, scores)",
        [make_detections(1, 1, 30) for _ in LENGTHS],
        "y, z",
        k=[7],
    ),
]


@pytest.fixture(scope="module", params=["interpreter", "host"])
def results(request):
    return run_series(SERIES, request.param)


@pytest.mark.parametrize("index", range(len(SERIES)), ids=[x[0].name for x in SERIES])
def test_result_matches_reference(results, index):
    for case, outputs in zip(SERIES[index], results[index], strict=True):
        assert_matches_onnx_runtime(case, outputs, 0)


@pytest.mark.parametrize(("max_count", "expected"), [(7, 2 * 3 * 7), (2**63 - 1, 2 * 3 * 40)])
def test_graph_bounds_the_suppression_count(max_count, expected):
    body = "y = NonMaxSuppression(boxes, scores, k)"
    model = make_graph_case("", body, make_detections(2, 3, 40), k=[max_count]).model
    assert get_bounds(convert_model(model, max_extent=5).outputs[0].shape[0]) == (0, expected)


def test_equal_masks_share_one_extent():
    case = make_graph_case("", "a = NonZero(x) b = NonZero(x) y = Add(a, b)", {"x": make_values(9)})
    assert [op.kind for op in convert_model(case.model).ops] == [
        "map",
        "compact",
        "define_symbol",
        "map",
    ]


def test_length_of_the_input_bounds_an_index_that_is_used_as_a_size():
    body = "indices = NonZero(x) flat = Squeeze(indices, axes) last = Gather(flat, zero)"
    body += " y = Range(zero, last, one)"
    model = make_graph_case("", body, {"x": make_values(9)}, axes=[0], zero=0, one=1).model
    assert get_bounds(convert_model(model).outputs[0].shape[0]) == (0, 9)


@pytest.mark.parametrize("call", ["NonZero(x)", "Unique(x)", "Unique<axis = 0, sorted = 0>(x)"])
def test_constant_input_is_folded(call):
    case = make_graph_case("", f"y = {call}", {}, x=np.float32([[2, 0], [1, 0], [2, 0], [0, 3]]))
    (result,) = convert_model(case.model).outputs
    assert_matches_onnx_runtime(case, [result.array], 0)


def test_unique_merges_nans_and_zeros_of_both_signs():
    feeds = [{"x": np.array([np.nan, -0.0, 2, np.nan, 0], np.float16)}, {"x": np.ones(0, "e")}]
    case = make_graph_case("", f"{UNIQUE_OUTPUTS} = Unique<axis = 0>(x)", feeds[0], UNIQUE_OUTPUTS)
    graph = convert_series(case.model, feeds)
    for feed in feeds:
        expected = np.unique(feed["x"], return_index=True, return_inverse=True, return_counts=True)
        for actual, reference in zip(interpret(graph, feed), expected, strict=True):
            np.testing.assert_array_equal(actual, reference, strict=True)


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        ("(boxes, scores, k, two)", r"iou_threshold must be in \[0, 1\]; got 2"),
        ("<center_point_box = 2>(boxes, scores)", "center_point_box must be 0 or 1; got 2"),
        ("(scores, scores)", "last axis of boxes must have length 4; got 5"),
        ("(boxes, boxes)", r"boxes must have shape \[1, 4, 4\]; got \[1, 5, 4\]"),
    ],
)
def test_invalid_suppression_reports_error(call, pattern):
    body = f"y = NonMaxSuppression{call}"
    with pytest.raises(NbuildError, match=pattern):
        convert_model(make_graph_case("", body, make_detections(1, 2, 5), k=[1], two=[2.0]).model)
