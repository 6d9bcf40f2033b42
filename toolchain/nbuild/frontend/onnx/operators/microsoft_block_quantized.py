"""The com.microsoft operators on block-quantized weights of 2, 4 or 8 bits."""

from nbuild.arithmetic import ceil_div
from nbuild.frontend.common.constants import arange
from nbuild.frontend.common.elementwise import add_all
from nbuild.frontend.common.indexing import take
from nbuild.frontend.common.matmul import matmul
from nbuild.frontend.common.movement import reshape_axes
from nbuild.frontend.common.quantization import expand_blocks
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.registry import register
from nbuild.frontend.onnx.tensors import widen_storage_type
from nbuild.ir.builder import Builder
from nbuild.ir.dtypes import F32, U8
from nbuild.ir.expr import call, cast
from nbuild.ir.tensor import View, constant

_WIDENED_WEIGHTS = "the weights are widened, so the bundle is larger than the model file"


def _decode_bits(node: OnnxNode) -> int:
    if (bits := node.get("bits", 4)) not in (2, 4, 8):
        raise ValueError(f"bits must be 2, 4 or 8; got {bits}")
    return bits


def _unpack_bytes(builder: Builder, packed: View, bits: int) -> View:
    """Split each byte along the last axis into its values, least significant first."""
    values = builder.map(
        lambda byte, index: call("shr", byte, index * bits) & (1 << bits) - 1,
        packed.unsqueeze(-1),
        arange(8 // bits, U8),
    )
    return reshape_axes(builder, values, packed.rank - 1, packed.rank + 1)


def _dequantize_as_floats(builder: Builder, x: View, scales: View, zero_points: View) -> View:
    """Unlike the IR's `dequantize`, this accepts zero points of any type."""
    return builder.map(lambda v, s, z: (cast(v, F32) - cast(z, F32)) * s, x, scales, zero_points)


@register("com.microsoft.MatMulNBits", in_float32=True, restriction=_WIDENED_WEIGHTS)
def matmul_n_bits(
    node: OnnxNode, x: View, packed: View, scales: View, zero_points: View | None = None,
    group_indices: View | None = None, bias: View | None = None,
) -> View:  # fmt: skip
    if group_indices:
        raise ValueError(f"g_idx must be absent; got shape {list(group_indices.shape)}")
    builder, bits, block_size = node.builder, _decode_bits(node), node.get_positive("block_size")
    inner_size, column_count = node["K"], node["N"]
    blocks_shape = column_count, ceil_div(inner_size, block_size)
    quantized = builder.reshape(_unpack_bytes(builder, packed, bits), (*blocks_shape, block_size))
    if zero_points:
        zero_points = builder.reshape(zero_points, (column_count, zero_points.size // column_count))
        if zero_points.dtype == U8:
            zero_points = _unpack_bytes(builder, zero_points, bits)
        zero_points = zero_points.slice(1, 0, blocks_shape[1]).unsqueeze(2)
    else:
        zero_points = constant(1 << bits - 1, U8)
    scales = builder.reshape(scales, (*blocks_shape, 1))
    weights = _dequantize_as_floats(builder, quantized, scales, zero_points)
    weights = reshape_axes(builder, weights, 1, 3).slice(1, 0, inner_size)
    return add_all(builder, matmul(builder, x, weights.move_axis(1, 0)), bias)


@register(
    "com.microsoft.GatherBlockQuantized", accepts_storage_types=True, restriction=_WIDENED_WEIGHTS
)
def gather_block_quantized(
    node: OnnxNode, table: View, indices: View, scales: View, zero_points: View | None = None
) -> View:
    builder, default_zero_point = node.builder, 0
    axis, block_size = node.get_axis(table.rank, "quantize_axis", 1), node.get("block_size", 128)
    if table.dtype == U8:
        bits = _decode_bits(node)
        table, default_zero_point = _unpack_bytes(builder, table, bits), 1 << bits - 1
        if zero_points:
            zero_points = _unpack_bytes(builder, zero_points, bits)
            zero_points = zero_points.slice(axis, 0, scales.shape[axis])
    zero_points = zero_points or constant(default_zero_point, U8).broadcast(scales.shape)
    parameters = (
        expand_blocks(builder, each, table, axis, block_size)
        for each in (scales, widen_storage_type("zero_points", zero_points))
    )
    weights = _dequantize_as_floats(builder, widen_storage_type("data", table), *parameters)
    return take(builder, weights, node.get_axis(table.rank, "gather_axis", 0), indices)
