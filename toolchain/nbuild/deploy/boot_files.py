"""The contents of a boot partition: the program image, the loader's configuration and firmware."""

import os
import re
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nbuild.bundle.bundle import Bundle
from nbuild.deploy.payload import Payload, require_bare_metal
from nbuild.errors import NbuildError

BACKUP_DIRECTORY = "nbuild-backup"
MAX_FIRMWARE_BYTES = 1 << 30
MAX_FIRMWARE_ENTRIES = 4096

_PI_FIRMWARE_NAMES = ("bootcode.bin", "start.elf", "fixup.dat")
_PI_CONFIG = b"""\
# Written by nbuild. The program prints on GPIO 14, at 115200 baud.
arm_64bit=1
kernel=kernel8.img
kernel_address=0x80000
enable_uart=1
init_uart_clock=48000000
"""

# U-Boot sets these variables when it searches for a boot script.
_U_BOOT_SCRIPT = b"""\
if load ${devtype} ${devnum}:${distro_bootpart} ${kernel_addr_r} /nbuild.bin; then
    booti ${kernel_addr_r} - ${fdtcontroladdr}
fi
"""

_FAT_NAME_PATTERN = re.compile(r'[^\x00-\x1f"*:<>?\\|\ud800-\U0010ffff]*(?<![. ])')


@dataclass(frozen=True)
class BootFiles:
    contents: dict[str, bytes]  # by path; the last two are the loader's configuration and the image
    is_raspberry_pi: bool

    @classmethod
    def from_bundle(cls, bundle: Bundle, firmware_directory: Path | None) -> Self:
        require_bare_metal(bundle.target)
        image = Payload.read_verified(bundle, f"bin/{bundle.name}.img").data
        is_raspberry_pi = bundle.target.machine == "raspi3b"
        if is_raspberry_pi:
            generated = {"config.txt": _PI_CONFIG, "kernel8.img": image}
        else:
            generated = {"boot.scr": _make_u_boot_image(_U_BOOT_SCRIPT), "nbuild.bin": image}
        firmware = _read_firmware(firmware_directory) if firmware_directory else {}
        firmware = {path: data for path, data in firmware.items() if path.lower() not in generated}
        return cls(firmware | generated, is_raspberry_pi)

    def __str__(self) -> str:
        *firmware, loader_config, image = self.contents
        suffix = f", and {len(firmware)} of the firmware's files" if firmware else ""
        return f"{image} and {loader_config}{suffix}"

    def format_firmware_warning(self, existing_names: Iterable[str] = ()) -> str:
        """Return a sentence to append, or "" if these files and `existing_names` can boot."""
        names = {name.lower() for name in (*self.contents, *existing_names)}
        missing = [name for name in _PI_FIRMWARE_NAMES if name not in names]
        if not (self.is_raspberry_pi and missing):
            return ""
        return f" A real Pi also needs {', '.join(missing)}: pass their directory as --firmware."


def choose_backup_directory(paths: Iterable[str]) -> Path:
    """Return BACKUP_DIRECTORY/N, with N above that of every backup among a partition's `paths`."""
    pattern = re.compile(rf"{BACKUP_DIRECTORY}/([0-9]+)(/|$)", re.IGNORECASE)
    numbers = (int(match[1]) for match in map(pattern.match, paths) if match)
    return Path(BACKUP_DIRECTORY, str(1 + max(numbers, default=0)))


def _make_u_boot_image(script: bytes) -> bytes:
    """Wrap `script` as `mkimage -T script` does: a legacy header, a length table and the text."""
    magic, os_linux, arch_arm64, type_script, uncompressed = 0x27051956, 5, 22, 6, 0
    data = struct.pack(">II", len(script), 0) + script

    def pack_header(checksum: int) -> bytes:
        words = struct.pack(">7I", magic, checksum, 0, len(data), 0, 0, zlib.crc32(data))
        tags = struct.pack("4B32s", os_linux, arch_arm64, type_script, uncompressed, b"nbuild")
        return words + tags

    return pack_header(zlib.crc32(pack_header(0))) + data


def _read_firmware(directory: Path) -> dict[str, bytes]:
    """Return the files under `directory` by relative path, except hidden ones."""
    if not directory.is_dir():
        raise NbuildError(f"--firmware must be a directory; got {directory}.")
    files: dict[str, Path] = {}
    lowercase_names: set[str] = set()
    pending_directories, total_bytes = [directory], 0
    while pending_directories:
        for path in sorted(pending_directories.pop().iterdir()):
            if path.name.startswith("."):
                continue
            name = path.relative_to(directory).as_posix()
            if name.lower() in lowercase_names or not _FAT_NAME_PATTERN.fullmatch(path.name):
                raise NbuildError(
                    f"FAT cannot store the name {os.fspath(path)!r}: it is case-insensitive, and "
                    'forbids "*:<>?\\| and a trailing dot or space. Rename it.'
                )
            lowercase_names.add(name.lower())
            if path.is_dir():
                pending_directories.append(path)
            elif path.is_file():
                files[name] = path
                total_bytes += path.stat().st_size
            else:
                raise NbuildError(f"{path} is neither a regular file nor a directory. Remove it.")
            if total_bytes > MAX_FIRMWARE_BYTES or len(lowercase_names) > MAX_FIRMWARE_ENTRIES:
                raise NbuildError(
                    f"--firmware {directory} exceeds 1 GiB or {MAX_FIRMWARE_ENTRIES} entries. "
                    "Pass a directory that contains only the boot files."
                )
    return {name: path.read_bytes() for name, path in files.items()}
