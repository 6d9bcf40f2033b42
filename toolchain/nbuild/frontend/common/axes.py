"""Validates axes and ranks, and adds, removes and moves the axes of a view without a copy."""

from collections.abc import Sequence

from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent, is_static
from nbuild.ir.tensor import View


def normalize_axis(axis: int, rank: int, name: str = "axis") -> int:
    """Return `axis` in [0, rank). `name` is the parameter that an error reports."""
    if not -rank <= axis < rank:
        raise IndexError(f"{name} must be in [{-rank}, {rank - 1}] for rank {rank}; got {axis}")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int) -> list[int]:
    result = [normalize_axis(axis, rank, "axes") for axis in axes]
    if len(set(result)) != len(result):
        raise ValueError(f"axes must be distinct; got {list(axes)}")
    return result


def check_rank(name: str, x: View, expected: int) -> None:
    if x.rank != expected:
        raise ValueError(f"{name} must have rank {expected}; got shape {list(x.shape)}")


def check_min_rank(name: str, x: View, minimum: int) -> None:
    if x.rank < minimum:
        raise ValueError(f"{name} must have rank {minimum} or more; got shape {list(x.shape)}")


def check_shape_equals(name: str, x: View, expected: Sequence[Extent]) -> None:
    if x.shape != tuple(expected):
        raise ValueError(f"{name} must have shape {list(expected)}; got {list(x.shape)}")


def require_shape(builder: Builder, name: str, x: View, expected: Sequence[Extent]) -> View:
    """Return `x` with the shape `expected`. Run-time extents are compared at run time."""
    for axis, pair in enumerate(zip(expected, x.shape, strict=False)):
        if x.rank == len(expected) and not is_static(pair):
            builder.require_equal(*pair, f"{name} must have length {{}} on axis {axis}; got {{}}")
            x = x.with_extent(axis, expected[axis])
    check_shape_equals(name, x, expected)
    return x


def broadcast_to(builder: Builder, name: str, x: View, shape: Sequence[Extent]) -> View:
    """As `View.broadcast`. A run-time extent of `x` must equal its counterpart at run time."""
    if x.rank <= len(shape) and not is_static((*x.shape, *shape)):
        pairs = zip(x.shape, shape[len(shape) - x.rank :], strict=True)
        x = require_shape(builder, name, x, [1 if old == 1 else new for old, new in pairs])
    return x.broadcast(shape)


def extend_rank(x: View, rank: int) -> View:
    """Append axes of length one until `x` has `rank`."""
    while x.rank < rank:
        x = x.unsqueeze(-1)
    return x


def squeeze_axes(x: View, axes: Sequence[int]) -> View:
    """Remove `axes`, which are non-negative and have length one."""
    return x.permute([axis for axis in range(x.rank) if axis not in axes])


def orient_vector(vector: View, axis: int, rank: int) -> View:
    """Return `vector` along `axis` of a view of `rank`, whose other axes have length one."""
    return extend_rank(vector, rank).move_axis(0, axis)


def align_parameter(name: str, parameter: View, axis: int, rank: int) -> View:
    """Make a per-tensor or per-axis `parameter` broadcast along `axis` of a tensor of `rank`."""
    if parameter.size == 1:
        return View(parameter.tensor, (), (), parameter.offset)
    check_rank(name, parameter, 1)
    return extend_rank(parameter, rank - axis)


def to_channels_last(x: View) -> View:
    check_min_rank("an image (batch, channels and spatial axes)", x, 3)
    return x.move_axis(1, -1)


def to_channels_first(x: View) -> View:
    return x.move_axis(-1, 1)
