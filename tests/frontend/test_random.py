"""The random operators: their distributions, their independence and their reproducibility."""

import math
from statistics import NormalDist

import numpy as np
import pytest
from nbuild import NbuildError
from nbuild.frontend.onnx.importer import convert_model
from nbuild.ir.random import derive_key, derive_stream, generate_normal, generate_uniform
from support.case_series import make_series, run_series
from support.interpreter import interpret
from support.small_models import make_graph_case

COUNT, SEED = 20_000, 2**63 + 5
FEEDS = [{"x": np.full((2, n), 0.3, np.float32)} for n in (COUNT // 2, 0, 3, COUNT // 2)]
PROBABILITIES = np.array([[0.1, 0, 0.4, 0.2, 0.3], [0, 0.5, 0.01, 0.49, 0]])
LOGITS = np.where(PROBABILITIES > 0, np.log(PROBABILITIES + 1e-30) + 100, -np.inf).astype("f")
BODIES = {
    "uniform": "y = RandomUniformLike<low = -1.0, high = 3.0>(x)",
    "normal": "y = RandomNormalLike<mean = 1.0, scale = 2.0>(x)",
    "float16": f"y = RandomUniform<dtype = 10, shape = [{COUNT}]>()",
    "float64": f"y = RandomNormal<dtype = 11, shape = [{COUNT}]>()",
    "bernoulli": "y = Bernoulli<dtype = 9>(x)",
    "multinomial": f"y = Multinomial<sample_size = {COUNT}>(logits)",
    "dropout": "z, c = Dropout(x, ratio, true) m = Cast<to = 1>(c) y = Concat<axis = 0>(z, m)",
    "two nodes": "a = RandomNormalLike<seed = 1.0>(x) b = RandomNormalLike<seed = 1.0>(x) "
    "y = Sub(a, b)",
}


def run_operators(engine, seed=SEED):
    constants = {"logits": LOGITS, "ratio": 0.25, "true": True}
    series = [make_series(name, body, FEEDS, **constants) for name, body in BODIES.items()]
    runs = run_series(series, engine, seed)
    return {name: [y for (y,) in each] for name, each in zip(BODIES, runs, strict=True)}


@pytest.fixture(scope="module")
def results():
    """For each operator, the output of each run."""
    return run_operators("aarch64")


def assert_follows_distribution(samples, cdf):
    """The Kolmogorov-Smirnov test at a significance level of 0.001."""
    values = np.array([cdf(x) for x in np.sort(samples, None).tolist()])
    distance = np.abs(values - (np.arange(values.size) + 0.5) / values.size).max()
    assert distance < 1.95 / math.sqrt(values.size)


def assert_has_frequency(events, probability):
    """Within four standard deviations."""
    deviation = math.sqrt(probability * (1 - probability) / events.size)
    assert abs(events.mean() - probability) <= 4 * deviation


@pytest.mark.parametrize(
    ("name", "dtype", "cdf"),
    [
        ("uniform", np.float32, lambda x: (x + 1) / 4),
        ("normal", np.float32, NormalDist(1, 2).cdf),
        ("float16", np.float16, lambda x: x),
        ("float64", np.float64, NormalDist().cdf),
        ("two nodes", np.float32, NormalDist(0, math.sqrt(2)).cdf),
    ],
)
def test_continuous_distribution(results, name, dtype, cdf):
    first, *_, last = results[name]
    assert (first.dtype, first.size) == (dtype, COUNT)
    assert_follows_distribution(first, cdf)
    for a, b in ((first, last), (first.flat[1:], first.flat[:-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 4 / math.sqrt(COUNT)


def test_normal_distribution_has_its_tails(results):
    assert_has_frequency(np.abs(results["normal"][0] - 1) > 6, 2 * NormalDist().cdf(-3))


def test_uniform_distribution_excludes_its_upper_limit(results):
    assert results["float16"][0].max() == np.nextafter(np.float16(1), np.float16(0))


def test_bernoulli_distribution(results):
    assert_has_frequency(results["bernoulli"][0], 0.3)


def test_multinomial_distribution(results):
    assert results["multinomial"][0].dtype == np.int32
    for (row, index), probability in np.ndenumerate(PROBABILITIES):
        assert_has_frequency(results["multinomial"][0][row] == index, probability)


def test_dropout_scales_the_elements_that_it_keeps(results):
    result, mask = np.split(results["dropout"][0], 2)
    assert_has_frequency(mask, 0.75)
    np.testing.assert_allclose(result, mask * 0.3 / 0.75, rtol=1e-6)


def test_bundle_matches_numpy_generator(results):
    """The harness also requires the same bits from one thread and from several."""
    for run, feed in enumerate(FEEDS):
        key, count = derive_key(SEED, run), feed["x"].size
        uniform = generate_uniform(key, derive_stream(["0.0", "y"], 0), count)
        normal = generate_normal(key, derive_stream(["1.0", "y"], 0), count)
        np.testing.assert_allclose(results["uniform"][run].ravel(), uniform * 4 - 1, atol=1e-6)
        np.testing.assert_allclose(results["normal"][run].ravel(), normal * 2 + 1, atol=1e-5)


def test_seed_attribute_and_session_seed_both_change_the_draws():
    def draw(attribute, seed):
        body = f"y = RandomUniform<shape = [4], seed = {attribute}>()"
        return interpret(convert_model(make_graph_case("", body, {}).model), {}, seed)[0].tobytes()

    assert len({draw(1.0, 0), draw(1.0, 0), draw(2.0, 0), draw(1.0, 1)}) == 3


@pytest.mark.parametrize(
    "loop",
    [
        "y = Loop(three, true) <body = b (int64 i, bool c) => (c, r) { %s }>",
        "y = Scan(x) <num_scan_inputs = 1, body = b (float row) => (r) { %s }>",
        # The type of the loop-carried value changes, so it is unrolled.
        "v, y = Loop(three, true, x) <body = b (int64 i, bool c, float[3] u) => (c, w, r) "
        "{ w = Cast<to = 11>(u) %s }>",
    ],
)
def test_each_iteration_has_its_own_key(loop):
    feed, body = {"x": np.zeros(3, np.float32)}, loop % "r = RandomUniform<shape = [5]>()"
    model = make_graph_case("", body, feed, three=3, true=True).model
    stream = derive_stream([model.graph.node[0].output[0], "r"], 0)
    expected = [generate_uniform(derive_key(derive_key(7, 0), i), stream, 5) for i in range(3)]
    np.testing.assert_array_equal(interpret(convert_model(model), feed, 7)[0], expected)


def test_dropout_with_run_time_mode_is_the_identity_for_inference():
    feed = {"x": FEEDS[0]["x"], "is_training": np.array(False)}
    model = make_graph_case("", 'y, mask = Dropout(x, "", is_training)', feed, "y, mask").model
    result, mask = interpret(convert_model(model), feed)
    assert np.array_equal(result, feed["x"]) and mask.all()


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ("y = RandomNormalLike<dtype = 7>(x)", "dtype must be a floating-point type; got int64"),
        ("y = Multinomial<dtype = 1>(x)", "dtype must be int32 or int64; got float32"),
        ("y = RandomUniform<shape = [-1]>()", "negative size"),
    ],
)
def test_invalid_attribute_reports_error(body, pattern):
    with pytest.raises(NbuildError, match=pattern):
        convert_model(make_graph_case("", body, FEEDS[2]).model)
