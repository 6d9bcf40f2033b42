"""The parameters of templates/neon/call.j2: one call of a microkernel from a stage."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from nbuild.backends.indexing import format_affine_index, make_index_names, unravel_index
from nbuild.backends.neon.codegen.addressing import format_offset
from nbuild.backends.neon.isa.vector_types import VECTOR_TYPES
from nbuild.backends.neon.kernels.base import Microkernel, TiledKernel
from nbuild.ir.dims import Extent
from nbuild.ir.tensor import View


@dataclass(frozen=True)
class RowPointer:
    """A row of one of the stage's operands."""

    scalar: str
    operand_index: int
    offset: str


@dataclass(frozen=True)
class WindowAxis:
    """An outer axis of the input."""

    input_index: str  # under window row `row`
    extent: Extent
    has_padding: bool


@dataclass(frozen=True)
class MicrokernelCall:
    input_scalar: str | None  # None if the kernel takes no input rows
    window_row_count: int
    window_axes: list[WindowAxis]
    input: RowPointer | None  # None if there is none, or if it is a rolling buffer
    operands: list[RowPointer]
    output: RowPointer
    call_index: str | None  # None if the kernel does not take it
    takes_dims: bool
    tile_count: str
    panel_count: Extent


def make_call(
    tiled: TiledKernel,
    operands: Collection[View],
    stage_inputs: Sequence[View],
    indices: Sequence[str],
) -> MicrokernelCall:
    """`indices` are the C variables of the loops over `call_shape`."""
    kernel, x = tiled.kernel, tiled.kernel.space.input

    def make_pointer(view: View, operand_index: int) -> RowPointer:
        strides = list(view.strides[:-2])  # empty for packed constants, which every row shares
        strides[-1:] = (stride * kernel.rows_per_call for stride in strides[-1:])
        offset = format_offset(zip(indices, strides, strict=False))
        return RowPointer(VECTOR_TYPES[view.dtype].scalar, operand_index, offset)

    input_pointer = None
    if x and x in stage_inputs:
        terms = ((f"input_index{axis}", stride) for axis, stride in enumerate(x.strides[:-2]))
        scalar = VECTOR_TYPES[x.dtype].scalar
        input_pointer = RowPointer(scalar, stage_inputs.index(x), format_offset(terms))
    return MicrokernelCall(
        input_scalar=VECTOR_TYPES[x.dtype].scalar if x else None,
        window_row_count=kernel.space.window_row_count,
        window_axes=_list_window_axes(kernel, indices) if x else [],
        input=input_pointer,
        operands=[make_pointer(view, stage_inputs.index(view)) for view in operands],
        output=make_pointer(kernel.space.output, len(stage_inputs)),
        call_index=indices[-1] if kernel.takes_call_index else None,
        takes_dims=needs_dims(kernel, operands),
        tile_count=_format_tile_count(tiled, indices),
        panel_count=tiled.tiling.panel_count,
    )


def needs_dims(kernel: Microkernel, operands: Iterable[View]) -> bool:
    """Whether the kernel reads run-time extents, and therefore takes the table of dims."""
    return not all(view.is_static for view in (*kernel.space.views, *operands))


def _format_tile_count(tiled: TiledKernel, indices: Sequence[str]) -> str:
    tiling, image = tiled.tiling, tiled.kernel.folded_image
    if not image:
        return str(tiling.tile_count)
    row_width = tiling.space.pixel_count * image.tile_width
    group_width, size = image.tile_width * image.dilation, tiling.config.pixel_count
    remaining = format_affine_index([(indices[-1], -row_width)], image.width + group_width - 1)
    pixel_count = f"({remaining}) / {group_width} * {image.dilation}"
    return f"nb_dim_min({tiling.tile_count}, ({pixel_count} + {size - 1}) / {size})"


def _list_window_axes(kernel: Microkernel, indices: Sequence[str]) -> list[WindowAxis]:
    window = kernel.space.window
    tap_names = make_index_names(window.size[:-1])
    taps = dict(unravel_index("row", tap_names, window.size[:-1]))
    axes = []
    for axis, index in enumerate(indices):
        tap = taps.get(tap_names[axis], "0")
        terms = [(index, window.strides[axis]), (tap, window.dilations[axis])]
        input_index, extent = (
            format_affine_index(terms, -window.pads[axis]),
            kernel.input.shape[axis],
        )
        axes.append(WindowAxis(input_index, extent, any(kernel.space.get_padding(axis))))
    return axes
