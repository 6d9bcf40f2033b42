"""Index arithmetic on the loop variables of templates/neon/microkernel.j2.

An *offset* is the text that follows a pointer in an address, such as ` + pixel * 8 - 4`.
"""

from collections.abc import Iterable

from nbuild.backends.indexing import format_affine_index
from nbuild.backends.neon.kernels.base import Microkernel
from nbuild.ir.dims import Extent
from nbuild.ir.tensor import View


def format_offset(terms: Iterable[tuple[str, Extent]], constant: Extent = 0) -> str:
    """`terms` holds (index, stride) pairs."""
    return format_affine_index([("pointer", 1), *terms], constant).removeprefix("pointer")


def format_tile_offset(view: View, row: int = 0) -> str:
    """Return the offset of the tile's first element in `row` of the rows that a call covers."""
    terms = zip(("pixel", "channel"), view.strides[-2:], strict=True)
    return format_offset(terms, row * view.strides[-3] if row else 0)


def format_window_offset(kernel: Microkernel, *channel_terms: tuple[str, Extent]) -> str:
    """Return the offset of the tile's origin in an input row, before padding is subtracted."""
    pixel_stride = kernel.space.window.strides[-1] * kernel.input.strides[-2]
    return format_offset([("pixel", pixel_stride), *channel_terms])


def format_column_test(kernel: Microkernel, column: int) -> str:
    """Return the condition that `column` of the tile is inside the input row."""
    index = format_affine_index([("pixel", kernel.space.window.strides[-1])], column)
    return f"(size_t)({index}) < (size_t){kernel.input.shape[-2]}"
