"""Compiles runtime_c/profile/qemu_plugin.c for the host and the installed QEMU."""

import platform
import re
from pathlib import Path

from nbuild.compile import cache, zig
from nbuild.execute.launch import run_command

# The QEMU releases that raised QEMU_PLUGIN_MIN_VERSION, and its new value.
_API_VERSIONS = {(9, 0): 2, (11, 1): 7}


def build_plugin(qemu: str, directory: Path) -> str:
    """Return the plugin's path relative to `directory`, which must contain runtime/profile."""
    version = _select_api_version(run_command([qemu, "--version"], directory).stdout)
    source_directory = directory / "runtime/profile"
    command = ["cc", "-target", f"{platform.machine()}-linux-gnu", f"-DPLUGIN_VERSION={version}"]
    command += ["-O2", "-g0", "-Wall", "-Wextra", "-Werror", "-fPIC", "-c", "qemu_plugin.c"]

    def compile_plugin() -> None:
        zig.run_zig([*command, "-o", "plugin.o"], source_directory)
        # QEMU has already loaded its C library, so none is built or linked.
        zig.run_zig(
            ["ld.lld", "-shared", source_directory / "plugin.o", "-o", "plugin.so"], directory
        )

    sources = [(source_directory / name).read_bytes() for name in ("qemu_plugin.c", "caches.h")]
    cache.fetch_or_build(
        [" ".join(command).encode(), *sources], directory / "plugin.so", compile_plugin
    )
    return "./plugin.so"


def _select_api_version(version_output: str) -> int:
    """Return the oldest plugin API that a QEMU accepts, from the output of its --version."""
    match = re.search(r"version (\d+)\.(\d+)", version_output)
    release = (int(match[1]), int(match[2])) if match else max(_API_VERSIONS)
    return max((api for first, api in _API_VERSIONS.items() if release >= first), default=1)
