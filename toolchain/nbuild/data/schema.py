"""Validates arrays against a model's inputs, and converts them if only rounding is lost."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from nbuild.data.arrays import NamedArrays
from nbuild.data.dtypes import is_float
from nbuild.errors import NbuildError
from nbuild.ir.dims import Extent, get_bounds
from nbuild.tables import format_suggestion


@dataclass(frozen=True)
class DynamicAxis:
    """An axis whose extent is known only at run time. Axes of one name have one extent."""

    index: int
    name: str  # for an output, it may be an expression
    low: int


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output of a model."""

    name: str
    shape: tuple[int, ...]  # the upper bounds
    dtype: np.dtype
    quantization: tuple[float, int] | None = None  # the scale and zero point of an int8 input
    dynamic_axes: tuple[DynamicAxis, ...] = ()

    @classmethod
    def from_extents(
        cls,
        name: str,
        extents: Sequence[Extent],
        dtype: np.dtype,
        quantization: tuple[float, int] | None = None,
    ) -> Self:
        bounds = [(max(low, 0), high) for low, high in map(get_bounds, extents)]
        dynamic_axes = tuple(
            DynamicAxis(index, repr(extents[index]), low)
            for index, (low, high) in enumerate(bounds)
            if low < high
        )
        return cls(name, tuple(int(high) for _, high in bounds), dtype, quantization, dynamic_axes)

    @property
    def is_real_valued(self) -> bool:
        return is_float(self.dtype) or self.quantization is not None

    @property
    def is_dynamic(self) -> bool:
        return bool(self.dynamic_axes)

    @property
    def min_shape(self) -> tuple[int, ...]:
        return self.resolve_shape({axis.name: axis.low for axis in self.dynamic_axes})

    @property
    def bounds(self) -> list[tuple[int, int]]:
        """The inclusive range of each axis."""
        return list(zip(self.min_shape, self.shape, strict=True))

    def resolve_shape(self, extents: Mapping[str, int]) -> tuple[int, ...]:
        """Return the shape for `extents`, by axis name. Other axes take their upper bound."""
        names = {axis.index: axis.name for axis in self.dynamic_axes if axis.name in extents}
        return tuple(extents[names[i]] if i in names else n for i, n in enumerate(self.shape))

    def accepts_shape(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.shape) and all(
            low <= extent <= high for extent, (low, high) in zip(shape, self.bounds, strict=True)
        )

    def format_shape(self) -> str:
        return f"[{', '.join(format_range(*bounds) for bounds in self.bounds)}]"

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype} {self.format_shape()})"


def format_range(low: int, high: int) -> str:
    return str(high) if low == high else f"{low}..{high}"


def collect_dim_bounds(specs: Iterable[TensorSpec]) -> dict[str, tuple[int, int]]:
    """Return the inclusive range of each dynamic axis, by name."""
    return {axis.name: spec.bounds[axis.index] for spec in specs for axis in spec.dynamic_axes}


@dataclass(frozen=True)
class InputSchema:
    """The inputs of a compiled model, and the other inputs of its file that a sample may have."""

    specs: Sequence[TensorSpec]
    constants: NamedArrays = field(default_factory=dict)  # fixed by --const
    ignored_names: Collection[str] = ()  # pruned by --outputs, or internal with --state
    adapt_samples: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None

    def convert_sample(self, values: Mapping[str, Any]) -> NamedArrays:
        """Return one array for each of `specs`, in their order."""
        self._check_names(values)
        return self._convert_values(values)

    def convert_samples(self, values: Mapping[str, Any]) -> list[NamedArrays]:
        """Like `convert_sample`, but each array may have several samples along its first axis."""
        self._check_names(values)
        values = self.adapt_samples(values) if self.adapt_samples else values
        arrays = {spec.name: _split_samples(values[spec.name], spec) for spec in self.specs}
        counts = {name: len(samples) for name, samples in arrays.items()}
        if len(set(counts.values())) > 1 or 0 in counts.values():
            actual = ", ".join(f"{count} of {name!r}" for name, count in counts.items())
            raise NbuildError(
                f"each input needs the same, nonzero number of samples; got {actual}."
            )
        return [
            self._convert_values({name: samples[index] for name, samples in arrays.items()})
            for index in range(max(counts.values(), default=1))
        ]

    def _convert_values(self, values: Mapping[str, Any]) -> NamedArrays:
        arrays = {spec.name: _convert_value(values[spec.name], spec) for spec in self.specs}
        first_uses: dict[str, tuple[int, str]] = {}
        for spec in self.specs:
            for axis in spec.dynamic_axes:
                extent = arrays[spec.name].shape[axis.index]
                use = f"{extent} on axis {axis.index} of {spec.name!r}"
                first_extent, first_use = first_uses.setdefault(axis.name, (extent, use))
                if extent != first_extent:
                    raise NbuildError(
                        f"the inputs disagree on {axis.name}: it is {first_use}, and {use}. "
                        "Pass the same extent for both."
                    )
        return arrays

    def _check_names(self, values: Mapping[str, Any]) -> None:
        names = [spec.name for spec in self.specs]
        if not isinstance(values, Mapping):
            raise NbuildError(
                f"the inputs must be a dictionary with the keys {names}, "
                f"not a {type(values).__name__}."
            )
        for name, value in values.items():
            if name in self.constants:
                _check_constant(name, np.ravel(value), np.ravel(self.constants[name]))
            elif name not in names and name not in self.ignored_names:
                hint = format_suggestion(str(name), names) if names else "It has no inputs."
                raise NbuildError(f"the model has no input {name!r}. {hint}")
        if missing := [str(spec) for spec in self.specs if spec.name not in values]:
            raise NbuildError(f"missing a value for the input {', '.join(missing)}.")


