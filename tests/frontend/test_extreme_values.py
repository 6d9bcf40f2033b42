"""Operators that expand into several steps stay accurate wherever their result is representable."""

from functools import cache, partial

import numpy as np
import pytest
from support.model_cases import run_together, run_with_guard_pages
from support.small_models import RuntimeInput, make_node_case

MAX, TINY = np.finfo(np.float32).max, np.finfo(np.float32).tiny
MAGNITUDES = np.concatenate(
    [
        np.geomspace(1e-45, 3.4e38, 1500),
        np.linspace(0, 110, 881),
        np.linspace(88, 90, 201),
        1 + np.outer([-1, 1], np.geomspace(6e-8, 0.5, 50)).ravel(),
        [MAX],
    ]
)
X = np.concatenate([MAGNITUDES, -MAGNITUDES], dtype=np.float32)
ROWS = np.float32(np.outer(X, [1, -0.75, 0.5, 1e-3]))
NORMAL_ROWS = ROWS[np.abs(X) > TINY]


def compute_softplus(x):
    return np.logaddexp(0, x)


def compute_norm(x, p, **options):
    return np.linalg.norm(x, p, axis=-1, **options)


def make_case(operator, reference, *operands, x=X, **attributes):
    return make_node_case(operator, RuntimeInput(x), *operands, opset=22, **attributes), reference


# fmt: off
CASES = {
    **{name: make_case(name, getattr(np, name.lower().replace("a", "arc", name[0] == "A")))
       for name in ("Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Asin", "Acos", "Tan")},
    "Softplus": make_case("Softplus", compute_softplus),
    "Softsign": make_case("Softsign", lambda x: x / (1 + abs(x))),
    "Mish": make_case("Mish", lambda x: x * np.tanh(compute_softplus(x))),
    "Elu": make_case("Elu", lambda x: np.where(x < 0, np.expm1(x) / 2, x), alpha=0.5),
    "Celu": make_case("Celu", lambda x: np.where(x < 0, np.expm1(x * 2) / 2, x), alpha=0.5),
    "Selu": make_case("Selu", lambda x: np.where(x < 0, np.expm1(x) * 3, x) / 2, alpha=3.0,
                      gamma=0.5),
    "Reciprocal": make_case("Reciprocal", lambda x: 1 / x),
    **{f"Pow {p}": make_case("Pow", lambda x, p=p: x**p, float(p), x=X[X != 0])
       for p in (-2, -1, -0.5, 0.5, 0.75, 2, 3, 4, 5, -3.5)},
    "Mean": make_case("Mean", lambda x: x * 2.5 / 3, RuntimeInput(X), RuntimeInput(X / 2)),
    "ReduceL2": make_case("ReduceL2", partial(compute_norm, p=2), [1], x=ROWS, keepdims=0),
    "ReduceLogSumExp": make_case("ReduceLogSumExp", lambda x: np.logaddexp.reduce(x, 1), [1],
                                 x=ROWS, keepdims=0),
    **{f"LpNormalization {p}": make_case(
        "LpNormalization", lambda x, p=p: x / compute_norm(x, p, keepdims=True), x=NORMAL_ROWS, p=p)
       for p in (1, 2)},
    "LpPool": make_case("LpPool", partial(compute_norm, p=2, keepdims=True), x=ROWS[None],
                        kernel_shape=[4]),
    "GlobalLpPool": make_case("GlobalLpPool", partial(compute_norm, p=5, keepdims=True),
                              x=ROWS[None], p=5),
    "ReduceL2 int32": make_case("ReduceL2", partial(compute_norm, p=2), [1], keepdims=0,
                                x=np.int32([[300_000, 400_000]])),
}
# fmt: on


@cache
def run_cases(backend):
    target, backends = ("host", ["ref"]) if backend == "ref" else ("rpi5", ["neon", "ref"])
    jobs = [job for job, _ in CASES.values()]
    results = run_together(jobs, partial(run_with_guard_pages, target=target, backends=backends))
    return dict(zip(CASES, results, strict=True))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", ["ref", "neon"])
def test_result_matches_float64_reference(backend, name):
    (job, reference), (actual,) = CASES[name], run_cases(backend)[name]
    with np.errstate(all="ignore"):
        expected = reference(job.feed["x0"].astype(np.float64)).astype(actual.dtype)
    # neon takes a fractional power through a logarithm, whose error grows with its magnitude.
    tolerance = 2e-5 if backend == "neon" and name in ("Pow 0.75", "Pow -3.5") else 2e-6
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=TINY)
