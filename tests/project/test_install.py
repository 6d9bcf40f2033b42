"""Installed outside the checkout, the package has all its templates, C and targets."""

import os
import shutil
import subprocess
import sys

import pytest
from support.commands import DIGITS, ROOT

PACKAGED_DIRECTORIES = ("toolchain", "templates", "runtime_c", "targets")
CHECK_LOCATION_SCRIPT = """
import sys, nbuild, nbuild.runtime_c, nbuild.targets, nbuild.templates
for module in (nbuild, nbuild.runtime_c, nbuild.targets, nbuild.templates):
    assert module.__file__.startswith(sys.argv[1]), module.__file__
"""


def run_checked(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    for name in PACKAGED_DIRECTORIES:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run_checked(*git, *arguments)
    run_checked(sys.executable, "-m", "build", "--no-isolation", copy)
    (wheel,), (sdist,) = copy.glob("dist/*.whl"), copy.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{copy.as_uri()}"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_installed_package_builds_and_runs_model(work_dir, distributions, kind):
    site = work_dir / "site"
    offline_options = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile")
    run_checked(
        sys.executable,
        "-m",
        "pip",
        "install",
        *offline_options,
        "--target",
        site,
        distributions[kind],
    )
    environment = os.environ | {"PYTHONPATH": str(site)}
    run_checked(sys.executable, "-c", CHECK_LOCATION_SCRIPT, site, env=environment)
    nbuild = site / "bin/nbuild"
    run_checked(nbuild, DIGITS / "digits.onnx", "--target", "aarch64", env=environment)
    assert "largest at 7" in run_checked(
        nbuild, "run", "out", "-i", DIGITS / "seven.png", env=environment
    )
