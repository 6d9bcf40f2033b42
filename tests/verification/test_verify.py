import json
import re
import shutil
from xml.etree import ElementTree

import nbuild
import numpy as np
import pytest
from nbuild.verification.selftest import run_selftest
from support.commands import random_normal, run_cli, write_conv_model, write_model
from support.corruption import corrupt_initializer


def test_correct_bundle_passes(work_dir, conv_bundle):
    np.savez("many.npz", x=random_normal(5, 3, 6, 8))
    stdout = run_cli("verify", conv_bundle.path, "-i", "many.npz", "--junit", "r.xml", "--json")
    assert json.loads(stdout).items() >= {"passed": True, "samples": 5}.items()
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("1", "0", "0")
    assert run_selftest(conv_bundle) is None


def test_divergent_layer_is_named(work_dir, monkeypatch):
    corrupt_initializer(monkeypatch, "w2", 1.02)
    bundle = nbuild.build(write_conv_model(work_dir / "net.onnx"), "aarch64", "out")
    message = run_cli("verify", "out", "--junit", "r.xml", status=1)
    assert "first layer that differs is Conv 'second'" in message
    assert "Conv 'second'" in ElementTree.parse("r.xml").findtext(".//testcase[@name='y']/failure")
    assert "output y differs" in run_selftest(bundle)


def test_divergent_int8_layer_is_named(work_dir, monkeypatch):
    model = nbuild.quantize(
        write_conv_model(work_dir / "net.onnx"), {"x": random_normal(20, 3, 6, 8)}
    ).path
    corrupt_initializer(monkeypatch, "w2_scale", 1.5)
    verdict = nbuild.verify(nbuild.build(model, "aarch64"))
    assert not verdict and (verdict.layer.operator, verdict.layer.name) == ("Conv", "second")


def test_quantization_ties_widen_the_tolerance(work_dir, monkeypatch):
    text = """net (float[64] x) => (float[64] y) {
        q = QuantizeLinear(x, step, zero)
        y = DequantizeLinear(q, one, zero)
    }"""
    stored = {"step": np.float32(1), "one": np.float32(1), "zero": np.int8(0)}
    ties, non_ties = ({"x": np.tile(np.float32([x, x + 1]), 32)} for x in (0.5, 0.45))
    corrupt_initializer(monkeypatch, "step", 1 - 2**-22)
    bundle = nbuild.build(
        write_model(work_dir / "net.onnx", text, **stored), sample=ties, selftest_input=ties
    )
    verdict = nbuild.verify(bundle)
    assert verdict and verdict.outputs[0].relative_error > 0.4
    assert run_selftest(bundle) is None
    corrupt_initializer(monkeypatch, "step", 0.8)
    assert not nbuild.verify(nbuild.build("net.onnx", sample=non_ties))


@pytest.mark.parametrize("name", ["lib/libnet.a", "include/net.h", "src/model/model.c", "bin/net"])
def test_emptied_file_fails(work_dir, conv_bundle, name):
    shutil.copytree(conv_bundle.path, "out")
    (work_dir / "out" / name).write_bytes(b"")
    assert name in run_cli("verify", "out", "--junit", "r.xml", status=1)
    assert (
        name
        in ElementTree.parse("r.xml").find(".//testcase[@name='files']/failure").attrib["message"]
    )


def test_selftest_detects_an_error_that_the_samples_hide(work_dir, monkeypatch):
    corrupt_initializer(monkeypatch, "w2", 1.5)
    zeros = {"x": np.zeros((1, 3, 6, 8))}
    verdict = nbuild.verify(
        nbuild.build(write_conv_model(work_dir / "net.onnx"), "host", sample=zeros)
    )
    assert verdict.outputs_pass and not verdict and "self-test fails" in verdict.cause


def test_against_and_tolerance(work_dir):
    original, samples = write_conv_model(work_dir / "net.onnx"), {"x": random_normal(50, 3, 6, 8)}
    bundle = nbuild.build(nbuild.quantize(original, samples).path, "host", "out", sample=samples)
    verdict = nbuild.verify(bundle, against=original)
    error = verdict.outputs[0].relative_error
    assert verdict and 0.005 < error < 0.08
    assert nbuild.verify(bundle, against=original, tolerance=1.01 * error)
    options = "--against", original, "--tolerance", f"{99 * error}%"
    assert "differs from ONNX Runtime on" in run_cli("verify", "out", *options, status=1)
    assert not nbuild.verify(bundle, against=write_conv_model(work_dir / "retrained.onnx", seed=5))

    write_model(work_dir / "other.onnx", "net (float[4] z) => (float[4] y) { y = Relu(z) }")
    assert "no float32 input 'x'" in run_cli("verify", "out", "--against", "other.onnx", status=1)
    assert "cannot read" in run_cli("verify", "out", "--against", "missing.onnx", status=1)
    assert "such as 1%" in run_cli("verify", "out", "--tolerance", "5", status=1)


