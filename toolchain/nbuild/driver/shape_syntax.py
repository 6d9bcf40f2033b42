"""Parses the values of --shape and --dim: extents, and inclusive ranges of extents."""

import re
from typing import Any

from nbuild.errors import NbuildError
from nbuild.ir.shapes import AxisBounds

_AXIS_PATTERN = re.compile(r"\s*([0-9]{1,18})\s*(?:\.\.\s*([0-9]{1,18})\s*)?")


def parse_shape(value: Any) -> tuple[AxisBounds, ...]:
    """`value` is a string such as 1x3x16..1280, or a sequence of values for `parse_dim`."""
    is_sequence = isinstance(value, list | tuple)
    text = "x".join(map(_format_axis, value)) if is_sequence else _format_axis(value)
    axes = re.split(r"[x,*\N{MULTIPLICATION SIGN}]", text.lower().strip(" []()").rstrip(","))
    if axes == [""]:
        return ()
    remedy = (
        "shape must be non-negative integers or ranges, such as 1x3x224x224 or 1x3x48x16..1280, "
        f"not {value!r:.80}."
    )
    return tuple(_parse_axis(axis, remedy) for axis in axes)


def parse_dim(value: Any) -> AxisBounds:
    """`value` is an integer, a string such as 1..256, an inclusive pair or a `range`."""
    remedy = f"dim must be a non-negative integer or a range such as 1..256, not {value!r:.80}."
    return _parse_axis(_format_axis(value), remedy)


def _format_axis(value: Any) -> str:
    if isinstance(value, range) and value.step == 1:
        return f"{value.start}..{value.stop - 1}"
    return "..".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _parse_axis(text: str, syntax_error: str) -> AxisBounds:
    if not (match := _AXIS_PATTERN.fullmatch(text)):
        raise NbuildError(syntax_error)
    low, high = int(match[1]), int(match[2] or match[1])
    if low > high:
        raise NbuildError(
            f"the range {low}..{high} is empty. Write the lower bound first: {high}..{low}."
        )
    return low if low == high else (low, high)
