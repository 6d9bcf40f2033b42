"""MatMul, Softmax, MatMul with run-time numbers of queries and keys."""

import numpy as np
import pytest
from layers.helpers import add_integer_op
from nbuild.ir import ops
from nbuild.ir.dims import make_dim
from nbuild.ir.dtypes import F16, F32, I8
from nbuild.ir.expr import cast, const, quantize
from nbuild.lowering.program import RunStep
from support import harness
from support.dynamic_batch import DynamicBatch
from support.neon import force_cascades, use_threads

HEADS, WIDTH = 3, 8
QUERIES, KEYS = make_dim("queries", 0, 130), make_dim("keys", 0, 250)
SIZES = [(130, 250), (0, 9), (7, 0), (1, 1), (59, 3), (60, 16), (61, 37), (123, 22)]


def add_float_attention(batch, dtype):
    """Return the scores, and the result with its heads interleaved."""
    q, v = (batch.input((n, HEADS, WIDTH), dtype).move_axis(1, 0) for n in (QUERIES, KEYS))
    products = batch.matmul(q, batch.input((HEADS, WIDTH, KEYS), dtype))
    mask = batch.input((QUERIES, KEYS), dtype)
    scores = batch.map(lambda product, mask: product * 0.3 + mask, products, mask)
    return scores, batch.matmul(batch.softmax(scores, 2), v).move_axis(0, 1)


def add_int8_attention(batch):
    q, k, v = (batch.input((HEADS, n, WIDTH), I8) for n in (QUERIES, KEYS, KEYS))
    products = add_integer_op(batch, ops.MatMul, (q, k.move_axis(1, 2)), (HEADS, QUERIES, KEYS))
    weights = batch.softmax(batch.map(lambda product: cast(product, F32) * 1e-4, products), 2)
    weights = batch.map(lambda x: quantize(x, const(1 / 127, F32), const(0, I8)), weights)
    return add_integer_op(batch, ops.MatMul, (weights, v), (HEADS, QUERIES, WIDTH))


@pytest.mark.parametrize(("dtype", "precision"), [(F32, "fp32"), (F16, "fp16"), (I8, "fp32")])
def test_blocks_and_remainder_form_cascades(dtype, precision, tmp_path):
    batch = DynamicBatch()
    if dtype == I8:
        batch.expect("y", add_int8_attention(batch), tolerance=128)  # one weight's rounding
    else:
        batch.expect("y", add_float_attention(batch, dtype)[1], 1e-2 if dtype == F16 else None)
    with force_cascades():
        program = harness.lower_graph(batch.whole(), "rpi5", ["neon"], precision=precision)
    stages = [step.stage for step in program.plans[0].steps if isinstance(step, RunStep)]
    assert [stage.code.name for stage in stages].count("cascade_matmul_softmax_matmul") == 2
    library = harness.Library(program, tmp_path)
    feeds = [batch.make_feed({"queries": queries, "keys": keys}) for queries, keys in SIZES]
    with use_threads(1):
        single_threaded = library.run_all(feeds)
    for batch.feed, outputs, expected in zip(
        feeds, library.run_all(feeds), single_threaded, strict=True
    ):
        batch.check(outputs)
        np.testing.assert_equal(outputs, expected)


def test_scores_that_are_also_an_output(tmp_path):
    batch = DynamicBatch()
    scores, y = add_float_attention(batch, F32)
    batch.expect("scores", scores)
    batch.expect("y", y)
    batch.build_and_check("aarch64", tmp_path, [{"queries": 123, "keys": 22}])


def test_arena_holds_no_full_matrix_of_scores():
    batch, length = DynamicBatch(), make_dim("length", 1, 1000)
    q, k, v = (batch.input((HEADS, length, 32)) for _ in range(3))
    batch.expect("y", batch.matmul(batch.softmax(batch.matmul(q, k.move_axis(1, 2)), 2), v))
    program = harness.lower_graph(batch.whole(), "rpi5", ["neon"])
    stages = [step.stage for step in program.plans[0].steps if isinstance(step, RunStep)]
    sizes = [view.tensor.nbytes for stage in stages for view in stage.outputs]
    assert max(sizes + [stage.scratch_bytes for stage in stages]) < 1000 * 1000 * F32.itemsize
