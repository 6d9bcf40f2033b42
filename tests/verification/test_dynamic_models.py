"""`verify` and the self-test on run-time shapes, data-dependent extents and random operators."""

import nbuild
import numpy as np
import onnx
from nbuild.verification.selftest import run_selftest
from support.commands import random_normal, run_cli, write_model
from support.corruption import corrupt_initializer, patch_weights

THRESHOLD = """net (float[64, 1] x) => (float[n, 3] y) {
    features = Mul(x, ones)
    [score] scores = MatMul(features, w)
    is_kept = Greater(scores, threshold)
    rows = Compress <axis = 0> (x, is_kept)
    [project] y = MatMul(rows, projection)
}"""


def write_threshold_model(path, threshold):
    weights = {"w": np.full(10, 0.1, np.float32), "projection": random_normal(1, 3)}
    constants = {"ones": np.ones(10, np.float32), "threshold": np.float32(threshold)}
    return write_model(path, THRESHOLD, **weights, **constants)


def test_defect_at_the_upper_bound_is_found_in_a_cut_model(work_dir, monkeypatch):
    """The model accepts only even lengths, and only the largest reads the table's last row."""
    text = """net (float[t, 4] raw) => (float[t, 4] y) <float[t, 4] x> {
        x = custom.Unknown(raw)
        halves = Slice(x, zero, end, zero, two)
        restored = Concat <axis = 0> (halves, halves)
        sum = Add(x, restored)
        length = Shape <end = 1> (x)
        [lookup] positions = Slice(table, zero, length)
        y = Add(sum, positions)
    }"""
    constants = {"zero": np.int64([0]), "end": np.int64([99]), "two": np.int64([2])}
    write_model(work_dir / "net.onnx", text, table=random_normal(40, 4), **constants)
    corrupt_initializer(monkeypatch, "table", [[1]] * 39 + [[1.1]])
    bundle = nbuild.build("net.onnx", "host", inputs=["x"], dim={"t": "2..41"})
    verdict = nbuild.verify(bundle)
    assert not verdict and verdict.layer.name == "lookup"
    lengths = verdict.extents["t"]
    assert (lengths[0], lengths[-1]) == (2, 40) and len(lengths) >= 5
    assert run_selftest(bundle) is None


def test_growing_state_is_checked_up_to_its_bound(work_dir):
    text = """net (float[t, 4] x, float[p, 4] past, float[all] mask)
        => (float[t, 4] y, float[n, 4] present) {
        present = Concat <axis = 0> (past, x)
        scores = Gemm <transB = 1> (x, present)
        masked = Add(scores, mask)
        weights = Softmax(masked)
        y = MatMul(weights, present)
    }"""
    write_model(work_dir / "net.onnx", text)
    dims = {"t": "1..9", "p": "0..60", "all": "1..69"}
    nbuild.build("net.onnx", "host", "out", dim=dims, state={"present": "past"})
    message = " ".join(run_cli("verify", "out").split())
    assert "PASS" in message and "Checked t at 1, " in message and ", 9." in message
    assert ", 60." in message.partition("Checked all")[2]


def test_near_ties_that_change_a_count_pass_but_excuse_no_defect(work_dir, monkeypatch):
    """Each score is within a few ulps of the threshold, so no noise run repeats the selection."""
    model = write_threshold_model(work_dir / "net.onnx", 0.7)
    feed = {"x": np.float32(0.7) + np.float32(np.arange(64) % 8 - 4)[:, None] * np.float32(2**-24)}
    corrupt_initializer(monkeypatch, "w", 1 + 2**-20)
    bundle = nbuild.build(model, "host")
    assert len(bundle.run(feed)["y"]) == 64
    verdict = nbuild.verify(bundle, feed)
    assert verdict and verdict.decision_inputs == ("scores",), verdict.cause

    damaged = onnx.load(model)
    (tensor,) = (x for x in damaged.graph.initializer if x.name == "projection")
    tensor.CopyFrom(onnx.numpy_helper.from_array(1.01 * random_normal(1, 3), "projection"))
    onnx.save(damaged, "damaged.onnx")
    assert not nbuild.verify(bundle, feed, against="damaged.onnx").outputs_pass

    patch_weights(bundle, lambda weights: bytes(len(weights)))
    assert "output y differs from the expected shape" in run_selftest(bundle)


