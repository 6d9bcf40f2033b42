import gc
import json
import subprocess

import nbuild
import numpy as np
import onnx
import pytest
from support.commands import (
    DIGITS,
    NBUILD_COMMAND,
    random_normal,
    run_onnx_runtime,
    write_conv_model,
    write_model,
)


def test_in_memory_model_runs_and_temporary_bundle_is_removed(work_dir):
    path, x = write_conv_model(work_dir / "net.onnx"), random_normal(2, 3, 6, 8)
    bundle = nbuild.build(onnx.load(path), target="rpi5", shape={"x": x.shape})
    np.testing.assert_allclose(
        bundle.run({"x": x})["y"], run_onnx_runtime(path, x=x)["y"], atol=1e-4
    )
    directory = bundle.path
    del bundle
    gc.collect()
    assert not directory.exists()


def test_example_classifies_held_out_digits_on_host():
    bundle = nbuild.build(DIGITS / "digits.onnx", target="host")
    results = bundle.run_many({"image": x[None]} for x in np.load(DIGITS / "samples.npz")["image"])
    predictions = [entry["probabilities"].argmax() for entry in results]
    assert np.mean(predictions == np.load(DIGITS / "labels.npy")) > 0.96


def test_bfloat16_round_trips_in_new_process(work_dir):
    write_model(work_dir / "net.onnx", "net (bfloat16[2] x) => (bfloat16[2] y) { y = Identity(x) }")
    nbuild.build("net.onnx", out="out", selftest=False)
    np.save("x.npy", [1.5, -3])
    output = subprocess.check_output([*NBUILD_COMMAND, "run", "out", "-i", "x.npy", "--json"])
    assert json.loads(output)["outputs"]["y"]["values"] == [1.5, -3]


def test_bfloat16_inputs_and_outputs_are_verified(work_dir):
    text = """net (bfloat16[2, 3] x, float z) => (bfloat16[2, 3] y, float[2, 3] sum) {
        wide = Cast <to = 1> (x)
        sum = Add(wide, z)
        y = Cast <to = 16> (sum)
    }"""
    bundle = nbuild.build(write_model(work_dir / "net.onnx", text), "host", "out")
    assert "PASS" in subprocess.check_output([bundle.program, "--selftest"], text=True)
    assert "PASS" in subprocess.check_output([*NBUILD_COMMAND, "verify", "out"], text=True)


def test_mistyped_keyword_gets_suggestion():
    with pytest.raises(nbuild.NbuildError, match="Did you mean 'precision'"):
        nbuild.build(DIGITS / "digits.onnx", percision="fp16")


def test_inspect_accepts_in_memory_model(work_dir):
    model = onnx.load(write_conv_model(work_dir / "net.onnx"))
    report = nbuild.inspect(model, "rpi5", threads=np.int64(2))
    assert (report["operators"]["Conv"], report["threads"], report["target"]) == (3, 2, "rpi5")


def test_verify_takes_a_file_of_samples(work_dir, conv_bundle):
    np.savez("in.npz", x=random_normal(5, 3, 6, 8))
    verdict = nbuild.verify(conv_bundle, "in.npz")
    assert verdict and verdict.samples == 5


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda path: nbuild.build(path.read_bytes()), "model must be a path"),
        (lambda path: nbuild.build(path, const="image=1"), "const must be a table"),
        (lambda path: nbuild.build(path, outputs={"a", "b"}), "outputs must be a list"),
        (lambda path: nbuild.build(path, dump_ir="yes"), "dump_ir must be true or false"),
        (lambda path: nbuild.quantize(path, random_normal(2, 1, 8, 8)), "dictionary of arrays"),
        (lambda path: nbuild.quantize(onnx.load(path), {}), "model must be a path"),
    ],
)
def test_argument_of_wrong_type_is_reported(invalid_call, message):
    with pytest.raises(nbuild.NbuildError, match=message):
        invalid_call(DIGITS / "digits.onnx")
