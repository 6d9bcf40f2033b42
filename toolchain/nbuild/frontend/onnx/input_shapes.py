"""Resolves the open axes of the inputs to sizes and to bounded run-time extents."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import takewhile

from nbuild.errors import NbuildError
from nbuild.frontend.model import AxisBounds, OpenAxesError, ShapeBounds
from nbuild.globs import expand_keys, match_names
from nbuild.ir.dims import Extent, make_dim
from nbuild.ir.shapes import Shape
from nbuild.tables import format_suggestion

DeclaredShape = list[int | str] | None  # an open axis is a name; None is an unknown rank
UNNAMED = "?"

_Axis = tuple[str, int]  # an input's name and an index into its shape
_Range = tuple[int, int]

_EXAMPLE_RANGE, _EXAMPLE_STATE_RANGE = "1..256", "0..256"
_MAX_FLAGS_LENGTH = 480


def fits_declared_shape(declared: DeclaredShape, shape: ShapeBounds) -> bool:
    return declared is None or (
        len(declared) == len(shape)
        and all(
            isinstance(axis, str) or _to_range(bounds) == (axis, axis)
            for axis, bounds in zip(declared, shape, strict=True)
        )
    )


def resolve_shapes(
    declared: Mapping[str, DeclaredShape],
    required: Collection[str],
    shapes: Mapping[str, ShapeBounds],
    dims: Mapping[str, AxisBounds],
    sample_shapes: Sequence[Mapping[str, Sequence[int]]],
) -> dict[str, Shape]:
    """Return the shape of each input in `required`.

    An axis takes the first of: its entry in `shapes`; its name's entry in `dims`; another axis of
    that name in `shapes`; the samples; 1, if it is the leading one. Samples count only if the
    others leave an axis open, since their leading axis may otherwise index the samples.
    """
    named_ranges: dict[str, _Range] = {}
    ranges: dict[_Axis, _Range] = {}
    for name, shape in shapes.items():
        if not fits_declared_shape(declared[name], shape):
            raise NbuildError(
                f"input {name!r} has the shape {_format_shape(declared[name] or ())}, "
                f"which {_format_shape(shape)} does not fit"
            )
        ranges |= {(name, index): _to_range(bounds) for index, bounds in enumerate(shape)}
    ranks = {name: len(shape) for name, shape in shapes.items()}
    for sample in sample_shapes:
        ranks = {name: len(shape) for name, shape in sample.items()} | ranks
    axes = {name: _list_axes(name, declared[name], ranks) for name in (*required, *shapes)}
    for (name, index), bounds in ranges.items():
        if isinstance(axis := axes[name][index], str) and axis != UNNAMED:
            named_ranges[axis] = bounds
    named_ranges |= _expand_dims(dims, declared)
    for name, shape_axes in axes.items():
        for index, axis in enumerate(shape_axes):
            if isinstance(axis, int) or axis in named_ranges:
                bounds = (axis, axis) if isinstance(axis, int) else named_ranges[axis]
                ranges.setdefault((name, index), bounds)
    axes = {name: axes[name] for name in required}
    independent: set[_Axis] = set()
    has_unknown_rank = any(declared[name] is None and name not in shapes for name in required)
    if has_unknown_rank or _find_open_axes(axes, _default_leading_axes(axes, ranges)):
        sampled, independent = _read_sample_ranges(axes, sample_shapes)
        ranges = sampled | ranges
    ranges = _default_leading_axes(axes, ranges)
    if open_axes := _find_open_axes(axes, ranges):
        raise OpenAxesError(partial(_describe_open_axes, axes, ranges, open_axes))
    return _make_shapes(axes, ranges, independent)


def _to_range(bounds: AxisBounds) -> _Range:
    low, high = bounds if isinstance(bounds, tuple) else (bounds, bounds)
    if not 0 <= low <= high:
        raise NbuildError(f"the range of an axis must have 0 <= low <= high; got {low}..{high}")
    return int(low), int(high)


def _list_axes(name: str, declared: DeclaredShape, ranks: Mapping[str, int]) -> list[int | str]:
    if declared is not None:
        return declared
    if name not in ranks:
        raise NbuildError(f"input {name!r} declares no shape. Set one with --shape {name}=1x2x3.")
    return [UNNAMED] * ranks[name]


def _expand_dims(
    dims: Mapping[str, AxisBounds], declared: Mapping[str, DeclaredShape]
) -> dict[str, _Range]:
    axes = (axis for shape in declared.values() for axis in shape or ())
    names = list(dict.fromkeys(x for x in axes if isinstance(x, str) and x != UNNAMED))
    for key in dims:
        if not match_names(key, names):
            hint = format_suggestion(key, names) if names else "They name none: use --shape."
            raise NbuildError(
                f"--dim names {key!r:.100}, which is not an axis of the model's inputs. {hint:.600}"
            )
    return {name: _to_range(bounds) for name, bounds in expand_keys(dims, names).items()}


def _default_leading_axes(
    axes: Mapping[str, Sequence[int | str]], ranges: Mapping[_Axis, _Range]
) -> dict[_Axis, _Range]:
    defaults = {
        (name, index): (1, 1)
        for name, shape in axes.items()
        for index, axis in enumerate(shape)
        if (name, 0) not in ranges and (index == 0 or axis == shape[0] != UNNAMED)
    }
    return {**defaults, **ranges}


def _find_open_axes(
    axes: Mapping[str, Sequence[int | str]], ranges: Mapping[_Axis, _Range]
) -> list[_Axis]:
    every_axis = ((name, index) for name, shape in axes.items() for index in range(len(shape)))
    return [axis for axis in every_axis if axis not in ranges]


def _read_sample_ranges(
    axes: Mapping[str, Sequence[int | str]], samples: Sequence[Mapping[str, Sequence[int]]]
) -> tuple[dict[_Axis, _Range], set[_Axis]]:
    """Return the range of each axis that `samples` show, and those that contradict their name."""
    groups: dict[str | _Axis, list[_Axis]] = defaultdict(list)
    for name, shape in axes.items():
        for index, axis in enumerate(shape):
            if isinstance(axis, str):
                groups[(name, index) if axis == UNNAMED else axis].append((name, index))
    ranges, independent = dict[_Axis, _Range](), set[_Axis]()
    for group in groups.values():
        lengths = [
            {
                each[name][index]
                for name, index in group
                if len(each.get(name, ())) == len(axes[name])
            }
            for each in samples
        ]
        if seen := set().union(*lengths):
            ranges |= dict.fromkeys(group, (min(seen), max(seen)))
        if any(len(each) > 1 for each in lengths):
            independent.update(group)
    return ranges, independent


def _make_shapes(
    axes: Mapping[str, Sequence[int | str]],
    ranges: Mapping[_Axis, _Range],
    independent: Collection[_Axis],
) -> dict[str, Shape]:
    """Axes with the same name and the same range share a symbol."""
    symbol_ranges: dict[str, _Range] = {}

    def make_extent(name: str, index: int) -> Extent:
        axis, (low, high) = str(axes[name][index]), ranges[name, index]
        is_named = low < high and axis != UNNAMED and (name, index) not in independent
        if is_named and symbol_ranges.setdefault(axis, (low, high)) == (low, high):
            return make_dim(axis, low, high)
        return make_dim(f"{name}[{index}]", low, high)

    return {
        name: tuple(make_extent(name, index) for index in range(len(shape)))
        for name, shape in axes.items()
    }


def _describe_open_axes(
    axes: Mapping[str, Sequence[int | str]],
    ranges: Mapping[_Axis, _Range],
    open_axes: Sequence[_Axis],
    state_globs: Collection[str],
) -> str:
    """An input with an unnamed open axis needs --shape. Every other open axis needs --dim."""
    unnamed = dict.fromkeys(name for name, index in open_axes if axes[name][index] == UNNAMED)
    states = {name for glob in state_globs for name in match_names(glob, axes)}
    names = dict.fromkeys((str(axes[name][index]) for name, index in open_axes), _EXAMPLE_RANGE)
    names |= {str(axes[x][index]): _EXAMPLE_STATE_RANGE for x, index in open_axes if x in states}
    flags = [f"--dim {shlex.quote(f'{x}={text}')}" for x, text in names.items() if x != UNNAMED]
    inputs_by_shape: dict[str, list[str]] = defaultdict(list)
    for name in unnamed:
        bounds = (ranges.get((name, index)) for index in range(len(axes[name])))
        example = _EXAMPLE_STATE_RANGE if name in states else _EXAMPLE_RANGE
        shape = "x".join(_format_bounds(each) if each else example for each in bounds)
        inputs_by_shape[shape].append(name)
    for shape, inputs in inputs_by_shape.items():
        columns = takewhile(lambda column: len(set(column)) == 1, zip(*inputs, strict=False))
        glob = "".join(column[0] for column in columns) + "*"
        keys = [glob] if len(inputs) > 2 and match_names(glob, axes) == inputs else inputs
        flags += (f"--shape {shlex.quote(f'{key}={shape}')}" for key in keys)
    flag_count = len(flags)
    while len(" ".join(flags)) > _MAX_FLAGS_LENGTH:
        flags.pop()
    omitted = f"{flag_count - len(flags)} more flags are omitted. " * (flag_count > len(flags))
    first, *others = dict.fromkeys(name for name, _ in open_axes)
    also = f", and {len(others)} more {'has' if len(others) == 1 else 'have'} open axes"
    return (
        f"input {first!r:.60} has the dynamic shape {_format_shape(axes[first]):.80}"
        f"{also if others else ''}. {omitted}Give each open axis a size or an inclusive range, or "
        f"pass --sample. Adjust the bounds in: {' '.join(flags)}"
    )


def _format_bounds(bounds: AxisBounds | str) -> str:
    if not isinstance(bounds, tuple):
        return str(bounds)
    return "..".join(map(str, dict.fromkeys(bounds)))


def _format_shape(shape: Sequence[AxisBounds | str]) -> str:
    return f"[{', '.join(map(_format_bounds, shape))}]"
