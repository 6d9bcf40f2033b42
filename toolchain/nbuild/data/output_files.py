"""Writes the output files of commands without losing existing data."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nbuild.errors import NbuildError


def check_output_path(inputs: Iterable[Path], output: Path | None) -> None:
    """Raise NbuildError if `output` is the same file as one of `inputs`."""
    if not (output and output.is_file()):
        return
    if any(path.is_file() and path.samefile(output) for path in inputs):
        raise NbuildError(f"{output} is also an input. Choose another output path.")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block raises no exception."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        with tempfile.NamedTemporaryFile() as temporary_file:  # a device or a pipe cannot seek
            yield Path(temporary_file.name)
            with path.open("wb") as stream:
                shutil.copyfileobj(temporary_file, stream)
        return
    try:
        real_path = path.resolve()
        real_path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".nbuild-", dir=real_path.parent) as directory:
            temporary_path = Path(directory, real_path.name)
            yield temporary_path
            if real_path.is_file():
                shutil.copymode(real_path, temporary_path)
            os.replace(temporary_path, real_path)
    except OSError as error:
        raise NbuildError(f"cannot write {path}: {error.strerror or error}.") from None
