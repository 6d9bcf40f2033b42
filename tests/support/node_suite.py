"""Runs ONNX's node tests on tensors of supported types, for `make conformance`."""

import argparse
import re
import sys
import warnings
from collections import Counter
from functools import cache, partial

import numpy as np
import onnx
from nbuild import NbuildError, onnx_backend
from nbuild.frontend.onnx.structure import walk_nodes
from nbuild.ir import dtypes
from onnx.backend.test.runner import Runner

from support.batch import describe_mismatch
from support.model_cases import ModelCase, compute_expected_outputs, run_as_bundle, run_together

MIN_PASS_COUNT = 1960
STATUSES = ("passed", "rejected", "disputed", "random", "failed")
_BATCH_SIZE = 150

# Tests with incorrect stored outputs, which ONNX Runtime fails too. They never count as passed, and
# are compared with ONNX Runtime's outputs instead, to this tolerance relative to the largest value.
DISPUTED = {
    # It counts the last window's taps beyond the padding, contrary to the specification.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": 1e-6,
    # It stores NumPy's rounding error of 1.9e-7 where the result is zero, and allows 1e-7.
    "test_dft_inverse": 1e-6,
    "test_dft_inverse_opset19": 1e-6,
}

# Tests whose stored outputs no other generator reproduces. They never count as passed.
RANDOM_TESTS = re.compile(r"test_(bernoulli.*|training_dropout(_default)?(_mask)?)")


def _to_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _has_supported_tensors(case):
    graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
    return (
        all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output))
        and all(_to_array(x).dtype in dtypes.ALL_TYPES for x in (*inputs, *outputs))
        and not any(node.domain for node in walk_nodes(graph.node))
    )


@cache
def collect_tensor_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return sorted(
            filter(_has_supported_tensors, collect_testcases(None)), key=lambda case: case.name
        )


def run_cases(cases, **options):
    """Map each case's name to a status in `STATUSES` and a reason."""
    results, jobs = {}, []
    for case in cases:
        feed = onnx_backend.make_feed(case.model, case.data_sets[0][0])
        try:
            constants = onnx_backend.find_constant_inputs(case.model, feed)
            jobs.append((case, ModelCase(case.name, case.model, feed, constants)))
        except NbuildError as error:
            results[case.name] = ("rejected", str(error))
    for start in range(0, len(jobs), _BATCH_SIZE):
        batch_cases, batch_jobs = zip(*jobs[start : start + _BATCH_SIZE], strict=True)
        outputs = run_together(batch_jobs, partial(run_as_bundle, **options))
        for case, result in zip(batch_cases, outputs, strict=True):
            results[case.name] = _classify_result(case, result)
    return results


def _classify_result(case, result):
    if isinstance(result, Exception):
        return "failed", repr(result)
    expected = [np.asarray(_to_array(x)) for x in case.data_sets[0][1]]
    if RANDOM_TESTS.fullmatch(case.name):
        if [(x.shape, x.dtype) for x in result] != [(x.shape, x.dtype) for x in expected]:
            return "failed", "the shapes or types of the outputs differ"
        return "random", "the stored output holds NumPy's draws; the shapes and types match"
    try:
        Runner.assert_similar_outputs(expected, result, case.rtol, case.atol)
    except AssertionError as error:
        if case.name in DISPUTED and _matches_onnx_runtime(case, result):
            return "disputed", "the stored output is incorrect; nbuild matches ONNX Runtime"
        return "failed", " ".join(str(error).split())
    return "passed", ""


def _matches_onnx_runtime(case, outputs):
    expected = compute_expected_outputs(
        case.model, onnx_backend.make_feed(case.model, case.data_sets[0][0])
    )
    pairs = zip(outputs, expected, strict=True)
    return not any(describe_mismatch(*pair, DISPUTED[case.name]) for pair in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="run only the tests whose names match"
    )
    parser.add_argument("--target", default="aarch64")
    parser.add_argument("--backends")
    args = parser.parse_args()
    cases = [case for case in collect_tensor_cases() if re.search(args.pattern, case.name)]
    results = run_cases(cases, target=args.target, backends=args.backends)
    for name, (status, reason) in sorted(results.items()):
        if status != "passed":
            print(f"{status:9}{name}: {reason:.300}")
    counts = Counter(status for status, _ in results.values())
    print(f"of {len(cases)}: " + ", ".join(f"{counts[x]} {x}" for x in STATUSES))
    return bool(counts["failed"]) or (not args.pattern and counts["passed"] < MIN_PASS_COUNT)


if __name__ == "__main__":
    sys.exit(main())
