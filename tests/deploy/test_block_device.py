"""Block devices."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from nbuild.deploy.destination import FlashOptions
from nbuild.deploy.disk_info import DiskInfo
from nbuild.deploy.flash import flash_destinations
from support.tools import require_program

from deploy.bundles import get_flash_error, run_command
from deploy.card_images import extract_card_files, read_program_image
from deploy.loop_devices import (
    SENTINEL,
    attach_loop_device,
    format_and_mount,
    requires_loop_devices,
    run_tool,
)

pytestmark = [requires_loop_devices, pytest.mark.usefixtures("mtools")]


@pytest.fixture
def backing_file(tmp_path):
    return tmp_path / "card"


@pytest.fixture
def card(backing_file):
    with attach_loop_device(backing_file, 80, "--partscan") as device:
        yield device


def is_unmodified(backing_file):
    with backing_file.open("rb") as file:
        return file.read(len(SENTINEL)) == SENTINEL


def test_flash_prompts_writes_and_verifies(pi_bundle, card, backing_file, tmp_path):
    result = run_command("flash", pi_bundle, card, answer="y\n")
    prompt, progress_log = result.stderr.split("Erase all")
    assert str(backing_file) in prompt
    assert "80.0 MiB" in prompt
    assert (
        progress_log.index("Writing")
        < progress_log.index("Syncing")
        < progress_log.index("Reading back")
    )
    assert extract_card_files(backing_file, tmp_path)["kernel8.img"] == read_program_image(
        pi_bundle
    )


@pytest.mark.parametrize("answer", ["n\n", "\n", None], ids=["no", "enter", "eof"])
def test_nothing_is_written_without_confirmation(pi_bundle, card, backing_file, answer):
    assert "not confirmed" in get_flash_error(pi_bundle, card, answer=answer)
    assert is_unmodified(backing_file)


def test_dry_run_writes_nothing(pi_bundle, card, backing_file):
    assert "would erase" in run_command("flash", pi_bundle, card, "--dry-run", "--yes").stdout
    assert is_unmodified(backing_file)


def test_symlink_named_like_image_is_treated_as_device(pi_bundle, card, backing_file, tmp_path):
    (tmp_path / "link.img").symlink_to(card)
    assert "Erase all" in get_flash_error(pi_bundle, tmp_path / "link.img")
    assert is_unmodified(backing_file)


def test_existing_backup_gpt_is_erased(pi_bundle, card, backing_file):
    subprocess.run(["sfdisk", "-q", backing_file], input=b"label: gpt\n", check=True)
    assert b"EFI PART" in backing_file.read_bytes()[-512:]
    run_command("flash", pi_bundle, card, "--yes")
    assert b"EFI PART" not in backing_file.read_bytes()


def test_read_back_detects_corruption(pi_bundle, card, backing_file):
    def corrupt_card(name, step, fraction):
        if step == "Reading back" and not fraction:
            with backing_file.open("r+b") as file:
                file.seek(60 << 20)
                file.write(b"!")

    (result,) = flash_destinations(
        pi_bundle, [card], FlashOptions(), lambda prompt: True, corrupt_card
    )
    assert not result
    assert "differs after offset 60.0 MiB" in result.message


def test_card_swapped_after_prompt_is_not_written(pi_bundle, card, backing_file):
    def confirm(prompt):
        os.truncate(backing_file, 96 << 20)
        run_tool("losetup", "--set-capacity", card)
        return True

    (result,) = flash_destinations(pi_bundle, [card], FlashOptions(), confirm)
    assert "was changed" in result.message
    assert is_unmodified(backing_file)


@pytest.mark.parametrize(
    ("size_mib", "options", "expected_message"),
    [
        (63, [], "too small"),
        (0, [], "no card"),
        (80, ["--read-only"], "read-only"),
        (80, ["--sector-size", "4096"], "sectors of 4096"),
    ],
)
def test_unsuitable_card_is_refused(pi_bundle, backing_file, size_mib, options, expected_message):
    with attach_loop_device(backing_file, size_mib, *options) as device:
        assert expected_message in get_flash_error(pi_bundle, device, "--yes")
    assert not size_mib or is_unmodified(backing_file)


def test_mounted_device_is_refused(pi_bundle, card, tmp_path):
    with format_and_mount(card, tmp_path / "mount_point"):
        assert f"mounted at {tmp_path}/mount_point" in get_flash_error(pi_bundle, card, "--yes")
        assert "mounted at" in get_flash_error(pi_bundle, card, "--dry-run")


def test_partition_and_card_with_mounted_partition_are_refused(pi_bundle, card, tmp_path):
    sfdisk = require_program("sfdisk", package="fdisk")
    subprocess.run([sfdisk, "--quiet", card], input=b"2048,150000", check=True)
    run_tool("partx", "--update", card)
    if not Path(f"{card}p1").exists():
        pytest.skip("nothing here makes the nodes of new devices")
    assert "is a partition" in get_flash_error(pi_bundle, f"{card}p1", "--yes")
    with format_and_mount(f"{card}p1", tmp_path / "mount_point"):
        assert "mounted at" in get_flash_error(pi_bundle, card, "--yes")


def test_exclusively_opened_device_is_refused(pi_bundle, card, backing_file):
    with open(os.open(card, os.O_RDONLY | os.O_EXCL)):
        assert "in use" in get_flash_error(pi_bundle, card, "--yes")
    assert is_unmodified(backing_file)


def test_system_device_is_refused(pi_bundle, card):
    """The device is mounted at /boot in a private mount namespace."""
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("mount namespaces are unavailable, as in a chroot")
    run_tool("mkfs.ext4", "-q", card)
    script = 'mount "$1" /boot && exec "$0" -m nbuild flash "$2" "$1" --yes'
    arguments = ["unshare", "--mount", "sh", "-c", script, sys.executable, card, pi_bundle.path]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 1
    assert "holds this machine's system (/boot)" in result.stderr


def test_fixed_disk_is_refused(pi_bundle, card, backing_file, monkeypatch):
    """Linux marks a loop device as not removable, so only its type has to be changed."""
    fixed_disk = replace(DiskInfo.query_device(Path(card)), device_type="disk")
    monkeypatch.setattr(DiskInfo, "query_device", lambda path: fixed_disk)
    assert "fixed disk" in get_flash_error(pi_bundle, card, "--yes")
    assert is_unmodified(backing_file)
    assert replace(fixed_disk, is_removable=True).find_refusal_reason(64 << 20) is None