def _check_constant(name: str, actual: np.ndarray, expected: np.ndarray) -> None:
    if is_float(actual.dtype) and is_float(expected.dtype):
        narrower = min(actual.dtype, expected.dtype, key=lambda dtype: dtype.itemsize)
        actual, expected = actual.astype(narrower), expected.astype(narrower)
    sample_count = actual.size // max(expected.size, 1) or 1
    if not np.array_equal(actual, np.tile(expected, sample_count)):
        raise NbuildError(
            f"input {name!r} is fixed to another value by --const. "
            "Omit it, or build again with this value."
        )


def _to_array(value: Any, spec: TensorSpec) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:
        raise NbuildError(f"the value for input {spec} is not a rectangular array.") from None


def _split_samples(value: Any, spec: TensorSpec) -> Sequence[np.ndarray]:
    """Return the samples in `value`. Each may omit a leading axis of size 1."""
    array = _to_array(value, spec)
    batch_axes: list[tuple[int, ...]] = [(), (1,)] if spec.shape[:1] == (1,) else [()]
    for batch in batch_axes:
        if spec.accepts_shape(shape := (*batch, *array.shape)):
            return [array.reshape(shape)]
    for batch in batch_axes:
        if array.ndim and spec.accepts_shape(shape := (*batch, *array.shape[1:])):
            return list(array.reshape(len(array), *shape))
    return [array]  # `_convert_value` reports its shape


def _convert_value(value: Any, spec: TensorSpec) -> np.ndarray:
    array = _to_array(value, spec)
    if (array.shape, spec.shape) == ((1,), ()):
        array = array.reshape(spec.shape)
    if not spec.accepts_shape(array.shape):
        raise NbuildError(
            f"input {spec.name!r} must have the shape {spec.format_shape()}, "
            f"not {list(array.shape)}.{_suggest_shape_remedy(array.shape, spec)}"
        )
    return np.asarray(_cast_array(array, spec), order="C")


def _suggest_shape_remedy(shape: tuple[int, ...], spec: TensorSpec) -> str:
    if len(shape) != len(spec.shape):
        return ""
    extents = {axis.name: shape[axis.index] for axis in spec.dynamic_axes}
    if spec.resolve_shape(extents) == shape:
        return " Build again with a wider range in --dim or --shape."
    unmatched = Counter(high for low, high in spec.bounds if low == high) - Counter(shape)
    return "" if unmatched else " Its axes seem to be in another order: transpose it."


def _cast_array(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    if array.dtype == np.dtype("V2") and spec.dtype.name == "bfloat16":
        array = array.view(spec.dtype)  # .npy files store bfloat16 as two opaque bytes
    if array.dtype == spec.dtype:
        return array
    if array.dtype.kind not in "biu" and not is_float(array.dtype):
        raise NbuildError(f"input {spec} needs real numbers, not {array.dtype}.")
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype)
        is_lossy = (
            np.isinf(converted) != np.isinf(array) if is_float(spec.dtype) else converted != array
        )
    if is_lossy.any():
        raise NbuildError(
            f"input {spec} cannot represent the {array.dtype} value {array[is_lossy].flat[0]}. "
            f"Convert the array to {spec.dtype} as the model expects."
        )
    return converted
