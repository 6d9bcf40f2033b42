"""Run-time shapes through the C API, on graphs that are built without a frontend."""

import numpy as np
import pytest
from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.dims import make_dim, minimum
from nbuild.ir.dtypes import F32, I64, U64
from nbuild.ir.tensor import Tensor
from nbuild.lowering.program import ShapeStep
from support.harness import Library, lower_graph

NB_ERROR_SHAPE = 9
# The first outputs of SplitMix64 for the seed 1234567, from its reference implementation.
SPLITMIX64_OUTPUTS = [6457827717110365317, 3203168211198807973, 9817491932198370423]


def make_values(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(F32)


def build_library(builder, inputs, outputs, directory, target="host", state=None):
    graph = builder.build_graph(inputs, list(outputs.values()), list(outputs))
    return Library(lower_graph(graph, target, ["ref"], state=state), directory)


@pytest.mark.parametrize("target", ["host", "aarch64"])
def test_primitives_follow_the_run_time_shape(target, tmp_path):
    rows, columns = make_dim("rows", 0, 9), make_dim('a column\'s */ \\ "count"', 1, 19)
    x, builder = Tensor("x", (rows, columns), F32), Builder()
    view = x.view()
    outputs = {
        "gram": builder.matmul(view.permute((1, 0)), view),
        "sum": builder.reduce(view, "add", [0]),
        "softmax": builder.softmax(view, 1),
        "running": builder.cumulate(view, 0, "add"),
        "order": builder.argsort(view, 0, minimum(rows, 3), descending=False),
        "mirrored": builder.concat([view, view.flip(1)], 1),
        "shape": builder.evaluate_extents([rows * columns, (rows - 5) // 2]),
    }
    arrays = [make_values(*shape) for shape in ((9, 19), (0, 3), (1, 1), (4, 8), (7, 11))]
    library = build_library(builder, [x], outputs, tmp_path, target)
    for array, result in zip(arrays, library.run_all([{"x": x} for x in arrays]), strict=True):
        expected = {
            "gram": array.T @ array,
            "sum": array.sum(0, keepdims=True),
            "softmax": np.exp(array) / np.exp(array).sum(1, keepdims=True),
            "running": array.cumsum(0),
            "order": array.argsort(0)[:3],
            "mirrored": np.hstack([array, array[:, ::-1]]),
            "shape": np.array([array.size, (len(array) - 5) // 2]),
        }
        for name, values in expected.items():
            np.testing.assert_allclose(result[name], values, 1e-4, 1e-5, err_msg=name, strict=True)


def test_failed_runs_name_the_values_and_keep_the_state(tmp_path):
    length, past = make_dim("length", 1, 4), make_dim("past", 0, 5)
    a, b = (Tensor(name, (2, length), F32) for name in "ab")
    cache, count, builder = Tensor("cache", (2, past), F32), Tensor("count", (), I64), Builder()
    grown = builder.concat([cache.view(), builder.map(lambda a, b: a + b, a.view(), b.view())], 1)
    builder.sources = (ops.Source("head", "Slice"),)
    kept = builder.define_extent(count.view(), "kept", 0, 6)
    builder.require_at_most(kept, past + length, "cannot take {} of {} columns")
    outputs = {"grown": grown, "head": grown.slice(1, 0, kept)}
    library = build_library(
        builder, [a, b, cache, count], outputs, tmp_path, state={"grown": "cache"}
    )

    def make_feed(a_length, b_length, count):
        return {
            "a": make_values(2, a_length),
            "b": make_values(2, b_length),
            "count": np.int64(count),
        }

    runs = [(3, 3, 2), (5, 5, 0), (1, 2, 0), (1, 1, 7), (1, 1, -1), (1, 1, 5), (3, 3, 1), (2, 2, 5)]
    first, *failures, last = library.try_run_all([make_feed(*each) for each in runs])
    assert {failure.status for failure in failures} == {NB_ERROR_SHAPE}
    assert [str(failure).partition(": ")[2].strip() for failure in failures] == [
        "a: axis 1 is 5, outside 1..4",
        "length: it is 1 on axis 1 of 'a', but 2 on axis 1 of 'b'",
        "Slice head: a run-time extent is 7, above its bound of 6. "
        "If --max-extent set that bound, raise it",
        "Slice head: a run-time extent is -1, and must be at least 0",
        "Slice head: cannot take 5 of 4 columns",
        "state cache: axis 1 would be 6, above its bound of 5",
    ]
    np.testing.assert_array_equal(first["head"], 2 * make_values(2, 3)[:, :2])
    expected = 2 * np.hstack([make_values(2, 3), make_values(2, 2)])
    np.testing.assert_array_equal(last["head"], expected)


def test_a_failed_run_consumes_no_random_key(tmp_path):
    count, builder = Tensor("count", (), I64), Builder()
    key = builder.empty((), U64)
    builder.add_op(ops.DrawRandomKey(inputs=(), outputs=(key,)))
    builder.define_extent(count.view(), "count", 0, 1)
    library = build_library(builder, [count], {"key": key}, tmp_path)
    feeds = [{"count": np.int64(value)} for value in (0, 2, 1, 1)]
    first, failure, *others = library.try_run_all(feeds, seed=1234567)
    assert failure.status == NB_ERROR_SHAPE
    assert [int(result["key"]) for result in (first, *others)] == SPLITMIX64_OUTPUTS


def test_an_assertion_precedes_the_work_that_it_could_waste():
    length, builder = make_dim("length", 1, 9), Builder()
    x = Tensor("x", (length,), F32)
    y = builder.softmax(x.view(), 0)
    builder.require_at_most(3, length, "needs {} elements; got {}")
    program = lower_graph(builder.build_graph([x], [y], ["y"]), "host", ["ref"])
    kinds = [x.op.kind if isinstance(x, ShapeStep) else "kernel" for x in program.plans[0].steps]
    assert kinds == ["read_input_shapes", "assert_extents", "kernel", "write_output_shapes"]
