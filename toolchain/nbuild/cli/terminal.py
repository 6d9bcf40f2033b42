"""Terminal output. Users' text is escaped, so it is never markup or a control sequence."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_MAX_NAME_LENGTH, _KEPT_SUFFIX_LENGTH = 48, 16

# With NO_COLOR, a terminal gets no control sequences at all, like a pipe.
console = Console(
    markup=False,
    highlight=False,
    emoji=False,
    force_terminal=False if os.getenv("NO_COLOR") else None,
)
if not sys.stdout.isatty():
    console.width = 10_000  # no line wrapping in a pipe


def escape_text(value: object) -> str:
    """Replace the characters that are not printable with Python's escape sequences."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def make_text(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(escape_text(value), style)


def print_message(*parts: object, style: str = "") -> None:
    console.print(*map(make_text, parts), style=style, soft_wrap=True)


def print_json(value: Any) -> None:
    """NaN and infinity, which JSON lacks, are printed as null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda name: None)
    print(json.dumps(finite, indent=1))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], truncate: bool = False
) -> None:
    """A heading that starts with > is right-aligned. If all are empty, there is no header row.

    With `truncate`, the last cell is shortened so that a row fits one line of the terminal.
    """
    titles = [heading.removeprefix(">") for heading in headings]
    table = Table(box=None, show_header=any(titles), padding=(0, 0, 0, 2))
    for heading, title in zip(headings, titles, strict=True):
        table.add_column(title, justify="right" if heading != title else "left", overflow="fold")
    if truncate and sys.stdout.isatty():
        table.expand, last = True, table.columns[-1]
        last.ratio, last.no_wrap, last.overflow = 1, True, "ellipsis"
    for row in rows:
        table.add_row(*map(make_text, row))
    for line in console.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)


@contextmanager
def show_progress(quiet: bool = False) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows the current step: beside a spinner, or as a line in a pipe."""
    if quiet:
        yield lambda step: None
    elif console.is_terminal:
        with console.status("") as status:
            yield lambda step: status.update(make_text(step))
    else:
        yield lambda step: print_message(f"{step}...")


def shorten_name(name: str) -> str:
    """Some exporters concatenate dozens of node names."""
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    return f"{name[: _MAX_NAME_LENGTH - _KEPT_SUFFIX_LENGTH - 3]}...{name[-_KEPT_SUFFIX_LENGTH:]}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
