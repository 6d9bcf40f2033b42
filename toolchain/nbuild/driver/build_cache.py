"""Determines whether the output directory already contains the bundle that a build would write.

The fingerprint in report.json covers the options, the samples and the compiler. The model and its
external data are compared with the digests of their copies in the bundle, so that the model need
not be parsed.
"""

import hashlib
import json
from collections.abc import Iterator
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from nbuild.bundle.build_spec import GENERATED_FILES, MODEL_DIRECTORY, MODEL_FILE, SAMPLES_FILE
from nbuild.bundle.bundle import Bundle
from nbuild.bundle.report_file import compute_file_digests
from nbuild.data.input_files import list_sample_files
from nbuild.driver.permissions import compute_samples_mode
from nbuild.driver.request import BuildRequest, list_array_tables
from nbuild.errors import NbuildError
from nbuild.tables import to_table

_COMPILER_PACKAGES = ("nbuild", "nbuild.templates", "nbuild.runtime_c")
_DEPENDENCIES = ("numpy", "onnx", "onnxruntime", "ziglang")


def compute_fingerprint(request: BuildRequest) -> str:
    """Return a digest of everything that determines the bundle's bytes, except the model."""
    sources = (request.sample, request.selftest_input)
    array_tables = [request.constants, *(x for each in sources for x in list_array_tables(each))]
    components = [
        to_table([request.target, request.options]),
        request.options.name or request.model.stem,
        [version(package) for package in _DEPENDENCIES],
        compute_file_digests(_iterate_compiler_files()),
        [
            compute_file_digests(list_sample_files(x)) if isinstance(x, Path) else x is None
            for x in sources
        ],
        [len(list_array_tables(x)) for x in sources],
        [list(map(str, table)) for table in array_tables],
    ]
    digest = hashlib.sha256(json.dumps(components).encode())
    for name, value in (item for table in array_tables for item in table.items()):
        array = np.asarray(value)
        digest.update(repr((name, array.dtype.str, array.shape)).encode() + array.tobytes())
    return digest.hexdigest()


def find_up_to_date_bundle(request: BuildRequest, fingerprint: str) -> Bundle | None:
    try:
        bundle = Bundle(request.out)
    except NbuildError:
        return None
    if bundle.report["fingerprint"] != fingerprint:
        return None
    samples_path = bundle.path / MODEL_DIRECTORY / SAMPLES_FILE
    forbidden_mode = ~compute_samples_mode(request.sample) & 0o077
    if samples_path.is_file() and samples_path.stat().st_mode & forbidden_mode:
        return None
    is_up_to_date = _has_copy_of_model(bundle, request.model) and not bundle.list_changed_files()
    return bundle if is_up_to_date else None


def _has_copy_of_model(bundle: Bundle, model: Path) -> bool:
    expected_digests = {}
    for name, digest in bundle.report["files"].items():
        directory, _, file_name = name.partition("/")
        if directory == MODEL_DIRECTORY and file_name not in GENERATED_FILES:
            original = model if file_name == MODEL_FILE else model.parent / file_name
            if _get_file_size(original) != _get_file_size(bundle.path / name):
                return False
            expected_digests[original] = digest
    return compute_file_digests(expected_digests) == list(expected_digests.values())


def _get_file_size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def _iterate_compiler_files() -> Iterator[Path]:
    plugin_packages = sorted(
        entry.module.partition(".")[0] for entry in entry_points(group="nbuild.backends")
    )
    seen = set()
    for spec in filter(None, map(find_spec, (*_COMPILER_PACKAGES, *plugin_packages))):
        for root in map(Path, spec.submodule_search_locations or [str(spec.origin)]):
            for path in sorted(root.rglob("*")) if root.is_dir() else [root]:
                if path.suffix not in ("", ".pyc") and path not in seen:
                    seen.add(path)
                    yield path
