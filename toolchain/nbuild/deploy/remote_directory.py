"""Updates and rollbacks over SSH. board.sh documents the layout and the atomic activation."""

import secrets
import time
from dataclasses import dataclass
from functools import partial

from nbuild.bundle.bundle import Bundle
from nbuild.deploy.address import SshAddress
from nbuild.deploy.board import Board
from nbuild.deploy.destination import FlashDestination, FlashOptions, FlashProgressCallback
from nbuild.deploy.payload import Payload, require_linux
from nbuild.deploy.remote_shell import RemoteShell, ShellReply, is_interactive
from nbuild.errors import NbuildError
from nbuild.sizes import format_bytes

SELFTEST_TIMEOUT_SECONDS = 600

_NO_SELFTEST_SUFFIX = "-untested"  # of a version's name
_WRITE_FAILURE = "cannot write to the board"


@dataclass(frozen=True)
class InstalledVersion:
    name: str
    digest: str = ""
    program: str = ""  # relative to the version's directory


class RemoteDirectory(FlashDestination):
    def __init__(self, url: str, options: FlashOptions) -> None:
        super().__init__(options)
        if (directory := SshAddress.parse(url).directory) is None:
            raise NbuildError(f"the address needs a directory, as in {url.rstrip('/')}/~/net.")
        self._url, self._directory = url, directory
        self._board: Board | None = None

    def prepare(self) -> None:
        if is_interactive():  # log in sequentially, so that password prompts do not interleave
            self._connect_board()

    def abort_transfer(self) -> None:
        if self._board:
            self._board.shell.abort_session()

    def _connect_board(self) -> Board:
        """Return the connection, which the first call opens."""
        if not self._board:
            self._board = self.resources.enter_context(Board(self._url))
        return self._board

    @property
    def _shell(self) -> RemoteShell:
        return self._connect_board().shell

    def _list_versions(self) -> list[InstalledVersion]:
        """Return the current version and the previous one, where they exist."""
        reply = self._shell.check_call("cannot use the directory", "list_versions", self._directory)
        return [InstalledVersion(*line.split()[:3]) for line in reply.text.splitlines()]

    def _has_valid_checksum(self, version: InstalledVersion) -> bool:
        return not self._shell.call("verify_checksum", version.name).status

    def _run_selftest(
        self, version: InstalledVersion, report_progress: FlashProgressCallback
    ) -> str:
        """Return a summary of the result. A version without a self-test is only run once."""
        report_progress("Running the self-test")
        has_selftest = not version.name.endswith(_NO_SELFTEST_SUFFIX)
        arguments = ["--selftest"] if has_selftest else ["--bench", "--runs", "1"]
        command = ["run_version", version.name, version.program, *arguments]
        reply = self._shell.check_call(
            "the self-test failed", *command, timeout_seconds=SELFTEST_TIMEOUT_SECONDS
        )
        return reply.summary if has_selftest else "it runs, and has no self-test"

    def _activate_version(self, report_progress: FlashProgressCallback) -> str:
        """Activate the staged version. Return a note to append, if pruning moved a user's files."""
        report_progress("Activating")
        try:
            reply = self._shell.call("activate_version")
        except NbuildError as error:
            raise NbuildError(
                f"{error} This happened during activation, so either version may be current. "
                "Both are intact; --dry-run shows which one it is."
            ) from None
        if reply.status:
            raise NbuildError(f"cannot activate the version: {reply.summary}.")
        return _format_note(reply)

    def _format_program_path(self, version: InstalledVersion) -> str:
        home = "~" if self._directory.startswith(".") else ""
        return f"{home}{self._directory.removeprefix('.')}/current/{version.program}"


class RemoteUpdate(RemoteDirectory):
    def __init__(self, bundle: Bundle, url: str, options: FlashOptions) -> None:
        super().__init__(url, options)
        require_linux(bundle.target)
        program = bundle.report["program"]
        self._target, self._payload = bundle.target, Payload.read_verified(bundle, program)
        has_selftest = bundle.report["selftest"]
        if not (has_selftest or options.no_selftest):
            raise NbuildError(
                f"the bundle has no self-test. {bundle.report['no_selftest_reason']:.300} "
                "To flash it with only a trial run, add --no-selftest."
            )
        name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(3)}"
        name += "" if has_selftest else _NO_SELFTEST_SUFFIX
        self._version = InstalledVersion(name, self._payload.digest, program)

    def write(self, report_progress: FlashProgressCallback) -> str:
        report_progress("Checking the board")
        board, version, data = self._connect_board(), self._version, self._payload.data
        program_path = self._format_program_path(version)
        board.check_cpu(self._target)
        current = next(iter(self._list_versions()), None)
        # Installing a duplicate would evict the version that a rollback restores.
        if current and self._is_up_to_date(current):
            message = f"{program_path} is already up to date"
            if not self.options.dry_run:
                message += f": {self._run_selftest(current, report_progress)}"
            return f"{message}."
        if self.options.dry_run:
            board.check_free_space(self._directory, len(data))
            suffix = f", replacing version {current.name}" if current else ""
            return f"would upload {format_bytes(len(data))} as {program_path}{suffix}."

        # Pruning first reclaims the space of interrupted uploads.
        note = _format_note(board.shell.call("prune_versions"))
        board.check_free_space(self._directory, len(data))
        checksum_line = f"{version.digest}  {version.program}"
        board.shell.check_call(_WRITE_FAILURE, "create_version", version.name, checksum_line)
        board.shell.upload_file(data, version.program, partial(report_progress, "Uploading"))
        report_progress("Verifying the upload")
        board.verify_upload(version.program, self._payload)
        summary = self._run_selftest(version, report_progress)
        note += self._activate_version(report_progress)
        return f"{program_path} is now version {version.name}: {summary}.{note}"

    def _is_up_to_date(self, current: InstalledVersion) -> bool:
        return (
            current.digest == self._version.digest
            and current.program == self._version.program
            and self._has_valid_checksum(current)
        )


class RemoteRollback(RemoteDirectory):
    def write(self, report_progress: FlashProgressCallback) -> str:
        report_progress("Checking the board")
        versions = self._list_versions()
        if len(versions) < 2:
            raise NbuildError("the directory has no previous version to roll back to.")
        current, previous = versions
        if not self._has_valid_checksum(previous):
            raise NbuildError(f"version {previous.name} is corrupt. Flash a bundle instead.")
        if self.options.dry_run:
            return f"would roll back from version {current.name} to {previous.name}."
        self._shell.check_call(_WRITE_FAILURE, "stage_version", previous.name)
        summary = self._run_selftest(previous, report_progress)
        note = self._activate_version(report_progress)
        program_path = self._format_program_path(previous)
        return f"{program_path} is version {previous.name} again: {summary}.{note}"


def _format_note(reply: ShellReply) -> str:
    return f" {reply.summary}." if reply.text else ""
