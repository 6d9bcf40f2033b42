"""Card images."""

import os
import re
import shutil
import subprocess

import nbuild
import pytest
from nbuild.deploy import boot_files
from support.tools import require_file

from deploy.bundles import get_flash_error, run_command
from deploy.card_images import (
    FIRMWARE,
    capture_serial_output,
    extract_card_files,
    read_program_image,
    write_files,
)

pytestmark = pytest.mark.usefixtures("mtools")


def test_kernel_extracted_from_pi_card_passes_selftest(pi_bundle, tmp_path):
    conflicting = {"KERNEL8.IMG": b"Linux", "config.txt": b"arm_64bit=0", ".git/HEAD": b"hidden"}
    firmware = write_files(tmp_path / "firmware", FIRMWARE | conflicting)
    card = tmp_path / "c: my@@1 card.img"
    assert "also needs" not in run_command("flash", pi_bundle, card, "--firmware", firmware).stdout
    files = extract_card_files(card, tmp_path)
    assert b"\narm_64bit=1\n" in files.pop("config.txt")
    assert files == FIRMWARE | {"kernel8.img": read_program_image(pi_bundle)}
    assert "PASS" in capture_serial_output(
        "-M", "raspi3b", "-kernel", tmp_path / "files" / "kernel8.img"
    )


def test_u_boot_boots_image_from_card(virt_bundle, tmp_path):
    u_boot = require_file("/usr/lib/u-boot/qemu_arm64/u-boot.bin", "u-boot-qemu")
    nbuild.flash(virt_bundle, tmp_path / "card.img")
    machine = ["-M", "virt", "-cpu", "cortex-a53", "-m", "1G", "-bios", u_boot]
    output = capture_serial_output(
        *machine, "-drive", f"if=virtio,format=raw,file={tmp_path}/card.img"
    )
    assert re.search("Found U-Boot script|Booting bootflow .* with script", output)
    assert "PASS" in output


def test_image_size_grows_with_files(pi_bundle, tmp_path):
    firmware = write_files(tmp_path / "firmware", {"large": bytes(range(256)) * (240 << 10)})
    nbuild.flash(pi_bundle, tmp_path / "card.img", firmware=firmware)
    assert (tmp_path / "card.img").stat().st_size == 128 << 20
    assert (
        extract_card_files(tmp_path / "card.img", tmp_path)["large"]
        == (firmware / "large").read_bytes()
    )


def test_image_is_reproducible_across_time_zones(pi_bundle, tmp_path, monkeypatch):
    nbuild.flash(pi_bundle, tmp_path / "one.img")
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    nbuild.flash(pi_bundle, tmp_path / "two.img")
    assert subprocess.run(["cmp", tmp_path / "one.img", tmp_path / "two.img"]).returncode == 0


def test_missing_firmware_is_reported(pi_bundle, tmp_path):
    assert (
        "bootcode.bin, start.elf, fixup.dat"
        in run_command("flash", pi_bundle, tmp_path / "a.img").stdout
    )


def test_foreign_file_needs_confirmation(pi_bundle, virt_bundle, tmp_path):
    card = tmp_path / "card.img"
    card.write_bytes(b"a backup")
    assert "--yes" in get_flash_error(pi_bundle, card)
    assert card.read_bytes() == b"a backup"
    run_command("flash", pi_bundle, card, answer="y\n")
    run_command("flash", virt_bundle, card)
    assert set(extract_card_files(card, tmp_path)) == {"boot.scr", "nbuild.bin"}


def run_mtools(tool, card, *arguments):
    command = [tool, "-i", f"{card}@@4M", *arguments]
    return subprocess.check_output(command, env=os.environ | {"LC_ALL": "C.UTF-8"}, text=True)


def test_reflashing_keeps_added_files_and_firmware(pi_bundle, virt_bundle, tmp_path):
    card = tmp_path / "card.img"
    nbuild.flash(virt_bundle, card, firmware=write_files(tmp_path / "firmware", FIRMWARE))
    added = {".env": b"1", "Calibration/lens é.csv": b"2", "secret": b"3"}
    source = write_files(tmp_path / "added", added)
    (source / "logs").mkdir()
    run_mtools("mcopy", card, "-s", *source.iterdir(), "::")
    run_mtools("mattrib", card, "+h", "+s", "::secret")
    newer = write_files(tmp_path / "newer", {"calibration/new.csv": b"4"})
    output = run_command("flash", pi_bundle, card, "--firmware", newer).stdout
    assert "keeps 9 of" in " ".join(output.split()) and "also needs" not in output
    files = extract_card_files(card, tmp_path)
    assert files.pop("config.txt")
    assert files == FIRMWARE | added | {
        "Calibration/new.csv": b"4",
        "kernel8.img": read_program_image(pi_bundle),
    }
    assert (tmp_path / "files/logs").is_dir()


