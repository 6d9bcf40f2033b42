"""Chooses the file mode of a bundle's copy of the samples."""

import os
import stat
from pathlib import Path

from nbuild.data.input_files import list_sample_files
from nbuild.driver.request import SampleSource


def compute_samples_mode(source: SampleSource | None) -> int:
    """Return a mode that lets only those read the copy who can read `source`."""
    if not isinstance(source, Path):
        return 0o666 if source is None else 0o600
    mode = 0o666
    files = {file.resolve() for file in list_sample_files(source)}
    for path in files | {parent for file in files for parent in file.parents}:
        status = path.stat()
        other_bit, group_bit = (
            (stat.S_IROTH, stat.S_IRGRP) if path in files else (stat.S_IXOTH, stat.S_IXGRP)
        )
        if not status.st_mode & other_bit:
            is_shared_with_group = status.st_mode & group_bit and status.st_gid == os.getegid()
            mode &= 0o660 if is_shared_with_group else 0o600
        if path in files:
            mode &= status.st_mode | 0o600
    return mode
