"""Kernels whose vectorized axis, or whose reduction depth, has a run-time extent."""

import numpy as np
import pytest
from layers.helpers import add_integer_op, describe_views, finish_layer
from nbuild.ir import ops
from nbuild.ir.dims import make_dim
from nbuild.ir.dtypes import BOOL, F16, F32, I8, I32, U8
from nbuild.ir.expr import call, cast, where
from nbuild.ir.tensor import constant
from support.dynamic_batch import DynamicBatch
from support.neon import TARGETS, make_batch

M, N = make_dim("m", 0, 70), make_dim("n", 0, 70)
# Every remainder of the widest vector, with empty axes and the bounds.
RUNS = [{"m": m, "n": n} for m, n in [(70, 70), (0, 5), (5, 0), (1, 1), (69, 47), (40, 32)]]
RUNS += [{"m": n * 7 % 23, "n": n} for n in range(2, 20)]


def make_dynamic_batch(target):
    return DynamicBatch(make_batch(target).rng)


def assert_all_neon(stages):
    assert [name for name in stages if not name.startswith("neon:")] == []


def test_maps_and_copies(tmp_path):
    batch = make_dynamic_batch("rpi5")
    for dtype in (F32, F16, I8):
        x = batch.input((3, N), dtype)
        batch.expect(f"concat of {dtype}", batch.concat([x, x.flip(1)], 1))
        batch.expect(f"transpose of {dtype}", batch.input((M, N), dtype).permute((1, 0)))
    x, mask = batch.input((M, N)), batch.input((N,), BOOL)
    batch.expect("select", batch.map(lambda x, mask: where(mask, call("tanh", x), -1), x, mask))
    x, row = batch.input((M, N), F16), batch.input((M, 1), U8)
    batch.expect("compare", batch.map(lambda x, row: x * 99 < cast(row, F32), x, row))
    x = batch.input((N,), I32)
    batch.expect("integers", batch.map(lambda x: call("max", x, 7), x))
    for width in (3, 4, 48):
        x = batch.input((N, width))
        batch.expect(f"{width} channels", batch.map(lambda x, b: x + b, x, batch.weights((width,))))
    assert_all_neon(batch.build_and_check("rpi5", tmp_path, RUNS))


def test_reductions(tmp_path):
    batch = make_dynamic_batch("aarch64")
    for axis in (0, 1):
        for combine, dtype in (("add", F32), ("max", F32), ("min", I8), ("add", I32)):
            y = batch.reduce(batch.input((M, N), dtype), combine, [axis])
            batch.expect(f"{combine} of {dtype} along {axis}", y, each=True)
        finish_layer(batch, f"softmax {axis}", batch.softmax(batch.input((M, N)), axis))
        batch.expect(f"log softmax {axis}", batch.softmax(batch.input((M, N)), axis, log=True))
        batch.expect(f"norm {axis}", batch.normalize(batch.input((M, N)), axis, 1e-2))
    batch.expect("two axes", batch.reduce(batch.input((3, M, N)), "min", [1, 2]))
    batch.expect("fp16", batch.softmax(batch.input((2, N), F16), 1))
    indices, weights = constant([[0, 1], [2, 1]], I32), batch.weights((2, 2))
    batch.expect("resize", batch.resample(batch.input((3, N)), 0, indices, weights))
    batch.expect("flipped", batch.softmax(batch.input((2, N)).flip(1), 1))
    assert_all_neon(batch.build_and_check("aarch64", tmp_path, RUNS))


def test_long_sums_keep_precision(tmp_path):
    batch, length = make_dynamic_batch("aarch64"), make_dim("length", 0, 300_007)

    def make_input(*shape):
        return batch.add_generated_input(shape, F32, lambda shape: batch.random(shape) * 0.1 + 1)

    batch.expect("along", batch.reduce(make_input(length), "add", [0]), tolerance=2e-6)
    batch.expect("across", batch.reduce(make_input(length, 4), "add", [0]), tolerance=2e-6)
    product = batch.matmul(make_input(1, length), make_input(length, 4))
    batch.expect("matmul", product, tolerance=2e-6)
    runs = [{"length": length} for length in (300_007, 4097, 3)]
    assert_all_neon(batch.build_and_check("aarch64", tmp_path, runs))


def test_fp16_sums_do_not_stagnate_and_masked_lanes_do_not_overflow(tmp_path):
    batch, length = make_dynamic_batch("rpi5"), make_dim("length", 0, 9000)

    def make_input(value, *shape):
        return batch.add_generated_input(shape, F16, lambda shape: np.full(shape, value))

    product = batch.matmul(make_input(0.5, 2, length), make_input(0.5, length, 8))
    batch.expect("matmul", product, tolerance=1e-2)
    batch.expect("square", batch.map(lambda x: (x - 900) * (x - 900), make_input(901, length)))
    runs = [{"length": length} for length in (9000, 4099, 3)]
    stages = batch.build_and_check("rpi5", tmp_path, runs, precision="fp16")
    assert [name.rsplit("_", 1)[0] for name in stages] == ["neon:matmul_f16", "neon:map_f16"]


@pytest.mark.parametrize("target", TARGETS)
def test_matmuls(target, tmp_path):
    batch, dtype = make_dynamic_batch(target), F16 if target == "rpi5" else F32
    for rows, depth, columns in ((5, 9, N), (6, M, 18), (N, M, N)):
        a, b = batch.any_input((2, rows, depth), dtype), batch.any_input((depth, columns), dtype)
        tolerance = 1e-2 if dtype == F16 else None
        finish_layer(batch, describe_views(a, b), batch.matmul(a, b), tolerance=tolerance)
        a, b = batch.input((2, rows, depth), I8), batch.input((2, depth, columns), I8)
        y = add_integer_op(batch, ops.MatMul, (a, b), (2, rows, columns))
        batch.expect(describe_views(a, b), y)
    precision = "fp16" if dtype == F16 else "fp32"
    assert_all_neon(batch.build_and_check(target, tmp_path, RUNS, precision=precision))
