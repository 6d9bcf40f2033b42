"""Tensors are dense storage; views are strided access patterns over them.

Reshape, transpose, slice and broadcast are arithmetic on a view's strides, and cost nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nbuild.errors import NbuildError
from nbuild.ir.dims import (
    Extent,
    Symbol,
    collect_symbols,
    divide_exactly,
    divide_polynomials,
    get_bounds,
    is_always_less,
    is_static,
    require_static,
)
from nbuild.ir.dtypes import DType
from nbuild.ir.quantization import QuantizedArray
from nbuild.ir.shapes import (
    Permutation,
    Shape,
    broadcast_shapes,
    compute_dense_strides,
    get_max_shape,
    invert_permutation,
    require_static_shape,
)

MAX_TENSOR_BYTES = 2 << 30


@dataclass(eq=False)
class Tensor:
    """Dense row-major storage, allocated for the upper bounds of its shape.

    A constant has `data`, or `quant` if the model stores it as integers. Then `data` is filled in
    only if something reads the real values.
    """

    name: str
    shape: Shape
    dtype: DType
    data: np.ndarray | None = None
    quant: QuantizedArray | None = None
    is_mutable: bool = False  # it may be written again after a read

    def __post_init__(self) -> None:
        check_size(self.name, self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"{self.name}:{self.dtype}{list(self.shape)}"

    @property
    def size(self) -> Extent:
        return math.prod(self.shape)

    @property
    def max_size(self) -> int:
        return math.prod(get_max_shape(self.shape))

    @property
    def nbytes(self) -> int:
        """An upper bound, if the shape is dynamic."""
        return self.max_size * self.dtype.itemsize

    @property
    def is_constant(self) -> bool:
        return self.data is not None or self.quant is not None

    def view(self) -> View:
        return View(self, self.shape, compute_dense_strides(self.shape))


@dataclass(frozen=True)
class View:
    """Element `i` of the view is element `offset + dot(i, strides)` of the tensor."""

    tensor: Tensor
    shape: Shape
    strides: Shape
    offset: Extent = 0

    def __post_init__(self) -> None:
        # Axes of length one get stride zero, so that equal access patterns compare equal.
        strides = tuple(
            0 if n in (0, 1) else s for n, s in zip(self.shape, self.strides, strict=True)
        )
        object.__setattr__(self, "strides", strides)

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Extent:
        return math.prod(self.shape)

    @property
    def max_size(self) -> int:
        return math.prod(get_max_shape(self.shape))

    @property
    def is_static(self) -> bool:
        return is_static((*self.shape, *self.strides, self.offset))

    @property
    def symbols(self) -> frozenset[Symbol]:
        return collect_symbols((*self.shape, *self.strides, self.offset))

    @property
    def is_constant(self) -> bool:
        """Whether its values are known. It may repeat them a run-time number of times."""
        return self.tensor.is_constant and (self.is_static or self.unbroadcast().is_static)

    @property
    def is_dense(self) -> bool:
        """Whether it accesses consecutive elements in order."""
        return self.size == 0 or self.strides == compute_dense_strides(self.shape)

    @property
    def has_dense_rows(self) -> bool:
        return self.size == 0 or self.shape[-1:] in ((), (1,)) or self.strides[-1] == 1

    @property
    def covers_tensor(self) -> bool:
        """Whether it accesses each element of the tensor exactly once."""
        return self.size == self.tensor.size and self.permute(self.get_memory_order()).is_dense

    @property
    def array(self) -> np.ndarray:
        """The values of a constant, without a copy."""
        if self.size == 0:
            return np.empty(get_max_shape(self.shape), self.dtype)
        if self.tensor.data is None and self.tensor.quant:
            self.tensor.data = self.tensor.quant.dequantize()
        assert self.tensor.data is not None, f"{self.tensor} is not a constant"
        return self.apply_to_array(self.tensor.data)

    @property
    def quantized_array(self) -> QuantizedArray | None:
        """The integers of a quantized constant. Each parameter has this view's rank."""
        if not (quant := self.tensor.quant):
            return None

        def select_parameter(values: np.ndarray) -> np.ndarray:
            parameter = constant(values).broadcast(self.tensor.shape)
            view = self.compose_view(self.tensor.view(), parameter)
            return view.unbroadcast().array if view else self.apply_to_array(parameter.array)

        parameters = map(select_parameter, (quant.scale, quant.zero_point))
        return QuantizedArray(self.apply_to_array(quant.values), *parameters)

    @property
    def channel_values(self) -> np.ndarray | None:
        """The values of a constant that varies only along the last axis, or else None."""
        if not self.is_constant or any(self.strides[:-1]):
            return None
        return self.unbroadcast().array.ravel()

    def apply_to_array(self, data: np.ndarray) -> np.ndarray:
        """This view of `data`, an array with the tensor's shape."""
        raw, width = np.ascontiguousarray(data).reshape(-1).view(np.uint8), data.itemsize
        strides = tuple(stride * width for stride in require_static_shape(self.strides))
        offset = require_static(self.offset) * width
        return np.ndarray(require_static_shape(self.shape), data.dtype, raw.data, offset, strides)

    def get_memory_order(self) -> Permutation:
        """The axes from the largest stride to the smallest. Zero-stride axes keep their index."""
        strided_axes = [axis for axis, stride in enumerate(self.strides) if stride]
        ordered = iter(sorted(strided_axes, key=lambda axis: -_get_magnitude(self.strides[axis])))
        return tuple(next(ordered) if stride else axis for axis, stride in enumerate(self.strides))

    def allocate_like(self, dtype: DType) -> View:
        """A new tensor with this shape, and with its axes in the same order in memory."""
        order = self.get_memory_order()
        tensor = Tensor(self.tensor.name, self.permute(order).shape, dtype)
        return tensor.view().permute(invert_permutation(order))

    def permute(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(xs[axis] for axis in order) for xs in (self.shape, self.strides))
        return View(self.tensor, shape, strides, self.offset)

    def move_axis(self, source: int, destination: int) -> View:
        order = list(range(self.rank))
        order.insert(destination % self.rank, order.pop(source))
        return self.permute(order)

    def slice(self, axis: int, start: Extent, count: Extent, step: int = 1) -> View:
        """The caller guarantees what the bounds of run-time extents leave open."""
        shape, strides = list(self.shape), list(self.strides)
        ends = (start, start + (count - 1) * step) if is_always_less(0, count) else ()
        if any(is_always_less(end, 0) or is_always_less(shape[axis] - 1, end) for end in ends):
            raise IndexError(
                f"a slice of {count} elements from {start} by {step} is outside "
                f"[0, {shape[axis] - 1}] on axis {axis}"
            )
        offset = self.offset + start * strides[axis] if count else 0
        shape[axis], strides[axis] = count, strides[axis] * step
        return View(self.tensor, tuple(shape), tuple(strides), offset)

    def index(self, axis: int, position: Extent) -> View:
        """Select one index of `axis`, and remove that axis."""
        kept = [other for other in range(self.rank) if other != axis % self.rank]
        return self.slice(axis, position, 1).permute(kept)

    def with_extent(self, axis: int, extent: Extent) -> View:
        """`extent` must equal the current one at run time."""
        shape = list(self.shape)
        shape[axis] = extent
        return replace(self, shape=tuple(shape))

    def flip(self, axis: int) -> View:
        return self.slice(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def unsqueeze(self, axis: int) -> View:
        at = axis % (self.rank + 1)
        shape, strides = self.shape, self.strides
        return replace(
            self, shape=(*shape[:at], 1, *shape[at:]), strides=(*strides[:at], 0, *strides[at:])
        )

    def broadcast(self, shape: Sequence[Extent]) -> View:
        shape = tuple(shape)
        if broadcast_shapes(self.shape, shape) != shape:
            raise ValueError(f"shape {list(self.shape)} does not broadcast to {list(shape)}")
        return replace(self, shape=shape, strides=(0,) * (len(shape) - self.rank) + self.strides)

    def unbroadcast(self) -> View:
        """Shrink each zero-stride axis to length one."""
        shape = (
            n if stride or n == 0 else 1 for n, stride in zip(self.shape, self.strides, strict=True)
        )
        return replace(self, shape=tuple(shape))

    def try_reshape(self, shape: Sequence[Extent]) -> View | None:
        """The same access pattern in another shape, or None where strides cannot express it."""
        shape = tuple(shape)
        if math.prod(shape) != self.size:
            raise ValueError(f"shape {list(self.shape)} cannot be reshaped to {list(shape)}")
        if self.size == 0:
            return View(self.tensor, shape, compute_dense_strides(shape))
        (merged,) = coalesce_axes([self])
        segments = list(zip(merged.shape, merged.strides, strict=True))
        strides: list[Extent] = []
        remaining: Extent = 1
        stride: Extent = 0
        for length in reversed(shape):
            if remaining == 1 and length != 1:
                remaining, stride = segments.pop()
            if (quotient := divide_exactly(remaining, length)) is None:
                return None
            strides.append(stride)
            remaining, stride = quotient, stride * length
        return View(self.tensor, shape, tuple(reversed(strides)), self.offset)

    def compose_view(self, cover: View, companion: View) -> View | None:
        """The view of `companion`'s tensor that corresponds elementwise to this view.

        `cover` covers this view's tensor, and corresponds elementwise to `companion`. The result is
        None where strides cannot express it.
        """
        return self.rebase(companion.permute(cover.get_memory_order()))

    def rebase(self, storage: View) -> View | None:
        """This view after the tensor's elements are relocated, in order, to `storage`."""
        (storage,) = coalesce_axes([storage])
        if storage.rank == 1:
            strides = tuple(stride * storage.strides[0] for stride in self.strides)
            offset = storage.offset + self.offset * storage.strides[0]
            return View(storage.tensor, self.shape, strides, offset)
        units = compute_dense_strides(storage.shape)
        first = _unravel_offset(self.offset, storage.shape)
        # Each axis of this view must move along one axis of `storage`, and stay within it.
        low, high, new_strides = list(first), list(first), list[Extent]()
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride == 0:
                new_strides.append(0)
                continue
            steps = enumerate(divide_exactly(stride, unit) for unit in units)
            axis, step = next((axis, step) for axis, step in steps if step is not None)
            if get_bounds(step)[0] < 0 < get_bounds(step)[1]:
                return None
            (low if get_bounds(step)[0] < 0 else high)[axis] += step * (length - 1)
            new_strides.append(step * storage.strides[axis])
        # Only the totals are decidable if a run-time extent can be zero.
        for start, end, length in zip(low, high, storage.shape, strict=True):
            if not start == end == 0 and not (
                is_always_less(-1, start) and is_always_less(end, length)
            ):
                return None
        offset = storage.offset + sum(i * s for i, s in zip(first, storage.strides, strict=True))
        return View(storage.tensor, self.shape, tuple(new_strides), offset)


def _unravel_offset(offset: Extent, shape: Shape) -> list[Extent]:
    """Indices with the row-major position `offset`. Dynamic ones may be out of range."""
    indices = []
    for unit in compute_dense_strides(shape):
        if unit == 0:
            index: Extent = 0
        elif is_static((offset, unit)):
            index, offset = offset // unit, offset % unit
        else:
            index, offset = divide_polynomials(offset, unit)
            if is_always_less(offset, 0):
                index, offset = index - 1, offset + unit
        indices.append(index)
    return indices


def _get_magnitude(extent: Extent) -> int:
    return max(map(abs, get_bounds(extent)))


def constant(
    values: np.typing.ArrayLike, dtype: DType | None = None, name: str = "constant"
) -> View:
    data = np.asarray(values, dtype, order="C")
    return Tensor(name, data.shape, data.dtype, data).view()


def check_size(name: str, shape: Sequence[Extent], dtype: DType) -> None:
    max_shape = get_max_shape(shape)
    if any(length < 0 for length in max_shape):
        raise NbuildError(f"tensor {name!r} has a negative size: {list(shape)}")
    nbytes = math.prod(max(length, 1) for length in max_shape) * dtype.itemsize
    if nbytes > MAX_TENSOR_BYTES:
        remedy = "Check the model and --shape."
        if max_shape != tuple(shape):
            remedy = "Lower the upper bounds in --dim, --shape or --max-extent."
        raise NbuildError(
            f"tensor {name!r} of shape {list(max_shape)} is too large: {nbytes / 2**30:,.1f} GiB, "
            f"and the limit is {MAX_TENSOR_BYTES >> 30} GiB. {remedy}"
        )


def coalesce_axes(views: Iterable[View], axes: int | None = None) -> list[View]:
    """Merge adjacent axes among the first `axes`, wherever every view's strides allow it."""
    views = list(views)
    axes = views[0].rank if axes is None else axes
    shape: list[Extent] = []
    strides: list[Shape] = []
    for axis, length in enumerate(views[0].shape[:axes]):
        if length == 1:
            continue
        inner = tuple(view.strides[axis] for view in views)
        if shape and strides[-1] == tuple(stride * length for stride in inner):
            length *= shape.pop()
            strides.pop()
        shape.append(length)
        strides.append(inner)
    return [
        replace(
            view,
            shape=(*shape, *view.shape[axes:]),
            strides=(*(each[index] for each in strides), *view.strides[axes:]),
        )
        for index, view in enumerate(views)
    ]
