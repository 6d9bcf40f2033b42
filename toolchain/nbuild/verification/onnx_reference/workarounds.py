"""Equivalent graph rewrites that avoid ONNX Runtime's inaccurate kernels and version limits."""

import math
from functools import cache

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, NodeProto, TensorProto, helper, inliner

from nbuild.frontend.onnx import structure
from nbuild.verification.onnx_reference.editing import NodeRewriter
from nbuild.verification.onnx_reference.nearest_resize import expand_nearest_resize

# For each integer product: the input index of its activations' zero point, or of the activations
# (None if it quantizes them itself), and the input indices of each weight and its zero point.
_INTEGER_PRODUCTS: dict[str, tuple[int | None, list[tuple[int, int]]]] = {
    "ConvInteger": (0, [(1, 3)]),
    "MatMulInteger": (0, [(1, 3)]),
    "QLinearConv": (2, [(3, 5)]),
    "QLinearMatMul": (2, [(3, 5)]),
    "com.microsoft.QLinearConv": (2, [(3, 5)]),
    "com.microsoft.QGemm": (2, [(3, 5)]),
    "com.microsoft.QAttention": (0, [(1, 7)]),
    "com.microsoft.MatMulIntegerToFloat": (0, [(1, 5)]),
    "com.microsoft.DynamicQuantizeMatMul": (None, [(1, 3)]),
    "com.microsoft.DynamicQuantizeLSTM": (None, [(1, 9), (2, 11)]),
}

# A sequential float32 sum of this many terms can be off by 1e-4, a third of the fp32 tolerance.
_LONG_SUM_TERMS = 4096
_REDUCTIONS = {"ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL1", "ReduceL2", "ReduceLogSum"}
_SPATIAL_MEANS = {"GlobalAveragePool", "InstanceNormalization"}  # without a float64 kernel


def apply_workarounds(model: ModelProto) -> bool:
    """Rewrite `model` in place, and return whether it changed."""
    modified = lower_versions(model)
    rewriter = NodeRewriter(model, "workaround")
    rewrites = (_convert_weights_to_uint8, _widen_long_sum, expand_nearest_resize)
    return modified | rewriter.rewrite_nodes(
        lambda node: any(rewrite(rewriter, node) for rewrite in rewrites)
    )


def lower_versions(model: ModelProto) -> bool:
    """Declare the newest IR version and opset that ONNX Runtime loads, if the model's are newer.

    Newer operators are expanded. ONNX Runtime still rejects those that have no function body, and
    the types and attributes that a newer opset added to an existing operator.
    """
    max_ir_version, max_opset = _find_supported_versions()
    modified = model.ir_version > max_ir_version
    model.ir_version = min(model.ir_version, max_ir_version)

    def list_newer_opsets() -> list[onnx.OperatorSetIdProto]:
        imports = [*model.opset_import, *(x for f in model.functions for x in f.opset_import)]
        return [
            x for x in imports if not structure.normalize_domain(x.domain) and x.version > max_opset
        ]

    if not list_newer_opsets():
        return modified
    operators = {
        node.op_type
        for node in structure.walk_nodes(model.graph.node)
        if not structure.normalize_domain(node.domain)
        and not onnx.defs.has(node.op_type, max_opset)
    }
    if function_ids := [("", operator) for operator in sorted(operators)]:
        typed = onnx.shape_inference.infer_shapes(model)
        typed.graph.value_info.extend(  # the inliner does not read the initializers' types
            helper.make_tensor_value_info(x.name, x.data_type, x.dims)
            for x in typed.graph.initializer
        )
        model.CopyFrom(
            inliner.inline_selected_functions(typed, function_ids, inline_schema_functions=True)
        )
        rewriter = NodeRewriter(model, "expanded")
        rewriter.rewrite_nodes(lambda node: _expand_log1p_or_expm1(rewriter, node))
    for opset in list_newer_opsets():
        opset.version = max_opset
    return True


def _expand_log1p_or_expm1(rewriter: NodeRewriter, node: NodeProto) -> bool:
    """They have no function body. In float64, the naive formulas are accurate enough."""
    if (operator := structure.get_operator_name(node)) not in ("Log1p", "Expm1"):
        return False
    emit, one = rewriter.emit_node, rewriter.emit_constant(np.float64(1))
    x = emit("Cast", node.input[0], to=TensorProto.DOUBLE)
    y = (
        emit("Log", emit("Add", x, one))
        if operator == "Log1p"
        else emit("Sub", emit("Exp", x), one)
    )
    emit("CastLike", y, node.input[0], output=node.output[0])
    return True


@cache
def _find_supported_versions() -> tuple[int, int]:
    """Return the newest (IR version, opset) that runs. ONNX Runtime has no API to query them.

    It accepts an opset before it has that opset's kernels, so the probe has operators that change
    in most versions.
    """
    graph = onnx.parser.parse_graph("""probe (float x) => (float y) {
        quantized = QuantizeLinear(x, x)
        y = Cast <to = 1> (quantized)
    }""")

    def can_load(ir_version: int, opset: int) -> bool:
        opsets = [helper.make_opsetid("", opset)]
        model = helper.make_model(graph, ir_version=ir_version, opset_imports=opsets)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
        except Exception:  # ONNX Runtime's errors share no narrower class
            return False
        return True

    ir_version = next(x for x in range(onnx.IR_VERSION, 0, -1) if can_load(x, 13))
    opsets = range(onnx.defs.onnx_opset_version(), 0, -1)
    return ir_version, next(x for x in opsets if can_load(ir_version, x))


