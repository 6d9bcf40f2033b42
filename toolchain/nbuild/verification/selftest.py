"""Computes the expected values that a program's self-test stores, and runs the self-test."""

import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nbuild.bundle.bundle import Bundle
from nbuild.data.arrays import NamedArrays
from nbuild.data.schema import TensorSpec
from nbuild.data.tolerance import OutputCheck
from nbuild.errors import NbuildError
from nbuild.execute.baremetal import boot_image
from nbuild.execute.program import format_options, make_command
from nbuild.verification.reference_runtime import (
    ReferenceOutput,
    ReferenceRuntime,
    ReferenceRuntimeError,
)
from nbuild.verification.tolerance import Arithmetic, compute_errors, compute_tolerance

# The output elements that are stored: shared among the outputs, with a minimum for each.
_CHECKED_ELEMENTS, _MIN_CHECKED_PER_OUTPUT = 8192, 256


class UnstableShapeError(ReferenceRuntimeError):
    """On this input, rounding alone changes the shape of an output."""


def compute_output_checks(
    runtime: ReferenceRuntime,
    feed: NamedArrays,
    outputs: Sequence[TensorSpec],
    arithmetic: Arithmetic,
    is_fp16: bool,
    is_seeded: bool,
) -> list[OutputCheck]:
    """Return the elements to store of each of `outputs`. `feed` has the reference's inputs."""
    (references,) = runtime.compute_references([feed], is_fp16, [is_seeded])
    max_count = max(_CHECKED_ELEMENTS // max(len(outputs), 1), _MIN_CHECKED_PER_OUTPUT)
    for spec in outputs:
        expected = references[spec.name].expected
        if expected.dtype != spec.dtype or not spec.accepts_shape(expected.shape):
            raise ReferenceRuntimeError(
                f"{runtime.name} gives {expected.dtype} {list(expected.shape)} "
                f"for the output {spec}."
            )
        if references[spec.name].other_outcomes:
            raise UnstableShapeError(f"Rounding alone changes the shape of the output {spec}.")
    return [_make_check(references[x.name], arithmetic, is_seeded, max_count) for x in outputs]


def run_selftest(bundle: Bundle) -> str | None:
    """Return what the self-test prints if it fails, and None if it passes."""
    with tempfile.TemporaryDirectory(prefix="nbuild-") as directory:
        if bundle.target.system == "baremetal":
            try:
                boot_image(bundle.program.with_suffix(".img"), bundle.target, Path(directory))
            except NbuildError as error:
                return " ".join(str(error).split())
            return None
        options = ["--selftest", *format_options(device=bundle.device)]
        command = [*make_command(bundle.program, bundle.target), *options]
        result = subprocess.run(
            command, cwd=directory, capture_output=True, text=True, errors="replace"
        )
    if not result.returncode:
        return None
    message = "; ".join((result.stdout + result.stderr).splitlines())
    return message or f"exit status {result.returncode}"


def _make_check(
    reference: ReferenceOutput, arithmetic: Arithmetic, is_seeded: bool, max_count: int
) -> OutputCheck:
    expected = reference.expected.ravel()
    indices = _choose_indices(expected, max_count)
    tolerance = compute_tolerance(reference, arithmetic, is_seeded, indices)
    if reference.kind == "discrete":  # near-ties may take any value, and count in no norm
        is_checked = np.isfinite(tolerance.element_bounds)
        indices = indices[is_checked]
        tolerance = replace(tolerance, element_bounds=tolerance.element_bounds[is_checked])
    shape = reference.expected.shape
    return OutputCheck(shape, indices.astype(np.uint64), expected[indices], tolerance)


def _choose_indices(values: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` indices: both ends, a random sample, and the outliers.

    The outliers are what a random sample misses, such as a detection or a mask's foreground.
    """
    if values.size <= count:
        return np.arange(values.size)
    sampled = np.random.default_rng(0).integers(values.size, size=count * 3 // 4 - 2)
    median = np.sort(values[sampled])[sampled.size // 2]
    distances = compute_errors(values, median)
    outliers = np.argpartition(distances, -(count // 4))[-(count // 4) :]
    return np.unique(np.concatenate([[0, values.size - 1], sampled, outliers]))
