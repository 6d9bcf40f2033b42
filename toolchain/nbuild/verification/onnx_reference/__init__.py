"""The `ReferenceRuntime` for ONNX models: ONNX Runtime, with its graph optimizations off."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from nbuild.data.arrays import NamedArrays
from nbuild.verification.reference_runtime import (
    ModelTopology,
    ReferenceModel,
    ReferenceOutput,
    ReferenceRuntimeError,
)

# ONNX Runtime reads this when it loads. Without it, it sends telemetry on the models it opens.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class OnnxRuntime:
    """Runs one model in a child process, so that a crash in ONNX Runtime cannot end a build."""

    name = "ONNX Runtime"

    def __init__(self, model: ReferenceModel) -> None:
        self._model = model
        self._lock, self._is_closed = threading.Lock(), False
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._is_closed = True
            if self._process:
                _stop_process(self._process)

    def read_topology(self) -> ModelTopology:
        from nbuild.verification.onnx_reference.topology import read_topology  # onnx loads slowly

        return read_topology(self._model.path)

    def list_decision_inputs(self) -> list[str]:
        return self._call_worker("list_decision_inputs")

    def run(self, feeds: Sequence[NamedArrays], first_run: int = 0) -> list[NamedArrays]:
        return self._call_worker("run", list(feeds), first_run)

    def measure_ranges(self, feeds: Sequence[NamedArrays]) -> dict[str, float]:
        return self._call_worker("measure_ranges", list(feeds))

    def compute_references(
        self, feeds: Sequence[NamedArrays], is_fp16: bool, is_seeded: Sequence[bool]
    ) -> list[dict[str, ReferenceOutput]]:
        return self._call_worker("compute_references", list(feeds), is_fp16, is_seeded)

    def _call_worker(self, method: str, *arguments: object) -> Any:
        with self._lock:
            if self._is_closed:
                raise ReferenceRuntimeError("ONNX Runtime was interrupted.")
            if not self._process or self._process.returncode is not None:
                self._process = self._start_process()
            process = self._process
        assert process.stdin and process.stdout
        try:
            pickle.dump((method, arguments), process.stdin)
            process.stdin.flush()
            error, value = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, ValueError, pickle.UnpicklingError):
            message = f"ONNX Runtime crashed on this model (status {_stop_process(process)})."
            raise ReferenceRuntimeError(message) from None
        if error:
            raise error
        return value

    def _start_process(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert process.stdin
        pickle.dump(self._model, process.stdin)
        return process


def _stop_process(process: subprocess.Popen[bytes]) -> int:
    with suppress(BrokenPipeError), process:  # closes the pipes
        process.kill()
    return process.wait()
