"""Derives the specs of a graph's inputs and outputs."""

from nbuild.data.schema import TensorSpec
from nbuild.ir.dtypes import I8
from nbuild.ir.graph import Graph
from nbuild.ir.ops import Map
from nbuild.ir.tensor import Tensor


def make_input_specs(graph: Graph) -> list[TensorSpec]:
    return [
        TensorSpec.from_extents(x.name, x.shape, x.dtype, _find_quantization(x, graph))
        for x in graph.inputs
    ]


def make_output_specs(graph: Graph) -> list[TensorSpec]:
    outputs = zip(graph.output_names, graph.outputs, strict=True)
    return [TensorSpec.from_extents(name, view.shape, view.dtype) for name, view in outputs]


def _find_quantization(tensor: Tensor, graph: Graph) -> tuple[float, int] | None:
    """Return the scale and zero point that dequantize an int8 input, if they are unique."""
    if tensor.dtype != I8:
        return None
    copies, parameters = {tensor}, set[tuple[float, int]]()
    for op in graph.ops:
        if not isinstance(op, Map) or not op.inputs or op.inputs[0].tensor not in copies:
            continue
        if op.is_copy:
            copies.add(op.output.tensor)
        elif op.expr.op == "dequantize":
            _, scale, zero_point = op.expr.args
            if not (scale.op == zero_point.op == "const" and scale.value > 0):
                return None
            parameters.add((float(scale.value), int(zero_point.value)))
    return parameters.pop() if len(parameters) == 1 else None
