"""Reads and boots card images."""

import json
import subprocess
import threading
from pathlib import Path

from support.tools import require_program, require_system_emulator

FIRMWARE = {
    "bootcode.bin": b"first stage",
    "start.elf": b"second stage" * 100_000,
    "fixup.dat": b"",
    "overlays/a long name, é $x [1].dtbo": b"overlay",
    "-s": b"no option",
}


def write_files(directory, contents):
    for name, data in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return directory


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def read_program_image(bundle):
    return (bundle.path / "bin" / "net.img").read_bytes()


def extract_card_files(card, scratch_directory):
    """sfdisk finds the partition, fsck.fat checks it, and 7-Zip reads it."""
    sfdisk = require_program("sfdisk", package="fdisk")
    fsck = require_program("fsck.fat", package="dosfstools")
    seven_zip = require_program("7zz", "7z", package="7zip")
    table = json.loads(subprocess.check_output([sfdisk, "--json", card]))["partitiontable"]
    (entry,) = table["partitions"]
    assert (table["label"], entry["type"], entry["bootable"]) == ("dos", "c", True)
    partition, partition_bytes = scratch_directory / "partition", entry["size"] * 512
    with Path(card).open("rb") as file:
        file.seek(entry["start"] * 512)
        assert partition.write_bytes(file.read(partition_bytes)) == partition_bytes
    assert b"32 bit entries" in subprocess.check_output([fsck, "-nv", partition])
    subprocess.check_output([seven_zip, "x", f"-o{scratch_directory / 'files'}", partition])
    partition.unlink()
    return read_files(scratch_directory / "files")


def capture_serial_output(*options):
    """Return the serial output up to the self-test's result, or up to a timeout."""
    command = [require_system_emulator(), "-display", "none", "-serial", "stdio", "-nic", "none"]
    with subprocess.Popen(
        [*command, *options], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, errors="replace"
    ) as qemu:
        timer = threading.Timer(120, qemu.kill)
        timer.start()
        lines = []
        for line in qemu.stdout:
            lines.append(line)
            if "PASS" in line or "FAIL" in line:
                break
        timer.cancel()
        qemu.kill()
    return "".join(lines)
