"""Formats byte counts."""

import math

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def format_bytes(byte_count: float) -> str:
    exponent = min(int(math.log(max(byte_count, 1), 1024)), len(_UNITS) - 1)
    return f"{byte_count / 1024**exponent:.{1 if exponent else 0}f} {_UNITS[exponent]}"
