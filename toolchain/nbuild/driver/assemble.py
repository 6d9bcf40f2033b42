"""Runs the whole pipeline, and writes a bundle."""

import gc
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nbuild import compile, emit
from nbuild.bundle.atomic_directory import stage_directory
from nbuild.bundle.build_spec import MODEL_DIRECTORY, BuildSpec
from nbuild.bundle.report_file import REPORT_FORMAT, write_report
from nbuild.driver import selftest
from nbuild.driver.permissions import compute_samples_mode
from nbuild.driver.pipeline import Compilation
from nbuild.driver.request import BuildRequest
from nbuild.errors import NbuildError
from nbuild.lowering.program import Program
from nbuild.version import VERSION

# Above this, ONNX Runtime finishes before lowering starts, to limit the peak memory.
_MAX_CONCURRENT_WEIGHT_BYTES = 256 << 20


def assemble_bundle(
    request: BuildRequest, fingerprint: str, report_progress: Callable[[str], None]
) -> None:
    name = request.options.name or _derive_name(request.model)
    emit.check_bundle_name(name)
    report_progress("Reading the model")
    model_stamp = _get_file_stamp(request.model)
    compilation = Compilation(request)
    report_progress("Choosing kernels and planning memory")
    program, outcome = _lower_with_selftest(compilation)

    report_progress("Writing C")
    with stage_directory(request.out) as staging:
        sources = emit.write_sources(program, name, staging / "src", outcome.selftest)
        description = compilation.describe_program(program, sources.symbols)
        options = replace(compilation.request.options, name=name)
        external_data_files = compilation.external_data_files
        constants = compilation.request.constants

        # Free the weights: copying the model, archiving and linking each load them again.
        sources = replace(sources, symbols={})
        del compilation, program
        gc.collect()

        samples, samples_mode = outcome.samples, compute_samples_mode(request.sample)
        spec = BuildSpec(request.model, request.target, options, constants, len(samples))
        spec.save(staging / MODEL_DIRECTORY, external_data_files, samples, samples_mode)
        if _get_file_stamp(request.model) != model_stamp:
            raise NbuildError(f"{request.model} changed during the build. Build again.")

        report_progress(f"Compiling for {request.target.name}")
        libc_step = "Building this target's C library: about a minute, once"
        built = compile.compile_bundle(
            sources, request.target, staging, on_libc_build=lambda: report_progress(libc_step)
        )
        report = {
            "format": REPORT_FORMAT,
            "nbuild": VERSION,
            "name": name,
            "program": built.program.relative_to(staging).as_posix(),
            "code_bytes": built.code_bytes,
            "libraries": sources.libraries,
            "selftest": outcome.selftest is not None,
            "no_selftest_reason": outcome.no_selftest_reason,
            **description,
            "arena_bytes": sources.arena_bytes,
            "weight_bytes": sources.weight_bytes,
            "fingerprint": fingerprint,
        }
        write_report(staging, report)


def _lower_with_selftest(compilation: Compilation) -> tuple[Program, selftest.PreparedSelfTest]:
    """Lower the graph while ONNX Runtime computes the self-test's expected outputs."""
    ops = compilation.graph.walk_ops()
    weights = {view.tensor for op in ops for view in op.inputs if view.is_constant}
    with selftest.prepare_in_background(compilation) as wait_for_selftest:
        if sum(tensor.nbytes for tensor in weights) > _MAX_CONCURRENT_WEIGHT_BYTES:
            outcome = wait_for_selftest()
            return compilation.lower(), outcome
        return compilation.lower(), wait_for_selftest()


def _derive_name(model: Path) -> str:
    """Return a valid bundle name that resembles the model's file name."""
    name = "_".join(re.findall("[A-Za-z0-9]+", model.stem))[:40]
    try:
        emit.check_bundle_name(name)
    except NbuildError:
        return f"net_{name}".rstrip("_")
    return name


def _get_file_stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None
