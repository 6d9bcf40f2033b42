"""A persistent `sh` on a board, reached through the user's ssh, that runs commands sequentially.

Commands go to the shell's standard input. Each reply is the command's output, terminated by a line
with a random marker and the exit status.
"""

import os
import secrets
import shlex
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from typing import IO

from nbuild.deploy.address import SshAddress
from nbuild.errors import NbuildError

_CHUNK_BYTES = 1 << 16
_LOGOUT_TIMEOUT_SECONDS = 10

# Like scp, disable the settings of a host that are meant for interactive logins.
_SSH_OPTIONS = (
    "-T",
    "-x",
    "-oRemoteCommand=none",
    "-oClearAllForwardings=yes",
    "-oPermitLocalCommand=no",
    "-oServerAliveInterval=15",  # without keepalives, a dead connection blocks for hours
)


def is_interactive() -> bool:
    """Return True if ssh can prompt for a password or to accept a host key."""
    return sys.stderr.isatty()


@dataclass(frozen=True)
class ShellReply:
    status: int
    output: bytes  # standard output and standard error

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace").strip()

    @property
    def summary(self) -> str:
        return _summarize_output(self.text) or f"exit status {self.status}"


class RemoteShell:
    """Commands may call the functions of board.sh. The login shell only runs `sh`."""

    def __init__(self, address: SshAddress) -> None:
        self._marker = secrets.token_hex(16).encode()
        self._stderr_log = tempfile.TemporaryFile()  # noqa: SIM115  (`close` closes it)
        try:
            self._ssh = subprocess.Popen(
                ["ssh", *_SSH_OPTIONS, *address.ssh_arguments, "sh"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if is_interactive() else self._stderr_log,
            )
        except FileNotFoundError:
            raise NbuildError("ssh was not found on the PATH. Install openssh-client.") from None
        assert self._ssh.stdin and self._ssh.stdout
        self._stdin, self._stdout = self._ssh.stdin, self._ssh.stdout
        self.close = weakref.finalize(self, _log_out, self._ssh, self._stderr_log)
        self._disconnect_message = f"cannot log in to {address.host}"
        self._send_script(files(__package__).joinpath("board.sh").read_bytes())
        self._read_reply()  # also discards the output of the login scripts
        self._disconnect_message = f"the connection to {address.host} was lost"

    def call(self, *command: str, timeout_seconds: float | None = None) -> ShellReply:
        self._send_script(os.fsencode(shlex.join(command)))
        if timeout_seconds is None:
            return self._read_reply()
        reason = f"timed out after {timeout_seconds:g} seconds"
        timer = threading.Timer(timeout_seconds, self.abort_session, [reason])
        timer.start()
        try:
            return self._read_reply()
        finally:
            timer.cancel()

    def check_call(
        self, failure_message: str, *command: str, timeout_seconds: float | None = None
    ) -> ShellReply:
        """Like `call`, but raise `failure_message` if the exit status is not zero."""
        reply = self.call(*command, timeout_seconds=timeout_seconds)
        if reply.status:
            raise NbuildError(f"{failure_message}: {reply.summary}.")
        return reply

    def upload_file(
        self,
        data: bytes,
        path: str,
        report_fraction: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        # A shell buffers its input, so the data must wait until it has acknowledged the command.
        self.call("receive_file", path, str(len(data)))
        for offset in range(0, len(data), _CHUNK_BYTES):
            report_fraction(offset / len(data))
            self._write_bytes(data[offset : offset + _CHUNK_BYTES])
        if (reply := self._read_reply()).status:
            raise NbuildError(f"the upload failed: {reply.summary}. Is the board's disk full?")

    def abort_session(self, reason: str = "canceled") -> None:
        """Interrupt a call that is blocked in another thread."""
        self._disconnect_message = reason
        self._ssh.terminate()

    def _send_script(self, script: bytes) -> None:
        # The braces make a truncated command a syntax error instead of a different command.
        self._write_bytes(b"{ marker=%s; %s\nsend_status $?; } 2>&1\n" % (self._marker, script))

    def _write_bytes(self, data: bytes) -> None:
        with suppress(BrokenPipeError):  # `_read_reply` reports the cause
            self._stdin.write(data)
            self._stdin.flush()

    def _read_reply(self) -> ShellReply:
        lines: list[bytes] = []
        for line in self._stdout:
            if line.startswith(self._marker) and line.endswith(b"\n"):
                return ShellReply(int(line.removeprefix(self._marker)), b"".join(lines)[:-1])
            lines.append(line)
        self._ssh.wait()
        self._stderr_log.seek(0)
        last_output = b"".join(lines[-1:]) + self._stderr_log.read()
        cause = _summarize_output(last_output.decode(errors="replace"))
        raise NbuildError(f"{self._disconnect_message}{cause and ': '}{cause}.")


def _summarize_output(text: str) -> str:
    """Join the last lines of `text`, which usually state the cause of a failure."""
    lines = [line.strip().rstrip(".") for line in text.splitlines() if line.strip()]
    return ". ".join(lines[-3:])[-400:]


def _log_out(ssh: "subprocess.Popen[bytes]", stderr_log: IO[bytes]) -> None:
    """Close the remote shell's standard input, so that it cleans up and exits."""
    with stderr_log, suppress(BrokenPipeError), ssh:
        try:
            ssh.communicate(timeout=_LOGOUT_TIMEOUT_SECONDS)
        except (subprocess.TimeoutExpired, BrokenPipeError):
            ssh.kill()
