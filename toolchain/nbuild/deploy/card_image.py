"""SD card images: an MBR and one FAT32 partition, which mtools writes without root or a mount.

The sector after the MBR stores the digests of the two files that nbuild generates, so that a later
flash can distinguish them from the user's files.
"""

import hashlib
import os
import shutil
import struct
import subprocess
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nbuild.deploy.boot_files import BootFiles
from nbuild.errors import NbuildError

SECTOR_BYTES = 512

_PARTITION_OFFSET = 4 << 20  # aligned to a card's erase block
_FIRST_SECTOR = _PARTITION_OFFSET // SECTOR_BYTES
_MIN_IMAGE_BYTES = 64 << 20  # FAT32 needs 65,525 clusters
_VOLUME_LABEL, _VOLUME_LABEL_OFFSET = "NBUILD", 71
_DIGESTS = struct.Struct("32s32s")
_SERIAL_OFFSET = 440
_FILE_TIMESTAMP = "1577836800"  # fixed, so that images are reproducible


def require_mtools() -> None:
    if not (shutil.which("mformat") and shutil.which("mcopy")):
        raise NbuildError("card images require mtools. Install it: apt-get install mtools.")


def has_nbuild_label(path: Path) -> bool:
    with path.open("rb") as image:
        image.seek(_PARTITION_OFFSET + _VOLUME_LABEL_OFFSET)
        return image.read(11) == f"{_VOLUME_LABEL:11}".encode()


def has_original_layout(path: Path) -> bool:
    """Return True if the image's size and all data outside its partition are unmodified."""
    with path.open("rb") as image:
        header = image.read(_PARTITION_OFFSET)
    (serial,) = struct.unpack_from("<I", header, _SERIAL_OFFSET)
    sector_count = min(path.stat().st_size // SECTOR_BYTES - _FIRST_SECTOR, 0xFFFFFFFF)
    padding = header[SECTOR_BYTES + _DIGESTS.size :]
    return header.startswith(_pack_mbr(sector_count, serial)) and not padding.strip(b"\0")


def read_user_files(path: Path) -> dict[str, bytes]:
    """Return the image's files, except unmodified generated ones. An empty directory ends in /."""
    with path.open("rb") as image:
        image.seek(SECTOR_BYTES)
        generated_digests = _DIGESTS.unpack(image.read(_DIGESTS.size))
    with _make_staging_directory(path) as staging_directory:
        try:
            _run_mtools(staging_directory, "mcopy", "-s", "-Q", "::", "files")
        except NbuildError as error:
            raise NbuildError(
                f"cannot read the files in the image: {error}. Delete it, or choose another name."
            ) from None
        root, contents = staging_directory / "files", {}
        for entry in sorted(root.rglob("*")):
            name = entry.relative_to(root).as_posix()
            if entry.is_file():
                data = entry.read_bytes()
                if _compute_digest(name, data) not in generated_digests:
                    contents[name] = data
            elif not any(entry.iterdir()):
                contents[f"{name}/"] = b""
    return contents


def compute_image_bytes(files: BootFiles) -> int:
    """Return a power of two, which QEMU requires of an SD card."""
    data_bytes = sum(
        len(data) + 4096 * (2 + name.count("/")) for name, data in files.contents.items()
    )
    metadata_bytes = data_bytes // 32 + (2 << 20)
    required_bytes = _PARTITION_OFFSET + data_bytes + metadata_bytes
    return max(_MIN_IMAGE_BYTES, 1 << (required_bytes - 1).bit_length())


def write_image(files: BootFiles, path: Path) -> None:
    image_bytes, serial = compute_image_bytes(files), 0
    sector_count = image_bytes // SECTOR_BYTES - _FIRST_SECTOR
    with _make_staging_directory(path) as staging_directory:
        root = staging_directory / "files"
        for name, data in files.contents.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith("/"):
                (root / name).mkdir(exist_ok=True)
            else:
                (root / name).write_bytes(data)
            serial = zlib.crc32(data, serial)
        with path.open("wb") as image:
            image.write(_pack_mbr(sector_count, serial))
            *_, loader_config, program = files.contents.items()
            image.write(_DIGESTS.pack(_compute_digest(*loader_config), _compute_digest(*program)))
            image.truncate(image_bytes)
        geometry = ["-T", str(sector_count), "-H", str(_FIRST_SECTOR), "-h", "64", "-s", "32"]
        cluster_size = ["-c", "8" if image_bytes >= 512 << 20 else "1"]
        identity = ["-v", _VOLUME_LABEL, "-N", f"{serial:x}"]
        _run_mtools(staging_directory, "mformat", "-F", *geometry, *cluster_size, *identity, "::")
        entries = (f"files/{name}" for name in sorted(os.listdir(root)))
        _run_mtools(staging_directory, "mcopy", "-s", "-Q", *entries, "::")


def _compute_digest(name: str, data: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(name) + b"\0" + data).digest()


def _pack_mbr(sector_count: int, serial: int) -> bytes:
    bootable, fat32_lba, no_chs = 0x80, 0x0C, b"\xfe\xff\xff"
    fields = (bootable, no_chs, fat32_lba, no_chs, _FIRST_SECTOR, sector_count)
    return struct.pack("<440xI2x64s2s", serial, struct.pack("<B3sB3sII", *fields), b"\x55\xaa")


@contextmanager
def _make_staging_directory(image_path: Path) -> Iterator[Path]:
    """Yield a temporary directory with an empty `files` and a symlink `card` to `image_path`.

    mtools interprets "@@" and ":" in a path, so it is only passed these fixed names.
    """
    with tempfile.TemporaryDirectory(prefix="nbuild-") as directory:
        Path(directory, "card").symlink_to(image_path.absolute())
        Path(directory, "files").mkdir()
        yield Path(directory)


def _run_mtools(staging_directory: Path, tool: str, *arguments: str) -> None:
    result = subprocess.run(
        [tool, "-i", f"card@@{_PARTITION_OFFSET}", *arguments],
        cwd=staging_directory,
        env=os.environ | {"LC_ALL": "C.UTF-8", "TZ": "UTC", "SOURCE_DATE_EPOCH": _FILE_TIMESTAMP},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        start_new_session=True,  # mtools would otherwise prompt on the controlling terminal
    )
    if result.returncode:
        raise NbuildError(f"{tool} failed: {result.stderr.strip():.400}")
