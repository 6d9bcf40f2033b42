"""The single file of a bundle that is deployed: its program or its bare-metal image."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from nbuild.bundle.bundle import Bundle
from nbuild.errors import NbuildError
from nbuild.target import Target


@dataclass(frozen=True)
class Payload:
    digest: str  # SHA-256
    data: bytes = field(repr=False, compare=False)

    @classmethod
    def read_file(cls, path: Path) -> Self:
        data = path.read_bytes()
        return cls(hashlib.sha256(data).hexdigest(), data)

    @classmethod
    def read_verified(cls, bundle: Bundle, relative_path: str) -> Self:
        """Read a file of `bundle`, and check its digest against report.json."""
        path = bundle.path / relative_path
        payload = cls.read_file(path) if path.is_file() else None
        if not payload or payload.digest != bundle.report["files"].get(relative_path):
            raise NbuildError(
                f"{path} was modified or deleted since the build. Delete it, and build again."
            )
        return payload


def require_linux(target: Target) -> None:
    if target.system != "linux":
        raise NbuildError(
            f"target {target.name} has no operating system, so it has no SSH server. "
            "Flash it to an .img file or a card, or build for a Linux target."
        )


def require_bare_metal(target: Target) -> None:
    if target.system != "baremetal":
        raise NbuildError(
            f"target {target.name} needs Linux, which nbuild does not install on cards. "
            "Flash it to ssh://USER@HOST/PATH, or build for rpi3-baremetal or qemu-virt."
        )
