"""Quantization: ties, saturation and tables."""

import numpy as np
import pytest
from layers.helpers import add_integer_op
from nbuild.ir import ops
from nbuild.ir.dtypes import F32, I8, I32, U8
from nbuild.ir.expr import call, cast, clamp, const, dequantize, quantize
from nbuild.ir.tensor import constant
from support.neon import TARGETS, build_and_check, make_batch

TYPES_AND_ZERO_POINTS = [(I8, -128), (I8, -3), (I8, 0), (I8, 127), (U8, 0), (U8, 131), (U8, 255)]


def list_values(dtype):
    return np.arange(256, dtype=U8).view(dtype)


def quantize_with(value, scale, dtype, zero_point):
    return quantize(value, const(scale, F32), const(zero_point, dtype))


def dequantize_with(value, scale, zero_point):
    return dequantize(value, const(scale, F32), const(zero_point, value.dtype))


def test_quantizing_floats_is_exact(tmp_path):
    batch = make_batch("aarch64")
    for scale in (0.25, 0.1, 3.0, 1 / 255):
        ties = (np.arange(-600, 600) / 2 * scale).astype(F32)
        neighbors = [np.nextafter(ties, end, dtype=F32) for end in (-np.inf, np.inf)]
        large = np.array([2**15, 2**16 + 5, 2**22, 2**24, 1e30, np.inf]) * scale
        values = np.concatenate([ties, *neighbors, large, -large], dtype=F32)
        for dtype, zero_point in TYPES_AND_ZERO_POINTS:
            parameters = scale, dtype, zero_point
            y = batch.map(
                lambda v, parameters=parameters: quantize_with(v, *parameters), batch.given(values)
            )
            batch.expect(str(parameters), y)
    x, scales = batch.given(values.reshape(-1, 3)), constant([1 / 255, 0.5, 1e-3], F32)
    batch.expect("by channel", batch.map(quantize, x, scales, constant([0, 7, 255], U8)))
    build_and_check(batch, "aarch64", tmp_path)


def test_binary_operators_on_all_value_pairs(tmp_path):
    batch = make_batch("aarch64")
    for op in ("add", "sub", "mul", "max"):
        for scales in [(0.5, 0.125, 1.0), (4.0, 2.0, 2**-6), (0.031, 0.017, 0.043)]:
            (type_a, zero_a), (type_b, zero_b), output = (
                batch.pick(*TYPES_AND_ZERO_POINTS) for _ in range(3)
            )

            def combine(a, b, op=op, scales=scales, zero_a=zero_a, zero_b=zero_b, output=output):
                value = call(
                    op, dequantize_with(a, scales[0], zero_a), dequantize_with(b, scales[1], zero_b)
                )
                return quantize_with(value, scales[2], *output)

            y = batch.map(
                combine, batch.given(list_values(type_a)[:, None]), batch.given(list_values(type_b))
            )
            batch.expect(
                f"{op} {scales} {zero_a} {zero_b} {output}", y, tolerance=int(scales[0] == 0.031)
            )
    build_and_check(batch, "aarch64", tmp_path)


def test_activations_use_lookup_tables(tmp_path):
    batch = make_batch("aarch64")
    for function in ("sigmoid", "tanh", "sin", "exp"):
        (dtype, zero_point), output = (
            batch.pick(*TYPES_AND_ZERO_POINTS),
            batch.pick(*TYPES_AND_ZERO_POINTS),
        )

        def activate(value, function=function, zero_point=zero_point, output=output):
            return quantize_with(
                call(function, dequantize_with(value, 0.03, zero_point)), 0.01, *output
            )

        batch.expect(function, batch.map(activate, batch.given(np.resize(list_values(dtype), 263))))
    build_and_check(batch, "aarch64", tmp_path)
    source = "".join(path.read_text() for path in tmp_path.glob("src/**/*.c"))
    assert "nb_vlookup" in source and "nb_vexp" not in source


@pytest.mark.parametrize("target", TARGETS)
def test_requantization(target, tmp_path):
    """Power-of-two scales are is_exact, and other scales are within one quantization step."""
    batch = make_batch(target)
    cases = [(2.0**-shift, 2**shift * 40) for shift in (0, 1, 3, 9, 16)]
    cases += [(4.0, 9), (512.0, 9), (0.37, 90), (0.0123, 3000), (1e-7, 10**9), (0.0, 9), (-0.5, 9)]
    for factor, largest_bias in cases:
        x = batch.given(np.stack([list_values(I8), *batch.random((3, 256), I8)], 1)[None, None])
        weights = batch.rng.integers(-2, 3, (7, 1, 1, 4), I8)
        bias = batch.rng.integers(-largest_bias, largest_bias, 7, I32)
        is_exact = not factor or abs(np.frexp(factor)[0]) == 0.5
        bias = bias // 256 * 256 + 2**15 if factor == 2.0**-16 else bias
        inputs = (x, constant(weights), constant(bias))
        accumulators = add_integer_op(
            batch, ops.Conv, inputs, (1, 1, 256, 7), window=ops.Window.make_pointwise()
        )
        output, limits = (
            batch.pick(*TYPES_AND_ZERO_POINTS),
            batch.pick((-np.inf, np.inf), (0, np.inf), (-7.5, 20.5)),
        )

        def requantize_clamped(accumulator, factor=factor, output=output, limits=limits):
            return quantize_with(clamp(cast(accumulator, F32) * factor, *limits), 1, *output)

        batch.expect(
            f"{factor} {output} {limits}",
            batch.map(requantize_clamped, accumulators),
            tolerance=int(not is_exact),
        )
    build_and_check(batch, target, tmp_path)


@pytest.mark.filterwarnings("error")
def test_clamp_at_float_max_after_scaling(tmp_path):
    batch = make_batch("aarch64")
    y = batch.matmul(batch.input((3, 5)), batch.input((5, 4)))
    batch.expect("clip", batch.map(lambda v: clamp(v * 0.25, 0, np.finfo(F32).max), y))
    build_and_check(batch, "aarch64", tmp_path)
