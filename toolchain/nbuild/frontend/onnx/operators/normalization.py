"""The normalization operators."""

from onnx import TensorProto

from nbuild.frontend.common import normalization
from nbuild.frontend.common.axes import align_parameter, check_min_rank
from nbuild.frontend.common.elementwise import sqrt
from nbuild.frontend.common.movement import reshape_axes
from nbuild.frontend.common.normalization import apply_affine, compute_moments, standardize
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.registry import register
from nbuild.frontend.onnx.tensors import decode_element_type
from nbuild.ir.dims import require_static
from nbuild.ir.dtypes import F64, get_compute_type
from nbuild.ir.tensor import View


def _cast_to_stash_type(node: OnnxNode, x: View) -> View:
    """Return `x` in float32 or float64, whichever is at least as precise as `stash_type`."""
    is_float64 = decode_element_type(node.get("stash_type", TensorProto.FLOAT)) == F64
    return node.builder.cast(x, F64 if is_float64 else get_compute_type(x.dtype))


@register("BatchNormalization", in_float32=True)
def batch_norm(
    node: OnnxNode, x: View, scale: View, bias: View, mean: View, variance: View
) -> list[View]:
    builder, running_moments = node.builder, []
    scale, bias, mean, variance = (builder.cast(v, x.dtype) for v in (scale, bias, mean, variance))
    if node.get("training_mode"):
        momentum, previous_moments = node["momentum"], (mean, variance)
        batch_moments = compute_moments(builder, x, [0, *range(2, x.rank)])
        mean, variance = (builder.reshape(each, scale.shape) for each in batch_moments)
        running_moments = [
            builder.map(lambda old, new: old * momentum + new * (1 - momentum), *pair)
            for pair in zip(previous_moments, (mean, variance), strict=True)
        ]
    result = normalization.batch_norm(builder, x, scale, bias, mean, variance, node["epsilon"])
    return [result, *running_moments]


@register("InstanceNormalization", "GroupNormalization", in_float32=True)
def group_norm(node: OnnxNode, x: View, scale: View, bias: View) -> View:
    check_min_rank("X", x, 2)
    builder, channels = node.builder, x.shape[1]
    if "num_groups" not in node.attributes and scale.size != 1:
        channels = builder.require_equal(channels, scale.size, "X has {} channels, and scale {}")
    channels = require_static(channels)
    x = x.with_extent(1, channels)
    groups = node.get("num_groups", channels)
    if groups < 1 or channels % groups:
        raise ValueError(
            f"num_groups must be a positive divisor of the {channels} channels; got {groups}"
        )
    grouped = reshape_axes(builder, x, 1, 2, (groups, channels // groups))
    normalized = standardize(builder, _cast_to_stash_type(node, grouped), 2, node["epsilon"])
    normalized = builder.cast(normalized, x.dtype)
    if scale.size == channels:  # before opset 21, GroupNormalization has one scale per group
        normalized = builder.reshape(normalized, x.shape)
    scale = align_parameter("scale", scale, 1, normalized.rank)
    bias = align_parameter("bias", bias, 1, normalized.rank)
    return builder.reshape(apply_affine(builder, normalized, scale, bias), x.shape)


@register("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_norm(node: OnnxNode, x: View, scale: View, bias: View | None = None) -> list[View]:
    builder, axis = node.builder, node.get_axis(x.rank, default=-1)
    epsilon, subtracts_mean = node.get("epsilon", 1e-5), node.op_type == "LayerNormalization"
    x = _cast_to_stash_type(node, x)
    normalized = standardize(builder, x, axis, epsilon, subtracts_mean)
    outputs = [builder.cast(apply_affine(builder, normalized, scale, bias), scale.dtype)]
    if subtracts_mean and len(node.outputs) > 1:
        mean, variance = compute_moments(builder, x, range(axis, x.rank))
        inverse_deviation = builder.map(lambda v: 1 / sqrt(v + epsilon), variance)
        stash_type = decode_element_type(node["stash_type"])
        outputs += [builder.cast(each, stash_type) for each in (mean, inverse_deviation)]
    return outputs


@register("LpNormalization", in_float32=True)
def lp_norm(node: OnnxNode, x: View) -> View:
    return normalization.lp_normalize(node.builder, x, node.get_axis(x.rank), node["p"])


@register("LRN", in_float32=True)
def local_response_norm(node: OnnxNode, x: View) -> View:
    size = node.get_positive("size")
    alpha, beta, bias = node["alpha"] / size, node["beta"], node["bias"]
    return normalization.local_response_norm(node.builder, x, size, alpha, beta, bias)
