"""The registry of operator handlers, and their calling convention.

A handler takes the node and the node's inputs, and returns the outputs. Its annotations declare
which inputs are optional and which are sequences. It raises ValueError, TypeError or IndexError for
an invalid attribute or input.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.tensors import check_supported_type
from nbuild.frontend.onnx.values import OnnxValue, describe_value
from nbuild.ir.dtypes import F32, get_compute_type
from nbuild.ir.tensor import View

HandlerFunction = Callable[..., OnnxValue | Sequence[OnnxValue]]
_Function = TypeVar("_Function", bound=HandlerFunction)


@dataclass(frozen=True)
class OperatorHandler:
    function: HandlerFunction
    restriction: str  # shown in docs/operators.md
    in_float32: bool  # 16-bit float inputs are cast to float32, and the results are cast back
    accepts_storage_types: bool  # constant inputs may have a storage-only type, such as int4

    def translate(self, node: OnnxNode, inputs: Sequence[OnnxValue]) -> Sequence[OnnxValue]:
        inputs = self._bind_inputs(inputs)
        tensors = [value for value in inputs if isinstance(value, View)]
        for tensor in () if self.accepts_storage_types else tensors:
            check_supported_type(tensor.dtype)
        if self.in_float32:
            inputs = [
                node.builder.cast(x, get_compute_type(x.dtype)) if isinstance(x, View) else x
                for x in inputs
            ]
        result = self.function(node, *inputs)
        outputs = result if isinstance(result, Sequence) else [result]
        if self.in_float32 and get_compute_type(tensors[0].dtype) == F32:
            # Only the store rounds, not the expression, so a pass may keep the result in float32.
            narrow = partial(node.builder.map, lambda value: value, dtype=tensors[0].dtype)
            return [narrow(y) if isinstance(y, View) and y.dtype == F32 else y for y in outputs]
        return outputs

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function, eval_str=True)

    def _bind_inputs(self, inputs: Sequence[OnnxValue]) -> Sequence[OnnxValue]:
        """Return the function's arguments, checked against its parameters and their annotations."""
        _, *parameters = self._signature.parameters.values()
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        required = [x for x in parameters if x.default is x.empty and x.kind != x.VAR_POSITIONAL]
        inputs = [*inputs, *[None] * (len(required) - len(inputs))]
        if len(inputs) > len(parameters) and all(x.kind != x.VAR_POSITIONAL for x in parameters):
            raise ValueError(
                f"only the first {len(parameters)} inputs are supported; got {len(inputs)}. "
                "Export the model without the others."
            )
        _, *arguments = self._signature.bind(None, *inputs).arguments.items()
        for name, argument in arguments:
            annotation = self._signature.parameters[name].annotation
            for value in argument if isinstance(argument, tuple) else (argument,):
                if not isinstance(value, annotation):
                    expected = "a tensor" if issubclass(View, annotation) else "a sequence"
                    raise TypeError(
                        f"input {name!r} must be {expected}; got {describe_value(value)}"
                    )
        return inputs


HANDLERS: dict[str, OperatorHandler] = {}


def register(
    *operators: str,
    restriction: str = "",
    in_float32: bool = False,
    accepts_storage_types: bool = False,
) -> Callable[[_Function], _Function]:
    """Make the decorated function the handler of `operators`."""

    def decorate(function: _Function) -> _Function:
        handler = OperatorHandler(function, restriction, in_float32, accepts_storage_types)
        HANDLERS.update(dict.fromkeys(operators, handler))
        return function

    return decorate
