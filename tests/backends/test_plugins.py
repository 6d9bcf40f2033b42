"""The example plug-in and its released version, installed with pip, and broken plug-ins."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.commands import NBUILD_COMMAND, ROOT, random_normal, run_onnx_runtime, write_model

MODEL = """
net (float[1, 3, 12, 12] x) => (float[1, 8, 12, 12] y) {
    [stem] a = Conv <pads = [1, 1, 1, 1]> (x, w1)
    [expand] b = Conv(a, w2, bias)
    [relu] c = Relu(b)
    [project] y = Conv(c, w3)
}
"""


def install_plugin(source, directory):
    """Return the site directory. pip writes beside the source, so it installs a copy."""
    copy = shutil.copytree(source, directory / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--target", directory / "site", copy], check=True, capture_output=True)
    return directory / "site"


@pytest.fixture(scope="module")
def example_site(tmp_path_factory):
    return install_plugin(ROOT / "examples/plugin", tmp_path_factory.mktemp("example"))


@pytest.fixture(scope="module")
def released_site(tmp_path_factory):
    """The example of version 0.1.0, verbatim: it stands for the plug-ins that users have."""
    return install_plugin(ROOT / "tests/released/plugin", tmp_path_factory.mktemp("released"))


@pytest.fixture
def model(work_dir):
    weights = {
        "w1": random_normal(24, 3, 3, 3),
        "w2": random_normal(32, 24, 1, 1),
        "w3": random_normal(8, 32, 1, 1),
    }
    return write_model(work_dir / "net.onnx", MODEL, bias=random_normal(32), **weights)


def run_nbuild(site, *arguments, status=0):
    environment = os.environ | {"PYTHONPATH": str(site)}
    result = subprocess.run(
        [*NBUILD_COMMAND, *arguments], env=environment, capture_output=True, text=True
    )
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    return " ".join((result.stdout + result.stderr).split())


@pytest.mark.parametrize("version", ["example", "released"])
def test_model_split_between_plugin_and_neon_runs_and_verifies(version, model, work_dir, request):
    site = request.getfixturevalue(f"{version}_site")
    run_nbuild(site, model, "--target", "rpi5", "--backends", "toy,neon")
    report = json.loads((work_dir / "out/report.json").read_text())
    backend_by_node = {
        node["name"]: stage["backend"]
        for stage in report["stages"]
        if stage.get("multiply_adds")
        for node in stage["nodes"]
    }
    assert backend_by_node == {"stem": "neon", "expand": "toy", "relu": "toy", "project": "toy"}
    assert "toy: It takes only 1x1 convolutions" in run_nbuild(site, "inspect", "out")

    x = random_normal(1, 3, 12, 12)
    np.savez("in.npz", x=x)
    output = run_nbuild(site, "run", "out", "--input", "in.npz", "--output", "out.npz")
    assert "falling back" not in output
    expected = run_onnx_runtime(model, x=x)["y"]
    np.testing.assert_allclose(np.load("out.npz")["y"], expected, atol=1e-5 * abs(expected).max())
    assert "on the plans neon,toy" in run_nbuild(site, "verify", "out")


def test_layer_tests_run_on_plugin_without_edits(example_site):
    environment = os.environ | {"PYTHONPATH": str(example_site), "LAYER_SETUPS": "toy-host"}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "tests/layers"]
    command += ["-k", "toy-host-pointwise or toy-host-scans"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "1 passed, 1 skipped" in result.stdout, result.stdout


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (
            "__init__.py",
            "from nbuild.target",
            "from absent",
            "'toy' (nbuild_toy:BACKEND) is broken",
        ),
        ("__init__.py", "BACKEND = ToyBackend()", "BACKEND = ToyBackend", "not an instance"),
        ("__init__.py", 'id = "toy"', 'id = "neon"', "two backends have the id 'neon'"),
        ("__init__.py", 'id = "toy"', 'id = "a toy"', "not a C identifier"),
        ("__init__.py", '/ "runtime"', '/ "elsewhere"', "kernels.h is missing"),
        ("__init__.py", "// column_count", "// 0", "BACKEND) is broken: ZeroDivisionError"),
        ("templates/command.c.j2", "{{ row_count", "{{ undefined", "of backend 'toy' is broken"),
        ("templates/command.c.j2", "{{ symbol }}", "command", "does not define {{ symbol }}"),
        ("runtime/backend.c", "free(context->state);", "oops", "toy/backend.c"),
    ],
)
def test_error_names_broken_plugin(example_site, model, work_dir, file, old, new, message):
    site = shutil.copytree(example_site, work_dir / "site")
    path = site / "nbuild_toy" / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    arguments = [model, "--target", "host", "--backends", "toy,ref", "--no-selftest"]
    assert message in run_nbuild(site, *arguments, status=1)
    assert not (work_dir / "out").exists()
