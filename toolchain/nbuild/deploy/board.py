"""Runs bundles on a Linux board over SSH."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from nbuild.bundle.bundle import Bundle
from nbuild.deploy.address import SshAddress
from nbuild.deploy.payload import Payload, require_linux
from nbuild.deploy.remote_shell import RemoteShell
from nbuild.errors import NbuildError
from nbuild.execute.batch import Arrays, RunBatch
from nbuild.execute.pipe import decode_replies, encode_requests
from nbuild.execute.program import format_options
from nbuild.sizes import format_bytes
from nbuild.target import Target, list_target_names, load_target, parse_cpu_features

_FILE_SYSTEM_OVERHEAD_BYTES = 64 << 10  # directories, symlinks and rounding to blocks
_STATUS_NOT_EXECUTABLE = 126


class Board:
    """An SSH connection, open from construction until `close` or the end of a `with` block.

    Programs run in a temporary directory under the URL's path, or under /tmp if it has none.
    """

    def __init__(self, url: str) -> None:
        self.address = SshAddress.parse(url)
        self.shell = RemoteShell(self.address)
        self._installed_payload: Payload | None = None
        # The inputs and the thread count of each bundle's last run, by the bundle's path.
        self._last_runs: dict[Path, tuple[Sequence[np.ndarray], int | None]] = {}
        self._has_temp_directory = False

    def __str__(self) -> str:
        return self.address.host

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        self.shell.close()

    def run(self, bundle: Bundle, batch: RunBatch) -> list[Arrays]:
        """Return the outputs of each sample of `batch`."""
        self._last_runs[bundle.path] = batch.samples[0], batch.threads
        if batch.is_dynamic:
            self._install_program(bundle.program, bundle.target)
            self.shell.upload_file(encode_requests(batch), "requests")
            options = format_options(**batch.options)
            bundle.handle_program_stderr(self._call_program("serve_requests", options))
            return decode_replies(self._fetch_file("replies"), batch)
        paths = [f"output{index}.npy" for index in range(len(batch.outputs))]
        options, inputs = format_options(**batch.file_options), batch.stack_inputs()
        bundle.handle_program_stderr(
            self.run_program(bundle.program, bundle.target, options, inputs, paths)
        )
        return batch.unstack_outputs([np.load(io.BytesIO(self._fetch_file(x))) for x in paths])

    def milliseconds(self, bundle: Bundle) -> float:
        """Measure the median run time, with the inputs and thread count of the last `run`."""
        inputs, thread_count = self._last_runs.get(bundle.path, ((), None))
        options = ["--bench", *format_options(threads=thread_count, device=bundle.device)]
        output = self.run_program(bundle.program, bundle.target, options, inputs)
        return float(re.findall(r"median (\S+) ms", output)[-1])

    def run_program(
        self,
        program: Path,
        target: Target,
        arguments: Sequence[str],
        inputs: Sequence[np.ndarray] = (),
        output_paths: Sequence[str] = (),
    ) -> str:
        """Run `program arguments INPUT.npy... output_paths` and return what it prints."""
        self._install_program(program, target)
        input_paths = [f"input{index}.npy" for index in range(len(inputs))]
        for array, path in zip(inputs, input_paths, strict=True):
            buffer = io.BytesIO()
            np.save(buffer, np.asarray(array, order="C"))
            self.shell.upload_file(buffer.getvalue(), path)
        return self._call_program("run_program", [*arguments, *input_paths, *output_paths])

    def check_cpu(self, target: Target) -> None:
        arch = self.shell.check_call("cannot identify the board's CPU", "uname", "-m").text
        if arch != target.arch:
            remedy = "Install a 64-bit system" if arch.startswith("arm") else "Check --target"
            raise NbuildError(
                f"{self} runs {arch:.20} Linux, but the bundle is for {target.arch}. {remedy}."
            )
        features = parse_cpu_features(self.shell.call("cat", "/proc/cpuinfo").text)
        if missing_features := target.features - features:
            compatible_targets = sorted(
                candidate.name
                for candidate in map(load_target, set(list_target_names()) - {"host"})
                if candidate.system == "linux" and candidate.features <= features
            )
            raise NbuildError(
                f"the CPU of {self} lacks {' and '.join(sorted(missing_features))}, which target "
                f"{target.name} requires. Build with --target {' or '.join(compatible_targets)}."
            )

    def check_free_space(self, directory: str, file_bytes: int) -> None:
        reply = self.shell.check_call("cannot write to the board", "print_free_space", directory)
        # A RAM file system may report a size of zero. The upload then detects a full disk itself.
        if match := re.search(r"\s[1-9]\d*\s+\d+\s+(\d+)\s+\d+%", reply.text):
            free_bytes = int(match[1]) << 10
            required_bytes = file_bytes + _FILE_SYSTEM_OVERHEAD_BYTES
            if free_bytes < required_bytes:
                raise NbuildError(
                    f"the board's file system has {format_bytes(free_bytes)} of free space; "
                    f"the program needs {format_bytes(required_bytes)}. "
                    "Free some space, or choose another path."
                )

    def verify_upload(self, path: str, payload: Payload) -> None:
        output = self.shell.check_call("cannot verify the upload", "sha256sum", path).text
        if not output.startswith(payload.digest):
            raise NbuildError(f"the upload of {path} is corrupt: its checksum differs. Try again.")

    def _call_program(self, shell_function: str, arguments: Sequence[str]) -> str:
        reply = self.shell.call(shell_function, "./program", *arguments)
        if reply.status == _STATUS_NOT_EXECUTABLE:
            raise NbuildError(
                f"cannot execute the program on {self}: {reply.summary}. "
                "Add a directory that permits execution to the address, such as /~."
            )
        if reply.status:
            raise NbuildError(f"the program failed on {self}: {reply.summary}.")
        return reply.text

    def _fetch_file(self, path: str) -> bytes:
        return self.shell.check_call("cannot fetch an output", "cat", path).output

    def _install_program(self, program: Path, target: Target) -> None:
        require_linux(target)
        payload = Payload.read_file(program)
        if payload == self._installed_payload:
            return
        self.check_cpu(target)
        if not self._has_temp_directory:
            failure, parent = f"cannot create a directory on {self}", self.address.directory or ""
            self.shell.check_call(failure, "enter_temp_directory", parent)
            self._has_temp_directory = True
        self._installed_payload = None
        self.shell.call("rm", "-f", "program")
        self.check_free_space(".", len(payload.data))
        self.shell.upload_file(payload.data, "program")
        self.verify_upload("program", payload)
        self._installed_payload = payload
