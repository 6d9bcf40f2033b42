"""Runs the system's C compilers and QEMU the way that users do."""

import os
import subprocess
import tempfile
from functools import cache
from importlib.resources import files
from pathlib import Path

from support.harness import CROSS_LIBC
from support.tools import require_program, skip_or_fail

RUNTIME_DIRECTORY = Path(str(files("nbuild.runtime_c")))
ARM_GCC = "aarch64-linux-gnu-gcc"
WARNING_FLAGS = ["-Wall", "-Wextra", "-Werror"]
SANITIZER_FLAGS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
OPTIONAL_PACKAGES = {"cmake": "cmake", "aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu"}


def capture_output(*command, status=0, **options):
    """Run `command`, assert its exit `status`, and return its stdout and stderr."""
    if package := OPTIONAL_PACKAGES.get(command[0]):
        require_program(command[0], package=package)
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=900, **options
    )
    output = result.stdout.decode(errors="replace")
    assert result.returncode == status, f"{command[0]} exited {result.returncode}: {output[-4000:]}"
    return output


def run_on_arm(*command, cpu="cortex-a53", **options):
    if b"libasan.so" in Path(command[0]).read_bytes() and not is_arm_asan_working():
        skip_or_fail(f"an empty program crashes under the AddressSanitizer of {ARM_GCC}")
    return _run_emulated(*command, cpu=cpu, **options)


@cache
def is_arm_asan_working():
    """Debian 13's libasan for arm64 crashes during its own initialization."""
    with tempfile.TemporaryDirectory() as directory:
        program = Path(directory, "empty")
        source = b"int main(void) { return 0; }"
        capture_output(ARM_GCC, "-fsanitize=address", "-xc", "-", "-o", program, input=source)
        try:
            _run_emulated(program, cpu="cortex-a53", cwd=directory)
        except AssertionError:
            return False
    return True


def _run_emulated(*command, cpu, **options):
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # leak detection needs ptrace
    qemu = ["qemu-aarch64", "-cpu", cpu, "-L", CROSS_LIBC]
    return capture_output(*qemu, *command, env=environment, **options)


def build_with_cmake(source, build_directory, *definitions, compiler=ARM_GCC, flags=()):
    """Cross-compile a CMake project, with warnings as errors."""
    if compiler == "clang":
        require_program("clang", package="clang")
    settings = [
        "CMAKE_SYSTEM_NAME=Linux",
        f"CMAKE_C_COMPILER={compiler}",
        "CMAKE_C_COMPILER_TARGET=aarch64-linux-gnu",
        f"CMAKE_C_FLAGS={' '.join([*WARNING_FLAGS, *flags])}",
        *definitions,
    ]
    capture_output(
        "cmake", "-S", source, "-B", build_directory, *(f"-D{setting}" for setting in settings)
    )
    capture_output("cmake", "--build", build_directory)
