"""The values that ONNX nodes exchange: tensors, sequences, and None for an absent optional."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from nbuild.ir.tensor import View


@dataclass(frozen=True)
class TensorSequence:
    """An ONNX sequence. Its length is known at build time, so it never appears in the IR."""

    items: tuple[View, ...]


@dataclass(frozen=True)
class StackedSequence:
    """A sequence of run-time length: `items`, and then the rows of `stack`."""

    items: tuple[View, ...]
    stack: View


@dataclass(frozen=True)
class ConcatenatedSequence:
    """A sequence of run-time length whose items differ on `axis`, concatenated along it."""

    tensor: View
    axis: int


OnnxValue: TypeAlias = View | TensorSequence | StackedSequence | ConcatenatedSequence | None


def describe_value(value: OnnxValue) -> str:
    if isinstance(value, View):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, StackedSequence):
        return "a sequence of run-time length, which can only be indexed or concatenated"
    if isinstance(value, ConcatenatedSequence):
        return "a sequence of run-time length and shapes, which can only be concatenated"
    return "no value" if value is None else f"a sequence of {len(value.items)} tensors"


def require_tensors(name: str, values: Sequence[OnnxValue]) -> list[View]:
    for value in values:
        if not isinstance(value, View):
            raise TypeError(f"{name} must be tensors; got {describe_value(value)}")
    return [value for value in values if isinstance(value, View)]


def list_types(values: Sequence[OnnxValue]) -> list[object]:
    """Return the nesting, ranks and dtypes of `values`, in a comparable form."""
    kinds = (x.axis if isinstance(x, ConcatenatedSequence) else type(x) for x in values)
    return [*kinds, *([(y.rank, y.dtype) for y in flatten_values([x])] for x in values)]


def flatten_values(values: Sequence[OnnxValue]) -> list[View]:
    values = [x.tensor if isinstance(x, ConcatenatedSequence) else x for x in values]
    items = [y for x in values if x for y in (x.items if isinstance(x, TensorSequence) else [x])]
    return require_tensors("the values that a subgraph takes and gives", items)


def unflatten_values(template: Sequence[OnnxValue], tensors: Iterator[View]) -> list[OnnxValue]:
    """Consume `tensors` into values with the nesting of `template`."""

    def rebuild_value(value: OnnxValue) -> OnnxValue:
        if isinstance(value, TensorSequence):
            return TensorSequence(tuple(next(tensors) for _ in value.items))
        if isinstance(value, ConcatenatedSequence):
            return ConcatenatedSequence(next(tensors), value.axis)
        return value and next(tensors)

    return list(map(rebuild_value, template))
