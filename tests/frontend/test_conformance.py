"""A seeded sample of ONNX's node tests, one per operator. `make conformance` runs all."""

import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from nbuild import NbuildError, onnx_backend
from support import node_suite

REGRESSION_CASES = {
    "test_constant_pad_negative_pads",
    "test_geglu",
    "test_logsoftmax_small_log_probability_float16_axis_1_expanded",
    "test_logsoftmax_small_log_probability_float32_axis_-1",
    "test_logsoftmax_small_log_probability_float64_axis_0",
    "test_not_2d",
    *node_suite.DISPUTED,
}


def is_accepted(case):
    feed = onnx_backend.make_feed(case.model, case.data_sets[0][0])
    try:
        constants = onnx_backend.find_constant_inputs(case.model, feed)
    except NbuildError:
        return False
    # Sizes, axes and scales are short. Anything longer is data, which must be a run-time input.
    assert all(x.size <= 10 for x in constants.values()), case.name
    return True


def test_each_operator_passes_a_node_test():
    cases = (
        x
        for x in node_suite.collect_tensor_cases()
        if not node_suite.RANDOM_TESTS.fullmatch(x.name)
    )
    accepted = list(filter(is_accepted, cases))
    assert len(accepted) - len(node_suite.DISPUTED) >= node_suite.MIN_PASS_COUNT
    by_operator = defaultdict(list)
    for case in accepted:
        if len(case.model.graph.node) == 1:
            by_operator[case.model.graph.node[0].op_type].append(case.name)
    rng = random.Random(0)
    names = REGRESSION_CASES | {rng.choice(each) for each in by_operator.values()}
    results = node_suite.run_cases([case for case in accepted if case.name in names])
    assert results.keys() == names
    assert not {
        name: reason
        for name, (status, reason) in results.items()
        if status != "passed" and not (status == "disputed" and name in node_suite.DISPUTED)
    }


def test_operator_table_is_up_to_date():
    script = Path(__file__).parents[2] / "scripts/operator_table.py"
    subprocess.run([sys.executable, script, "--check"], check=True)
