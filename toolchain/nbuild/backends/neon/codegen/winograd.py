"""The parameters of templates/neon/winograd_input.c.j2 and winograd_output.c.j2.

A 2-D transform is a 1-D pass over each line of one axis, then over each line of the other. Python
gives a pass as a list of linear combinations, with the terms of padding removed. The templates
print the passes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nbuild.arithmetic import ceil_div
from nbuild.backends.indexing import format_affine_index
from nbuild.backends.neon.codegen.addressing import format_offset
from nbuild.backends.neon.codegen.body import (
    KernelBody,
    WindowRows,
    format_initial_value,
    guard_access,
    make_window_rows,
)
from nbuild.backends.neon.codegen.epilogue import EpilogueGenerator
from nbuild.backends.neon.codegen.vector_builder import (
    StridedAccess,
    format_exact_division,
    format_load,
    format_store,
)
from nbuild.backends.neon.isa.vector_types import VectorType
from nbuild.backends.neon.kernels.tiles import TileShape, Tiling
from nbuild.backends.neon.kernels.winograd import (
    WinogradInputKernel,
    WinogradOutputKernel,
    WinogradTransformKernel,
)
from nbuild.backends.neon.toom_cook import Combine, LinearTerms
from nbuild.ir.dims import Extent, get_upper_bound
from nbuild.ir.tensor import View

_ZERO = "zero"  # a vector that winograd.j2 declares


@dataclass(frozen=True)
class LinearTerm:
    coefficient: float
    value: str
    coefficient_lane: tuple[int, int] | None  # (vector, lane) of its magnitude; None for 1 or ints


@dataclass(frozen=True)
class LinearCombination:
    name: str
    terms: list[LinearTerm]
    coefficient_vectors: list[int]  # those that the tile uses here for the first time


@dataclass(frozen=True)
class TransformPass:
    loads: dict[str, str]  # by variable; only the first axis loads
    combinations: list[LinearCombination]
    results: list[str]


@dataclass(frozen=True)
class WinogradInputParams:
    vector_type: VectorType
    rows: WindowRows
    zero_point: int | None  # None for floats
    output_offset: str


@dataclass(frozen=True)
class WinogradInputTile:
    reads_input: bool
    column_passes: list[TransformPass]
    row_passes: list[tuple[TransformPass, list[str]]]  # each with the stores of its results to `y`


@dataclass(frozen=True)
class WinogradOutputParams:
    vector_type: VectorType
    tile_stride: Extent  # in the input
    # By output row: the calls in which it is inside the image, or None for all.
    call_counts: list[Extent | None]
    is_folded: bool
    dilation: int
    image_width: Extent


@dataclass(frozen=True)
class WinogradOutputTile:
    row_passes: list[TransformPass]
    column_passes: list[TransformPass]
    epilogues: list[str]  # by output row, or by output pixel if the row is folded


def make_winograd_input_body(kernel: WinogradInputKernel, tiling: Tiling) -> KernelBody:
    (vertical, horizontal), output = kernel.op.axes, kernel.space.output

    def make_tile(shape: TileShape) -> WinogradInputTile:
        if kernel.op.is_folded:
            taps = tuple(range(horizontal.point_count))
            guarded_columns = frozenset(kernel.space.get_column(0, tap) for tap in taps)
            shape = replace(shape, taps=(taps,), guarded_columns=guarded_columns)
        tracer, count, dtype = _PassTracer(kernel), shape.channel_count, kernel.input.dtype
        columns = [[_ZERO] * vertical.point_count] * horizontal.point_count
        column_passes, row_passes = [], []
        for tap in shape.taps[0]:
            column, offset = kernel.space.get_column(0, tap), kernel.get_tap_offset(0, tap)
            loads = {}
            for row in range(vertical.point_count):
                access = StridedAccess(f"x{row}", offset, count, dtype)
                loads[f"d{row}_{tap}"] = format_load(guard_access(kernel, shape, column, access))
            column_passes.append(tracer.trace(vertical.transform_input, [*loads], loads))
            columns[tap] = column_passes[-1].results
        for row, values in enumerate(zip(*columns, strict=True)):
            row_pass = tracer.trace(horizontal.transform_input, values, {})
            stride = kernel.op.point_strides[0]
            stores = [
                format_store(StridedAccess("y", point * stride, count, output.dtype), value)
                for point, value in enumerate(row_pass.results, row * horizontal.point_count)
            ]
            row_passes.append((row_pass, stores))
        return WinogradInputTile(shape.reads_input, column_passes, row_passes)

    params = WinogradInputParams(
        kernel.vector_type,
        make_window_rows(kernel, tiling),
        kernel.input_zero_point if kernel.is_integer else None,
        format_offset(
            [("tile" if kernel.op.is_folded else "pixel", output.strides[-2]), ("channel", 1)]
        ),
    )
    return KernelBody("neon/winograd_input.c.j2", params, make_tile, _format_origin(kernel, output))


def make_winograd_output_body(
    kernel: WinogradOutputKernel, epilogue: EpilogueGenerator
) -> KernelBody:
    (vertical, horizontal), x, stride = kernel.op.axes, kernel.input, kernel.op.point_strides[1]
    image_height, is_folded = kernel.space.outer_shape[-1], kernel.op.is_folded

    def remove_gain(value: str) -> str:
        if not kernel.is_integer:
            return value
        bias = format_initial_value(kernel, 0)
        return format_exact_division(value, vertical.gain * horizontal.gain, bias)

    def make_tile(shape: TileShape) -> WinogradOutputTile:
        tracer, count, row_passes = _PassTracer(kernel), shape.channel_count, []
        for row in range(vertical.point_count):
            points = range(row * horizontal.point_count, (row + 1) * horizontal.point_count)
            loads = {
                f"m{row}_{column}": format_load(StridedAccess("x", point * stride, count, x.dtype))
                for column, point in enumerate(points)
            }
            row_passes.append(tracer.trace(horizontal.transform_output, [*loads], loads))
        column_passes = [
            tracer.trace(
                vertical.transform_output, [each.results[pixel] for each in row_passes], {}
            )
            for pixel in range(horizontal.output_count if is_folded else shape.pixel_count)
        ]
        if is_folded:
            results = [[remove_gain(each.results[0])] for each in column_passes]
            epilogues = [epilogue.generate(1, count, [result]) for result in results]
            return WinogradOutputTile(row_passes, column_passes, epilogues)
        epilogues = []
        for row in range(min(vertical.output_count, get_upper_bound(image_height))):
            results = [[remove_gain(each.results[row])] for each in column_passes]
            epilogues.append(epilogue.generate(shape.pixel_count, count, results, row))
        return WinogradOutputTile(row_passes, column_passes, epilogues)

    counts = [
        ceil_div(image_height - row, vertical.output_count) for row in range(vertical.output_count)
    ]
    call_counts = [None if count == counts[0] else count for count in counts]
    params = WinogradOutputParams(
        kernel.vector_type,
        x.strides[-2],
        call_counts,
        is_folded,
        kernel.op.conv.window.dilations[1],
        kernel.space.pixel_count,
    )
    return KernelBody("neon/winograd_output.c.j2", params, make_tile, _format_origin(kernel, x))


def _format_origin(kernel: WinogradTransformKernel, tiles: View) -> str | None:
    """Return the first output pixel of `tile` in a folded row."""
    if not kernel.op.is_folded:
        return None
    dilation, size = kernel.op.conv.window.dilations[1], kernel.op.axes[1].output_count
    group = "tile" if dilation == 1 else f"(ptrdiff_t)((size_t)tile / {dilation})"
    terms = [("call_index", tiles.shape[-2] * size), (group, dilation * (size - 1)), ("tile", 1)]
    return format_affine_index(terms)


class _PassTracer:
    """Records the linear combinations of the passes of one tile."""

    def __init__(self, kernel: WinogradTransformKernel) -> None:
        self._kernel = kernel
        self._combinations: list[LinearCombination] = []
        self._loaded_vectors: set[int] = set()

    def trace(
        self,
        transform: Callable[[Sequence[str], Combine], list[str]],
        values: Sequence[str],
        loads: dict[str, str],
    ) -> TransformPass:
        start = len(self._combinations)
        results = transform(values, self._combine_terms)
        return TransformPass(loads, self._combinations[start:], results)

    def _combine_terms(self, terms: LinearTerms) -> str:
        nonzero = [(coefficient, value) for coefficient, value in terms if value != _ZERO]
        if not nonzero:
            return _ZERO
        # The first term must be positive, and is free if its coefficient is 1.
        terms = nonzero if any(coefficient > 0 for coefficient, _ in nonzero) else terms
        terms = sorted(terms, key=lambda term: (term[0] != 1, term[0] < 0))
        if len(terms) == 1 and terms[0][0] == 1:
            return terms[0][1]
        located = [LinearTerm(factor, value, self._find_lane(factor)) for factor, value in terms]
        vectors = {term.coefficient_lane[0] for term in located if term.coefficient_lane}
        name = f"t{len(self._combinations)}"
        new_vectors = sorted(vectors - self._loaded_vectors)
        self._combinations.append(LinearCombination(name, located, new_vectors))
        self._loaded_vectors |= vectors
        return name

    def _find_lane(self, coefficient: float) -> tuple[int, int] | None:
        kernel = self._kernel
        if kernel.is_integer or abs(coefficient) == 1:
            return None
        return divmod(kernel.coefficients.index(abs(coefficient)), kernel.vector_type.lane_count)
