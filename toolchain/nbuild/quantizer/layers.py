"""Groups ONNX nodes into the layers that nbuild runs as one int8 kernel each.

Tensors between layers are quantized; tensors within a layer are not. A weighted layer absorbs the
bias and batch norm that follow it, a weighted or arithmetic layer absorbs one Relu or Clip, and an
elementwise layer absorbs every node that is a function of its one input.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import onnx
from onnx import numpy_helper

from nbuild.frontend.onnx import structure
from nbuild.quantizer.calibration import TensorStatistics, ValueRange
from nbuild.quantizer.prepare import WEIGHTED_OPERATORS, get_attribute

_DATA_MOVEMENT = """Concat DepthToSpace Expand Flatten Gather GlobalMaxPool Identity MaxPool Pad
    Reshape Resize Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze""".split()  # noqa: SIM905
_ARITHMETIC = "Add AveragePool GlobalAveragePool Max Min Mul ReduceMean Sub Sum".split()  # noqa: SIM905
_ELEMENTWISE = """Abs Add BatchNormalization Celu Clip Div Elu Erf Gelu HardSigmoid HardSwish
    LeakyRelu Max Min Mish Mul Neg PRelu Pow Relu Selu Sigmoid Softplus Softsign Sub Swish
    Tanh""".split()  # noqa: SIM905

LayerKind = Literal["weighted", "arithmetic", "elementwise", "data_movement"]


@dataclass(eq=False)
class QuantizableLayer:
    kind: LayerKind
    nodes: list[onnx.NodeProto]
    inputs: list[str]
    outputs: list[str] = field(default_factory=list)
    clamp: ValueRange | None = None  # the bounds of a Relu or Clip that is its last node

    @property
    def first_node(self) -> onnx.NodeProto:
        return self.nodes[0]

    @property
    def name(self) -> str:
        return self.first_node.name


class LayerGraph:
    """The layers of a graph that can run in int8, in topological order."""

    def __init__(self, graph: onnx.GraphProto, statistics: Mapping[str, TensorStatistics]) -> None:
        self.statistics = statistics
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        # A consumer of None stands for a graph output.
        self.consumers: dict[str, list[onnx.NodeProto | None]] = defaultdict(list)
        for node in graph.node:
            for name in structure.list_operand_names(node):
                self.consumers[name].append(node)
        for value in graph.output:
            self.consumers[value.name].append(None)

        self.layers: list[QuantizableLayer] = []
        producers: dict[str, QuantizableLayer] = {}
        for node in graph.node:
            if node.domain or not all(name in statistics for name in node.output):
                continue
            layer = self._extend_layer(node, producers) or self._start_layer(node)
            producers |= dict.fromkeys(node.output, layer) if layer else {}
        for name, layer in producers.items():
            if any(consumer not in layer.nodes for consumer in self.consumers[name]):
                layer.outputs.append(name)
        self.weighted = [layer for layer in self.layers if layer.kind == "weighted"]

    def select_int8_layers(self, weighted: Collection[QuantizableLayer]) -> list[QuantizableLayer]:
        """Return the `weighted` layers, and the weightless ones on paths between them.

        Quantizing a layer that leads only to outputs or float layers would only lose accuracy.
        """
        downstream, quantized_names = [], set[str]()
        for layer in self.layers:
            if layer in weighted or (
                layer.kind != "weighted" and quantized_names.intersection(layer.inputs)
            ):
                downstream.append(layer)
                quantized_names.update(layer.outputs)
        selected, required_names = [], set[str]()
        for layer in reversed(downstream):
            if layer in weighted or required_names.intersection(layer.outputs):
                selected.append(layer)
                required_names.update(layer.inputs)
        return selected[::-1]

    def _list_variable_inputs(self, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(name for name in names if name and name not in self.initializers))

    def _extend_layer(
        self, node: onnx.NodeProto, producers: Mapping[str, QuantizableLayer]
    ) -> QuantizableLayer | None:
        """Append `node` to the layer that produces its input if they fuse, and return it."""
        inputs = self._list_variable_inputs(node.input)
        for layer in (producers[name] for name in inputs if name in producers):
            if layer.kind == "elementwise":
                is_unary = all(
                    name in layer.inputs or producers.get(name) is layer for name in inputs
                )
                can_fuse = is_unary and node.op_type in _ELEMENTWISE
            elif (
                layer.kind == "data_movement" or layer.clamp or self.consumers[inputs[0]] != [node]
            ):
                can_fuse = False
            elif can_fuse := len(inputs) == 1 and node.op_type in ("Relu", "Clip"):
                layer.clamp = self._get_clamp_bounds(node)
            else:
                is_affine = node.op_type in ("Add", "BatchNormalization") and len(inputs) == 1
                can_fuse = is_affine and layer.kind == "weighted"
            if can_fuse:
                layer.nodes.append(node)
                return layer
        return None

    def _start_layer(self, node: onnx.NodeProto) -> QuantizableLayer | None:
        """Return a new layer that begins with `node`, or None if `node` stays in float."""
        operator, inputs = node.op_type, self._list_variable_inputs(node.input)
        kind: LayerKind
        if operator in WEIGHTED_OPERATORS and self._has_usable_weights(node):
            kind = "weighted"
        elif operator in _DATA_MOVEMENT and self._is_data_movement(node):
            kind, inputs = "data_movement", inputs if operator == "Concat" else [node.input[0]]
        elif operator in _ELEMENTWISE and len(inputs) == 1:
            kind = "elementwise"
        elif operator in _ARITHMETIC and (operator != "ReduceMean" or self._is_spatial_mean(node)):
            kind = "arithmetic"
        else:
            return None
        if not inputs or not all(name in self.statistics for name in inputs):
            return None
        self.layers.append(QuantizableLayer(kind, [node], inputs))
        return self.layers[-1]

    def _has_usable_weights(self, node: onnx.NodeProto) -> bool:
        if node.op_type == "MatMul":
            return True
        has_matrix_bias = any(
            name in self.initializers and len(self.initializers[name].dims) != 1
            for name in node.input[2:]
        )
        return self._list_variable_inputs(node.input) == [node.input[0]] and not has_matrix_bias

    def _is_data_movement(self, node: onnx.NodeProto) -> bool:
        return node.op_type != "Pad" or self._get_scalar_input(node, 2, 0) == 0

    def _is_spatial_mean(self, node: onnx.NodeProto) -> bool:
        """Return whether a ReduceMean is a 2D pooling, and not part of a layer norm."""
        axes = get_attribute(node, "axes", [])
        for name in self.initializers.keys() & node.input[1:]:
            axes += numpy_helper.to_array(self.initializers[name]).tolist()
        return (
            len(axes) == 2
            and node.input[0] in self.statistics
            and self.statistics[node.input[0]].rank == 4
        )

    def _get_clamp_bounds(self, node: onnx.NodeProto) -> ValueRange:
        if node.op_type == "Relu":
            return 0, math.inf
        return self._get_scalar_input(node, 1, -math.inf), self._get_scalar_input(node, 2, math.inf)

    def _get_scalar_input(self, node: onnx.NodeProto, index: int, default: float) -> float:
        """Return the value of an optional scalar input, or NaN if it is not constant."""
        if not (name := "".join(node.input[index : index + 1])):
            return default
        tensor = self.initializers.get(name)
        return math.nan if tensor is None else numpy_helper.to_array(tensor).item()
