"""Stores arrays in one binary file, which the assembler includes as read-only data."""

import hashlib
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nbuild.arithmetic import align_up
from nbuild.backends.base import HOST


@dataclass(frozen=True)
class Blob:
    file_name: str
    offsets: list[int]
    nbytes: int
    digest: str
    crc32: int  # of the whole file


def write_blob(path: Path, arrays: Iterable[np.ndarray]) -> Blob:
    """Write `arrays` to `path`, aligned. Arrays with equal bytes are stored once."""
    offset_by_digest: dict[bytes, int] = {}
    offsets, crc32 = [], 0
    with path.open("wb") as file:
        for array in arrays:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            digest = hashlib.sha256(data).digest()
            if digest not in offset_by_digest:
                offset_by_digest[digest] = file.tell()
                for chunk in (data, bytes(align_up(len(data), HOST.alignment) - len(data))):
                    file.write(chunk)
                    crc32 = zlib.crc32(chunk, crc32)
            offsets.append(offset_by_digest[digest])
        file_digest = hashlib.sha256(b"".join(offset_by_digest)).hexdigest()
        return Blob(path.name, offsets, file.tell(), file_digest, crc32)