def test_near_ties_pass(work_dir, monkeypatch):
    """Each class has the same weights in another order, so the scores differ by rounding alone."""
    text = """net (float[64, 1] x) => (int64[64, 1] best, int64[64, 3] top, float[64, 3] boxes) {
        features = Mul(x, ones)
        scores = MatMul(features, w)
        best = ArgMax <axis = 1> (scores)
        values, top = TopK(scores, k)
        boxes = Gather(table, top)
    }"""
    random, column = np.random.default_rng(0), random_normal(300)
    weights = np.stack([random.permutation(column) for _ in range(4)], axis=1)
    constants = {"ones": np.ones(300, np.float32), "k": np.int64([3]), "table": random_normal(4)}
    model = write_model(work_dir / "net.onnx", text, w=weights, **constants)
    corrupt_initializer(monkeypatch, "w", 1 + 2**-23)
    bundle = nbuild.build(model, "host")
    verdict = nbuild.verify(bundle)
    assert verdict, verdict.cause
    assert all(output.largest_error > 0 for output in verdict.outputs)
    assert nbuild.verify(bundle, {"x": random_normal(64, 1)})
    assert "except at near-ties" in " ".join(run_cli("verify", bundle.path).split())
    best = json.loads(run_cli("verify", bundle.path, "--json"))["outputs"][0]
    assert best["excused_mismatches"] == 64 * best["relative_error"] > 0


@pytest.mark.parametrize(
    ("precision", "weight_scales", "factors"),
    [("fp16", [150] * 4 + [0.1] * 2, [1] * 4 + [-1] * 2), ("fp32", 1e-7, -1)],
    ids=["scores_beside_boxes", "tiny_output"],
)
def test_error_in_small_elements_fails(work_dir, monkeypatch, precision, weight_scales, factors):
    text = "net (float[1, 16] x) => (float[1, 6] y) { y = MatMul(x, w) }"
    model = write_model(
        work_dir / "net.onnx", text, w=random_normal(16, 6) * np.float32(weight_scales)
    )
    options = {"precision": precision, "sample": {"x": random_normal(1, 16)}}
    assert nbuild.verify(nbuild.build(model, "rpi5", **options))
    corrupt_initializer(monkeypatch, "w", factors)
    bundle = nbuild.build(model, "rpi5", "corrupted", **options)
    assert not nbuild.verify(bundle, against=model).outputs_pass
    assert run_selftest(bundle)


def test_saturated_sigmoid_keeps_the_absolute_tolerance(work_dir):
    text = """net (float[1, 16] x) => (float[1, 64] y) {
        product = MatMul(x, w)
        logits = Add(product, bias)
        y = Sigmoid(logits)
    }"""
    model = write_model(
        work_dir / "net.onnx", text, w=random_normal(16, 64) / 8, bias=np.float32(-15)
    )
    assert nbuild.verify(nbuild.build(model, "host", sample={"x": random_normal(1, 16)}))


def test_ill_conditioned_seeded_inputs_pass(work_dir, monkeypatch):
    """Only inputs above the threshold exercise the model, and Sin magnifies their rounding."""
    text = """net (float[8, 64] x) => (float[8, 8] y) {
        a = Sub(x, threshold)
        b = Relu(a)
        c = MatMul(b, w)
        y = Sin(c)
    }"""
    model = write_model(
        work_dir / "net.onnx", text, threshold=np.float32(100), w=9 * random_normal(64, 8)
    )
    corrupt_initializer(monkeypatch, "w", 1 + 2**-22)
    verdict = nbuild.verify(nbuild.build(model, "host"))
    assert verdict and verdict.outputs[0].largest_error > 1e-3


