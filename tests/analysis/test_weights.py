import ml_dtypes
import numpy as np
import pytest
from nbuild.analysis.weights import is_learned_layer
from nbuild.ir.builder import Builder
from nbuild.ir.dtypes import F32
from nbuild.ir.ops import Window
from nbuild.ir.tensor import constant

RANDOM = np.random.default_rng(0).standard_normal((16, 144)).astype(F32)
SOBEL = np.pad([[-1, 0, 1, -2, 0, 2, -1, 0, 1]], [(0, 0), (135, 0)])


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (RANDOM, True),
        (RANDOM.astype(np.float16), True),
        (RANDOM.astype(ml_dtypes.bfloat16), True),
        (np.where(RANDOM > 1, RANDOM, 0) - np.where(RANDOM > 2, 5.1, 0), True),
        (np.abs(RANDOM), False),
        (SOBEL, False),
        (SOBEL / 8, False),
        (np.vstack([RANDOM, SOBEL]), False),
        ([[299, -587, 114]], False),
        ([[1, -(2**20), 2**-20]], False),
    ],
)
def test_learned_weights_are_told_from_hand_written_filters(weights, expected):
    builder, filters = Builder(), constant(np.asarray(weights, F32)[:, None, None])
    x = builder.empty((1, 2, 2, filters.shape[-1]), F32)
    builder.conv(x, filters, None, Window.make_pointwise(), (2, 2))
    assert is_learned_layer(builder.ops[-1]) == expected


@pytest.mark.parametrize(("extra_filter", "expected"), [(RANDOM[:1] * 1e-7, True), (SOBEL, False)])
def test_float16_underflow_is_not_taken_for_a_hand_written_filter(extra_filter, expected):
    weights = np.vstack([RANDOM, extra_filter]).astype(np.float16)
    builder, filters = Builder(), constant(weights[:, None, None])
    x = builder.empty((1, 2, 2, filters.shape[-1]), weights.dtype)
    builder.conv(x, filters, None, Window.make_pointwise(), (2, 2))
    assert is_learned_layer(builder.ops[-1]) == expected
