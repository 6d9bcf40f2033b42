"""Boots a bare-metal image under QEMU, and passes it arrays through semihosting."""

import os
import struct
import subprocess
from collections.abc import Sequence
from pathlib import Path

from nbuild.errors import NbuildError
from nbuild.execute.batch import Arrays, RunBatch
from nbuild.execute.launch import find_tool
from nbuild.execute.stream import encode_tensors, read_tensors
from nbuild.target import Target

_DEFAULT_TIMEOUT_SECONDS = 600
_EXTRA_RAM_MIB = 256  # for the gap below the image, and the device tree above it


def boot_image(
    image: Path, target: Target, directory: Path, qemu_options: Sequence[str] = ()
) -> str:
    """Boot `image`, with the files of `directory`, and return its output. It must exit with 0."""
    command = [find_tool("qemu-system-aarch64", "qemu-system-arm")]
    command += ["-M", str(target.machine), "-cpu", target.qemu_cpu, *qemu_options]
    if target.machine == "virt":
        with image.open("rb") as file:
            image_bytes = int.from_bytes(file.read(24)[16:], "little")  # from its header; with .bss
        command += ["-m", str((image_bytes >> 20) + _EXTRA_RAM_MIB)]
    command += ["-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"]
    command += ["-semihosting-config", "enable=on,target=native", "-kernel", str(image.absolute())]
    timeout = _get_timeout()
    try:
        result = subprocess.run(
            command, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise NbuildError(
            f"the image did not finish within {timeout:g} s under QEMU. If the model needs longer, "
            "set NBUILD_TIME_LIMIT to more seconds."
        ) from None
    output = (result.stdout + result.stderr).decode(errors="replace").replace("\r", "").strip()
    if result.returncode:
        raise NbuildError(f"the image failed under QEMU: {output[-600:]}")
    return output


def run_image(image: Path, target: Target, batch: RunBatch, directory: Path) -> list[Arrays]:
    with (directory / "nbuild.in").open("wb") as request:
        request.write(struct.pack("<Q", len(batch.samples)))
        for arrays in batch.samples:
            request.writelines(encode_tensors(arrays, batch.inputs))
    (directory / "nbuild.seed").write_bytes(struct.pack("<Q", batch.seed))
    boot_image(image, target, directory)
    with (directory / "nbuild.out").open("rb") as reply:
        return [read_tensors(reply.read, batch.outputs) for _ in batch.samples]


def _get_timeout() -> float:
    text = os.environ.get("NBUILD_TIME_LIMIT") or _DEFAULT_TIMEOUT_SECONDS
    try:
        if 0 < float(text) <= 1e6:
            return float(text)
    except ValueError:
        pass
    raise NbuildError(f"NBUILD_TIME_LIMIT must be a number of seconds up to 1e6; got {text!r:.40}")
