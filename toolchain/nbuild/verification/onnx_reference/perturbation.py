"""Perturbs an ONNX model, to measure how far rounding moves its outputs.

Noise runs multiply values by random factors near 1 wherever engines round. They come in antithetic
pairs: one multiplies by the factors, and the other divides by the same ones, so a value at a tie
falls on each side of it in some run.

Scale runs move each quantization scale by a millionth. That rounds a few values the other way, as
any two engines do, and in some models those few spread until the outputs differ by a fifth.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from nbuild.frontend.onnx import structure
from nbuild.verification.onnx_reference.editing import NodeRewriter, infer_types
from nbuild.verification.reference_runtime import OutputKind

# The largest relative error that is injected. Each exceeds that of a correct engine.
FP32_NOISE, FP16_NOISE = 2.0**-17, 2.0**-8
SCALE_SHIFT = 2.0**-20

# Their error scales with the terms that they add, so the operands are perturbed as well.
_WEIGHTED_SUMS = {
    *("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "FusedConv", "FusedGemm", "FusedMatMul"),
}
_SUMS = {
    *_WEIGHTED_SUMS,
    *("LSTM", "GRU", "RNN", "Attention"),
    *("AveragePool", "GlobalAveragePool", "ReduceSum", "ReduceMean", "CumSum", "DFT", "STFT"),
}
_APPROXIMATIONS = {
    *("Exp", "Log", "Pow", "Sin", "Cos", "Tanh", "Sigmoid", "Erf", "Gelu", "Elu", "Softplus"),
    *("Softmax", "LogSoftmax", "LayerNormalization", "InstanceNormalization", "Resize"),
}
# Implementations compute their small results as differences, which relative noise does not show.
_ABSOLUTE_APPROXIMATIONS = {
    *("Sigmoid", "HardSigmoid", "HardSwish", "Erf", "Gelu", "Elu", "Selu", "Celu", "Softplus"),
    *("Mish", "Log", "LogSoftmax", "Sin", "Cos", "LSTM", "GRU"),
    *("LayerNormalization", "InstanceNormalization", "GroupNormalization"),
}
# Noise shows their cancellation only if an earlier operator has injected it.
_ADDITIONS = {"Add", "Sub", "Sum", "Mean", "BatchNormalization"}
# Discontinuous operators. The result of a selection is a label or a mask, and not a magnitude.
_SELECTIONS = {
    *("ArgMax", "ArgMin", "Hardmax", "Sign", "NonZero", "NonMaxSuppression"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"),
}
_INDEX_AS_SECOND_OUTPUT = {"TopK", "MaxPool"}
_STEP_FUNCTIONS = {"Round", "Floor", "Ceil", "Mod", "ThresholdedRelu", "Shrink", "Range", "Unique"}
# Rounded values stay integers through these, and their sums are exact: durations, for instance.
_ROUNDINGS = {"Round", "Floor", "Ceil"}
_INTEGER_PRESERVING = {
    *("ReduceSum", "ReduceMax", "CumSum", "Clip", "Cast", "Identity", "Gather", "Slice"),
    *("Reshape", "Squeeze", "Unsqueeze", "Transpose"),
}
_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, *_HALF_TYPES)
_QUANTIZED_TYPES = (TensorProto.INT8, TensorProto.UINT8)
_QLINEAR_OUTPUT_SCALE_INDEX = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearSoftmax"), 3),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu"), 3),
    "QLinearConcat": 0,
    "QGemm": 7,
}
_SHIFTED_SCALE_INDEX = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6}


@dataclass(frozen=True)
class NoiseLevels:
    """The largest relative error to inject into each kind of value; 0 for none."""

    float32: float
    half: float = FP16_NOISE
    static_quantization: float = 2.0**-15
    dynamic_quantization: float = 2.0**-18


# A dynamic quantizer's scale is not a constant, so its input moves against the scale.
DYNAMIC_SCALE_SHIFT = NoiseLevels(0, 0, 0, SCALE_SHIFT)


def _get_rounded_input(node: NodeProto) -> int | None:
    """For a node that quantizes, return the index of a float input that moves its rounding."""
    if node.op_type.startswith(("QuantizeLinear", "DynamicQuantize")):
        return 0
    index = _QLINEAR_OUTPUT_SCALE_INDEX.get(node.op_type)
    return index if index is not None and any(node.input[index : index + 1]) else None


class DataflowAnalysis:
    """Classifies tensors by how the values of the model's inputs reach them."""

    def __init__(self, model: ModelProto, exact_names: Collection[str] = ()) -> None:
        """The inputs `exact_names` have the same bits in the engine, and so cause no near-tie."""
        self._types, self._exact_names = infer_types(model), exact_names
        self.integral_names: set[str] = set()  # floats that hold integers
        self.variable_names: set[str] = set()  # depends on an input's values
        self._magnitudes: set[str] = set()  # on a path with no selection
        self._discontinuous: set[str] = set()  # on a path with a discontinuous operator
        self._perturbed: set[str] = set()  # on a path with injected noise
        self.absolute_error_names: set[str] = set()  # may cancel, undetected by the noise runs
        self.has_quantization = False
        self._visit_graph(model.graph)

    def get_kind(self, name: str) -> OutputKind:
        if name in self._magnitudes:
            return "piecewise" if name in self._discontinuous else "continuous"
        is_discrete = name in self._discontinuous or not self._may_be_float(name)
        return "discrete" if is_discrete else "continuous"

    def list_decision_inputs(self, graph: GraphProto) -> list[str]:
        """Return the results in `graph` whose rounding error can change a later node by a step."""
        operands = {x for node in graph.node if self.is_discontinuous(node) for x in node.input}
        results = (name for node in graph.node for name in node.output if name in operands)
        return [name for name in results if name in self._magnitudes and self._may_be_float(name)]

    def is_discontinuous(self, node: NodeProto) -> bool:
        if not any(x in self._magnitudes and x not in self._exact_names for x in node.input):
            return False
        if node.op_type == "Cast":
            target = next(x.i for x in node.attribute if x.name == "to")
            return target not in _FLOAT_TYPES and self._may_be_float(node.input[0])
        if node.op_type in _INDEX_AS_SECOND_OUTPUT:
            return any(node.output[1:])
        return node.op_type in _SELECTIONS or node.op_type in _STEP_FUNCTIONS

    def _may_be_float(self, name: str) -> bool:
        return name not in self._types or self._types[name].element_type in _FLOAT_TYPES

    def _visit_graph(self, graph: GraphProto) -> None:
        for name in {value.name for value in graph.input} - structure.get_initializer_names(graph):
            self.variable_names.add(name)
            if self._may_be_float(name) or self._types[name].element_type in _QUANTIZED_TYPES:
                self._magnitudes.add(name)
        for node in graph.node:
            sources = set(node.input)
            for subgraph in structure.list_subgraphs(node):
                self._visit_graph(subgraph)
                sources.update(value.name for value in subgraph.output)
            if node.op_type not in ("Shape", "Size") and sources & self.variable_names:
                self._visit_node(node, sources)

    def _visit_node(self, node: NodeProto, sources: set[str]) -> None:
        self.variable_names.update(node.output)
        if node.op_type in _ROUNDINGS or (
            node.op_type in _INTEGER_PRESERVING and node.input[0] in self.integral_names
        ):
            self.integral_names.update(node.output)
        is_quantized = _get_rounded_input(node) is not None
        self.has_quantization |= is_quantized
        has_indices = node.op_type in _INDEX_AS_SECOND_OUTPUT
        if sources & self._discontinuous:
            self._discontinuous.update(node.output)
        elif self.is_discontinuous(node):
            self._discontinuous.update(node.output[has_indices:])
        is_inexact = is_quantized or node.op_type in _SUMS or node.op_type in _APPROXIMATIONS
        if node.op_type not in _SELECTIONS and (is_inexact or sources & self._magnitudes):
            self._magnitudes.update(node.output[:1] if has_indices else node.output)
        if is_inexact or sources & self._perturbed:
            self._perturbed.update(node.output)
        if (
            node.op_type in _ABSOLUTE_APPROXIMATIONS
            or (node.op_type in _ADDITIONS and sources.isdisjoint(self._perturbed))
            or (node.op_type not in _WEIGHTED_SUMS and sources & self.absolute_error_names)
        ):
            self.absolute_error_names.update(node.output)
        self.variable_names.discard("")


