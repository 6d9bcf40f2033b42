"""Links a bundle's library with an observer from runtime_c/profile. No kernel is recompiled."""

import os
import re
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import Literal

from nbuild.bundle.bundle import Bundle
from nbuild.compile.link import make_image_linker, make_linux_linker
from nbuild.compile.objects import ObjectCompiler
from nbuild.errors import NbuildError
from nbuild.target import Target

OPEN_REGION, BINDING_REGION, FIRST_STEP_REGION = range(3)  # as in observer.h

ObserverKind = Literal["timed", "traced"]

_BARE_METAL_DIRECTORIES = ("program/baremetal", "platform/baremetal")
_BUFFER_OVERHEAD_BYTES = 128  # image_main.c aligns each buffer, and stores a pointer to it


def build_instrumented_program(
    bundle: Bundle, observer: ObserverKind, directory: Path, report_progress: Callable[[str], None]
) -> Path:
    """Return a Linux bundle's own program, which matches its runtime, with `observer`."""
    library = _find_library(bundle)
    flags_by_source = _stage_sources(bundle, observer, [], directory)
    for path in sorted((directory / "runtime/program").rglob("*.c")):
        flags_by_source[path.relative_to(directory / "runtime").as_posix()] = []
    flags_by_source |= {
        "profile/bundle.c": [f"-DNB_MODEL={bundle.name}_model"],
        "program/linux/main.c": ["-Dnb_open=nb_observed_open", "-Dnb_run=nb_observed_run"],
    }
    if _list_symbol_names(bundle):
        flags_by_source["program/linux/main.c"].append("-Dnb_close=nb_observed_close")
        flags_by_source["profile/dims.c"] = []
    system_libraries = bundle.report["libraries"]
    compiler = ObjectCompiler(directory, bundle.target, directory)
    link = make_linux_linker(
        bundle.target, system_libraries, directory, lambda: report_progress("Building a C library")
    )
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        futures = [
            pool.submit(
                compiler.compile_runtime_file, f"runtime/{source}", bool(system_libraries), flags
            )
            for source, flags in flags_by_source.items()
        ]
    program = directory / "instrumented"
    link([*(future.result() for future in futures), library], program)
    return program


def build_traced_image(bundle: Bundle, target: Target, thread_count: int, directory: Path) -> Path:
    """Return an image for the bare-metal `target` that runs the bundle's library once.

    The bare-metal platform is linked before the library, and so overrides the Linux one in it.
    """
    flags_by_source = _stage_sources(bundle, "traced", _BARE_METAL_DIRECTORIES, directory)
    for name in _BARE_METAL_DIRECTORIES:
        paths = sorted((directory / "runtime" / name).glob("*.[cS]"))
        flags_by_source |= {f"{name}/{path.name}": [] for path in paths if path.name != "main.c"}
    tensors = (*bundle.report["inputs"], *bundle.report["outputs"])
    buffer_sizes = [bundle.report["arena_bytes"], *(tensor["bytes"] for tensor in tensors)]
    flags_by_source["profile/image_main.c"] = [
        f"-DNB_MODEL={bundle.name}_model",
        f"-DNB_THREADS={thread_count}",
        f"-DNB_MEMORY_BYTES={sum(size + _BUFFER_OVERHEAD_BYTES for size in buffer_sizes)}",
    ]
    if _list_symbol_names(bundle):
        flags_by_source["profile/image_main.c"].append("-DNB_HAS_DIMS")
        flags_by_source |= {"profile/dims.c": [], "program/stream.c": []}
    compiler = ObjectCompiler(directory, target, directory)
    objects = [
        compiler.compile_runtime_file(f"runtime/{source}", False, flags)
        for source, flags in flags_by_source.items()
    ]
    # Only the CPU plan runs, so a device backend's calls into the C library stay unresolved.
    options = ["--unresolved-symbols=ignore-all"] if bundle.report["libraries"] else []
    make_image_linker(directory, options)(
        [*objects, _find_library(bundle)], directory / "traced.elf"
    )
    return directory / "traced.img"


def parse_symbol_values(bundle: Bundle, output: str) -> dict[str, int]:
    """Return the values that dims.c printed in `output`, by the name of their symbol."""
    match = re.search(r"^dims:(.*)", output, re.MULTILINE)
    values = map(int, match[1].split()) if match else ()
    return dict(zip(_list_symbol_names(bundle), values, strict=True))


def _list_symbol_names(bundle: Bundle) -> list[str]:
    return [symbol["name"] for symbol in bundle.report.get("symbols", ())]


def _stage_sources(
    bundle: Bundle, observer: ObserverKind, subdirectories: Iterable[str], directory: Path
) -> dict[str, list[str]]:
    """Copy the bundle's runtime, the observers and `subdirectories` of runtime_c to `directory`.

    Return the compiler flags of each source that `observer` needs.
    """
    runtime = directory / "runtime"
    shutil.copytree(_require_path(bundle.path / "src/runtime"), runtime)
    for name in ("profile", *subdirectories):
        shutil.copytree(str(files("nbuild.runtime_c") / name), runtime / name, dirs_exist_ok=True)
    shutil.copy(runtime / "core/run.c", runtime / "profile")
    defines = ["-DNB_TRACED"] if observer == "traced" else []
    return {
        "profile/run.c": [*defines, "-include", "runtime/profile/observer.h"],
        f"profile/{observer}.c": defines,
    }


def _find_library(bundle: Bundle) -> Path:
    return _require_path(bundle.path / "lib" / f"lib{bundle.name}.a")


def _require_path(path: Path) -> Path:
    if not path.exists():
        raise NbuildError(f"{path} is missing. Build the bundle again.")
    return path
