"""Reductions that are long enough for blocked summation, and inputs with negative strides."""

import numpy as np
from nbuild.ir.dtypes import F32
from nbuild.ir.tensor import constant
from support.neon import build_and_check, make_batch


def test_long_reductions_keep_precision(tmp_path):
    batch = make_batch("aarch64")
    for shape, axis in [((2, 300_007), 1), ((20_011, 19), 0), ((2, 8193), 1), ((513, 5), 0)]:
        values = (batch.random(shape) * 0.1 + 1).astype(F32)
        batch.expect("sum", batch.reduce(batch.given(values), "add", [axis]), tolerance=2e-6)
        batch.expect("softmax", batch.softmax(batch.given(values), axis), tolerance=4e-6)
        batch.expect("norm", batch.normalize(batch.given(values), axis, 1e-5))
    stages = build_and_check(batch, "aarch64", tmp_path)
    assert {name.split("_")[0] for name in stages} == {"reduce", "softmax", "normalize"}


def test_negative_strides(tmp_path):
    batch = make_batch("rpi5")

    def make_flipped_input():
        return batch.input((3, 21, 18)).flip(0).flip(1).flip(2)

    for axis in (1, 2):
        batch.expect("max", batch.reduce(make_flipped_input(), "max", [axis]))
        batch.expect("log softmax", batch.softmax(make_flipped_input(), axis, log=True))
        batch.expect("norm", batch.normalize(make_flipped_input(), axis, 1e-5, centred=False))
        indices, weights = (
            constant(batch.rng.integers(0, 18, (7, 2))),
            constant(np.full((7, 2), 0.5)),
        )
        batch.expect("resize", batch.resample(make_flipped_input(), axis, indices, weights))
    batch.expect("matmul", batch.matmul(make_flipped_input(), make_flipped_input().move_axis(1, 2)))
    batch.expect("constant", batch.matmul(make_flipped_input(), batch.weights((18, 5))))
    build_and_check(batch, "rpi5", tmp_path)
