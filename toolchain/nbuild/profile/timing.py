"""Measures wall-clock times on the machine that runs the bundle."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from nbuild.bundle.bundle import Bundle
from nbuild.execute.launch import run_command
from nbuild.execute.program import format_options, save_inputs
from nbuild.profile.instrumentation import (
    BINDING_REGION,
    FIRST_STEP_REGION,
    build_instrumented_program,
    parse_symbol_values,
)
from nbuild.profile.result import RegionCost, RunMeasurement
from nbuild.target import Target


class ProgramRunner(Protocol):
    """A remote machine, such as `nbuild.Board`."""

    def run_program(
        self, program: Path, target: Target, arguments: Sequence[str], inputs: Sequence[np.ndarray]
    ) -> str:
        """Run `program arguments INPUT.npy...` and return what it prints."""


def measure_times(
    bundle: Bundle,
    inputs: Sequence[np.ndarray],
    thread_count: int,
    board: ProgramRunner | None,
    directory: Path,
    report_progress: Callable[[str], None],
) -> RunMeasurement:
    """Run on `board`, or on this machine if it is None."""
    report_progress("Linking the instrumented program")
    program = build_instrumented_program(bundle, "timed", directory, report_progress)
    report_progress("Timing")
    options = [*format_options(threads=thread_count, device=bundle.device), "--bench"]
    if board:
        output = board.run_program(program, bundle.target, options, inputs)
    else:
        output = run_command([program, *options, *save_inputs(inputs, directory)], directory).stdout
    return _parse_times(bundle, output, str(board or "this machine"))


def _parse_times(bundle: Bundle, output: str, machine_name: str) -> RunMeasurement:
    """The last line of `output` is the JSON that timed.c prints."""
    record = json.loads(output.splitlines()[-1])
    medians = np.median(record["runs"], axis=0).tolist()
    regions = [RegionCost(*pair) for pair in zip(record["call_counts"], medians, strict=True)]
    return RunMeasurement(
        unit="nanoseconds",
        method=f"Real time on {machine_name}: each stage's median over {len(record['runs'])} runs.",
        plan_index=record["plan_index"],
        thread_count=record["thread_count"],
        steps=regions[FIRST_STEP_REGION:],
        binding=regions[BINDING_REGION],
        timeline=[
            (index - FIRST_STEP_REGION, nanoseconds)
            for index, nanoseconds in record["timeline"]
            if index >= FIRST_STEP_REGION
        ],
        symbol_values=parse_symbol_values(bundle, output),
    )
