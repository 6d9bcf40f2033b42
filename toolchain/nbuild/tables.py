"""Reads TOML tables, and converts tables to and from dataclasses.

msgspec validates and converts the values. This module restates its errors in the terms of the
file, and rejects unknown keys, which msgspec ignores for dataclasses.
"""

import dataclasses
import difflib
import io
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Set
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect as schemas

from nbuild.errors import NbuildError

TOML_FORMAT = 1  # of nbuild.toml and of target files
MAX_TOML_BYTES = 1 << 20

_TYPE_DESCRIPTIONS = {
    schemas.BoolType: "true or false",
    schemas.DataclassType: "a table",
    schemas.DictType: "a table of names and values",
    schemas.FloatType: "a number",
    schemas.FrozenSetType: "a list in square brackets",
    schemas.IntType: "an integer",
    schemas.StrType: "a quoted string",
    schemas.VarTupleType: "a list in square brackets",
}

T = TypeVar("T")


def read_toml(path: Traversable) -> dict[str, Any]:
    """Return the file's table, after checking and removing its `format` key."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TOML_BYTES + 1)
        if len(content) > MAX_TOML_BYTES:
            raise NbuildError(f"{path} is too large for a configuration file: the limit is 1 MiB.")
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
        table = tomllib.loads(text)
    except OSError as error:
        raise NbuildError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise NbuildError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        match = re.search(r"at line (\d+)", str(error))
        line = f" That line is {text.splitlines()[int(match[1]) - 1]!r:.120}." if match else ""
        raise NbuildError(f"{path} is not valid TOML: {error}.{line}") from None
    remedy = f"Write format = {TOML_FORMAT}, or omit it."
    check_format_version(table.pop("format", TOML_FORMAT), TOML_FORMAT, path, remedy)
    return table


def decode_toml_path(text: str) -> str:
    """Return the path whose bytes are `text` in UTF-8, whatever the encoding of the locale."""
    return os.fsdecode(text.encode())


def check_format_version(value: object, supported: int, origin: object, remedy: str) -> None:
    """Accept the version `supported`, quoted or not. `remedy` is for an invalid `value`."""
    match = re.fullmatch(r"([1-9][0-9]{0,8})(\.0+)?", str(value).strip())
    if match and int(match[1]) > supported:
        raise NbuildError(
            f"{origin} has format {match[1]}, and this nbuild reads format {supported}. "
            "Upgrade nbuild."
        )
    if not match or int(match[1]) != supported:
        raise NbuildError(
            f"{origin}: format is the version of the file's schema, and must be {supported}, "
            f"not {value!r:.60}. {remedy}"
        )


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """Return a sentence with the choice nearest to the invalid `value`, or else all choices."""
    choices = list(choices)
    by_lowercase = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(value.lower(), by_lowercase, n=1):
        return f"Did you mean {by_lowercase[nearest[0]]!r}?"
    return f"Choose from: {', '.join(choices[:20])}{', ...' if choices[20:] else ''}."


def from_table(
    cls: type[T], table: Mapping[str, Any], origin: object, other_keys: Iterable[str] = ()
) -> T:
    """Return `table` as an instance of the dataclass `cls`.

    An error starts with `origin`. `other_keys` are the top-level keys that the caller handles:
    they are only suggested for a mistyped key.
    """
    entries = dict(_iterate_entries(schemas.type_info(cls), table, "$"))
    try:
        for path, (schema, value) in entries.items():
            if isinstance(schema, schemas.DataclassType) and isinstance(value, Mapping):
                _check_keys(schema, value, path, other_keys if path == "$" else ())
            elif isinstance(value, Set):  # msgspec accepts one as a list, in arbitrary order
                raise NbuildError(_describe_invalid_value(path, schema, value))
        return msgspec.convert(table, cls)
    except msgspec.ValidationError as error:
        match = re.search(r"`(\$[\w.\[\]]*?)(\[\.\.\.\].*)?`$", str(error))
        path = match[1] if match else "$"
        raise NbuildError(f"{origin}: {_describe_invalid_value(path, *entries[path])}") from None
    except NbuildError as error:  # also from `__post_init__`
        raise NbuildError(f"{origin}: {error}") from None


def to_table(value: Any) -> Any:
    """The inverse of `from_table`. It omits keys whose value is None, and sorts sets."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: to_table(item) for key, item in value.items() if item is not None}
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, tuple | list):
        return [to_table(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _iterate_entries(
    schema: schemas.Type, value: Any, path: str
) -> Iterator[tuple[str, tuple[schemas.Type, Any]]]:
    """Yield `value` and each value nested in it, with its schema, by its path in msgspec errors."""
    if isinstance(schema, schemas.UnionType):  # T | None
        schema = schema.types[0]
    yield path, (schema, value)
    if isinstance(schema, schemas.DataclassType) and isinstance(value, Mapping):
        for field in (field for field in schema.fields if field.name in value):
            yield from _iterate_entries(field.type, value[field.name], f"{path}.{field.name}")
    elif isinstance(schema, schemas.CollectionType) and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _iterate_entries(schema.item_type, item, f"{path}[{index}]")


def _check_keys(
    schema: schemas.DataclassType, table: Mapping[str, Any], path: str, other_keys: Iterable[str]
) -> None:
    names = [field.name for field in schema.fields]
    if unknown := [key for key in table if key not in names]:
        suggestion = format_suggestion(unknown[0], [*other_keys, *names])
        raise NbuildError(f"unknown key {_format_key(f'{path}.{unknown[0]}')!r}. {suggestion}")
    if missing := [field for field in schema.fields if field.required and field.name not in table]:
        raise NbuildError(f"the key {_format_key(f'{path}.{missing[0].name}')!r} is missing.")


def _describe_invalid_value(path: str, schema: schemas.Type, value: Any) -> str:
    if isinstance(schema, schemas.LiteralType):
        suggestion = format_suggestion(str(value), map(str, schema.values))
        return f"{_format_key(path)} cannot be {value!r:.60}. {suggestion}"
    expected = _TYPE_DESCRIPTIONS[type(schema)]
    if isinstance(schema, schemas.DictType) and isinstance(schema.value_type, schemas.StrType):
        expected = "a table of quoted strings"
    return f"{_format_key(path)} must be {expected}, not {value!r:.60}."


def _format_key(path: str) -> str:
    """`$.core.caches[0].kib` is `core.caches.kib`."""
    return re.sub(r"^\$\.?|\[\d+\]", "", path) or "the top level"
