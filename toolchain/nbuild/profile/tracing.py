"""Runs a bundle's library once under QEMU with the tracing plugin, and reads the trace."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nbuild.bundle.bundle import Bundle
from nbuild.errors import NbuildError
from nbuild.execute.baremetal import boot_image
from nbuild.execute.launch import get_emulator_command, run_command
from nbuild.execute.program import format_options, save_inputs
from nbuild.execute.stream import encode_tensors
from nbuild.profile.instrumentation import (
    FIRST_STEP_REGION,
    build_instrumented_program,
    build_traced_image,
    parse_symbol_values,
)
from nbuild.profile.qemu_plugin import build_plugin

_SYSTEM_EMULATOR = "qemu-system-aarch64"


@dataclass(frozen=True)
class RegionTrace:
    call_count: int
    instructions: int
    busiest_instructions: int  # the sum over the calls of the longest task's instructions
    misses: list[int]  # per cache level
    windows: list[np.ndarray]  # evenly spaced samples of consecutive instruction words


@dataclass(frozen=True)
class QemuTrace:
    regions: list[RegionTrace]
    timeline: list[tuple[int, int]]  # (region index, longest task's instructions) of each call
    symbol_values: dict[str, int]


def trace_run(
    bundle: Bundle,
    inputs: Sequence[np.ndarray],
    step_count: int,
    thread_count: int,
    directory: Path,
    report_progress: Callable[[str], None],
) -> QemuTrace:
    """Use the system emulator if qemu-user is static, as in Debian 13, and loads no plugins."""
    qemu_command = get_emulator_command(bundle.target)
    plugin_arguments = [f"regions={FIRST_STEP_REGION + step_count}"]
    plugin_arguments += [f"cache={cache.kib}:{cache.ways}" for cache in bundle.target.core.caches]

    def prepare_plugin(executable: str) -> list[str]:
        report_progress("Tracing one run under QEMU")
        return ["-plugin", ",".join([build_plugin(executable, directory), *plugin_arguments])]

    report_progress("Linking the instrumented program")
    if bundle.target.system == "linux" and _has_plugin_support(qemu_command[0], directory):
        program = build_instrumented_program(bundle, "traced", directory, report_progress)
        arguments = [*format_options(threads=thread_count), *save_inputs(inputs, directory)]
        arguments += ["/dev/null"] * len(bundle.outputs)
        output = run_command(
            [*qemu_command, *prepare_plugin(qemu_command[0]), program, *arguments], directory
        ).stdout
    elif shutil.which(_SYSTEM_EMULATOR):
        target = replace(bundle.target, system="baremetal", machine="virt")
        image = build_traced_image(bundle, target, thread_count, directory)
        with (directory / "inputs.bin").open("wb") as file:
            file.writelines(encode_tensors(inputs, bundle.inputs))
        output = boot_image(image, target, directory, prepare_plugin(_SYSTEM_EMULATOR))
    else:
        raise NbuildError(
            f"modelled cycles need {_SYSTEM_EMULATOR} for a bare-metal bundle, or if "
            f"{qemu_command[0]} has no plugin support. "
            "Install it with: sudo apt install qemu-system-arm. Or measure a board with --board."
        )
    return _read_trace(directory, parse_symbol_values(bundle, output))


def _has_plugin_support(emulator: str, directory: Path) -> bool:
    return "-plugin" in run_command([emulator, "-h"], directory).stdout


def _read_trace(directory: Path, symbol_values: dict[str, int]) -> QemuTrace:
    """Read the two files that qemu_plugin.c writes."""
    record = json.loads((directory / "counts.json").read_bytes())
    window_length, regions = record["window_length"], []
    with (directory / "windows.bin").open("rb") as file:
        for fields in record["regions"]:
            words = np.fromfile(file, np.uint32, fields.pop("sample_count"))
            starts = range(0, len(words), window_length)
            windows = [words[start : start + window_length] for start in starts]
            regions.append(RegionTrace(**fields, windows=windows))
    return QemuTrace(regions, record["timeline"], symbol_values)
