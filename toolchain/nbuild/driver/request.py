"""Parses the options of a build, as the command line, nbuild.toml and Python pass them."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nbuild.bundle.build_options import BuildOptions
from nbuild.data.arrays import NamedArrays, read_npy
from nbuild.data.images import PixelNormalization
from nbuild.data.input_files import read_samples
from nbuild.data.schema import InputSchema
from nbuild.driver.shape_syntax import parse_dim, parse_shape
from nbuild.errors import NbuildError
from nbuild.tables import from_table
from nbuild.target import Target, load_target

# The keys of nbuild.toml that are not fields of `BuildOptions`.
REQUEST_KEYS = ("model", "target", "out", "const", "sample", "selftest_input", "dump_ir")

# `quantize` stores these options in a model's metadata, in the command line's syntax.
_METADATA_KEYS = {key: f"nbuild.{key}" for key in ("mean", "scale", "channels")}

SampleSource = Path | Mapping[str, Any] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class BuildRequest:
    """All the inputs of a build."""

    model: Path
    target: Target
    out: Path
    options: BuildOptions
    constants: NamedArrays
    sample: SampleSource | None
    allow_unmatched_pins: bool = False  # a glob of `place` may match no node, as in a cut graph
    selftest_input: SampleSource | None = None
    dump_ir: bool = False  # to standard output


def make_request(table: Mapping[str, Any], origin: str) -> BuildRequest:
    """Parse a table with the keys of nbuild.toml. Errors start with `origin`."""
    options = parse_options({k: v for k, v in table.items() if k not in REQUEST_KEYS}, origin)
    if not isinstance(dump_ir := table.get("dump_ir", False), bool):
        raise NbuildError(f"{origin}: dump_ir must be true or false, not {dump_ir!r:.60}.")
    target = table["target"]
    sample, selftest_input = (
        parse_sample_source(table.get(key), key) for key in ("sample", "selftest_input")
    )
    return BuildRequest(
        model=Path(table["model"]),
        target=target if isinstance(target, Target) else load_target(target),
        out=Path(table.get("out") or "out"),
        options=options,
        constants=parse_constants(table.get("const", {})),
        sample=sample,
        selftest_input=selftest_input if options.selftest else None,
        dump_ir=dump_ir,
    )


def parse_options(table: Mapping[str, Any], origin: object) -> BuildOptions:
    """Lists, shapes and numbers may be strings in the command line's syntax."""
    table = {key: x.item() if isinstance(x, np.integer) else x for key, x in table.items()}
    for key in ("inputs", "outputs", "backends"):
        if isinstance(table.get(key), str):
            table[key] = _split_list(table[key])
    for key in table.keys() & {"mean", "scale"}:
        table[key] = _parse_numbers(table[key], key)
    for key, parse_value in (("shape", parse_shape), ("dim", parse_dim)):
        if isinstance(table.get(key), Mapping):
            table[key] = {name: parse_value(value) for name, value in table[key].items()}
    return from_table(BuildOptions, table, origin, other_keys=REQUEST_KEYS)


def merge_metadata_options(options: BuildOptions, metadata: Mapping[str, str]) -> BuildOptions:
    """Return `options` with the value in a model's `metadata` for each key that is unset."""
    table = {
        key: metadata[name]
        for key, name in _METADATA_KEYS.items()
        if name in metadata and getattr(options, key) is None
    }
    return override_options(options, table, "the model's metadata")


def format_metadata_options(options: BuildOptions) -> dict[str, str]:
    """Return the metadata entries that `merge_metadata_options` reads."""
    return {
        name: value if isinstance(value, str) else ",".join(map(str, value))
        for key, name in _METADATA_KEYS.items()
        if (value := getattr(options, key))
    }


def override_options(options: BuildOptions, table: Mapping[str, Any], origin: str) -> BuildOptions:
    overrides = parse_options(table, origin)
    return replace(options, **{key: getattr(overrides, key) for key in table})


def parse_sample_source(value: Any, key: str) -> SampleSource | None:
    if isinstance(value, str | os.PathLike):
        return Path(value)
    is_list = isinstance(value, list | tuple) and all(isinstance(x, Mapping) for x in value)
    if value is None or isinstance(value, Mapping) or (is_list and value):
        return value
    raise NbuildError(
        f"{key} must be a path, a dictionary of arrays or a list of such dictionaries, "
        f"not {value!r:.60}."
    )


def list_array_tables(source: SampleSource | None) -> Sequence[Mapping[str, Any]]:
    """Return the dictionaries of arrays that `source` holds in memory."""
    if source is None or isinstance(source, Path):
        return []
    return [source] if isinstance(source, Mapping) else source


def load_samples(
    source: SampleSource | None, schema: InputSchema, normalization: PixelNormalization
) -> list[NamedArrays]:
    if isinstance(source, Path):
        return list(read_samples(source, schema, normalization))
    return [x for table in list_array_tables(source) for x in schema.convert_samples(table)]


def parse_constants(table: Mapping[str, Any]) -> NamedArrays:
    if not isinstance(table, Mapping):
        raise NbuildError(f"const must be a table of names and values, not {table!r:.60}.")
    return {name: _parse_constant(name, value) for name, value in sorted(table.items())}


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _parse_numbers(value: Any, key: str) -> tuple[float, ...]:
    items = _split_list(value) if isinstance(value, str) else np.ravel(value).tolist()
    try:
        fractions = (str(item).partition("/") for item in items)
        return tuple(float(dividend) / float(divisor or 1) for dividend, _, divisor in fractions)
    except (ValueError, ZeroDivisionError):
        raise NbuildError(
            f"{key} must be numbers, such as 127.5, 1/255 or 123.7,116.3,103.5, not {value!r:.80}."
        ) from None


def _parse_constant(name: str, value: Any) -> np.ndarray:
    if isinstance(value, str | os.PathLike) and os.fspath(value).lower().endswith(".npy"):
        return read_npy(Path(value))
    try:
        if isinstance(value, str):
            value = _parse_literal(value)
        array = np.asarray(value)
        if array.dtype.kind in "biufV":
            return array
    except (ValueError, RecursionError):
        pass
    raise NbuildError(
        f"the constant {name!r} must be a number, true or false, a list such as [1,2], "
        f"or an .npy file, not {value!r:.80}."
    )


def _parse_literal(text: str) -> Any:
    """Parse JSON, extended with numbers such as `.5`, `+1` and `inf`, and optional brackets."""

    def normalize_token(match: re.Match[str]) -> str:
        if (token := match[0]) in ("true", "false"):
            return token
        return json.dumps(int(token) if token.lstrip("+-").isdigit() else float(token))

    text = re.sub(r"[^][,\s]+", normalize_token, text.lower())
    return json.loads(f"[{text}]" if "," in text and "[" not in text else text)
