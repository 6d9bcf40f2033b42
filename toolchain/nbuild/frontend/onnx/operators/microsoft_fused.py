"""The fused com.microsoft operators that ONNX Runtime's optimizer writes."""

from collections.abc import Sequence

from nbuild.frontend.common import activations
from nbuild.frontend.common.axes import check_rank
from nbuild.frontend.common.constants import generate_indices
from nbuild.frontend.common.elementwise import add_all, apply_scale
from nbuild.frontend.common.indexing import take
from nbuild.frontend.common.matmul import matmul
from nbuild.frontend.common.normalization import apply_affine, standardize
from nbuild.frontend.common.quantization import dequantize
from nbuild.frontend.onnx.node import OnnxNode, check_given_together
from nbuild.frontend.onnx.operators.convolution import conv
from nbuild.frontend.onnx.operators.elementwise import FORMULA_ATTRIBUTES, FORMULAS
from nbuild.frontend.onnx.operators.matmul import translate_gemm
from nbuild.frontend.onnx.registry import register
from nbuild.ir.dtypes import I32
from nbuild.ir.expr import call, clamp
from nbuild.ir.tensor import View, constant

_ACTIVATIONS = {**FORMULAS, "Clip": clamp}


def _apply_activation(node: OnnxNode, x: View, parameters: Sequence[float]) -> View:
    if not (name := node.get("activation")):
        return x
    if name not in _ACTIVATIONS:
        raise ValueError(
            f"activation must be an elementwise operator, such as Relu or Clip; got {name!r}"
        )
    return node.builder.map(lambda v: _ACTIVATIONS[name](v, *parameters), x)


@register("com.microsoft.FusedConv", in_float32=True)
def fused_conv(
    node: OnnxNode, x: View, weights: View, bias: View | None = None, residual: View | None = None
) -> View:
    total = add_all(node.builder, conv(node, x, weights, bias), residual)
    return _apply_activation(node, total, node.get("activation_params", ()))


@register("com.microsoft.FusedGemm", in_float32=True)
def fused_gemm(node: OnnxNode, a: View, b: View, c: View | None = None) -> View:
    names = FORMULA_ATTRIBUTES.get(node.get("activation"), ())
    parameters = [node[f"activation_{name}"] for name in names]
    return _apply_activation(node, translate_gemm(node, a, b, c), parameters)


@register("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul", in_float32=True)
def fused_matmul(node: OnnxNode, a: View, b: View) -> View:
    def transpose_operand(x: View, name: str) -> View:
        x = x.move_axis(0, -2) if node.get(f"transBatch{name}") else x
        return x.move_axis(-1, -2) if node.get(f"trans{name}") and x.rank > 1 else x

    product = matmul(node.builder, transpose_operand(a, "A"), transpose_operand(b, "B"))
    return apply_scale(node.builder, product, node.get("alpha", 1))


@register(*(f"com.microsoft.{prefix}Gelu" for prefix in ("", "Bias", "Fast")), in_float32=True)
def bias_gelu(node: OnnxNode, x: View, bias: View | None = None) -> View:
    builder, is_approximate = node.builder, node.op_type == "FastGelu"
    return builder.map(lambda v: activations.gelu(v, is_approximate), add_all(builder, x, bias))


@register("com.microsoft.QuickGelu")
def quick_gelu(node: OnnxNode, x: View) -> View:
    return node.builder.map(lambda v: activations.swish(v, node.get("alpha", 1.702)), x)


def _normalize_rows(
    node: OnnxNode, x: View, gamma: View, beta: View | None, subtracts_mean: bool = True
) -> View:
    rows = standardize(node.builder, x, x.rank - 1, node.get("epsilon", 1e-12), subtracts_mean)
    return apply_affine(node.builder, rows, gamma, beta)


@register("com.microsoft.SkipLayerNormalization", in_float32=True)
def skip_layer_norm(
    node: OnnxNode, x: View, skip: View, gamma: View, beta: View | None = None,
    bias: View | None = None,
) -> list[View | None]:  # fmt: skip
    if node.has_output(1) or node.has_output(2):
        raise ValueError(
            f"the training outputs mean and inv_std_var must be absent; got {node.outputs[1:3]}"
        )
    total = add_all(node.builder, x, bias, skip)
    subtracts_mean = node.op_type == "SkipLayerNormalization"
    return [_normalize_rows(node, total, gamma, beta, subtracts_mean), None, None, total]


@register("com.microsoft.SkipSimplifiedLayerNormalization", in_float32=True)
def skip_rms_norm(
    node: OnnxNode, x: View, skip: View, gamma: View, bias: View | None = None
) -> list[View | None]:
    return skip_layer_norm(node, x, skip, gamma, None, bias)


@register("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    node: OnnxNode, input_ids: View, segment_ids: View | None, word_embedding: View,
    position_embedding: View, segment_embedding: View | None, gamma: View, beta: View,
    mask: View | None = None, position_ids: View | None = None,
) -> list[View]:  # fmt: skip
    check_given_together(segment_ids=segment_ids, segment_embedding=segment_embedding)
    check_rank("input_ids", input_ids, 2)
    builder, (batch_size, sequence_length) = node.builder, input_ids.shape
    total = add_all(
        builder,
        take(builder, word_embedding, 0, input_ids),
        take(
            builder,
            position_embedding,
            0,
            position_ids or generate_indices(builder, sequence_length),
        ),
        segment_ids and segment_embedding and take(builder, segment_embedding, 0, segment_ids),
    )
    lengths = constant(0, I32).broadcast((batch_size,))
    if mask:
        is_token = builder.cast(builder.map(lambda v: call("eq", v, 1), mask), I32)
        lengths = builder.reduce(is_token, "add", [1]).index(1, 0)
    return [_normalize_rows(node, total, gamma, beta), lengths, total]


@register("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    node: OnnxNode, input_ids: View, segment_ids: View | None, *others: View | None
) -> list[View]:
    if len(others) != 16:
        raise ValueError(f"the input count must be 18; got {len(others) + 2}")
    tables, mask, scales, zero_points = others[:5], others[5], others[6:11], others[11:]
    words, positions, segments, gamma, beta = (
        table and scale and dequantize(node.builder, table, scale, zero_point)
        for table, scale, zero_point in zip(tables, scales, zero_points, strict=True)
    )
    if not (words and positions and gamma and beta):
        required = {"word_embedding": words, "position_embedding": positions, "gamma": gamma}
        missing = next((name for name, value in required.items() if not value), "beta")
        raise TypeError(f"the required input {missing} or its scale is missing")
    return embed_layer_norm(
        node, input_ids, segment_ids, words, positions, segments, gamma, beta, mask
    )
