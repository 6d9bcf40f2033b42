"""What the self-test stores and detects, and where the samples go."""

import shutil
import stat
import subprocess
from pathlib import Path

import nbuild
import numpy as np
import pytest
from nbuild import execute
from support.commands import random_normal, read_tree, run_cli, write_conv_model, write_model
from support.corruption import patch_weights


def run_selftest(bundle):
    command = [*execute.get_launch_prefix(bundle.target), bundle.program, "--selftest"]
    return subprocess.run(command, capture_output=True, text=True).stdout


def list_files_containing(bundle, array):
    return {name for name, data in read_tree(bundle.path).items() if array.tobytes() in data}


def test_sample_ships_only_as_a_named_selftest_input(work_dir):
    model, private = write_conv_model(work_dir / "net.onnx"), random_normal(1, 3, 6, 8, seed=7)
    bundle = nbuild.build(model, "host", sample={"x": private})
    assert list_files_containing(bundle, private) == {"model/samples.npz"}
    assert bundle.program.read_bytes() == nbuild.build(model, "host").program.read_bytes()

    np.save("public.npy", private)
    Path("nbuild.toml").write_text('target = "host"\nselftest_input = "public.npy"')
    assert "for a given input" in run_cli("build")
    bundle = nbuild.Bundle("out")
    assert list_files_containing(bundle, private) == {"bin/net", "src/selftest/selftest.bin"}
    assert run_selftest(bundle).startswith("PASS")
    np.save("other.npy", -private)
    assert "Built" in run_cli("build", "--selftest-input", "other.npy")


def test_samples_stay_private_and_optional(work_dir):
    model, source = write_conv_model(work_dir / "net.onnx"), work_dir / "private.npy"
    np.save(source, random_normal(1, 3, 6, 8))
    source.chmod(0o600)
    bundle = nbuild.build(model, "host", "out", sample=source)
    samples = bundle.path / "model/samples.npz"
    samples.chmod(0o644)
    nbuild.build(model, "host", "out", sample=source)
    assert stat.S_IMODE(samples.stat().st_mode) == 0o600

    shutil.copytree("out", "published", ignore=shutil.ignore_patterns(samples.name))
    assert "PASS" in run_cli("verify", "published", "--input", source)
    assert "--input" in run_cli("verify", "published", status=1)


def test_size_is_bounded_and_every_region_is_checked(work_dir):
    text = """net (float[1, 1, 1500, 1501] x) => (float[1, 1, 1500, 1501] y) {
        y = Conv <pads = [1, 1, 1, 1]> (x, w)
    }"""
    bundle = nbuild.build(
        write_model(work_dir / "net.onnx", text, w=random_normal(1, 1, 3, 3)), "host"
    )
    assert bundle.program.stat().st_size < 1 << 20
    assert run_selftest(bundle).startswith("PASS")
    patch_weights(bundle, lambda weights: bytes(4) + weights[4:])
    assert "output y differs" in run_selftest(bundle)


def test_checksum_detects_a_change_that_the_outputs_hide(work_dir):
    bundle = nbuild.build(write_conv_model(work_dir / "net.onnx"), "host")
    patch_weights(bundle, lambda weights: bytes([weights[0] ^ 1]) + weights[1:])
    assert run_selftest(bundle).startswith("the weights differ from their checksum\nFAIL")


def test_mask_with_zeroed_weights_fails(work_dir):
    text = """net (float[1, 3, 16, 16] x) => (uint8[1, 1, 16, 16] y) {
        logits = Conv(x, w)
        mask = Greater(logits, zero)
        y = Cast <to = 2> (mask)
    }"""
    model = write_model(
        work_dir / "net.onnx", text, w=random_normal(1, 3, 1, 1), zero=np.float32(0)
    )
    bundle = nbuild.build(model, "host")
    assert nbuild.verify(bundle)
    patch_weights(bundle, lambda weights: bytes(len(weights)))
    assert "output y differs" in run_selftest(bundle)
    assert not nbuild.verify(bundle).outputs_pass


@pytest.mark.parametrize("selftest", [True, False])
def test_seeded_inputs_reach_a_layer_that_needs_pixel_values(work_dir, selftest):
    text = """net (float[1, 8] x) => (float[1, 8] y) {
        a = Sub(x, threshold)
        b = Relu(a)
        y = MatMul(b, w)
    }"""
    model = write_model(
        work_dir / "net.onnx", text, threshold=np.float32(100), w=random_normal(8, 8)
    )
    bundle = nbuild.build(model, "host", selftest=selftest)
    patch_weights(bundle, lambda weights: bytes(len(weights)))
    assert not nbuild.verify(bundle).outputs_pass


@pytest.mark.parametrize("amplitude", [2e-3, 1e3])
def test_fp16_selftest_fits_the_range_of_the_samples(work_dir, amplitude):
    text = "net (float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) { a = Conv(x, w) y = Conv(a, w) }"
    gain = 200 if amplitude < 1 else 0.002
    model = write_model(work_dir / "net.onnx", text, w=gain * random_normal(8, 8, 1, 1))
    sample = {"x": amplitude * np.tanh(random_normal(1, 8, 4, 4))}
    bundle = nbuild.build(model, "rpi5", precision="fp16", sample=sample)
    assert not any(decision["notes"] for decision in bundle.report["placement"])  # all in fp16
    assert run_selftest(bundle).startswith("PASS")