def test_exact_ties_must_match(work_dir, monkeypatch):
    text = """net (uint8[256, 2] x) => (bool[256, 1] y) {
        pixels = Cast <to = 1> (x)
        difference = MatMul(pixels, w)
        y = Greater(difference, threshold)
    }"""
    constants = {"w": np.float32([[1], [-1]]), "threshold": np.float32(8)}
    corrupt_initializer(monkeypatch, "threshold", 1 - 2**-22)
    pixels = np.uint8(np.arange(256)[:, None] // 2 + [8, 0])
    bundle = nbuild.build(write_model(work_dir / "net.onnx", text, **constants), "host")
    assert not nbuild.verify(bundle, {"x": pixels}).outputs_pass


def test_error_is_written_to_junit_file(work_dir):
    run_cli("verify", "missing", "--junit", "r.xml", status=1)
    assert "not a bundle" in ElementTree.parse("r.xml").find(".//error").get("message")


def test_selftest_data_is_not_in_the_library(conv_bundle):
    stored = (conv_bundle.path / "src/selftest/selftest.bin").read_bytes()[:256]
    assert stored in conv_bundle.program.read_bytes()
    assert stored not in (conv_bundle.path / "lib/libnet.a").read_bytes()


def test_model_that_onnx_runtime_rejects_still_builds(work_dir):
    write_model(work_dir / "net.onnx", "net (double[3] x) => (double[3] y) { y = Softsign(x) }")
    assert "none. ONNX Runtime cannot run" in run_cli("--target", "aarch64")
    outputs = nbuild.Bundle("out").run({"x": [-1, 0, 3]})
    np.testing.assert_allclose(outputs["y"], [-0.5, 0, 0.75])
    assert "ONNX Runtime cannot run" in run_cli("verify", "out", status=1)


def test_cut_removes_unsupported_operators(work_dir):
    text = """net (float[4] x, float[4] other, int64 n) => (float[4] y) {
        m = Cast <to = 1> (n)
        a = Mul(x, m)
        y = custom.Unknown(a, other)
    }"""
    feed = {"x": random_normal(4), "other": random_normal(4), "n": 3}
    model = write_model(work_dir / "net.onnx", text)
    bundle = nbuild.build(model, outputs=["a"], const={"n": 3}, sample=feed)
    assert bundle.report["selftest"] and nbuild.verify(bundle)
    np.testing.assert_allclose(bundle.run(feed)["a"], 3 * feed["x"])
    with pytest.raises(nbuild.NbuildError, match="fixed to another value"):
        bundle.run(feed | {"n": 4})


def test_seeded_indices_and_divisors_are_usable(work_dir):
    text = """net (int64[9] ids, int32[9] d) => (float[9, 2] y, int32[9] q) {
        y = Gather(table, ids)
        q = Div(d, d)
    }"""
    bundle = nbuild.build(write_model(work_dir / "net.onnx", text, table=random_normal(5, 2)))
    assert bundle.report["selftest"] and nbuild.verify(bundle)


def test_all_nan_reference_output_warns(work_dir):
    text = "net (float[4] x) => (float[4] y) { shifted = Sub(x, five) y = Log(shifted) }"
    model, zeros = write_model(work_dir / "net.onnx", text, five=np.float32(5)), {"x": np.zeros(4)}
    nbuild.build(model, "host", "out", sample=zeros)
    assert "only NaN for 'y'" in run_cli("verify", "out")
    np.save("x.npy", [[0, 0, 0, 0], [6, 7, 8, 0]])
    assert "only NaN" not in run_cli("verify", "out", "-i", "x.npy")


def test_fp16_overflow_gives_a_false_verdict_with_the_remedy(work_dir):
    text = "net (float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) { a = Conv(x, w) y = Conv(a, w) }"
    model = write_model(work_dir / "net.onnx", text, w=random_normal(8, 8, 1, 1))
    feed = {"x": random_normal(1, 8, 4, 4) * 1e6}
    verdict = nbuild.verify(nbuild.build(model, "rpi5", "out", precision="fp16"), feed)
    assert not verdict and verdict.overflows_fp16 and not verdict.outputs[0].passed
    assert re.search("fp16 overflow.*--sample", verdict.cause)
    np.savez("large.npz", **feed)
    assert "fp16 overflow" in run_cli(
        "verify", "out", "-i", "large.npz", "--junit", "r.xml", status=1
    )
    assert "fp16 overflow" in ElementTree.parse("r.xml").findtext(".//testcase[@name='y']/failure")
    assert nbuild.verify(nbuild.build(model, "rpi5", precision="fp16", sample=feed), feed)
