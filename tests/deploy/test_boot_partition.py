"""Mounted boot partitions."""

import nbuild
import pytest
from nbuild import NbuildError
from nbuild.deploy import boot_partition
from nbuild.deploy.destination import FlashOptions
from nbuild.deploy.flash import flash_destinations

from deploy.bundles import get_flash_error, run_command
from deploy.card_images import FIRMWARE, read_files, read_program_image, write_files
from deploy.loop_devices import (
    attach_loop_device,
    format_and_mount,
    requires_loop_devices,
    run_tool,
)

LINUX_FILES = {
    "kernel8.img": b"Linux",
    "config.txt": b"dtparam=audio=on\n",
    "cmdline.txt": b"quiet",
}


@pytest.fixture
def boot(tmp_path):
    return write_files(tmp_path / "boot", LINUX_FILES)


def test_replaced_files_are_backed_up(pi_bundle, boot, tmp_path):
    assert "nbuild-backup/1" in run_command("flash", pi_bundle, boot).stdout
    assert "already" in run_command("flash", pi_bundle, boot).stdout
    (boot / "config.txt").write_bytes(b"edited")
    nbuild.flash(pi_bundle, boot, firmware=write_files(tmp_path / "firmware", FIRMWARE))
    files = read_files(boot)
    assert b"arm_64bit=1" in files.pop("config.txt")
    assert files == FIRMWARE | {
        "kernel8.img": read_program_image(pi_bundle),
        "cmdline.txt": b"quiet",
        "nbuild-backup/1/kernel8.img": b"Linux",
        "nbuild-backup/1/config.txt": LINUX_FILES["config.txt"],
        "nbuild-backup/2/config.txt": b"edited",
    }


def test_dry_run_writes_nothing(pi_bundle, boot):
    assert "would write" in run_command("flash", pi_bundle, boot, "--dry-run").stdout
    assert read_files(boot) == LINUX_FILES


def test_interrupted_write_preserves_old_files(pi_bundle, boot):
    def fail_after_first_file(name, step, fraction):
        if fraction:
            raise NbuildError("stopped.")

    assert not any(
        flash_destinations(
            pi_bundle, [str(boot)], FlashOptions(), lambda prompt: True, fail_after_first_file
        )
    )
    assert read_files(boot) == LINUX_FILES


def test_host_boot_directory_is_refused(pi_bundle, boot, tmp_path, monkeypatch):
    monkeypatch.setattr(boot_partition, "HOST_BOOT_DIRECTORIES", [tmp_path.resolve()])
    assert "root or boot directory" in get_flash_error(pi_bundle, boot, "--yes")
    assert read_files(boot) == LINUX_FILES


@requires_loop_devices
def test_full_or_read_only_mount_is_refused(pi_bundle, tmp_path):
    with (
        attach_loop_device(tmp_path / "card", 8) as device,
        format_and_mount(device, tmp_path / "boot") as boot,
    ):
        write_files(boot, LINUX_FILES)
        large = write_files(tmp_path / "firmware", {"start.elf": bytes(9 << 20)})
        assert "free space" in get_flash_error(pi_bundle, boot, "--firmware", large)
        assert read_files(boot) == LINUX_FILES
        assert "not a mount point" not in run_command("flash", pi_bundle, boot).stdout
        run_tool("mount", "-o", "remount,ro", boot)
        assert "read-only" in get_flash_error(pi_bundle, boot)
