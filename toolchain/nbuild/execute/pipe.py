"""A bundle's program as one long-lived process. runtime_c/program/linux/pipe.h has the protocol."""

import contextlib
import io
import os
import struct
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, NoReturn

from nbuild.data.schema import TensorSpec
from nbuild.errors import NbuildError
from nbuild.execute.batch import Arrays, RunBatch
from nbuild.execute.launch import check_exit_status
from nbuild.execute.stream import ReadBytes, encode_tensors, read_tensors

_USAGE_STATUS = 2
_EXIT_TIMEOUT_SECONDS = 5


class PipeProcess:
    """`on_stderr` receives what the program writes to standard error during a request."""

    def __init__(self, command: Sequence[str | Path], on_stderr: Callable[[str], object]) -> None:
        self._on_stderr, self._stderr_offset = on_stderr, 0
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*command, "--pipe"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._stderr
        )
        self._finalizer = weakref.finalize(
            self, _stop_process, self._process, self._stderr, os.getpid()
        )
        self._exchange_messages([], [])

    def run(
        self, arrays: Arrays, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
    ) -> Arrays:
        return self._exchange_messages(_encode_run(arrays, inputs), outputs)

    def reset(self) -> None:
        self._exchange_messages([b"z"], [])

    def close(self) -> None:
        self._finalizer()

    def _exchange_messages(self, request: Iterable[bytes], outputs: Sequence[TensorSpec]) -> Arrays:
        if not self._finalizer.alive:
            raise NbuildError("the session is closed. Open another with `bundle.session()`.")
        assert self._process.stdin
        try:
            with contextlib.suppress(BrokenPipeError):  # the read then reports the exit status
                self._process.stdin.writelines(request)
                self._process.stdin.flush()
            message, results = _read_reply(self._read, outputs)
        except BaseException:  # after an interrupt, replies would no longer match requests
            self._process.kill()
            self.close()
            raise
        if stderr := self._read_stderr():
            self._on_stderr(stderr)
        if message:
            raise NbuildError(message)
        return results

    def _read(self, byte_count: int) -> bytes:
        assert self._process.stdout
        data = self._process.stdout.read(byte_count)
        return data if len(data) == byte_count else self._raise_exit_error()

    def _read_stderr(self) -> str:
        descriptor, offset = self._stderr.fileno(), self._stderr_offset
        data = os.pread(descriptor, os.fstat(descriptor).st_size - offset, offset)
        self._stderr_offset += len(data)
        return data.decode(errors="replace")

    def _raise_exit_error(self) -> NoReturn:
        status, stderr = self._process.wait(), self._read_stderr()
        if status == _USAGE_STATUS and "pipe" in stderr:
            raise NbuildError(
                "this bundle's program predates sessions. Build the bundle again, "
                "or pass all the frames to one call of `run_many`."
            )
        check_exit_status(status, stderr)
        raise NbuildError("the bundle's program exited without a reply.")


def encode_requests(batch: RunBatch) -> bytes:
    """Return the whole standard input of a `--pipe` process that runs `batch`."""
    return b"".join(b"".join(_encode_run(arrays, batch.inputs)) for arrays in batch.samples)


def decode_replies(data: bytes, batch: RunBatch) -> list[Arrays]:
    """Return the outputs in that process's standard output, or raise its first error."""
    stream, results = io.BytesIO(data), []
    _read_reply(stream.read, [])
    for _ in batch.samples:
        message, arrays = _read_reply(stream.read, batch.outputs)
        if message:
            raise NbuildError(message)
        results.append(arrays)
    return results


def _encode_run(arrays: Arrays, inputs: Sequence[TensorSpec]) -> list[bytes]:
    return [b"r", *encode_tensors(arrays, inputs)]


def _read_reply(read: ReadBytes, outputs: Sequence[TensorSpec]) -> tuple[str, Arrays]:
    """Return an error message, or else an empty one and the outputs."""
    (length,) = struct.unpack("<I", read(4))
    message = read(length).decode(errors="replace")
    return message, read_tensors(read, [] if message else outputs)


def _stop_process(process: "subprocess.Popen[bytes]", stderr: IO[bytes], owner_pid: int) -> None:
    """A forked copy of this process may hold the pipe open, so closing it is not enough."""
    if os.getpid() != owner_pid:
        return
    with contextlib.suppress(BrokenPipeError), stderr, process:  # it may have died already
        try:
            process.communicate(b"q", _EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
