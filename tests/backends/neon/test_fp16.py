"""Kernels that compute in fp16. tests/layers covers the GEMMs."""

import numpy as np
from layers.helpers import describe_views
from nbuild.ir import ops
from nbuild.ir.dtypes import BOOL, F16, F32, I8
from nbuild.ir.expr import call, cast, clamp, const, quantize, where
from nbuild.ir.tensor import constant
from support.batch import Batch
from support.neon import add_conv, build_and_check, make_batch

SAME_3X3 = ops.Window((3, 3), (1, 1), (1, 1), (1, 1))
SOURCES = {
    "input": lambda batch, x: x,
    "depthwise": lambda batch, x: add_conv(batch, x, x.shape[-1], SAME_3X3, (3, 5), x.shape[-1]),
    "sum pool": lambda batch, x: batch.pool(x, "add", SAME_3X3, (3, 5)),
    "max pool": lambda batch, x: batch.pool(x, "max", SAME_3X3, (3, 5)),
    "max": lambda batch, x: batch.reduce(x, "max", [batch.between(1, 3)]),
    "softmax": lambda batch, x: batch.softmax(x, batch.between(1, 3)),
    "resize": lambda batch, x: batch.resample(
        x, 1, constant([[0, 1], [2, 1]]), constant(np.ones((2, 2)))
    ),
}
# An expression of the result, an fp16 operand and a bool operand; and its stored type.
EPILOGUES = [
    (lambda y, h, b: clamp(call("abs", -y) * h - 0.5, -2, 2), F16),
    (lambda y, h, b: where(y < 0, y * h, y), F16),
    (lambda y, h, b: where((h < 1) & ~(h <= -1), y, 2), F16),
    (lambda y, h, b: where(b, y, h), F16),
    (lambda y, h, b: call("sigmoid", y) / (h * h + 1), F16),
    (lambda y, h, b: y + h, F32),
    (lambda y, h, b: y < 99, BOOL),
    (lambda y, h, b: quantize(y, const(0.25, F32), const(3, I8)), I8),
    (lambda y, h, b: y * cast(h < 0, F32), F16),
]


def test_every_kernel_with_several_epilogues(tmp_path):
    batch = make_batch("rpi5")
    epilogues = iter(batch.shuffled(range(len(EPILOGUES)), 3 * len(SOURCES)))
    for name, source in [*SOURCES.items()] * 3:
        x = batch.any_input((1, 3, 5, batch.between(2, 21)), F16)
        y, (epilogue, dtype) = source(batch, x), EPILOGUES[next(epilogues)]
        others = batch.any_input(y.shape, F16), batch.input(y.shape, BOOL)
        y = batch.map(epilogue, y, *others, dtype=dtype)
        batch.expect(
            f"{name} {describe_views(x, y)}", y, tolerance={I8: 1, BOOL: 0}.get(dtype, 1e-2)
        )
    build_and_check(batch, "rpi5", tmp_path, precision="fp16")


def test_short_reductions(tmp_path):
    batch = make_batch("rpi5")
    for combine in ("add", "min", "max"):
        for shape, axis in [((1, 8), 1), ((3, 9), 1), ((5, 19), 0), ((2, 75), 1)]:
            batch.expect(
                f"{combine} {shape}", batch.reduce(batch.input(shape, F16), combine, [axis])
            )
    assert all("f16" in name for name in build_and_check(batch, "rpi5", tmp_path, precision="fp16"))


def test_reassociation_does_not_overflow(tmp_path):
    batch = Batch()
    for function in (lambda a, b: a * 0.002 + b * 0.5, lambda a, b: a * 0.002 * b):
        a, b = (batch.given(batch.rng.uniform(500, 900, 19).astype(F16)) for _ in range(2))
        batch.expect("y", batch.map(function, a, b))
    build_and_check(batch, "rpi5", tmp_path, precision="fp16")
    assert "vmulq_f16" in "".join(path.read_text() for path in tmp_path.glob("src/**/*.c"))


def test_long_sums_do_not_stagnate(tmp_path):
    batch = Batch()

    def make_halves(*shape):
        return np.full(shape, 0.5, F16)

    for rows in (1, 5):
        x = batch.given(make_halves(rows, 5000))
        batch.expect("weights", batch.matmul(x, constant(make_halves(5000, 9))), tolerance=1e-2)
    a, b = batch.given(make_halves(3, 5000)), batch.given(make_halves(5000, 9))
    batch.expect("two inputs", batch.matmul(a, b), tolerance=1e-2)
    for size, depth in [((7, 7), 100), ((1, 31), 170)]:
        x, window = (
            batch.given(make_halves(1, *size, depth)),
            ops.Window(size, (1, 1), (1, 1), (0, 0)),
        )
        y = batch.conv(x, constant(make_halves(9, *size, depth)), None, window, (1, 1))
        batch.expect(f"{size}", y, tolerance=1e-2)
    stages = build_and_check(batch, "rpi5", tmp_path, precision="fp16")
    assert any(name.startswith("pointwise_f16") for name in stages)