def shift_scales(model: ModelProto, random: np.random.Generator) -> None:
    """Move each constant output scale of `model` up or down by `SCALE_SHIFT`, in place."""
    nodes = model.graph.node
    scale_names = {
        node.input[_SHIFTED_SCALE_INDEX[node.op_type]]
        for node in nodes
        if node.op_type in _SHIFTED_SCALE_INDEX
    }
    constants = [(tensor.name, tensor) for tensor in model.graph.initializer]
    constants += [(x.output[0], x.attribute[0].t) for x in nodes if x.op_type == "Constant"]
    for name, tensor in constants:
        if name in scale_names and tensor.data_type == TensorProto.FLOAT:
            factor = np.float32(1 + random.choice([-SCALE_SHIFT, SCALE_SHIFT]))
            shifted = np.asarray(numpy_helper.to_array(tensor) * factor)
            tensor.CopyFrom(numpy_helper.from_array(shifted, tensor.name))


def inject_noise(
    model: ModelProto,
    dataflow: DataflowAnalysis,
    levels: NoiseLevels,
    is_inverse: bool = False,
    first_seed: int = 1,
) -> None:
    """Rewrite `model` in place. `is_inverse` selects the second model of the antithetic pair."""
    rewriter, seeds = NodeRewriter(model, "noise"), itertools.count(first_seed)
    emit = rewriter.emit_node

    def get_element_type(name: str) -> int:
        return rewriter.get_type(name).element_type or TensorProto.FLOAT

    def choose_noise(name: str) -> float:
        element_type = get_element_type(name)
        if not name or element_type not in (TensorProto.FLOAT, *_HALF_TYPES):
            return 0
        if element_type == TensorProto.FLOAT and name in dataflow.integral_names:
            return 0
        return levels.half if element_type in _HALF_TYPES else levels.float32

    def emit_noise(name: str, noise: float, element_type: int, output: str = "") -> str:
        value = emit("Cast", name, to=TensorProto.FLOAT)
        seed = float(next(seeds) * 7919)
        error = emit("RandomUniformLike", value, low=-noise, high=noise, seed=seed)
        if noise == FP32_NOISE:
            error = emit("Mul", error, _emit_inexact_mask(rewriter, value))
        factor = emit("Add", error, rewriter.emit_constant(np.float32(1)))
        result = emit("Div" if is_inverse else "Mul", value, factor)
        return emit("Cast", result, output=output, to=element_type)

    def perturb_node(node: NodeProto) -> bool:
        if dataflow.variable_names.isdisjoint(node.output):
            return False
        noise_by_input: dict[int, float] = {}
        if (index := _get_rounded_input(node)) is not None:
            is_dynamic = node.op_type.startswith("Dynamic")
            noise = levels.dynamic_quantization if is_dynamic else levels.static_quantization
            noise_by_input[index] = max(noise, choose_noise(node.input[index]))
        elif node.op_type in _SUMS or dataflow.is_discontinuous(node):
            for index, name in enumerate(node.input):
                if node.op_type in _SUMS or name in dataflow.variable_names:
                    noise_by_input[index] = choose_noise(name)
        for index, noise in noise_by_input.items():
            if noise:
                name = node.input[index]
                node.input[index] = emit_noise(name, noise, get_element_type(name))
        output = node.output[0]
        is_inexact = node.op_type in _SUMS or node.op_type in _APPROXIMATIONS
        if output_noise := choose_noise(output) if is_inexact else 0:
            node.output[0] = rewriter.make_name()
        rewriter.append_node(node)
        if output_noise:
            emit_noise(node.output[0], output_noise, get_element_type(output), output)
        return True

    rewriter.rewrite_nodes(perturb_node)


def _emit_inexact_mask(rewriter: NodeRewriter, value: str) -> str:
    """Emit 1 where `value` has more than 16 significant bits (Veltkamp's split), and else 0.

    Sums of shorter values, such as an integer filter on pixels, are exact in every engine.
    """
    emit = rewriter.emit_node
    scaled = emit("Mul", value, rewriter.emit_constant(np.float32(2**8 + 1)))
    leading_bits = emit("Sub", scaled, emit("Sub", scaled, value))
    remainder = emit("Abs", emit("Sub", value, leading_bits))
    is_inexact = emit("Greater", remainder, rewriter.emit_constant(np.float32(0)))
    return emit("Cast", is_inexact, to=TensorProto.FLOAT)
