"""Optional system tools. A test that lacks one is skipped, or fails under .ci/run."""

import os
import shutil
from pathlib import Path

import pytest

REQUIRE_ALL_VARIABLE = "NBUILD_TESTS_REQUIRE_TOOLS"


def report_missing_tool(description, package):
    skip_or_fail(f"{description} is not installed (Debian package {package})")


def skip_or_fail(reason):
    if os.environ.get(REQUIRE_ALL_VARIABLE):
        pytest.fail(reason)
    pytest.skip(reason)


def require_program(*names, package):
    """Return the path of the first of `names` that is installed."""
    search_path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
    paths = (shutil.which(name, path=search_path) for name in names)
    return next(filter(None, paths), None) or report_missing_tool(names[0], package)


def require_file(pattern, package):
    """Return the first path that matches `pattern`, an absolute glob."""
    return min(Path("/").glob(pattern.lstrip("/")), default=None) or report_missing_tool(
        pattern, package
    )


def require_system_emulator():
    return require_program("qemu-system-aarch64", package="qemu-system-arm")


def require_llvm_mca():
    """The profiler needs version 19 or later."""
    return require_program(*(f"llvm-mca-{number}" for number in range(19, 31)), package="llvm-19")