def test_empty_output_does_not_hide_the_layers_before_it(work_dir, monkeypatch):
    corrupt_initializer(monkeypatch, "w", 1.02)
    bundle = nbuild.build(write_threshold_model(work_dir / "net.onnx", 1e9), "host")
    verdict = nbuild.verify(bundle)
    assert verdict.outputs[-1].only_empty and not verdict and verdict.layer.name == "score"


def test_seeded_inputs_stay_within_max_extent(work_dir):
    """Inputs of 255 would ask for more frames than memory holds. No output has that extent."""
    text = """net (float[t] x, int64[1] length) => (float[1] y) {
        count = Size(x)
        indices = Range(zero, count, one)
        is_valid = Less(indices, length)
        scaled = Exp(x)
        rounded = Ceil(scaled)
        durations = Where(is_valid, rounded, start)
        total = ReduceSum <keepdims = 0> (durations)
        frames = Range(start, total, step)
        y = ReduceSum(frames)
    }"""
    constants = {"zero": np.int64(0), "one": np.int64(1), "start": np.float32(0)}
    write_model(work_dir / "net.onnx", text, step=np.float32(1), **constants)
    bundle = nbuild.build("net.onnx", "host", "out", dim={"t": "1..200"}, max_extent=50)
    assert bundle.report["selftest"]
    assert any(sample["length"] == len(sample["x"]) > 1 for sample in bundle.samples)
    assert nbuild.verify(bundle)


def test_reference_draws_the_same_random_numbers(work_dir):
    text = """net (float[t, 8] x) => (float[t, 8] y, float[2000] u, float[t, 8] coins,
        int32[t, 5] ids, float[t, 8] dropped, float[9, 2] stacked, float[t, 8] scanned,
        float[t, 8] called) {
        product = MatMul(x, w)
        noise = RandomNormalLike <mean = 1.0, scale = 2.0, seed = 3.0> (x)
        y = Add(product, noise)
        u = RandomUniform <shape = [2000], low = -1.0, high = 4.0> ()
        probabilities = Sigmoid(x)
        coins = Bernoulli(probabilities)
        ids = Multinomial <sample_size = 5> (x)
        dropped = Dropout(x, ratio, yes)
        stacked = Loop(count, yes) <body = loop (int64 i, bool c) => (bool next, float[2] row) {
            next = Identity(c)
            row = RandomNormal <shape = [2]> ()
        }>
        scanned = Scan(x) <num_scan_inputs = 1, body = scan (float[8] item) => (float[8] drawn) {
            drawn = RandomUniformLike(item)
        }>
        first = custom.Jitter(x)
        called = custom.Jitter(first)
    }"""
    constants = {"ratio": np.float32(0.25), "yes": np.bool_(True), "count": np.int64(9)}
    model = onnx.load(write_model(work_dir / "net.onnx", text, w=random_normal(8, 8), **constants))
    function = """<domain: "custom", opset_import: ["": %d]>
        Jitter (a) => (b) { r = RandomUniformLike(a) b = Add(a, r) }"""
    model.functions.append(onnx.parser.parse_function(function % model.opset_import[0].version))
    onnx.save(model, "net.onnx")
    bundle = nbuild.build("net.onnx", "host", dim={"t": "1..12"})
    verdict = nbuild.verify(bundle)
    assert verdict and bundle.report["selftest"], verdict.cause
    assert verdict.extents["t"][-1] == 12

    old, new = (np.float32(x) * random_normal(8, 8)[0, :1] for x in (1, 1.05))
    patch_weights(bundle, lambda weights: weights.replace(old.tobytes(), new.tobytes()))
    assert [x.output for x in nbuild.verify(bundle).outputs if not x.passed] == ["y"]
    assert "output y differs" in run_selftest(bundle)
