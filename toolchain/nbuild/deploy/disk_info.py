"""Queries a block device through lsblk and sysfs, and decides whether it is safe to erase."""

import json
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nbuild.deploy.card_image import SECTOR_BYTES
from nbuild.errors import NbuildError
from nbuild.sizes import format_bytes

_LSBLK_COLUMNS = "NAME,KNAME,TYPE,SIZE,RM,RO,LOG-SEC,VENDOR,MODEL,LABEL,MOUNTPOINTS"
_SYSTEM_MOUNT_POINTS = frozenset(
    ("/", "/boot", "/boot/efi", "/boot/firmware", "/efi", "/home", "/usr", "/var", "[SWAP]")
)


@dataclass(frozen=True)
class DiskInfo:
    device_type: str  # lsblk's TYPE: disk, part, loop, ...
    model: str
    size_bytes: int
    sector_bytes: int
    is_removable: bool
    is_read_only: bool
    mount_points: tuple[str, ...]  # including those of its partitions and volumes
    labels: tuple[str, ...]

    @classmethod
    def query_device(cls, path: Path) -> Self:
        command = ["lsblk", "--json", "--bytes", "--all", "-o", _LSBLK_COLUMNS, str(path.resolve())]
        result = subprocess.run(command, capture_output=True, errors="replace")
        if result.returncode:
            raise NbuildError(f"lsblk cannot identify the device: {result.stderr.strip():.300}")
        device = json.loads(result.stdout)["blockdevices"][0]
        tree, sysfs = list(_walk_devices(device)), Path("/sys/class/block", device["kname"])
        vendor_and_model = " ".join(filter(None, (device["vendor"], device["model"]))).split()
        return cls(
            device_type=device["type"],
            model=" ".join(vendor_and_model)
            or _read_attribute(sysfs / "device/name")
            or _read_attribute(sysfs / "loop/backing_file"),
            size_bytes=device["size"] or 0,
            sector_bytes=device["log-sec"],
            # A card in a built-in slot is not marked removable. Soldered eMMC has the type MMC.
            is_removable=device["rm"] or _read_attribute(sysfs / "device/type") == "SD",
            is_read_only=device["ro"],
            mount_points=tuple(point for node in tree for point in node["mountpoints"] if point),
            labels=tuple(node["label"] for node in tree if node["label"]),
        )

    def __str__(self) -> str:
        labels = f", labeled {', '.join(self.labels)}" if self.labels else ""
        return f"{self.model or 'no model name'}, {format_bytes(self.size_bytes)}{labels}"

    def find_refusal_reason(self, image_bytes: int) -> str | None:
        """Return the end of a sentence that starts with "the device", or None if it is usable."""
        if system_mounts := sorted(_SYSTEM_MOUNT_POINTS.intersection(self.mount_points)):
            return f"holds this machine's system ({system_mounts[0]}). Find the card with lsblk."
        if self.device_type == "part":
            return "is a partition. Pass the card's device, or the partition's mount point."
        if not (self.device_type == "loop" or (self.device_type == "disk" and self.is_removable)):
            return "is a fixed disk, not a removable card. Find the card with lsblk."
        if self.mount_points:
            return f"is mounted at {self.mount_points[0]}. Unmount it, or flash to that directory."
        if not self.size_bytes:
            return "has no card in it."
        if self.is_read_only:
            return "is read-only. Check the card's lock switch."
        if self.size_bytes < image_bytes:
            return f"is too small: the image needs {format_bytes(image_bytes)}."
        if self.sector_bytes != SECTOR_BYTES:
            return f"has sectors of {self.sector_bytes} bytes; booting requires {SECTOR_BYTES}."
        return None


def _walk_devices(device: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield device
    for child in device.get("children", ()):
        yield from _walk_devices(child)


def _read_attribute(path: Path) -> str:
    return path.read_text(errors="replace").strip() if path.exists() else ""
