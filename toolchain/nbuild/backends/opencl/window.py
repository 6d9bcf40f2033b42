"""Formats the input loads of a convolution or pooling window.

The template skips padding along the outer axes of the window. Along its last axis, each row of a
tile reads another coordinate, so the load is clamped, and a select then applies the padding.
"""

from collections.abc import Sequence

from nbuild.backends.indexing import InputCoordinate, ReductionLoop, list_coordinate_names
from nbuild.backends.opencl.dialect import dialect
from nbuild.ir.expr import Expr


def format_input_indices(loops: Sequence[ReductionLoop]) -> list[str]:
    """Return the spatial indices of the load at the current tap."""
    indices = list_coordinate_names(loops)
    if (last := _get_last_coordinate(loops)) and last.needs_bounds_check:
        indices[-1] = f"clamp({last.name}, 0, {last.extent - 1})"
    return indices


def format_input_load(
    loops: Sequence[ReductionLoop],
    vector_type: str,
    width: int,
    term: Expr,
    load: str,
    padding: Expr,
) -> str:
    """Return statements that declare `input`: `term(load)`, or `padding` if out of bounds."""
    printed = dialect(width).print(term, [load], prefix="s")
    value, lines = printed.value, list(printed.statements)
    if last := _get_last_coordinate(loops):
        lines.insert(0, f"const int {last.name} = {last.value};")
        if last.needs_bounds_check:
            pad_value = dialect(1).print(padding, []).value
            lines.append(f"const {vector_type} clamped = {value};")
            value = f"(uint){last.name} < {last.extent}u ? clamped : ({vector_type})({pad_value})"
    return "\n".join([*lines, f"const {vector_type} input = {value};"])


def _get_last_coordinate(loops: Sequence[ReductionLoop]) -> InputCoordinate | None:
    return loops[-1].coordinate if loops else None
