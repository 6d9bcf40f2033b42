"""Builds and runs the C tests beside this file."""

import platform
import subprocess
from pathlib import Path

import pytest
from support.c_tools import (
    ARM_GCC,
    RUNTIME_DIRECTORY,
    SANITIZER_FLAGS,
    WARNING_FLAGS,
    capture_output,
    run_on_arm,
)

HERE = Path(__file__).parent
BUILDS = {
    "aarch64 with ASan and UBSan": ([ARM_GCC, *SANITIZER_FLAGS], run_on_arm),
    # ThreadSanitizer's fixed memory layout is incompatible with full address randomization.
    "this machine with TSan": (
        ["gcc", "-fsanitize=thread"],
        lambda program: capture_output("setarch", platform.machine(), "-R", program),
    ),
}


@pytest.fixture(scope="module", params=BUILDS)
def runtime(request, tmp_path_factory):
    compiler, run = BUILDS[request.param]
    directory = tmp_path_factory.mktemp("runtime")
    command = [
        *compiler,
        "-O1",
        "-g",
        *WARNING_FLAGS,
        f"-I{RUNTIME_DIRECTORY}/include",
        f"-I{RUNTIME_DIRECTORY}/core",
    ]
    sources = [*RUNTIME_DIRECTORY.glob("core/*.c"), RUNTIME_DIRECTORY / "platform/linux/platform.c"]
    subprocess.run([*command, "-c", *sources], cwd=directory, check=True)
    return [*command, *directory.glob("*.o")], run


@pytest.mark.parametrize("suite", ["session", "contexts", "pool", "fork"])
def test_c_suite(runtime, suite, tmp_path):
    command, run = runtime
    capture_output(*command, HERE / f"{suite}.c", "-pthread", "-lm", "-o", tmp_path / suite)
    assert run(tmp_path / suite) == ""
