import unittest
import warnings

import numpy as np
import onnx.backend.test
import pytest
from nbuild import NbuildError, api, onnx_backend
from onnx import helper
from support.small_models import make_model_from_text, random_floats


def test_onnx_backend_test_runner_passes():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = onnx.backend.test.BackendTest(onnx_backend).test_cases["OnnxBackendNodeModelTest"]
    suite = unittest.TestSuite(map(cases, ["test_top_k_cpu", "test_cast_FLOAT_to_BFLOAT16_cpu"]))
    result = suite.run(unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (2, [], [], [])


def test_model_is_rebuilt_only_when_a_shape_changes(monkeypatch):
    builds, build = [], api.build
    monkeypatch.setattr(api, "build", lambda *a, **k: builds.append(k["const"]) or build(*a, **k))
    prepared = onnx_backend.prepare(
        make_model_from_text("g (float[6] x, int64[2] s) => (y) { y = Reshape(x, s) }")
    )
    for shape in ([2, 3], [2, 3], [3, 2]):
        x = random_floats(6)
        assert np.array_equal(prepared.run([x, np.array(shape)])["y"], x.reshape(shape))
    assert [list(constants) for constants in builds] == [["s"], ["s"]]


def test_run_node_executes_single_node():
    (y,) = onnx_backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [np.int32([1, -2])])
    assert y.tolist() == [-1, 2]


def test_sequence_input_is_rejected():
    model = make_model_from_text("g (seq(float[2]) s) => (y) { y = SequenceLength(s) }")
    with pytest.raises(NbuildError, match="only tensors"):
        onnx_backend.run_model(model, [[random_floats(2), random_floats(3)]])


def test_one_build_serves_ranges_and_data_dependent_sizes(monkeypatch):
    builds, build = [], api.build
    monkeypatch.setattr(api, "build", lambda *a, **k: builds.append(k["const"]) or build(*a, **k))
    text = "g (float[n] x, int64[1] s) => (i, y) { i = NonZero(x) y = ConstantOfShape(s) }"
    options = {"target": "host", "dim": {"n": "0..9"}, "max_extent": 7}
    prepared = onnx_backend.prepare(make_model_from_text(text), **options)
    for x, size in (([0, 3, 0, 1], 7), ([0], 0), ([], 2)):
        indices, y = prepared.run([np.float32(x), np.array([size])])
        assert (indices.tolist(), y.shape) == ([np.flatnonzero(x).tolist()], (size,))
    assert builds == [{}]
