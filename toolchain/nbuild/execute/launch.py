"""Runs a target's Linux programs on this machine."""

import os
import platform
import shutil
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from nbuild.errors import NbuildError
from nbuild.target import Target, parse_cpu_features

# Debian's libc6-arm64-cross installs the loader of dynamic programs here.
_SYSROOT = Path("/usr/aarch64-linux-gnu")


def is_native(target: Target) -> bool:
    if (target.system, target.arch) != (platform.system().lower(), platform.machine()):
        return False
    return target.features <= parse_cpu_features(Path("/proc/cpuinfo").read_text())


def find_tool(name: str, package: str) -> str:
    if path := shutil.which(name):
        return path
    raise NbuildError(f"{name} is not installed. Install it with: sudo apt install {package}")


def get_launch_prefix(target: Target) -> list[str]:
    """Return the command prefix that runs a Linux program of `target`."""
    return [] if is_native(target) else get_emulator_command(target)


def get_emulator_command(target: Target) -> list[str]:
    """Return the QEMU command. Its default CPU would accept instructions that the board lacks."""
    command = [find_tool(f"qemu-{target.arch}", "qemu-user"), "-cpu", target.qemu_cpu]
    if _SYSROOT.is_dir() and "QEMU_LD_PREFIX" not in os.environ:
        command += ["-L", str(_SYSROOT)]
    return command


def run_command(command: Sequence[str | Path], directory: Path) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(
        command,
        cwd=directory,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    check_exit_status(result.returncode, result.stderr)
    return result


def check_exit_status(status: int, stderr: str) -> None:
    if "Could not open '/lib/ld-linux" in stderr:
        raise NbuildError(
            "this bundle's program is dynamic, and QEMU has no C library for it. Install one "
            "with: sudo apt install libc6-arm64-cross. Or name a sysroot in QEMU_LD_PREFIX."
        )
    if status < 0:
        raise NbuildError(f"the bundle's program was killed: {signal.strsignal(-status)}.")
    if status:
        raise NbuildError(
            stderr.strip()[-700:] or f"the bundle's program exited with status {status}."
        )
