"""A checksummed cache of the build products that do not depend on the model."""

import fcntl
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

_ENTRY_SUFFIX = ".v2"  # the layout: a SHA-256 of the entry's name and contents, then the contents
_CHECKSUM_BYTES = 32


def fetch_or_build(inputs: Iterable[bytes], path: Path, build_file: Callable[[], object]) -> None:
    """Create `path` from the cache, or else with `build_file`, which depends only on `inputs`.

    A damaged entry is replaced. Concurrent calls with equal `inputs` run `build_file` once.
    """
    key = hashlib.sha256(version("ziglang").encode())
    for data in inputs:
        key.update(hashlib.sha256(data).digest())
    for directory in _iterate_directories():
        entry = directory / (key.hexdigest() + _ENTRY_SUFFIX)
        if _restore_entry(entry, path):
            return
        try:
            directory.mkdir(parents=True, exist_ok=True)
            lock_file = entry.open("ab")
        except OSError:
            continue
        with lock_file:
            with suppress(OSError):  # NFS may have no locks
                fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not _restore_entry(entry, path):
                build_file()
                contents = path.read_bytes()
                with suppress(OSError):
                    entry.write_bytes(_compute_checksum(entry, contents) + contents)
        return
    build_file()


def _iterate_directories() -> Iterator[Path]:
    """Yield the user's cache directory, then a private temporary one for an unwritable HOME."""
    yield Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nbuild")
    with suppress(OSError):
        directory = Path(tempfile.gettempdir(), f"nbuild-cache-{os.geteuid()}")
        directory.mkdir(0o700, exist_ok=True)
        status = directory.lstat()
        # Entries are linked into programs, so no other user may be able to write them.
        if status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            yield directory


def _restore_entry(entry: Path, path: Path) -> bool:
    """Copy the contents of `entry` to `path`. Return False if it is missing or damaged."""
    try:
        data = entry.read_bytes()
    except OSError:
        return False
    checksum, contents = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    if checksum != _compute_checksum(entry, contents):
        return False
    path.write_bytes(contents)
    return True


def _compute_checksum(entry: Path, contents: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + contents).digest()
