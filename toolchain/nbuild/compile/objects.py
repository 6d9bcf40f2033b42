"""Compiles the files of one bundle's src/ directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from nbuild.compile import cache, zig
from nbuild.emit import flags
from nbuild.emit.runtime import INCLUDE_DIRECTORIES
from nbuild.target import Target

_COMMON_FLAGS = (
    *flags.C_FLAGS,
    *(f"-I{directory}" for directory in INCLUDE_DIRECTORIES),
    *("-std=gnu11", "-Wall", "-Wextra", "-Werror", "-fPIC", "-g0", "-c"),
)
# The call depth of kernels is small, so this keeps a run within the documented 64 KiB of stack.
_FRAME_LIMIT_FLAG = "-Wframe-larger-than=16384"


@dataclass(frozen=True)
class ObjectCompiler:
    """Runs in `source_directory` on relative paths, so that objects contain no absolute path."""

    source_directory: Path
    target: Target
    object_directory: Path

    def compile_generated_file(self, source: str, for_target_core: bool = False) -> Path:
        """Compile a freestanding file. `zig clang` bypasses zig's cache, which would copy it."""
        headers = zig.INSTALL_DIRECTORY / "lib/include"
        command: list[str | Path] = ["clang", "-target", zig.get_triple(self.target)]
        command += [*_COMMON_FLAGS, *flags.FREESTANDING_FLAGS, "-nostdinc", "-isystem", headers]
        if for_target_core:
            command += [*flags.get_cpu_flags(self.target), _FRAME_LIMIT_FLAG]
        output = self._get_object_path(source)
        command += [f"-I{PurePosixPath(source).parent}", source, "-o", output]
        zig.run_zig(command, self.source_directory)
        return output

    def compile_runtime_file(
        self, source: str, is_dynamic: bool = False, extra_flags: Sequence[str] = ()
    ) -> Path:
        """Compile a model-independent file for the baseline core, through the cache."""
        triple = zig.get_triple(self.target, is_dynamic)
        command = ["cc", "-target", triple, *_COMMON_FLAGS, *extra_flags, source]
        if self.target.arch == "aarch64":
            command += [flags.A53_ERRATUM_FLAG]
        if self.target.system == "baremetal":
            command += [*flags.FREESTANDING_FLAGS, f"-DNB_MACHINE_{self.target.machine}"]
        root, output = self.source_directory, self._get_object_path(source)
        directories = ((root / source).parent, *(root / name for name in INCLUDE_DIRECTORIES))
        headers = (path for directory in directories for path in sorted(directory.glob("*.h")))
        contents = (path.read_bytes() for path in (root / source, *headers))
        key = [" ".join(command).encode(), *contents]
        cache.fetch_or_build(key, output, lambda: zig.run_zig([*command, "-o", output], root))
        return output

    def _get_object_path(self, source: str) -> Path:
        return self.object_directory / "_".join(PurePosixPath(source).with_suffix(".o").parts[-3:])
