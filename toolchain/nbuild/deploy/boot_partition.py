"""Copies the boot files to a mounted boot partition, and backs up the files that they replace."""

import os
import shutil
import tempfile
from pathlib import Path

from nbuild.deploy.boot_files import BACKUP_DIRECTORY, BootFiles, choose_backup_directory
from nbuild.deploy.destination import FlashDestination, FlashOptions, FlashProgressCallback
from nbuild.errors import NbuildError
from nbuild.sizes import format_bytes

HOST_BOOT_DIRECTORIES = (Path("/boot"), Path("/efi"))


class BootPartition(FlashDestination):
    def __init__(self, files: BootFiles, mount_point: Path, options: FlashOptions) -> None:
        super().__init__(options)
        self._files, self._mount_point = files, mount_point

    def prepare(self) -> str | None:
        path = self._mount_point.resolve()
        if path == path.parent or any(map(path.is_relative_to, HOST_BOOT_DIRECTORIES)):
            raise NbuildError(
                f"{path} is this machine's root or boot directory. Pass the card's mount point; "
                "if the card is mounted here, mount it elsewhere."
            )
        return None

    def write(self, report_progress: FlashProgressCallback) -> str:
        root = self._mount_point
        changed = {
            name: data
            for name, data in self._files.contents.items()
            if not ((root / name).exists() and (root / name).read_bytes() == data)
        }
        replaced = [name for name in changed if (root / name).exists()]
        backup_directory = choose_backup_directory(
            path.relative_to(root).as_posix() for path in root.glob(f"{BACKUP_DIRECTORY}/*")
        )
        backup_bytes = sum((root / name).stat().st_size for name in replaced)
        self._check_writable(sum(map(len, changed.values())) + backup_bytes)
        warnings = self._files.format_firmware_warning(os.listdir(root))
        if not os.path.ismount(root.resolve()):
            warnings += " The directory is not a mount point."
        if not changed:
            return f"already contains these files.{warnings}"
        if self.options.dry_run:
            note = f", and back up the replaced files in {backup_directory}" if replaced else ""
            return f"would write {self._files}{note}.{warnings}"
        self._install_files(changed, replaced, root / backup_directory, report_progress)
        note = f" The replaced files are in {backup_directory}." if replaced else ""
        return f"wrote {self._files}.{note}{warnings}"

    def _check_writable(self, required_bytes: int) -> None:
        if required_bytes > (free_bytes := shutil.disk_usage(self._mount_point).free):
            raise NbuildError(
                f"the partition has {format_bytes(free_bytes)} of free space; the new files and "
                f"a backup of the old ones need {format_bytes(required_bytes)}. Free some space: "
                f"earlier backups are in {BACKUP_DIRECTORY}."
            )
        if not os.access(self._mount_point, os.W_OK):
            raise NbuildError(
                "no permission to write to the partition, or it is mounted read-only."
            )

    def _install_files(
        self,
        changed: dict[str, bytes],
        replaced: list[str],
        backup_directory: Path,
        report_progress: FlashProgressCallback,
    ) -> None:
        """Stage all data before the first rename, so that a failure leaves the old files intact."""
        root = self._mount_point
        with tempfile.TemporaryDirectory(prefix="nbuild-draft-", dir=root) as staging_directory:
            new_files, old_files = Path(staging_directory, "new"), Path(staging_directory, "old")
            for index, (name, data) in enumerate(changed.items()):
                report_progress("Writing", index / len(changed))
                _write_verified(new_files / name, data)
                if name in replaced:
                    _write_verified(old_files / name, (root / name).read_bytes())
            if replaced:
                backup_directory.parent.mkdir(exist_ok=True)
                old_files.rename(backup_directory)
            for name in changed:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (new_files / name).replace(root / name)
        report_progress("Syncing")
        os.sync()


def _write_verified(path: Path, data: bytes) -> None:
    """Write `data`, evict it from the page cache, and read it back from the card."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w+b") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        if file.read() != data:
            raise NbuildError(f"the data read back from {path.name} differs. Use another card.")
