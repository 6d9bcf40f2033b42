"""Writes a card image to an SD card's block device, and verifies it."""

import errno
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nbuild.deploy import card_image
from nbuild.deploy.boot_files import BootFiles
from nbuild.deploy.destination import FlashDestination, FlashOptions, FlashProgressCallback
from nbuild.deploy.disk_info import DiskInfo
from nbuild.errors import NbuildError
from nbuild.sizes import format_bytes

_CHUNK_BYTES = 4 << 20
_BACKUP_GPT_BYTES = 1 << 20  # zeroed at the end of the card: a backup GPT would contradict the MBR


class BlockDevice(FlashDestination):
    def __init__(self, files: BootFiles, path: Path, options: FlashOptions) -> None:
        super().__init__(options)
        self._files, self._path = files, path
        self._image_bytes = card_image.compute_image_bytes(files)

    def prepare(self) -> str:
        card_image.require_mtools()
        self._disk = DiskInfo.query_device(self._path)
        if reason := self._disk.find_refusal_reason(self._image_bytes):
            raise NbuildError(f"the device ({self._disk}) {reason}")
        self._open_exclusive()
        warning = self._files.format_firmware_warning()
        return f"{self._path} is {self._disk}.{warning} Erase all data on it?"

    def write(self, report_progress: FlashProgressCallback) -> str:
        description = f"{format_bytes(self._image_bytes)} with {self._files}"
        warning = self._files.format_firmware_warning()
        if self.options.dry_run:
            return f"would erase it ({self._disk}) and write {description}.{warning}"
        report_progress("Creating the image")
        with tempfile.TemporaryDirectory(prefix="nbuild-") as directory:
            image_path = Path(directory, "card.img")
            card_image.write_image(self._files, image_path)
            if DiskInfo.query_device(self._path) != self._disk:
                raise NbuildError("the card was changed after it was checked. Try again.")
            self._copy_image(image_path, report_progress)
            self._verify_image(image_path, report_progress)
        return f"wrote {description} ({self._disk.model}), and read it back.{warning}"

    def _open_exclusive(self) -> None:
        """O_EXCL fails if the device is in use, and prevents mounting it while it is open.

        O_DIRECT bypasses the page cache, so progress and verification reflect the card itself.
        """
        access_mode = os.O_RDONLY if self.options.dry_run else os.O_RDWR
        if not os.access(self._path, os.R_OK | os.W_OK):
            raise NbuildError(
                'no permission to write to the device. Run it as: sudo "$(command -v nbuild)"'
            )
        try:
            self._descriptor = os.open(self._path, access_mode | os.O_EXCL | os.O_DIRECT)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            raise NbuildError(
                f"the device ({self._disk}) is in use: it is mounted in a container, is part of "
                "a volume, or another program has opened it exclusively."
            ) from None
        self.resources.callback(os.close, self._descriptor)

    def _copy_image(self, image_path: Path, report_progress: FlashProgressCallback) -> None:
        self._write_chunk(self._disk.size_bytes - _BACKUP_GPT_BYTES, bytes(_BACKUP_GPT_BYTES))
        for offset, chunk in _read_chunks(image_path):
            report_progress("Writing", offset / self._image_bytes)
            self._write_chunk(offset, chunk)
        report_progress("Syncing")
        os.fsync(self._descriptor)

    def _write_chunk(self, offset: int, data: bytes) -> None:
        with mmap.mmap(-1, len(data)) as buffer:  # page-aligned, as O_DIRECT requires
            buffer.write(data)
            if os.pwrite(self._descriptor, buffer, offset) != len(data):
                raise NbuildError(
                    f"short write at offset {format_bytes(offset)}. Use another card."
                )

    def _verify_image(self, image_path: Path, report_progress: FlashProgressCallback) -> None:
        for offset, expected in _read_chunks(image_path):
            report_progress("Reading back", offset / self._image_bytes)
            with mmap.mmap(-1, len(expected)) as buffer:
                if buffer.read(os.preadv(self._descriptor, [buffer], offset)) != expected:
                    raise NbuildError(
                        f"the data read back differs after offset {format_bytes(offset)}. "
                        "Use another card."
                    )


def _read_chunks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, data) pairs."""
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield file.tell() - len(chunk), chunk
