"""Classifies flash destinations by name, and writes to them in parallel."""

import os
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from nbuild.bundle.bundle import Bundle
from nbuild.deploy.address import SSH_SCHEME, redact_password
from nbuild.deploy.block_device import BlockDevice
from nbuild.deploy.boot_files import BACKUP_DIRECTORY, BootFiles
from nbuild.deploy.boot_partition import BootPartition
from nbuild.deploy.destination import FlashDestination, FlashOptions
from nbuild.deploy.image_file import ImageFile
from nbuild.deploy.remote_directory import RemoteRollback, RemoteUpdate
from nbuild.errors import NbuildError

_MAX_PARALLEL_DESTINATIONS = 32


@dataclass(frozen=True)
class FlashResult:
    """Truthy on success. The field names are the keys of `nbuild flash --json`."""

    destination: str
    ok: bool
    message: str

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return f"{self.destination}: {self.message}"


def flash_destinations(
    bundle: Bundle | None,
    names: Sequence[str],
    options: FlashOptions,
    confirm: Callable[[str], bool],
    report_progress: Callable[[str, str, float | None], None] = lambda name, step, fraction: None,
) -> Generator[FlashResult, None, None]:
    """Yield each destination's result as it completes. If `bundle` is None, roll back.

    An invalid name raises before anything is written. Every call of `confirm` precedes the first
    call of `report_progress`.
    """
    destinations = _create_destinations(bundle, names, options)
    canceled = threading.Event()

    def capture_result(name: str, action: Callable[[], str]) -> FlashResult:
        try:
            return FlashResult(name, True, action())
        except (NbuildError, OSError) as error:
            return FlashResult(name, False, str(error))

    def prepare_destination(destination: FlashDestination) -> str:
        prompt = destination.prepare()
        if prompt and not options.dry_run and not confirm(prompt):
            raise NbuildError("not confirmed, so nothing was written. In a script, pass --yes.")
        return ""

    def write_destination(name: str) -> FlashResult:
        def report_step(step: str, fraction: float | None = None) -> None:
            if canceled.is_set():
                raise NbuildError("canceled.")
            report_progress(name, step, fraction)

        with destinations[name].resources:
            return capture_result(name, lambda: destinations[name].write(report_step))

    with ExitStack() as stack:
        prepared_names = []
        for name, destination in destinations.items():
            stack.enter_context(destination.resources)
            if result := capture_result(name, partial(prepare_destination, destination)):
                prepared_names.append(name)
            else:
                yield result
        pool = stack.enter_context(ThreadPoolExecutor(_MAX_PARALLEL_DESTINATIONS))
        for name in prepared_names:
            stack.callback(destinations[name].abort_transfer)
        stack.callback(canceled.set)
        futures = [pool.submit(write_destination, name) for name in prepared_names]
        for future in as_completed(futures):
            yield future.result()


def _create_destinations(
    bundle: Bundle | None, names: Sequence[str], options: FlashOptions
) -> dict[str, FlashDestination]:
    if options.firmware and all(name.startswith(SSH_SCHEME) for name in names):
        raise NbuildError("--firmware applies only to cards, but every destination is ssh://.")
    load_boot_files = cache(BootFiles.from_bundle)

    def create_destination(name: str) -> FlashDestination:
        if name.startswith(SSH_SCHEME):
            return RemoteUpdate(bundle, name, options) if bundle else RemoteRollback(name, options)
        destination_class = _classify_local_path(name)
        if not bundle:
            raise NbuildError(
                f"--rollback applies only to ssh:// destinations; got {name}. "
                f"A boot partition keeps its previous files in {BACKUP_DIRECTORY}."
            )
        return destination_class(load_boot_files(bundle, options.firmware), Path(name), options)

    # Two aliases of one card must not be written concurrently.
    unique = {
        name if name.startswith(SSH_SCHEME) else os.path.realpath(name): name for name in names
    }
    return {name: create_destination(name) for name in unique.values()}


def _classify_local_path(name: str) -> type[BlockDevice | BootPartition | ImageFile]:
    path = Path(name)
    if name and "://" not in name:
        if path.is_block_device():
            return BlockDevice
        if path.is_dir():
            return BootPartition
        if name.lower().endswith(".img") and (path.is_file() or not path.exists()):
            return ImageFile
    raise NbuildError(
        f"invalid destination {redact_password(name)!r:.200}: expected ssh://USER@HOST/PATH, a "
        "file that ends in .img, the mount point of a boot partition, or a card's block device."
    )
