"""`verify` fails on every corrupted layer that changes a decision, without any checksum."""

import nbuild
import numpy as np
import pytest
from support.commands import DIGITS, random_normal, write_model
from support.weight_mutation import run_mutants, write_mutants

SEGMENTER = """net (float[1, 3, 12, 12] x) => (uint8[1, 12, 12] labels) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w1)
    b = Relu(a)
    scores = Conv(b, w2)
    classes = ArgMax <axis = 1, keepdims = 0> (scores)
    labels = Cast <to = 2> (classes)
}"""


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("task", ["classifier", "segmenter"])
def test_mutants_that_change_a_decision_fail(tmp_path, task, precision):
    if task == "classifier":
        model, samples = DIGITS / "digits.onnx", dict(np.load(DIGITS / "samples.npz"))
    else:
        weights = {"w1": random_normal(8, 3, 3, 3) / 4, "w2": random_normal(3, 8, 1, 1)}
        model = write_model(tmp_path / "net.onnx", SEGMENTER, **weights)
        samples = {"x": random_normal(20, 3, 12, 12)}
    if precision == "int8":
        model = nbuild.quantize(model, samples, tmp_path / "int8.onnx", max_error="50%").path
    bundle = nbuild.build(model, "rpi5", precision="fp16" if precision == "fp16" else "fp32")
    mutants = list(run_mutants(bundle, bundle.input_schema.convert_samples(samples)[0]))
    assert len(mutants) >= 4
    assert [x for x in mutants if not (x.fails_on_real_input and x.fails_on_seeded_inputs)] == []


def test_verify_reports_a_mutant_by_its_outputs():
    bundle = nbuild.build(DIGITS / "digits.onnx", "host")
    mutants = write_mutants(bundle)
    next(mutants)
    assert not nbuild.verify(bundle).outputs_pass
