"""Formats index arithmetic for kernels in any C-like language.

An index is a string that needs no parentheses. The index "0" drops out of sums.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nbuild.ir.dims import Dim, Extent, is_always_less
from nbuild.ir.ops import Windowed
from nbuild.ir.shapes import Shape


@dataclass(frozen=True)
class InputCoordinate:
    """The input index that a window's tap reads along one axis."""

    name: str
    value: str
    extent: Extent
    needs_bounds_check: bool


@dataclass(frozen=True)
class ReductionLoop:
    """One of the nested loops over the terms of a reduction."""

    index: str
    count: Extent
    coordinate: InputCoordinate | None = None  # set in a loop over a window's axis


def format_affine_index(terms: Iterable[tuple[str, Extent]], constant: Extent = 0) -> str:
    """Format `constant + sum(index * factor for index, factor in terms)`."""
    text = ""
    for index, factor in (*terms, ("", constant)):
        if factor and index != "0":
            is_negative = not isinstance(factor, Dim) and factor < 0
            magnitude = -factor if is_negative else factor
            factors = [index] * bool(index) + [str(magnitude)] * (magnitude != 1 or not index)
            text += f" {'-' if is_negative else '+'} {' * '.join(factors)}"
    return "-" + text[3:] if text.startswith(" -") else text[3:] or "0"


def make_index_names(shape: Shape, prefix: str = "i") -> list[str]:
    """Return a variable name for each axis, or "0" for an axis of extent 1."""
    return [f"{prefix}{axis}" if extent != 1 else "0" for axis, extent in enumerate(shape)]


def unravel_index(flat_index: str, names: Sequence[str], shape: Shape) -> list[tuple[str, str]]:
    """Return (name, value) for each axis of extent above 1, given a row-major `flat_index`."""
    definitions = []
    for axis, name in enumerate(names):
        if shape[axis] != 1:
            outer_size, inner_size = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            value = flat_index if inner_size == 1 else f"{flat_index} / {inner_size}"
            definitions.append((name, value if outer_size == 1 else f"{value} % {shape[axis]}"))
    return definitions


def make_window_loops(op: Windowed, output_indices: Sequence[str]) -> list[ReductionLoop]:
    """Return a loop for each axis of the window at the spatial `output_indices`."""
    window, loops = op.window, []
    for axis, output_index in enumerate(output_indices):
        terms = [(output_index, window.strides[axis]), (f"k{axis}", window.dilations[axis])]
        extent, size = op.inputs[0].shape[axis + 1], window.size[axis]
        last_index = window.get_input_index(axis, op.output.shape[axis + 1] - 1, size - 1)
        is_padded = window.pads[axis] > 0 or not is_always_less(last_index, extent)
        value = format_affine_index(terms, -window.pads[axis])
        coordinate = InputCoordinate(f"p{axis}", value, extent, is_padded)
        loops.append(ReductionLoop(f"k{axis}", size if extent else 0, coordinate))
    return loops


def list_coordinate_names(loops: Iterable[ReductionLoop]) -> list[str]:
    return [loop.coordinate.name for loop in loops if loop.coordinate]
