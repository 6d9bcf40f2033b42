"""The functions of vector_math.h, against the error bounds in its comments."""

import math

import numpy as np
import pytest
from nbuild.ir import ops
from nbuild.ir.dtypes import F32, F64
from nbuild.ir.expr import call, clamp
from support import harness
from support.batch import Batch
from support.neon import build_and_check

_TINY = np.finfo(F32).tiny
_erf = np.vectorize(math.erf)
_ALL_MAGNITUDES = np.arange(0, 2**32, 40_009, np.uint64).astype(np.uint32).view(F32)
_SPECIAL = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.72, 88.73, -87.3, -103.9, _TINY, 1e-45]
X = np.concatenate(
    [_ALL_MAGNITUDES, *(np.linspace(-end, end, 40_001) for end in (2, 12, 105)), _SPECIAL],
    dtype=F32,
)
RELATIVE = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    batch = Batch()
    for name in RELATIVE:
        batch.expect(name, batch.map(lambda v, name=name: call(name, v), batch.given(X)))
    # Only a kernel that may reassociate contracts erf + 1 into normal_cdf.
    x, weights = batch.given(X.reshape(1, 1, -1, 1)), batch.weights((2, 1, 1, 1))
    weights.tensor.data.flat = 1, -0.37  # as a learned layer's
    y = batch.conv(x, weights, None, ops.Window.make_pointwise(), x.shape[1:3])
    batch.expect("cdf", batch.map(lambda v: (call("erf", v) + 1) * 0.5, y).index(-1, 0))
    pairs = np.stack([-np.abs(X), np.zeros_like(X)], 1)
    batch.expect("softmax", batch.softmax(batch.given(pairs), 1).index(1, 0))
    directory = tmp_path_factory.mktemp("vector_math")
    library = harness.Library(harness.lower_graph(batch.whole(), "aarch64", ["neon"]), directory)
    source = "".join(path.read_text() for path in directory.glob("src/**/*.c"))
    assert all(f"nb_v{name}(" in source for name in [*RELATIVE, "normal_cdf", "exp_nonpositive"])
    return {name.split()[1]: y.ravel() for name, y in library.run(batch.feed).items()}


def assert_within(actual, function, relative=0, absolute=_TINY):
    with np.errstate(all="ignore"):
        expected = function(X.astype(F64))
        same = (actual == expected.astype(F32)) | (np.isnan(actual) & np.isnan(expected))
        excess = np.where(
            same, 0, np.abs(actual - expected) / (relative * np.abs(expected) + absolute)
        )
    worst = np.nan_to_num(excess, nan=np.inf).argmax()
    assert excess[worst] <= 1, (
        f"{actual[worst]} for {expected[worst]} at {X[worst]}: {excess[worst]}"
    )


def compute_growing_bound():
    """For the functions that multiply by log2(e) before they reduce the argument."""
    with np.errstate(invalid="ignore"):
        return 1e-6 + 1e-7 * np.fmin(np.abs(X), 200)


@pytest.mark.parametrize("name", RELATIVE)
def test_relative_error(results, name):
    bound = {"sigmoid": compute_growing_bound(), "erf": 2e-6}.get(name, 1e-6)
    assert_within(results[name], RELATIVE[name], bound)


def test_softmax_exponential(results):
    assert_within(
        results["softmax"], lambda x: RELATIVE["sigmoid"](-np.abs(x)), compute_growing_bound()
    )


def test_normal_cdf(results):
    assert_within(results["cdf"], lambda x: (1 + _erf(x)) / 2, absolute=4e-7)
    with np.errstate(invalid="ignore"):
        assert np.all(results["cdf"][X > 20] == 1) and np.all(results["cdf"][X < -20] == 0)


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "erf", "cdf", "softmax"])
def test_magnitude_is_at_most_one(results, name):
    """A model may compute sqrt(1 - y) or log(1 - y)."""
    assert np.nanmax(np.abs(results[name])) <= 1


@pytest.mark.parametrize(
    ("name", "x", "y"),
    [
        *(("exp", 0, 1), ("log", 1, 0), ("tanh", 0, 0), ("erf", 0, 0), ("softmax", 0, 0.5)),
        *(("sigmoid", 0, 0.5), ("sigmoid", np.inf, 1), ("sigmoid", -np.inf, 0)),
        *(("tanh", np.inf, 1), ("erf", np.inf, 1)),
    ],
)
def test_special_values_are_exact(results, name, x, y):
    assert set(results[name][x == X].tolist()) == {y}


def test_powers(tmp_path):
    batch = Batch()
    values = np.concatenate([np.geomspace(1e-6, 1e6, 999), _SPECIAL[:7], [-2.5]], dtype=F32)
    for power in (0.75, -0.75, 1 / 3, 2.2, -3.5):
        y = batch.map(lambda v, power=power: call("pow", v, power), batch.given(values))
        batch.expect(str(power), y, tolerance=1e-5, each=True)
    assert all(name.startswith("map_f32") for name in build_and_check(batch, "aarch64", tmp_path))


def test_clamp_after_scaling_keeps_exact_bounds(tmp_path):
    batch = Batch()
    for factor in (0.1, 0.3, 0.7, 1.1, 0.013):
        y = batch.matmul(batch.given(batch.random((3, 5)) * 1e4), batch.input((5, 4)))
        y = batch.map(lambda v, factor=factor: clamp(v * factor, -0.9, 0.7), y)
        batch.expect(str(factor), y, tolerance=0)
    build_and_check(batch, "aarch64", tmp_path)
