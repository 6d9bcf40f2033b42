"""Runs a bundle's program on arrays."""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from shlex import quote

import numpy as np

from nbuild.errors import NbuildError
from nbuild.execute.baremetal import run_image
from nbuild.execute.batch import Arrays, RunBatch
from nbuild.execute.launch import get_launch_prefix, run_command
from nbuild.execute.pipe import PipeProcess
from nbuild.target import Target


def run_program(
    program: Path,
    target: Target,
    batch: RunBatch,
    on_stderr: Callable[[str], object] | None = None,
) -> list[Arrays]:
    """Return the outputs of each sample of `batch`.

    `on_stderr` receives the program's standard error, which reports a fallback plan.
    """
    on_stderr = on_stderr or sys.stderr.write
    if batch.is_dynamic and target.system != "baremetal":
        command = [*make_command(program, target), *format_options(**batch.options)]
        with closing(PipeProcess(command, on_stderr)) as process:
            return [process.run(arrays, batch.inputs, batch.outputs) for arrays in batch.samples]
    with tempfile.TemporaryDirectory(prefix="nbuild-") as temporary_name:
        directory = Path(temporary_name)
        if target.system == "baremetal":
            return run_image(program.with_suffix(".img"), target, batch, directory)
        command = [*make_command(program, target), *format_options(**batch.file_options)]
        input_files = save_inputs(batch.stack_inputs(), directory)
        output_files = [f"out{index}.npy" for index in range(len(batch.outputs))]
        on_stderr(run_command([*command, *input_files, *output_files], directory).stderr)
        return batch.unstack_outputs([np.load(directory / name) for name in output_files])


def make_command(program: Path, target: Target) -> list[str | Path]:
    if not os.access(program, os.X_OK):  # zip files and CI artifacts drop the mode
        raise NbuildError(f"the program is not executable. Try: chmod +x {quote(str(program))}")
    return [*get_launch_prefix(target), program.absolute()]


def format_options(**values: object) -> list[str]:
    return [f"--{key}={value}" for key, value in values.items() if value]


def save_inputs(inputs: Arrays, directory: Path) -> list[str]:
    names = [f"in{index}.npy" for index in range(len(inputs))]
    for name, array in zip(names, inputs, strict=True):
        np.save(directory / name, array)
    return names
