"""Globs over the names of tensors and axes. `*` is the only wildcard, as names hold brackets."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

_Value = TypeVar("_Value")


def compile_glob(glob: str) -> re.Pattern[str]:
    """Return a pattern for `fullmatch`, with a group for each `*`."""
    return re.compile("(.*)".join(map(re.escape, glob.split("*"))), re.DOTALL)


def match_names(glob: str, names: Collection[str]) -> list[str]:
    """Return `glob` if it is one of `names`, and otherwise the names that it matches, in order."""
    if glob in names:
        return [glob]
    pattern = compile_glob(glob)
    return [name for name in names if isinstance(name, str) and pattern.fullmatch(name)]


def expand_keys(table: Mapping[str, _Value], names: Collection[str]) -> dict[str, _Value]:
    """Replace each glob by the `names` that it matches. A name overrides a glob."""
    globbed = {name: value for key, value in table.items() for name in match_names(key, names)}
    return globbed | {key: value for key, value in table.items() if key in names}
