"""A handler's interface to its node: decodes the attributes and the constant inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
import onnx

from nbuild.frontend.common.axes import normalize_axis
from nbuild.frontend.common.constants import MAX_TABLE_ELEMENTS
from nbuild.frontend.common.shape_values import ShapeValues, UnboundedExtentError
from nbuild.frontend.common.windows import ZeroPaddings
from nbuild.frontend.onnx.limits import MAX_RANK
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent, is_static
from nbuild.ir.tensor import View

Attributes: TypeAlias = Mapping[str, onnx.AttributeProto]

_MAX_INTEGER_LIST_LENGTH = 1 << 20
_MAX_RUNTIME_LIST_LENGTH = 256


class NotConstantError(Exception):
    """A value that determines a shape is not known at build time."""

    def __init__(self, value: View) -> None:
        self.value = value


class UnboundedSizeError(NotConstantError):
    """A size is not known at build time, and has no upper bound."""


@dataclass(frozen=True)
class OnnxNode:
    op_type: str
    opset: int
    attributes: Attributes  # including the defaults of its schema
    outputs: Sequence[str]
    shape_values: ShapeValues
    zero_paddings: ZeroPaddings

    @property
    def builder(self) -> Builder:
        return self.shape_values.builder

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise ValueError(f"the required attribute {name!r} is missing")
        try:
            return decode_attribute(self.attributes[name])
        except UnicodeDecodeError as error:
            raise ValueError(f"{name} must be UTF-8 text; got {error.object!r:.80}") from error

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.attributes else default

    def get_choice(self, name: str, *choices: str) -> str:
        """Return a string attribute. The first of `choices` is the default."""
        value = self.get(name) or choices[0]
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r:.80}")
        return value

    def get_positive(self, name: str, default: int | None = None) -> int:
        value = self[name] if default is None else self.get(name, default)
        if value < 1:
            raise ValueError(f"{name} must be positive; got {value}")
        return value

    def get_axis(self, rank: int, name: str = "axis", default: int | None = None) -> int:
        """Return an axis attribute, in [0, rank)."""
        axis = self[name] if default is None else self.get(name, default)
        return normalize_axis(axis, rank, name)

    def get_integers(self, name: str, value: View | None) -> list[int] | None:
        """Return a list that is an attribute in older opsets, and the input `value` in newer."""
        return self.get(name) if value is None else read_integers(name, value)

    def get_extents(
        self, name: str, value: View | None, saturates: bool = False
    ) -> list[Extent] | None:
        """As `get_integers`, for a list that may be computed at run time."""
        return (
            self.get(name) if value is None else self.read_extents(name, value, saturates=saturates)
        )

    def read_extents(
        self,
        name: str,
        value: View,
        max_count: int = _MAX_INTEGER_LIST_LENGTH,
        saturates: bool = False,
    ) -> list[Extent]:
        """Return the elements of the input `name`. A shape needs `bound_extent` of them."""
        if not is_static(value.shape):
            raise ValueError(f"{name} must have a static shape; got {list(value.shape)}")
        if value.is_constant or not value.size:
            return [*read_integers(name, value, max_count)]
        _check_element_count(name, value, min(max_count, _MAX_RUNTIME_LIST_LENGTH))
        return self.shape_values.read_extents(value, saturates)

    def read_extent(self, name: str, value: View) -> Extent:
        if value.size != 1:
            raise ValueError(f"{name} must have one element; got shape {list(value.shape)}")
        return self.read_extents(name, value)[0]

    def read_shape(self, name: str, value: View) -> list[Extent]:
        """Return the elements of the input `name`, each non-negative and bounded."""
        return list(map(self.bound_extent, self.read_extents(name, value, MAX_RANK)))

    def bound_extent(self, extent: Extent) -> Extent:
        """Return `extent` for use in a shape, bounded by the graph or by --max-extent."""
        try:
            return self.shape_values.bound_extent(extent)
        except UnboundedExtentError:
            value = self.builder.evaluate_extents([extent])
            raise UnboundedSizeError(value) from None

    def define_extent(self, count: View, low: int, high: int | None) -> Extent:
        """Return the extent that the int64 scalar `count` holds. No `high` means --max-extent."""
        high = self.shape_values.max_extent if high is None else high
        if high is None:
            raise UnboundedSizeError(count)
        return self.builder.define_extent(count, self.shape_values.make_unique_name(), low, high)

    def align_inputs(self, *inputs: View, skipped_axis_count: int = 0) -> list[View]:
        """Broadcast the run-time extents of `inputs` against each other."""
        return self.shape_values.broadcaster.align_views(self.builder, inputs, skipped_axis_count)

    def has_output(self, index: int) -> bool:
        return index < len(self.outputs) and bool(self.outputs[index])

    def as_operator(self, op_type: str, defaults: Mapping[str, Any] = {}) -> Self:
        """Return this node for the handler of `op_type`, with `defaults` for absent attributes."""
        added = {name: onnx.helper.make_attribute(name, value) for name, value in defaults.items()}
        return replace(self, op_type=op_type, attributes={**added, **self.attributes})


def decode_attribute(attribute: onnx.AttributeProto) -> Any:
    match value := onnx.helper.get_attribute_value(attribute):
        case bytes():
            return value.decode()
        case [bytes(), *_]:
            return [each.decode() for each in value]
    return value


def require_constant(name: str, value: View) -> np.ndarray:
    """Return the elements of the input `name`, or raise NotConstantError."""
    if not (value.is_constant and value.is_static) and value.size:
        raise NotConstantError(value)
    _check_element_count(name, value, MAX_TABLE_ELEMENTS)
    return value.array


def read_scalar(name: str, value: View) -> Any:
    elements = require_constant(name, value)
    if value.size != 1:
        raise ValueError(f"{name} must have one element; got shape {list(value.shape)}")
    return elements.item()


def read_integer(name: str, value: View) -> int:
    return int(read_scalar(name, value))


def read_integers(name: str, value: View, max_count: int = _MAX_INTEGER_LIST_LENGTH) -> list[int]:
    _check_element_count(name, value, max_count)
    return [int(each) for each in require_constant(name, value).flat]


def _check_element_count(name: str, value: View, limit: int) -> None:
    if value.max_size > limit:
        raise ValueError(f"{name} has {value.max_size:,} elements, and the limit is {limit:,}")


def check_given_together(**inputs: View | None) -> None:
    """Raise ValueError if only some of the optional `inputs` are present."""
    present = [name for name, value in inputs.items() if value]
    if 0 < len(present) < len(inputs):
        raise ValueError(
            f"{' and '.join(inputs)} must be given together; got only {', '.join(present)}"
        )
