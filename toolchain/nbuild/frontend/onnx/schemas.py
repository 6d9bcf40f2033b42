"""ONNX's operator schemas: attribute defaults, type constraints and function bodies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import onnx
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from nbuild.frontend.onnx.limits import SUPPORTED_OPSETS
from nbuild.frontend.onnx.node import Attributes
from nbuild.frontend.onnx.tensors import encode_element_type, get_type_name
from nbuild.frontend.onnx.values import (
    ConcatenatedSequence,
    OnnxValue,
    StackedSequence,
    describe_value,
)
from nbuild.ir.dims import Dim
from nbuild.ir.dtypes import DType
from nbuild.ir.tensor import View

_UNBOUNDED_INPUT_COUNT = 2**31 - 1  # the `max_input` of a variadic operator


@dataclass(frozen=True)
class OperatorSchema:
    definition: Any  # an `OpSchema`, whose type stubs are incomplete
    opset: int

    @property
    def has_body(self) -> bool:
        return self.definition.has_function or self.definition.has_context_dependent_function

    @cached_property
    def is_outdated(self) -> bool:
        """True if the oldest supported opset has a newer definition of this operator."""
        oldest = SUPPORTED_OPSETS[0]
        if self.definition.domain or self.opset >= oldest:
            return False
        return onnx.defs.get_schema(self.definition.name, oldest).since_version > self.opset

    @cached_property
    def defaults(self) -> Attributes:
        values = ((name, each.default_value) for name, each in self.definition.attributes.items())
        return {name: value for name, value in values if value.type}

    @cached_property
    def _attribute_types(self) -> dict[str, int]:
        return {name: int(each.type) for name, each in self.definition.attributes.items()}

    @cached_property
    def _formal_inputs(self) -> list[tuple[str, str | None, set[str]]]:
        """For each input: its name, the type variable that it binds, and the allowed types."""
        return [
            (each.name, each.type_str if each.is_homogeneous else None, each.types)
            for each in self.definition.inputs
        ]

    def check_attributes(self, attributes: Attributes) -> None:
        for name, attribute in attributes.items():
            if name not in self._attribute_types:
                raise ValueError(
                    f"opset {self.opset} has no attribute {name!r:.80}; expected "
                    f"{', '.join(sorted(self._attribute_types)) or 'no attributes'}"
                )
            if attribute.type != self._attribute_types[name]:
                types = self._attribute_types[name], attribute.type
                expected, actual = map(onnx.AttributeProto.AttributeType.Name, types)
                raise TypeError(f"attribute {name!r} must have type {expected}; got {actual}")

    def check_inputs(self, inputs: Sequence[OnnxValue]) -> None:
        minimum, maximum = self.definition.min_input, self.definition.max_input
        if not minimum <= len(inputs) <= maximum:
            upper = " or more" if maximum == _UNBOUNDED_INPUT_COUNT else f" to {maximum}"
            raise ValueError(
                f"the input count must be {minimum}{upper * (maximum > minimum)} in opset "
                f"{self.opset}; got {len(inputs)}"
            )
        bindings: dict[str, DType] = {}
        for index, value in enumerate(inputs):
            if not isinstance(value, View):
                continue
            name, variable, allowed = self._formal_inputs[min(index, len(self._formal_inputs) - 1)]
            type_string = _format_tensor_type(value.dtype)
            if type_string not in allowed and f"optional({type_string})" not in allowed:
                raise TypeError(
                    f"input {name!r} cannot be {get_type_name(value.dtype)}; expected "
                    f"{_describe_types(allowed)}"
                )
            if variable and bindings.setdefault(variable, value.dtype) != value.dtype:
                raise TypeError(
                    f"input {name!r} must be {bindings[variable]}, as an earlier input of type "
                    f"{variable} is; got {value.dtype}"
                )

    def build_body(self, node: onnx.NodeProto, inputs: Sequence[OnnxValue]) -> onnx.FunctionProto:
        """Return the function that defines `node` in terms of other operators."""
        schema = self.definition
        if schema.has_function:
            version = self._select_version(schema.function_opset_versions)
            body = schema.get_function_with_opset_version(version)
        else:
            types = [_make_type_proto(value).SerializeToString() for value in inputs]
            version = self._select_version(schema.context_dependent_function_opset_versions)
            try:
                body = schema.get_context_dependent_function_with_opset_version(
                    version, node.SerializeToString(), types
                )
            except (InferenceError, ValidationError, RuntimeError) as error:
                raise ValueError(str(error).rpartition("] ")[2]) from error
        if not body:
            raise ValueError("ONNX defines no function body for these inputs and attributes")
        return onnx.FunctionProto.FromString(body)

    def _select_version(self, versions: Sequence[int]) -> int:
        return max((each for each in versions if each <= self.opset), default=min(versions))


@cache
def find_schema(domain: str, op_type: str, opset: int) -> OperatorSchema | None:
    """An operator newer than `opset`, as ONNX Runtime's optimizer writes, gets its first schema."""
    # A name that is not valid UTF-8 arrives as bytes.
    if isinstance(domain, str) and isinstance(op_type, str) and onnx.defs.has(op_type, domain):
        for version in range(opset, SUPPORTED_OPSETS.stop):
            if onnx.defs.has(op_type, version, domain):
                return OperatorSchema(onnx.defs.get_schema(op_type, version, domain), version)
    return None


@cache
def _format_tensor_type(dtype: DType) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(encode_element_type(dtype)).lower()})"


def _describe_types(type_strings: set[str]) -> str:
    names = (each[len("tensor(") : -1] for each in type_strings if each.startswith("tensor("))
    numpy_names = {"float": "float32", "double": "float64"}
    return (
        ", ".join(sorted(numpy_names.get(name, name) for name in names))
        or "a sequence or an optional"
    )


def _make_type_proto(value: OnnxValue) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, View):
        shape = [repr(n) if isinstance(n, Dim) else n for n in value.shape]
        return onnx.helper.make_tensor_type_proto(encode_element_type(value.dtype), shape)
    if isinstance(value, StackedSequence | ConcatenatedSequence):
        raise TypeError(f"an input is {describe_value(value)}")
    return onnx.helper.make_sequence_type_proto(_make_type_proto(next(iter(value.items), None)))
