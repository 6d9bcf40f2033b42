"""Replaces the output directory with a new bundle, atomically.

The bundle is written to a staging directory inside a hidden work directory beside `out`, and
renameat2 then exchanges the two. Before that, the files that users added to `out` are hard-linked
into the staging directory, so `out` has them at all times. A generated file that was modified stops
the build.

Concurrent builds serialize the exchange with a lock on the parent directory. Each also locks its
work directory, so an unlocked one belongs to a killed build and can be removed.
"""

import ctypes
import errno
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from nbuild.bundle.report_file import REPORT_FILE, is_report_modified, list_mismatched_files
from nbuild.errors import NbuildError

_WORK_PREFIX, _STAGING_NAME, _BACKUP_NAME = ".nbuild-draft-", "draft", "old"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_replaceable(out: Path) -> set[str]:
    """Return the files in `out` that an earlier build generated. Raise if any was modified."""
    real_out = out.resolve()
    if not real_out.exists():
        return set()
    if not real_out.is_dir():
        raise NbuildError(f"{out} is a file. Choose an output directory with -o.")
    if real_out in (Path.cwd(), *Path.cwd().parents) or os.path.ismount(real_out):
        raise NbuildError(
            f"{out} is a mount point or contains the current directory, so it cannot be replaced. "
            f"Choose a subdirectory, such as -o {out / 'out'}."
        )
    with suppress(OSError, ValueError, LookupError, TypeError):
        report = json.loads((real_out / REPORT_FILE).read_bytes())
        if report["nbuild"]:
            _check_unmodified(out, report)
            return {REPORT_FILE, *report["files"]}
    if not all(path.is_file() for path in real_out.iterdir()):
        raise NbuildError(
            f"{out} has subdirectories and no valid {REPORT_FILE}, so nbuild does not replace it. "
            "Move or delete it, or choose a new or empty directory with -o."
        )
    return set()


@contextmanager
def stage_directory(out: Path) -> Iterator[Path]:
    """Yield an empty directory, which replaces `out` if the block raises no exception."""
    real_out = out.resolve()
    real_out.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with _lock_directory(real_out.parent):
            _remove_stale_work_directories(real_out.parent)
            work_directory = Path(tempfile.mkdtemp(prefix=_WORK_PREFIX, dir=real_out.parent))
            stack.enter_context(_lock_directory(work_directory))
            stack.callback(_remove_work_directory, work_directory)
        staging = work_directory / _STAGING_NAME
        staging.mkdir()
        yield staging
        with _lock_directory(real_out.parent):
            if not real_out.exists():
                staging.rename(real_out)
                return
            _link_user_files(out, staging, check_replaceable(out))
            shutil.copymode(real_out, staging)
            _exchange_directories(staging, real_out)


def _check_unmodified(out: Path, report: Mapping[str, Any]) -> None:
    """A missing or empty file has no content to lose, so it is regenerated."""
    if is_report_modified(report):
        raise NbuildError(
            f"building would overwrite {out / REPORT_FILE}, which was modified. "
            f"Move or delete {out}, or choose another output directory with -o."
        )
    manifest = dict(report["files"])
    mismatched = set(list_mismatched_files(out, manifest))
    modified = [
        path
        for name in manifest
        if (path := out / name).is_symlink()
        or (name in mismatched and path.is_file() and path.stat().st_size)
    ]
    if modified:
        names = ", ".join(map(str, modified[:3]))
        others = f" and {len(modified) - 3} more" if modified[3:] else ""
        raise NbuildError(
            f"building would overwrite generated files that were modified: {names:.400}{others}. "
            "Move or delete them, or choose another output directory with -o."
        )


@contextmanager
def _lock_directory(directory: Path, blocking: bool = True) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def _remove_stale_work_directories(parent: Path) -> None:
    for work_directory in parent.glob(f"{_WORK_PREFIX}*"):
        with suppress(OSError), _lock_directory(work_directory, blocking=False):
            _remove_work_directory(work_directory)


def _remove_work_directory(work_directory: Path) -> None:
    """First restore the old bundle, if `_exchange_directories` stopped between its two renames."""
    for backup in work_directory.glob(f"{_BACKUP_NAME}/*"):
        out = work_directory.parent / backup.name
        if not out.exists() and (work_directory / _STAGING_NAME).exists():
            backup.rename(out)
    shutil.rmtree(work_directory, ignore_errors=True)


def _link_user_files(out: Path, staging: Path, generated_files: set[str]) -> None:
    """Hard-link or copy everything in `out`, except `generated_files`, into `staging`."""
    generated_directories = {str(path) for name in generated_files for path in Path(name).parents}
    pending = list(out.iterdir())
    while pending:
        source = pending.pop()
        name = str(source.relative_to(out))
        destination, is_directory = staging / name, source.is_dir() and not source.is_symlink()
        if name in generated_files and not is_directory:
            continue
        if os.path.lexists(destination) and not (is_directory and destination.is_dir()):
            raise NbuildError(
                f"{source} was not written by nbuild, and the bundle would overwrite it. "
                "Move it, or choose another output directory with -o."
            )
        if os.path.ismount(source):
            raise NbuildError(
                f"{source} is a mount point. Unmount it, or choose another output directory."
            )
        if is_directory:
            pending += source.iterdir()
            if name not in generated_directories:
                destination.mkdir(parents=True, exist_ok=True)
                destination.chmod(source.stat().st_mode | 0o700)
            continue
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, destination, follow_symlinks=False)
        except OSError:
            shutil.copy2(source, destination, follow_symlinks=False)


def _exchange_directories(staging: Path, out: Path) -> None:
    if renameat2 := getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None):
        if renameat2(_AT_FDCWD, bytes(staging), _AT_FDCWD, bytes(out), _RENAME_EXCHANGE) == 0:
            return
        if (error_number := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS):
            raise OSError(error_number, os.strerror(error_number), str(out))
    # Some file systems, such as NFS, have no atomic exchange.
    backup = staging.with_name(_BACKUP_NAME) / out.name
    backup.parent.mkdir()
    out.rename(backup)
    staging.rename(out)
