"""Builds a bundle's include/, lib/ and bin/ from its sources."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from elftools.elf.elffile import ELFFile

from nbuild.compile import zig
from nbuild.compile.link import make_image_linker, make_linux_linker
from nbuild.compile.objects import ObjectCompiler
from nbuild.emit import BundleSources
from nbuild.target import Target

# The time of a run goes to the kernels, while the runtime is most of a small model's code.
_LIBRARY_RUNTIME_FLAGS = ("-Os",)


@dataclass(frozen=True)
class CompiledBundle:
    program: Path
    library: Path
    code_bytes: int  # of the library


def compile_bundle(
    sources: BundleSources,
    target: Target,
    output_directory: Path,
    on_libc_build: Callable[[], None] = lambda: None,
) -> CompiledBundle:
    """Compile and link `sources`. `on_libc_build` is called before the slow build of libc."""
    output_directory, is_linux = output_directory.absolute(), target.system == "linux"
    library = output_directory / "lib" / f"lib{sources.name}.a"
    program = output_directory / "bin" / (sources.name if is_linux else f"{sources.name}.elf")
    for path in (library, program):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
    shutil.copytree(sources.directory / "include", output_directory / "include", dirs_exist_ok=True)
    is_dynamic = bool(sources.libraries)

    # Not in /tmp, which may be too small for the weights.
    with tempfile.TemporaryDirectory(dir=output_directory) as temporary_name:
        work_directory = Path(temporary_name)
        compiler = ObjectCompiler(sources.directory.absolute(), target, work_directory)
        library_jobs = [
            partial(compiler.compile_generated_file, source, for_target_core=True)
            for source in sources.model_files
        ]
        library_jobs += [
            partial(compiler.compile_runtime_file, source, extra_flags=_LIBRARY_RUNTIME_FLAGS)
            for source in sources.runtime.library_files
        ]
        program_jobs = [
            partial(compiler.compile_runtime_file, source, is_dynamic)
            for source in sources.runtime.program_files
        ]
        program_jobs += [partial(compiler.compile_generated_file, sources.program_data_file)]
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            if is_linux:
                linker_future = pool.submit(
                    make_linux_linker, target, sources.libraries, work_directory, on_libc_build
                )
            else:
                linker_future = pool.submit(make_image_linker, compiler.source_directory)
            objects = list(pool.map(lambda job: job(), library_jobs + program_jobs))
            linker = linker_future.result()
        finally:
            pool.shutdown(cancel_futures=True)
        library_objects = objects[: len(library_jobs)]
        program_objects = objects[len(library_jobs) :]
        zig.run_zig(["ar", "rcsD", "--format=gnu", library, *library_objects])
        linker([*program_objects, library], program)
        return CompiledBundle(program, library, _count_code_bytes(library_objects))


def _count_code_bytes(objects: Iterable[Path]) -> int:
    total = 0
    for path in objects:
        with ELFFile.load_from_path(str(path)) as elf:
            sections = elf.iter_sections("SHT_PROGBITS")
            total += sum(
                section.data_size for section in sections if section.name.startswith(".text")
            )
    return total
