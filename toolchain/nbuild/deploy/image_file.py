"""Writes a card image to a file. Flashing an existing image preserves the user's files in it."""

from dataclasses import replace
from pathlib import Path

from nbuild.data.output_files import write_atomically
from nbuild.deploy import card_image
from nbuild.deploy.boot_files import BootFiles, choose_backup_directory
from nbuild.deploy.destination import FlashDestination, FlashOptions, FlashProgressCallback
from nbuild.sizes import format_bytes


class ImageFile(FlashDestination):
    def __init__(self, files: BootFiles, path: Path, options: FlashOptions) -> None:
        super().__init__(options)
        self._files, self._path = files, path
        self._is_update = False

    def prepare(self) -> str | None:
        card_image.require_mtools()
        if not self._path.exists() or not (file_bytes := self._path.stat().st_size):
            return None
        if not card_image.has_nbuild_label(self._path):
            return (
                f"{self._path} ({format_bytes(file_bytes)}) was not created by nbuild. Replace it?"
            )
        if not card_image.has_original_layout(self._path):
            return (
                f"{self._path} was resized, repartitioned or written outside its partition. "
                "Replace it, and all of its contents?"
            )
        self._is_update = True
        return None

    def write(self, report_progress: FlashProgressCallback) -> str:
        preserved, note = self._collect_preserved_files() if self._is_update else ({}, "")
        files = replace(self._files, contents=preserved | self._files.contents)
        if not self.options.dry_run:
            report_progress("Creating the image")
            with write_atomically(self._path) as temporary_path:
                card_image.write_image(files, temporary_path)
        return (
            f"{'would write' if self.options.dry_run else 'wrote'} a card image of "
            f"{format_bytes(card_image.compute_image_bytes(files))} with {self._files}."
            f"{note}{files.format_firmware_warning()}"
        )

    def _collect_preserved_files(self) -> tuple[dict[str, bytes], str]:
        """Return the user's files by their path in the new image, and a note that reports them."""
        existing = card_image.read_user_files(self._path)
        incoming = {name.lower(): data for name, data in self._files.contents.items()}
        kept = {name: data for name, data in existing.items() if name.lower() not in incoming}
        backup_directory = choose_backup_directory(existing)
        backups = {
            f"{backup_directory}/{name}": data
            for name, data in existing.items()
            if incoming.get(name.lower(), data) != data
        }
        note = f" It keeps {len(kept)} of the image's existing files." if kept else ""
        note += f" The replaced files are in {backup_directory}." if backups else ""
        return kept | backups, note
