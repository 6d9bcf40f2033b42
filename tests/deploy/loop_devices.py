"""Creates loop devices, the only block devices that the tests access."""

import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

SENTINEL = b"precious"  # the initial contents of a device
CAP_SYS_ADMIN = 1 << 21
CAPABILITIES = int(re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[0], 16)

requires_loop_devices = pytest.mark.skipif(
    not (os.access("/dev/loop-control", os.W_OK) and CAPABILITIES & CAP_SYS_ADMIN),
    reason="creating and mounting loop devices requires root, outside a container",
)


def run_tool(*arguments):
    return subprocess.check_output(arguments, text=True).strip()


@contextmanager
def attach_loop_device(backing_file, size_mib, *options):
    with backing_file.open("wb") as stream:
        stream.write(SENTINEL)
        stream.truncate(size_mib << 20)
    device = run_tool("losetup", "--find", "--show", *options, backing_file)
    try:
        yield device
    finally:
        run_tool("losetup", "--detach", device)


@contextmanager
def format_and_mount(device, mount_point, *options):
    run_tool("mkfs.ext4", "-q", "-m0", "-L", "photos", device)
    mount_point.mkdir()
    run_tool("mount", *options, device, mount_point)
    try:
        yield mount_point
    finally:
        run_tool("umount", mount_point)
