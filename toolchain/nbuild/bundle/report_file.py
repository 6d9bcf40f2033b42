"""Reads and writes report.json, with its manifest: the SHA-256 digest of each generated file."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbuild.errors import NbuildError
from nbuild.tables import check_format_version

REPORT_FILE = "report.json"
REPORT_FORMAT = 1

_REPORT_DIGEST_KEY = "report_sha256"


def read_report(directory: Path) -> dict[str, Any]:
    path = directory / REPORT_FILE
    try:
        report = json.loads(path.read_bytes())
        format_version, _ = report["format"], report["nbuild"]
    except (OSError, ValueError, LookupError, TypeError):
        raise NbuildError(
            f"{directory} is not a bundle: it has no readable {REPORT_FILE}. "
            "Pass the output directory of `nbuild build`."
        ) from None
    remedy = "Delete the bundle, and build it again."
    check_format_version(format_version, REPORT_FORMAT, path, remedy)
    return report


def write_report(directory: Path, report: Mapping[str, Any]) -> None:
    """Write `report`, the manifest of `directory`, and a digest of those two."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    names = (path.relative_to(directory).as_posix() for path in paths)
    contents = {**report, "files": dict(zip(names, compute_file_digests(paths), strict=True))}
    contents[_REPORT_DIGEST_KEY] = _compute_report_digest(contents)
    (directory / REPORT_FILE).write_text(json.dumps(contents, indent=1) + "\n", "utf-8")


def is_report_modified(report: Mapping[str, Any]) -> bool:
    """A report without a digest counts as unmodified."""
    return report.get(_REPORT_DIGEST_KEY) not in (None, _compute_report_digest(report))


def list_mismatched_files(directory: Path, manifest: Mapping[str, str]) -> list[str]:
    """Return the files of `manifest` that are missing, unreadable or have another digest."""
    digests = compute_file_digests(directory / name for name in manifest)
    return [
        name for name, digest in zip(manifest, digests, strict=True) if digest != manifest[name]
    ]


def compute_file_digests(paths: Iterable[Path]) -> list[str | None]:
    """Return the SHA-256 digest of each file, or None for one that cannot be read."""

    def compute_digest(path: Path) -> str | None:
        with suppress(OSError), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
        return None

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(compute_digest, paths))


def _compute_report_digest(report: Mapping[str, Any]) -> str:
    contents = {key: value for key, value in report.items() if key != _REPORT_DIGEST_KEY}
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()
