"""Runs zig as the compiler, the archiver and the linker."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

from nbuild.errors import NbuildError
from nbuild.target import Target

INSTALL_DIRECTORY = Path(str(files("ziglang")))
CACHE_VARIABLES = ("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR")

_MIN_GLIBC_VERSION = "2.28"
# These would add headers or flags to a build that must be reproducible.
_IGNORED_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH", "CCC_OVERRIDE_OPTIONS")


def get_triple(target: Target, is_dynamic: bool = False) -> str:
    libc = f"gnu.{_MIN_GLIBC_VERSION}" if is_dynamic else "musl"
    return f"{target.arch}-linux-{libc}"


def run_zig(
    arguments: Iterable[str | Path], directory: Path | None = None, **variables: str
) -> str:
    """Run zig in `directory` with the environment `variables`, and return its stderr.

    zig does not check its cache for corruption, so each call gets an empty one.
    """
    environment = {key: text for key, text in os.environ.items() if key not in _IGNORED_VARIABLES}
    with tempfile.TemporaryDirectory(prefix="nbuild-zig-") as cache_directory:
        result = subprocess.run(
            [INSTALL_DIRECTORY / "zig", *arguments],
            cwd=directory,
            env=environment | dict.fromkeys(CACHE_VARIABLES, cache_directory) | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    if result.returncode and "ProcessFdQuotaExceeded" in result.stderr:
        raise NbuildError(
            "the compiler needs about 1,100 open files to build the C library. Raise the hard "
            "limit (`ulimit -Hn`) to 4096; for a container, give --ulimit nofile=4096:4096."
        )
    if result.returncode == -signal.SIGBUS:  # it writes through mapped files
        raise NbuildError("the C compiler ran out of disk space. Free some, or choose another -o.")
    if result.returncode:
        lines = result.stderr.splitlines()
        first_error = next(
            (index for index, line in enumerate(lines) if "error" in line.lower()), 0
        )
        cause = "\n".join(lines[first_error : first_error + 6])[:700]
        raise NbuildError(f"the C compiler failed: {cause or f'exit status {result.returncode}'}")
    return result.stderr
