"""Renders the files of a bundle's src/ directory."""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbuild.backends.stage import Stage
from nbuild.emit import flags
from nbuild.emit.blob import Blob, write_blob
from nbuild.emit.c_text import reindent_source
from nbuild.emit.kernels import KernelFile, KernelTable
from nbuild.emit.memory_map import MemoryMap
from nbuild.emit.names import check_bundle_name
from nbuild.emit.plans import PlanTable, describe_stage, format_tensor_type, make_plan_table
from nbuild.emit.runtime import INCLUDE_DIRECTORIES, RuntimeSources, copy_runtime
from nbuild.emit.selftest import SelfTest
from nbuild.emit.shape_functions import ShapeFunctionTable
from nbuild.emit.templating import get_environment
from nbuild.lowering.program import Program


@dataclass(frozen=True)
class BundleSources:
    """File names are relative to `directory`."""

    name: str
    directory: Path
    model_files: list[str]  # the library's generated files, compiled for the target's core
    program_data_file: str  # the program's generated file
    runtime: RuntimeSources
    libraries: list[str]  # the system libraries to link
    symbols: Mapping[Stage, str]
    arena_bytes: int
    weight_bytes: int


def write_sources(
    program: Program, name: str, directory: Path, selftest: SelfTest | None = None
) -> BundleSources:
    """Write `program` to `directory`, as the sources of a bundle called `name`."""
    check_bundle_name(name)
    for subdirectory in ("include", "model", "selftest"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    target = program.settings.target

    constants = (tensor.view().array for tensor in program.constants)
    weights = write_blob(directory / "model/weights.bin", constants)
    selftest_arrays = selftest.list_arrays() if selftest else []
    selftest_blob = write_blob(directory / "selftest/selftest.bin", selftest_arrays)
    memory_map, kernels = MemoryMap(program, weights), KernelTable(name)
    shape_functions = ShapeFunctionTable(memory_map.shape_layout)
    plans = [make_plan_table(plan, memory_map, kernels, shape_functions) for plan in program.plans]
    kernel_files = list(kernels.split_into_files())
    common_params = {
        "name": name,
        "build_id": _compute_build_id(program, weights, plans, kernel_files, shape_functions),
        "program": program,
        "target": target,
        "memory_map": memory_map,
        "weights": weights,
    }

    def write_file(path: str, template: str, **params: Any) -> str:
        text = (
            get_environment().get_template(f"bundle/{template}.j2").render(common_params | params)
        )
        is_c = template.endswith(".c")
        (directory / path).write_text(reindent_source(text) if is_c else text, "utf-8")
        return path

    write_file(f"include/{name}.h", "header.h", format_tensor_type=format_tensor_type)
    if program.is_dynamic:
        write_file("model/dims.h", "dims.h")
    model_files = [
        write_file(
            "model/model.c",
            "model.c",
            plans=plans,
            kernel_files=kernel_files,
            shape_functions=shape_functions.names_by_body,
        ),
        write_file("model/weights.c", "weights.c"),
    ]
    for file in kernel_files:
        path = write_file(f"model/{file.name}", "kernels.c", file=file, describe=describe_stage)
        if file.runs_on_cpu:
            model_files.append(path)

    template_backend_ids = {file.backend_id for file in kernel_files}
    sources = BundleSources(
        name=name,
        directory=directory,
        model_files=model_files,
        program_data_file=write_file(
            "selftest/program_data.c", "program_data.c", selftest=selftest, blob=selftest_blob
        ),
        runtime=copy_runtime(directory, program, template_backend_ids),
        libraries=sorted({name for backend in program.backends for name in backend.libraries}),
        symbols=kernels.symbols,
        arena_bytes=memory_map.arena_bytes,
        weight_bytes=weights.nbytes,
    )
    shutil.copy(directory / "runtime/include/nbuild.h", directory / "include")
    write_file("config.cmake.in", "config.cmake")
    write_file(
        "CMakeLists.txt",
        "CMakeLists.txt",
        sources=sources,
        flags=flags,
        includes=INCLUDE_DIRECTORIES,
    )
    return sources


def _compute_build_id(
    program: Program,
    weights: Blob,
    plans: Sequence[PlanTable],
    files: Sequence[KernelFile],
    shape_functions: ShapeFunctionTable,
) -> str:
    """Return a digest of everything that the library's generated files are rendered from."""
    target, interface = program.settings.target, (*program.inputs, *program.outputs)
    tensors = [(tensor.name, format_tensor_type(tensor)) for tensor in interface]
    kernels = [definition.text for file in files for definition in file.definitions]
    settings = target.name, flags.get_cpu_flags(target), program.settings.threads
    contents = ascii(
        (settings, tensors, weights.digest, plans, kernels, shape_functions.names_by_body)
    )
    return hashlib.sha256(contents.encode()).hexdigest()[:16]
