"""End-to-end tests of bundles that use the OpenCL backend."""

import json
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import nbuild
import numpy as np
import pytest
from nbuild.backends.opencl import reductions
from nbuild.errors import NbuildError
from nbuild.ir.expr import call as operator
from support.commands import random_normal, run_cli, run_onnx_runtime, write_model
from support.opencl_drivers import get_arm64_oclgrind_environment, get_oclgrind_environment

MODEL = """
net (float[1, 8, 12, 12] x) => (float[1, 24, 12, 12] y) {
    [first] a = Conv <pads = [1, 1, 1, 1]> (x, w1)
    [soft] b = Softmax <axis = 1> (a)
    [second] c = Conv(b, w2)
    [pool] d = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (c)
    [last] y = Conv(d, w3)
}
"""
X = random_normal(1, 8, 12, 12)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    weights = {
        "w1": random_normal(32, 8, 3, 3) / 4,
        "w2": random_normal(32, 32, 1, 1),
        "w3": random_normal(24, 32, 1, 1),
    }
    return write_model(tmp_path_factory.mktemp("model") / "net.onnx", MODEL, **weights)


@pytest.fixture(scope="module")
def split_bundle(model):
    options = {"backends": "opencl,ref", "place": {"last": "ref"}}
    return nbuild.build(model, "host", model.parent / "out", **options)


@pytest.fixture
def set_environment(monkeypatch):
    def set_environment(environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    return set_environment


@pytest.fixture
def no_driver(set_environment, tmp_path):
    set_environment({"OCL_ICD_VENDORS": str(tmp_path)})


def assert_matches_reference(bundle, model, tolerance=1e-5):
    expected = run_onnx_runtime(model, x=X)["y"]
    np.testing.assert_allclose(
        bundle.run({"x": X})["y"], expected, atol=tolerance * abs(expected).max()
    )


def run_selftest(bundle, *arguments):
    result = subprocess.run(
        [bundle.program, "--selftest", *arguments], capture_output=True, text=True
    )
    return result.stdout + result.stderr


def test_verify_checks_both_plans(split_bundle):
    assert "on the plans opencl,ref and ref." in " ".join(
        run_cli("verify", split_bundle.path).split()
    )


def test_missing_driver_falls_back_with_reason(split_bundle, model, no_driver):
    assert_matches_reference(split_bundle, model)
    assert "no driver" in split_bundle.fallback_reason
    output = run_selftest(split_bundle)
    assert "PASS" in output and " on ref " in output and "no driver" in output


def test_verify_reports_unchecked_device_plan(split_bundle, no_driver, tmp_path):
    output = " ".join(run_cli("verify", split_bundle.path, "--junit", tmp_path / "r.xml").split())
    assert "only on its CPU plan" in output and "no driver" in output
    assert "no driver" in ElementTree.parse(tmp_path / "r.xml").find(".//skipped").get("message")
    assert "no driver" in json.loads(run_cli("verify", split_bundle.path, "--json"))["unchecked"]
    assert "is not checked" in run_cli("verify", split_bundle.path, "--device", "cpu", status=1)


def test_launch_failure_falls_back_to_the_cpu_plan(split_bundle, model, set_environment, tmp_path):
    source = "int clEnqueueNDRangeKernel(void) { return -5; }"
    command = ["gcc", "-shared", "-xc", "-", "-o", tmp_path / "fail.so"]
    subprocess.run(command, input=source, text=True, check=True)
    set_environment({"LD_PRELOAD": str(tmp_path / "fail.so")})
    assert_matches_reference(split_bundle, model)
    assert "clEnqueueNDRangeKernel failed with CL_OUT_OF_RESOURCES" in split_bundle.fallback_reason
    assert "is not checked" in run_cli("verify", split_bundle.path, "--device", "cpu", status=1)


def test_libmali_is_used_if_the_loader_has_no_platform(
    split_bundle, model, set_environment, no_driver, tmp_path
):
    """Oclgrind's runtime substitutes for libmali: both export the API directly."""
    runtime = Path(get_oclgrind_environment()["OCL_ICD_VENDORS"]).with_name("liboclgrind-rt.so")
    (tmp_path / "libmali.so").symlink_to(runtime)
    set_environment({"LD_LIBRARY_PATH": f"{tmp_path}:{runtime.parent}"})
    assert_matches_reference(split_bundle, model)
    assert split_bundle.fallback_reason is None


def test_open_fails_without_driver_or_cpu_plan(model, no_driver):
    bundle = nbuild.build(model, "host", backends="opencl")
    with pytest.raises(NbuildError, match="opencl: there is no driver"):
        bundle.run({"x": X})


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        *((device, " on opencl,ref ") for device in ("0", "CPU", "-")),
        *((device, f"no usable device matches '{device}'") for device in ("99", "no such")),
        ("none", " on ref "),
    ],
)
def test_device_option_selects_device(split_bundle, device, expected):
    assert expected in run_selftest(split_bundle, "--device", device)


def test_inspect_shows_backends_and_transfers(split_bundle):
    output = run_cli("inspect", split_bundle.path)
    for row in (
        "opencl +upload .* 4,608 bytes +x",
        "opencl +download .* 18,432 bytes",
        "ref .*last",
    ):
        assert re.search(rf"^ *\d+ +{row}", output, re.MULTILINE)


def test_profile_times_each_device_stage(split_bundle):
    stages = json.loads(run_cli("profile", split_bundle.path, "--json"))["stages"]
    device_stages = [stage for stage in stages if "opencl_" in stage["kernel"]]
    assert len(device_stages) == 6 and all(stage["cost"] > 0 for stage in device_stages)


def test_verify_names_a_wrong_layer_on_the_device(model, set_environment, monkeypatch):
    """In the truncated model, the layer's partition would be too small for the device."""
    set_environment(get_oclgrind_environment())
    monkeypatch.setattr(reductions, "call", lambda f, *x: operator(f.replace("exp", "abs"), *x))
    bundle = nbuild.build(
        model, "host", backends="opencl,ref", place={"first": "ref", "last": "ref"}
    )
    verdict = nbuild.verify(bundle)
    assert not verdict and verdict.layer.name == "soft"


def test_cpu_bundle_is_static_and_has_no_opencl_code(conv_bundle):
    assert b"ld-linux" not in conv_bundle.program.read_bytes()
    assert b"OpenCL" not in conv_bundle.program.read_bytes()
    assert not list(conv_bundle.path.rglob("*opencl*"))


def test_aarch64_bundle_splits_between_opencl_and_neon(model, set_environment):
    bundle = nbuild.build(model, "rk3588", backends="opencl,neon", place={"first": "neon"})
    stages = [stage for stage in bundle.report["stages"] if stage["kind"] != "jump"]
    assert {stage["backend"] for stage in stages} == {"opencl", "neon"}
    assert_matches_reference(bundle, model)
    assert "no driver" in bundle.fallback_reason
    set_environment(get_arm64_oclgrind_environment())
    assert_matches_reference(bundle, model)
    assert bundle.fallback_reason is None