def _convert_weights_to_uint8(rewriter: NodeRewriter, node: NodeProto) -> bool:
    """On x86 without VNNI, uint8 x int8 products saturate at 16 bits. uint8 x uint8 is exact."""
    if (operands := _INTEGER_PRODUCTS.get(structure.get_operator_name(node))) is None:
        return False

    def is_int8(index: int | None) -> bool:
        names = [] if index is None else node.input[index : index + 1]
        return any(rewriter.get_type(name).element_type == TensorProto.INT8 for name in names)

    def shift_to_uint8(name: str) -> str:
        if not name:
            return rewriter.emit_constant(np.uint8(128))
        wide = rewriter.emit_node("Cast", name, to=TensorProto.INT32)
        shifted = rewriter.emit_node("Add", wide, rewriter.emit_constant(np.int32(128)))
        return rewriter.emit_node("Cast", shifted, to=TensorProto.UINT8)

    activation_index, weights = operands
    indices = [index for pair in weights if any(map(is_int8, pair)) for index in pair]
    if not indices or is_int8(activation_index):
        return False
    node.input.extend([""] * (max(indices) + 1 - len(node.input)))
    for index in indices:
        node.input[index] = shift_to_uint8(node.input[index])
    rewriter.append_node(node)
    return True


def _widen_long_sum(rewriter: NodeRewriter, node: NodeProto) -> bool:
    """Compute a float32 sum of `_LONG_SUM_TERMS` or more terms in float64."""
    if _count_terms(rewriter, node) < _LONG_SUM_TERMS:
        return False
    if rewriter.get_type(node.input[0]).element_type != TensorProto.FLOAT:
        return False
    float_count = 1 if node.op_type in (*_REDUCTIONS, "CumSum") else len(node.input)
    for index, name in enumerate(node.input[:float_count]):
        node.input[index] = name and rewriter.emit_node("Cast", name, to=TensorProto.DOUBLE)
    output = node.output[0]
    if node.op_type in _SPATIAL_MEANS:
        result = _expand_spatial_mean(rewriter, node)
    else:
        result = node.output[0] = rewriter.make_name()
        rewriter.append_node(node)
    rewriter.emit_node("Cast", result, output=output, to=TensorProto.FLOAT)
    return True


def _count_terms(rewriter: NodeRewriter, node: NodeProto) -> float:
    """Return an upper bound on the terms of the node's sums, or 0 if it cannot be widened."""

    def count_elements(name: str, axes: slice = slice(None)) -> float:
        shape = rewriter.get_type(name).shape
        return math.inf if shape is None else math.prod(x or math.inf for x in shape[axes])

    operator = structure.get_operator_name(node)
    if operator in _REDUCTIONS:
        source, result = (rewriter.get_type(x).shape for x in (node.input[0], node.output[0]))
        if source is None or result is None or source.count(None) > result.count(None):
            return math.inf
        return math.prod(filter(None, source)) / math.prod(filter(None, result))
    if operator in _SPATIAL_MEANS and rewriter.get_type(node.input[0]).shape:
        return count_elements(node.input[0], slice(2, None))
    if operator == "CumSum":
        return count_elements(node.input[0])
    if operator in ("MatMul", "Gemm"):
        is_transposed = any(x.name == "transB" and x.i for x in node.attribute)
        is_vector = len(rewriter.get_type(node.input[1]).shape or ()) == 1
        axis = slice(-1, None) if is_transposed or is_vector else slice(-2, -1)
        return count_elements(node.input[1], axis)
    return 0


def _expand_spatial_mean(rewriter: NodeRewriter, node: NodeProto) -> str:
    emit = rewriter.emit_node
    # `node.output[0]` still has the original name, and the same rank as the input.
    spatial_rank = len(rewriter.get_type(node.output[0]).shape or ()) - 2
    axes = list(range(2, 2 + spatial_rank))

    def emit_mean(name: str) -> str:
        if rewriter.opset < 18:
            return emit("ReduceMean", name, axes=axes)
        return emit("ReduceMean", name, rewriter.emit_constant(np.array(axes, np.int64)))

    mean = emit_mean(node.input[0])
    if node.op_type == "GlobalAveragePool":
        return mean
    epsilon = next((x.f for x in node.attribute if x.name == "epsilon"), 1e-5)
    channel_shape = rewriter.emit_constant(np.array([-1] + [1] * spatial_rank, np.int64))
    scale, bias = (emit("Reshape", name, channel_shape) for name in node.input[1:])
    centered = emit("Sub", node.input[0], mean)
    variance = emit_mean(emit("Mul", centered, centered))
    deviation = emit("Sqrt", emit("Add", variance, rewriter.emit_constant(np.float64(epsilon))))
    return emit("Add", emit("Mul", emit("Div", centered, deviation), scale), bias)
