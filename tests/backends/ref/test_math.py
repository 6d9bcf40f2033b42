"""Compares the scalar replacements for libm with NumPy, over each type's whole range."""

import math

import numpy as np
import pytest
from nbuild.ir.dtypes import BF16, F16, F32, F64
from nbuild.ir.expr import call
from support.batch import Batch
from support.harness import Library, lower_graph

# Extended precision, if the machine has it, makes the reference's own error negligible.
EXTENDED_FLOAT = np.longdouble
REFERENCES = {
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=[EXTENDED_FLOAT]),
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "pow": np.power,
    "rem": np.fmod,
}
EXACT_FUNCTIONS = {"floor", "ceil", "round", "rem"}
SAMPLE_COUNT = 2000


def draw_arguments(batch, dtype):
    limits = np.finfo(dtype)
    special = [0, 0.5, 1, 1.5, 2, 3, np.pi, limits.smallest_subnormal, limits.max, np.inf, np.nan]
    any_bits = batch.random(SAMPLE_COUNT, np.dtype(f"u{dtype.itemsize}")).view(dtype)
    scaled = [batch.random(SAMPLE_COUNT, dtype) * scale for scale in (1e-3, 1, 4, 40, 400)]
    return np.concatenate([special, np.negative(special), any_bits, *scaled], dtype=dtype)


def draw_operands(batch, name, dtype):
    x = draw_arguments(batch, dtype)
    if name not in ("pow", "rem"):
        return [x]
    pairs = [grid.ravel() for grid in np.meshgrid(x[:22], x[:22])]
    y = np.where(batch.random(x.shape) > 0, batch.rng.permutation(x), np.rint(x[::-1] % 9 - 4))
    return [np.concatenate(parts) for parts in zip(pairs, (x, y), strict=True)]


@pytest.fixture(scope="module", params=["host", "aarch64"])  # aarch64 has fused multiply-add
def results(request, tmp_path_factory):
    batch, inputs = Batch(), {}
    with np.errstate(all="ignore"):
        for dtype in (F32, F64):
            for name in REFERENCES:
                inputs[name, dtype] = values = draw_operands(batch, name, dtype)
                views = map(batch.given, values)
                batch.expect(name, batch.map(lambda *xs, name=name: call(name, *xs), *views))
        for dtype in (F16, BF16):
            all_values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
            halfway = (all_values[:-1].astype(F64) + all_values[1:].astype(F64)).astype(F32) / 2
            near_ties = np.concatenate(
                [halfway, np.nextafter(halfway, 0), draw_arguments(batch, F32)]
            )
            for name, x, result_type in (("load", all_values, F32), ("store", near_ties, dtype)):
                inputs[name, dtype] = [x]
                batch.expect(name, batch.cast(batch.given(x), result_type))
    library = Library(
        lower_graph(batch.whole(), request.param, ["ref"]), tmp_path_factory.mktemp("m")
    )
    outputs = library.run(batch.feed).values()
    return dict(zip(inputs, zip(inputs.values(), outputs, strict=True), strict=True))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("name", REFERENCES)
def test_function_is_within_ulp_bound(results, name, dtype):
    inputs, actual = results[name, dtype]
    with np.errstate(all="ignore"):
        exact = REFERENCES[name](*(x.astype(EXTENDED_FLOAT) for x in inputs))
        expected = exact.astype(dtype)
        ulp_error = np.abs(actual - exact) / np.abs(np.spacing(expected))
    max_ulp = 0 if name in EXACT_FUNCTIONS else 1 if dtype == F32 else 4
    is_correct = (
        (ulp_error <= max_ulp) | (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    )
    is_correct &= (np.signbit(actual) == np.signbit(expected)) | np.isnan(expected)
    assert is_correct.all(), [x[~is_correct][:3] for x in (*inputs, actual, expected)]


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("name", ["load", "store"])
def test_16_bit_floats_convert_exactly(results, name, dtype):
    (x,), actual = results[name, dtype]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(actual.astype(F32), x.astype(actual.dtype).astype(F32))
