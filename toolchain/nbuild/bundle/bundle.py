"""Opens a bundle, and runs its program."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from nbuild import execute
from nbuild.bundle.build_spec import MODEL_DIRECTORY, BuildSpec
from nbuild.bundle.interface import ModelInterface
from nbuild.bundle.report_file import REPORT_FILE, list_mismatched_files, read_report
from nbuild.bundle.session import BundleSession
from nbuild.data.arrays import NamedArrays, stack_samples
from nbuild.data.dtypes import parse_dtype
from nbuild.data.schema import DynamicAxis, InputSchema, TensorSpec
from nbuild.errors import NbuildError
from nbuild.execute.batch import Arrays, RunBatch
from nbuild.execute.pipe import PipeProcess
from nbuild.execute.program import format_options, make_command
from nbuild.target import Target

NO_DEVICE = "none"  # the value of `device` that selects the CPU plan

_MAX_BATCH_BYTES = 16 << 20


class RemoteRunner(Protocol):
    """Runs a bundle on another machine, such as a board."""

    def run(self, bundle: "Bundle", batch: RunBatch) -> list[Arrays]: ...


class Bundle:
    def __init__(self, path: str | os.PathLike[str], device: str | None = None) -> None:
        """`device` selects the device of a GPU backend, as in `nb_options`."""
        self.device = device
        self.fallback_reason: str | None = None  # why the last run did not use the preferred plan
        self.path = Path(path).absolute()
        self.report = read_report(Path(path))

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r})"

    @property
    def name(self) -> str:
        return self.report["name"]

    @cached_property
    def build_spec(self) -> BuildSpec:
        return BuildSpec.load(self.path / MODEL_DIRECTORY)

    @property
    def target(self) -> Target:
        return self.build_spec.target

    @property
    def program(self) -> Path:
        path = self.path / self.report["program"]
        if not path.is_file():
            raise NbuildError(f"{path} is missing. Build the bundle again.")
        return path

    @property
    def inputs(self) -> list[TensorSpec]:
        return self._parse_tensor_specs("inputs")

    @property
    def outputs(self) -> list[TensorSpec]:
        return self._parse_tensor_specs("outputs")

    @property
    def interface(self) -> ModelInterface:
        model_inputs = self._parse_tensor_specs("onnx_inputs")
        return ModelInterface(self.build_spec.options, model_inputs, self.build_spec.constants)

    @property
    def input_schema(self) -> InputSchema:
        return self.interface.make_input_schema(self.inputs, self.report["unused_inputs"])

    @property
    def samples(self) -> list[NamedArrays]:
        """The samples of the build. They are converted again, since .npz has no bfloat16."""
        return list(map(self.input_schema.convert_sample, self.build_spec.samples))

    @property
    def files(self) -> list[Path]:
        """The files that the build generated."""
        return [self.path / name for name in (REPORT_FILE, *self.report["files"])]

    def list_changed_files(self) -> list[str]:
        """Return the generated files that are missing or modified."""
        return list_mismatched_files(self.path, self.report["files"])

    def run(
        self,
        inputs: Mapping[str, Any],
        threads: int | None = None,
        on: RemoteRunner | None = None,
        seed: int = 0,
    ) -> NamedArrays:
        """Run natively, under QEMU or `on` a board, and return the outputs by name.

        With --state, the arrays need an extra first axis of frames: the state ends with the call.
        """
        self.interface.check_state_is_zero(inputs)
        if self.report["states"] and not self._has_frame_axis(inputs):
            raise NbuildError(
                "`run` would drop this bundle's --state after one frame. Keep it with "
                "`with bundle.session() as session: session.run(inputs)`, or stack all the "
                "frames along an extra first axis."
            )
        return self.run_from_reset(inputs, threads, on, seed)

    def run_from_reset(
        self,
        inputs: Mapping[str, Any],
        threads: int | None = None,
        on: RemoteRunner | None = None,
        seed: int = 0,
    ) -> NamedArrays:
        """Like `run`, but with --state it also accepts a single frame, as `nbuild run` does."""
        self.interface.check_state_is_zero(inputs)
        if self.report["states"] and self._has_frame_axis(inputs):
            frames = self.input_schema.convert_samples(inputs)
            return stack_samples(self.run_many(frames, threads, on, seed))
        return self.run_many([inputs], threads, on, seed)[0]

    def run_many(
        self,
        samples: Iterable[Mapping[str, Any]],
        threads: int | None = None,
        on: RemoteRunner | None = None,
        seed: int = 0,
    ) -> list[NamedArrays]:
        """Return the outputs of each sample. Their shapes may differ.

        The samples are the frames of one session, for --state and for random operators.
        """
        _check_thread_count(threads)
        feeds = [list(feed.values()) for feed in map(self.input_schema.convert_sample, samples)]
        seed, outputs = self._select_seed(seed), self.outputs
        batch = RunBatch(feeds, self.inputs, outputs, threads, self.device, seed)
        return [
            {spec.name: array for spec, array in zip(outputs, arrays, strict=True)}
            for part in self._split_batch(batch)
            for arrays in self._run_batch(part, on)
        ]

    def session(
        self, threads: int | None = None, on: RemoteRunner | None = None, seed: int = 0
    ) -> BundleSession:
        """Start a local process that keeps --state between runs."""
        if on:
            raise NbuildError(
                f"a session runs on this machine only, not on {on}. "
                "Pass all the frames to one call of `run_many`, with `on`."
            )
        _check_thread_count(threads)
        if self.target.system == "baremetal":
            raise NbuildError(
                f"a session needs a Linux target, and {self.target.name!r} is bare metal. "
                "Pass all the frames to one call of `run_many`."
            )
        self.fallback_reason = None
        options = format_options(threads=threads, device=self.device, seed=self._select_seed(seed))
        command = [*make_command(self.program, self.target), *options]
        process = PipeProcess(command, self.handle_program_stderr)
        return BundleSession(process, self.interface, self.input_schema, self.outputs)

    def handle_program_stderr(self, text: str) -> None:
        """Update `fallback_reason` from the program's standard error, and forward the text."""
        match = re.search(rf"^{self.name}: falling back to \S+: (.*)", text, re.MULTILINE)
        self.fallback_reason = match[1] if match else None
        if text.strip() and self.device != NO_DEVICE:
            print(text.strip(), file=sys.stderr)

    def _has_frame_axis(self, inputs: Mapping[str, Any]) -> bool:
        return any(np.ndim(inputs.get(spec.name, 0)) > len(spec.shape) for spec in self.inputs)

    def _select_seed(self, seed: int) -> int:
        """The program of a bundle without random operators may predate --seed."""
        if not (isinstance(seed, int | np.integer) and 0 <= seed < 2**64):
            raise NbuildError(f"seed must be an integer from 0 to 2**64 - 1, not {seed!r:.40}.")
        return int(seed) if self.report.get("random") else 0

    def _split_batch(self, batch: RunBatch) -> Iterator[RunBatch]:
        """A program loads its .npy files whole. State and random operators need one session."""
        size = len(batch.samples)
        if not (batch.is_dynamic or self.report["states"] or self.report.get("random")):
            tensors = (*self.report["inputs"], *self.report["outputs"])
            size = _MAX_BATCH_BYTES // max(sum(tensor["bytes"] for tensor in tensors), 1)
        size = max(size, 1)
        for start in range(0, len(batch.samples), size):
            yield replace(batch, samples=batch.samples[start : start + size])

    def _run_batch(self, batch: RunBatch, on: RemoteRunner | None) -> list[Arrays]:
        self.fallback_reason = None
        if on:
            return on.run(self, batch)
        return execute.run_program(self.program, self.target, batch, self.handle_program_stderr)

    def _parse_tensor_specs(self, key: str) -> list[TensorSpec]:
        specs = []
        for entry in self.report[key]:
            name, dtype = entry["name"], parse_dtype(entry["type"])
            pair = self.report["input_codes"].get(name) if dtype == np.int8 else None
            axes = tuple(
                DynamicAxis(index, axis_name, entry["min_shape"][index])
                for index, axis_name in enumerate(entry.get("axis_names", ()))
                if axis_name is not None
            )
            specs.append(TensorSpec(name, tuple(entry["shape"]), dtype, pair and tuple(pair), axes))
        return specs


def _check_thread_count(threads: int | None) -> None:
    if threads is not None and threads < 1:
        raise NbuildError(f"threads must be at least 1, not {threads}.")
