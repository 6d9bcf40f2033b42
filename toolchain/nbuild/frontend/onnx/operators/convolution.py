"""Conv and ConvTranspose."""

from nbuild.frontend.common import convolution
from nbuild.frontend.common.axes import check_min_rank, check_rank
from nbuild.frontend.common.windows import compute_transposed_geometry
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.operators.windows import (
    decode_geometry,
    decode_kernel_shape,
    decode_padding_mode,
    decode_per_axis,
    decode_window,
)
from nbuild.frontend.onnx.registry import register
from nbuild.ir.tensor import View, check_size


@register("Conv", in_float32=True)
def conv(node: OnnxNode, x: View, weights: View, bias: View | None = None) -> View:
    _check_ranks(x, weights)
    geometry = decode_geometry(node, x.shape[2:], decode_kernel_shape(node, weights))
    groups = node.get_positive("group", 1)
    return convolution.conv(node.builder, x, weights, bias, geometry, groups, node.zero_paddings)


@register("ConvTranspose", in_float32=True)
def conv_transpose(node: OnnxNode, x: View, weights: View, bias: View | None = None) -> View:
    _check_ranks(x, weights)
    groups, channels, rank = node.get_positive("group", 1), weights.shape[0], x.rank - 2
    if channels % groups:
        raise ValueError(f"group must divide the {channels!r} input channels of W; got {groups}")
    window, output_size = compute_transposed_geometry(
        node.builder,
        x.shape[2:],
        *decode_window(node, rank, decode_kernel_shape(node, weights)),
        decode_padding_mode(node),
        decode_per_axis(node, "output_padding", rank, 0),
        _decode_output_size(node, rank),
    )
    check_size(node.outputs[0], (x.shape[0], groups * weights.shape[1], *output_size), x.dtype)
    return convolution.conv_transpose(node.builder, x, weights, bias, window, output_size, groups)


def _check_ranks(x: View, weights: View) -> None:
    check_min_rank("X", x, 3)
    check_rank("W", weights, x.rank)


def _decode_output_size(node: OnnxNode, rank: int) -> tuple[int, ...]:
    """Some exporters include the batch and channel axes in `output_shape`."""
    output_shape = node.get("output_shape", [])
    if 0 < len(output_shape) < rank:
        raise ValueError(f"output_shape must have {rank} spatial lengths; got {output_shape}")
    return tuple(output_shape[-rank:])
