"""Copies the model-independent C into a bundle's sources."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path, PurePosixPath

from nbuild.backends.registry import get_registry
from nbuild.lowering.program import Program

INCLUDE_DIRECTORIES = (
    "runtime/include",
    "runtime/core",
    "runtime/dynamic",
    "runtime/backends",
    "runtime/program",
)


@dataclass(frozen=True)
class RuntimeSources:
    """The files to compile, relative to the source directory."""

    library_files: list[str]
    program_files: list[str]


def copy_runtime(
    directory: Path, program: Program, header_backend_ids: Iterable[str]
) -> RuntimeSources:
    """Of the backends in `header_backend_ids`, whose templates are in use, copy only headers."""

    def copy_files(source: Traversable, name: str, suffixes: tuple[str, ...] = ("",)) -> list[str]:
        """Copy to runtime/`name`, and return the files to compile."""
        destination = PurePosixPath("runtime", name)
        (directory / destination).mkdir(parents=True, exist_ok=True)
        entries = (entry for entry in source.iterdir() if entry.is_file())
        file_names = sorted(entry.name for entry in entries if entry.name.endswith(suffixes))
        for file_name in file_names:
            (directory / destination / file_name).write_bytes((source / file_name).read_bytes())
        return [str(destination / file) for file in file_names if file.endswith((".c", ".S"))]

    def copy_built_in(*names: str) -> list[str]:
        root = files("nbuild.runtime_c")
        return [path for name in names for path in copy_files(root / name, name)]

    target = program.settings.target
    library_files = copy_built_in("include", "core", f"platform/{target.system}")
    if program.is_dynamic:
        library_files += copy_built_in("dynamic")
    for backend in program.backends:
        library_files += copy_files(backend.runtime, f"backends/{backend.id}", (".c", ".h"))
    for backend in (get_registry().get_default(), *map(get_registry().get, header_backend_ids)):
        copy_files(backend.runtime, f"backends/{backend.id}", (".h",))
    return RuntimeSources(library_files, copy_built_in("program", f"program/{target.system}"))
