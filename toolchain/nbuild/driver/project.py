"""Reads the defaults of the current directory: its nbuild.toml, or else its only model."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from nbuild.bundle.build_options import BuildOptions
from nbuild.driver.request import REQUEST_KEYS, parse_constants, parse_options
from nbuild.errors import NbuildError
from nbuild.tables import decode_toml_path, from_table, read_toml

PROJECT_FILE = "nbuild.toml"

_ALL_KEYS = {*REQUEST_KEYS, *(option.name for option in fields(BuildOptions))}
# Only these apply if the command line names another model than the file does.
_MODEL_INDEPENDENT_KEYS = ("target", "backends", "precision", "threads", "selftest", "dump_ir")
_TABLE_KEYS = ("shape", "dim", "const", "place", "state")
_PATH_KEYS = {"model", "target", "out", "sample", "selftest_input"}


@dataclass(frozen=True)
class _RequestSchema:
    """The types of `REQUEST_KEYS` in the file."""

    model: str = ""
    target: str = ""
    out: str = ""
    const: dict[str, Any] = field(default_factory=dict)
    sample: str = ""
    selftest_input: str = ""
    dump_ir: bool = False


def merge_project_options(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of the current directory, with the command line's `overrides`."""
    table = _read_project_file() if Path(PROJECT_FILE).exists() else {}
    models = {Path(source["model"]).resolve() for source in (overrides, table) if "model" in source}
    if len(models) > 1:
        table = {key: value for key, value in table.items() if key in _MODEL_INDEPENDENT_KEYS}
    for key, value in overrides.items():
        if isinstance(value, dict):  # the last matching glob wins, so the overrides come last
            value = {k: v for k, v in table.get(key, {}).items() if k not in value} | value
        table[key] = value
    if "model" not in table:
        table["model"] = _find_only_model()
    return table


def _read_project_file() -> dict[str, Any]:
    table = read_toml(Path(PROJECT_FILE))
    for key in _TABLE_KEYS:
        if isinstance(table.get(key), dict):
            table[key] = dict(_flatten_dotted_keys(table[key]))
    try:
        _validate_table(table)
    except NbuildError as error:
        raise NbuildError(f"{error}{_format_misplaced_key_hint(table)}") from None
    for key in table.keys() & _PATH_KEYS:
        table[key] = os.path.expanduser(decode_toml_path(table[key]))
    for name, value in table.get("const", {}).items():
        if isinstance(value, str):  # it may be the path of an .npy file
            table["const"][name] = decode_toml_path(value)
    return table


def _flatten_dotted_keys(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML parses an unquoted name such as PyTorch's `input.1` as a nested table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_dotted_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _validate_table(table: Mapping[str, Any]) -> None:
    parse_options({k: v for k, v in table.items() if k not in REQUEST_KEYS}, PROJECT_FILE)
    from_table(_RequestSchema, {k: v for k, v in table.items() if k in REQUEST_KEYS}, PROJECT_FILE)
    # Parse only the constants that may be misplaced options: the others may name large files.
    parse_constants({k: v for k, v in table.get("const", {}).items() if k in _ALL_KEYS})


def _format_misplaced_key_hint(table: Mapping[str, Any]) -> str:
    """A key that is appended to the file belongs to its last table."""
    for key in _TABLE_KEYS:
        if isinstance(table.get(key), dict) and (misplaced := _ALL_KEYS & table[key].keys()):
            return f" If {min(misplaced)} is an option, move it above the first [table]."
    return ""


def _find_only_model() -> Path:
    paths = (path for path in Path().iterdir() if not path.name.startswith("."))
    models = sorted(path for path in paths if path.suffix.lower() == ".onnx")
    if len(models) != 1:
        actual = f"{len(models)} ({', '.join(map(str, models[:5]))})" if models else "none"
        raise NbuildError(
            f"expected one .onnx file in the current directory, and found {actual}. "
            f"Name the model on the command line, or as `model` in {PROJECT_FILE}."
        )
    return models[0]
