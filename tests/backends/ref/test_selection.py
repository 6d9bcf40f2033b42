"""The kernels of Compact, Suppress and Random, on strided views with run-time extents."""

import numpy as np
import pytest
from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.dims import make_dim, minimum
from nbuild.ir.dtypes import BOOL, F32, I32, I64, U64
from nbuild.ir.tensor import Tensor
from support.harness import Library, lower_graph
from support.interpreter import interpret

MAX_COUNT = 300
COUNTS = [MAX_COUNT, 0, 1, 7, 8, 65]


def build_graph():
    builder, count = Builder(), make_dim("count", 0, MAX_COUNT)
    inputs = [
        Tensor("boxes", (4, count), F32),
        Tensor("scores", (count, 3), F32),
        Tensor("mask", (3, count), BOOL),
        Tensor("threshold", (), F32),
        Tensor("key", (), U64),
    ]
    boxes, scores, mask, threshold, key = (tensor.view() for tensor in inputs)
    outputs = []
    for index, row in enumerate([mask.index(0, 0), mask.index(0, 1).flip(0)]):
        indices, length = builder.empty((count,), I64), builder.empty((), I64)
        builder.add_op(ops.Compact(inputs=(row,), outputs=(indices, length)))
        outputs.append(indices.slice(0, 0, builder.define_extent(length, f"n{index}", 0, 300)))
    operands = (boxes.move_axis(0, 1).broadcast((3, count, 4)), scores.move_axis(0, 1), mask)
    for limit in (count, minimum(count, 5)):
        outputs.append(builder.empty((3, limit), I32, (1, 0)))
        builder.add_op(ops.Suppress(inputs=(*operands, threshold), outputs=(outputs[-1],)))
    outputs.append(builder.empty((count,), F32))
    builder.add_op(
        ops.Random(inputs=(key,), outputs=(outputs[-1].flip(0),), stream=2**64 - 2**33 + 5)
    )
    return builder.build_graph(inputs, outputs, [f"y{index}" for index in range(len(outputs))])


def make_feed(rng, count, layout):
    centers, sizes = rng.uniform(-8, 8, (2, count)), rng.uniform(-2, 2, (2, count))
    scores = rng.standard_normal((count, 3)).round(1)  # with ties, and both zeros
    match layout:
        case "grid":  # some intersections over unions equal the threshold
            centers, sizes = centers.round(), sizes.round()
        case "concentric":  # more selected boxes than the depth of the search tree
            centers, sizes = centers * 0, 2.0 ** rng.integers(-30, 30, sizes.shape)
        case "not finite":
            for values in (centers, scores):
                values.flat[::5] = rng.choice([np.nan, np.inf, -np.inf], values.flat[::5].size)
    return {
        "boxes": np.concatenate([centers - sizes, centers + sizes]).astype(F32),
        "scores": scores.astype(F32),
        "mask": rng.random((3, count)) < [[0.05], [0.7], [1]],
        "threshold": np.array(rng.choice([0, 0.25, 0.5]), F32),
        "key": rng.integers(2**64, size=(), dtype=U64),
    }


@pytest.mark.parametrize("target", ["host", "aarch64"])
def test_kernels_match_interpreter(target, tmp_path):
    graph, rng = build_graph(), np.random.default_rng(0)
    layouts = ["scattered", "grid", "concentric", "not finite"]
    feeds = [make_feed(rng, count, layout) for count in COUNTS for layout in layouts]
    results = Library(lower_graph(graph, target, ["ref"]), tmp_path).run_all(feeds)
    for feed, result in zip(feeds, results, strict=True):
        for actual, expected in zip(result.values(), interpret(graph, feed), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