def test_reflashing_backs_up_modified_files(pi_bundle, tmp_path):
    card = tmp_path / "card.img"
    nbuild.flash(pi_bundle, card)
    for index in (1, 2):
        (tmp_path / "CONFIG.TXT").write_text(f"edit {index}")
        run_mtools("mcopy", card, "-o", tmp_path / "CONFIG.TXT", "::")
        assert f"nbuild-backup/{index}." in run_command("flash", pi_bundle, card).stdout
    files = extract_card_files(card, tmp_path)
    assert b"arm_64bit=1" in files.pop("config.txt")
    assert files == {
        "kernel8.img": read_program_image(pi_bundle),
        "nbuild-backup/1/CONFIG.TXT": b"edit 1",
        "nbuild-backup/2/CONFIG.TXT": b"edit 2",
    }


@pytest.mark.parametrize(
    "offset", [462, 8192, 64 << 20], ids=["second partition", "boot loader", "appended data"]
)
def test_data_outside_partition_needs_confirmation(pi_bundle, tmp_path, offset):
    card = tmp_path / "card.img"
    nbuild.flash(pi_bundle, card)
    with card.open("r+b") as image:
        image.seek(offset)
        image.write(b"user data" * (1 if offset < 512 else 512))
    expected = card.read_bytes()
    assert "outside its partition" in get_flash_error(pi_bundle, card)
    assert card.read_bytes() == expected
    run_command("flash", pi_bundle, card, "--yes")
    assert card.read_bytes() != expected


def test_dry_run_writes_nothing(pi_bundle, tmp_path):
    assert (
        "would write"
        in run_command("flash", pi_bundle, tmp_path / "new" / "a.img", "--dry-run").stdout
    )
    assert not os.listdir(tmp_path)


def test_failure_preserves_existing_image(pi_bundle, virt_bundle, tmp_path, monkeypatch):
    nbuild.flash(pi_bundle, tmp_path / "card.img")
    write_files(tmp_path, {"bin/mcopy": b"#!/bin/sh\necho Disk full >&2\nexit 1\n"})
    (tmp_path / "bin/mcopy").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}")
    assert "Disk full" in get_flash_error(virt_bundle, tmp_path / "card.img")
    assert extract_card_files(tmp_path / "card.img", tmp_path)["kernel8.img"] == read_program_image(
        pi_bundle
    )


@pytest.mark.parametrize("names", [["a:b"], ["dot."], ["start.elf", "START.ELF"]])
def test_invalid_fat_names_are_refused(pi_bundle, tmp_path, names):
    firmware = write_files(tmp_path / "firmware", dict.fromkeys(names, b""))
    assert "Rename it" in get_flash_error(pi_bundle, tmp_path / "card.img", "--firmware", firmware)


def test_invalid_arguments_are_refused(pi_bundle, linux_bundle, tmp_path, monkeypatch):
    card = tmp_path / "card.img"
    assert "needs Linux" in get_flash_error(linux_bundle, card)
    assert "ends in .img" in get_flash_error(pi_bundle, tmp_path / "card.iso")
    assert "only to ssh://" in get_flash_error(pi_bundle, card, "--rollback")
    assert "must be a directory" in get_flash_error(
        pi_bundle, card, "--firmware", tmp_path / "gone"
    )
    monkeypatch.setattr(boot_files, "MAX_FIRMWARE_ENTRIES", 3)
    firmware = write_files(tmp_path / "firmware", FIRMWARE)
    assert "only the boot files" in get_flash_error(pi_bundle, card, "--firmware", firmware)
    changed = shutil.copytree(pi_bundle.path, tmp_path / "changed")
    (changed / "bin/net.img").write_bytes(read_program_image(pi_bundle)[:-1])
    assert "since the build" in get_flash_error(changed, card)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install mtools" in get_flash_error(pi_bundle, card)
    assert "no operating system" in get_flash_error(pi_bundle, "ssh://board/opt/net")
    assert not card.exists()
