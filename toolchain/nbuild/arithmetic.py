"""Integer arithmetic on sizes, which may be run-time extents."""

from typing import TypeVar

from nbuild.ir.dims import Extent, is_always_less

Size = TypeVar("Size", int, Extent)


def ceil_div(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return -(-dividend // divisor)
    if is_always_less(divisor, 0):
        dividend, divisor = -dividend, -divisor
    return (dividend + divisor - 1) // divisor


def align_up(size: Size, alignment: int) -> Size:
    return ceil_div(size, alignment) * alignment
