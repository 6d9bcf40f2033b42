"""Lays out each microkernel's constants in the order in which it reads them."""

import math
from collections.abc import Sequence

import numpy as np

from nbuild.backends.neon.isa.multiply_accumulate import DOT_DEPTH
from nbuild.backends.neon.kernels.base import Microkernel
from nbuild.backends.neon.kernels.channelwise import (
    ChannelwiseKernel,
    DepthwiseKernel,
    Int8DepthwiseKernel,
)
from nbuild.backends.neon.kernels.gemm import GemmKernel, MatrixWeights, split_into_lanes
from nbuild.backends.neon.kernels.resample import ResampleKernel
from nbuild.backends.neon.kernels.tiles import Tiling, ValidTaps
from nbuild.backends.neon.kernels.winograd import (
    WinogradInputKernel,
    WinogradOutputKernel,
    WinogradTransformKernel,
)
from nbuild.backends.neon.toom_cook import WinogradAxes
from nbuild.ir.dims import require_static
from nbuild.ir.dtypes import F32, I32, I64
from nbuild.ir.tensor import View, constant

_TABLE_PADDING = 16  # elements, so that a full panel can be loaded at the last channel


def pack_operands(
    kernel: Microkernel, tiling: Tiling, accumulator_offsets: np.ndarray | int
) -> dict[str, View]:
    """Return the kernel's operands by C parameter name, without those of its epilogue.

    `accumulator_offsets` are the epilogue's, and are added to the accumulators' initial values.
    """
    operands = _pack_constants(kernel, tiling, accumulator_offsets)
    is_folded = isinstance(kernel, WinogradInputKernel) and kernel.op.is_folded
    if is_folded or tiling.list_guarded_columns(tiling.config.pixel_count):
        values = np.full(_TABLE_PADDING, kernel.padding_value, kernel.input.dtype)
        operands["padding_vector"] = constant(values)
    return operands


def _pack_constants(
    kernel: Microkernel, tiling: Tiling, accumulator_offsets: np.ndarray | int
) -> dict[str, View]:
    match kernel:
        case GemmKernel():
            return _pack_gemm(kernel, tiling, accumulator_offsets)
        case Int8DepthwiseKernel():
            return _pack_int8_depthwise(kernel, tiling, accumulator_offsets)
        case DepthwiseKernel():
            return _pack_depthwise(kernel, tiling)
        case WinogradInputKernel():
            return _pack_coefficients(kernel) | _make_padding_row(kernel, tiling)
        case WinogradOutputKernel(is_integer=True):
            values = kernel.op.conv.inputs[2].array + accumulator_offsets
            return {"initial_values": constant(np.pad(values, (0, 3)).astype(I32))}
        case WinogradOutputKernel():
            return _pack_coefficients(kernel)
        case ResampleKernel():
            tables = {"indices": kernel.indices, "weights": kernel.weights}
            return {
                name: constant(view.array.ravel()) if view.is_constant else view
                for name, view in tables.items()
            }
    return {}


def _pack_gemm(kernel: GemmKernel, tiling: Tiling, offsets: np.ndarray | int) -> dict[str, View]:
    weights, space = kernel.weights, kernel.space
    initial_values = constant(np.zeros(tiling.lane_count), kernel.accumulator_type)
    if isinstance(weights, MatrixWeights):
        return {"weights": weights.matrix, "initial_values": initial_values}
    filters = weights.filters.array
    if weights.winograd_axes:
        filters = _transform_filters(filters, weights.winograd_axes)
    filters = filters.reshape(
        -1, space.window_row_count, space.window.size[-1], require_static(kernel.depth)
    )
    if weights.bias and kernel.folds_zero_point:
        terms = _compute_zero_point_terms(filters, kernel.input_zero_point, tiling.tap_sets)
        initial_values = _fold_zero_point(
            weights.bias.array + offsets, terms, kernel.corrects_padding_rows
        )
    elif weights.bias and weights.has_bias:
        padded = np.pad(weights.bias.array, (0, tiling.lane_count))
        initial_values = constant(padded, kernel.accumulator_type)
    return {"weights": _pack_panels(kernel, tiling, filters), "initial_values": initial_values}


def _pack_panels(kernel: GemmKernel, tiling: Tiling, filters: np.ndarray) -> View:
    """Pack `[channels, rows, taps, depth]` as `[panels, rows, steps, channels, lane depth]`."""
    instruction, panel_channels = kernel.instruction, tiling.config.channel_count
    lane_count, group_count = len(kernel.lane_starts), kernel.channel_group_count
    steps = [
        (tap, lane)
        for block in range(0, lane_count, kernel.lanes_per_block)
        for tap in kernel.tap_order
        for lane in range(block, min(block + kernel.lanes_per_block, lane_count))
    ]
    taps, lanes = np.array(steps).T
    source = split_into_lanes(filters, instruction.lane_depth)
    source = source.reshape(group_count, -1, *source.shape[1:])
    panel_size = require_static(kernel.get_panel_weight_count(tiling.config))
    starts = range(0, require_static(tiling.channels_per_channel_group), panel_channels)
    shape = (group_count, len(starts), panel_size)
    packed = np.zeros(shape, instruction.element_type)
    for index, start in enumerate(starts):
        panel = np.moveaxis(source[:, start : start + panel_channels][..., taps, lanes, :], 1, 3)
        if padding := -panel.shape[3] % tiling.lane_count:
            panel = np.pad(panel, [(0, 0)] * 3 + [(0, padding), (0, 0)])
        if instruction.emulates_dot:  # each channel's first pair, then each one's second pair
            panel = panel.reshape(*panel.shape[:-2], -1, 4, 2, 2).swapaxes(-2, -3)
        size = math.prod(panel.shape[1:])
        packed[:, index, :size] = panel.reshape(group_count, size)
    return constant(packed.reshape(-1))


def _transform_filters(filters: np.ndarray, axes: WinogradAxes) -> np.ndarray:
    """Return G g G^T, `[points, channels * depth]`."""
    matrix = np.kron(*(axis.compute_filter_matrix() for axis in axes)).astype(F32)
    by_tap = filters.astype(F32, copy=False).transpose(1, 2, 0, 3).reshape(matrix.shape[1], -1)
    return matrix @ by_tap


def _compute_zero_point_terms(
    filters: np.ndarray, zero_point: int, tap_sets: Sequence[ValidTaps]
) -> np.ndarray:
    """Return the zero point's contribution to the sums, `[rows, tap sets, channels]`."""
    by_tap = filters.sum(3, I64) * zero_point
    return np.stack([by_tap[..., list(taps)].sum(2).T for taps in tap_sets], 1)


def _fold_zero_point(bias: np.ndarray, terms: np.ndarray, appends_terms: bool) -> View:
    """Return the initial values, `[tap sets, channels]`.

    With `appends_terms`, `terms` follows them, for a padding row to add back.
    """
    tables = bias - terms.sum(0, keepdims=True)
    tables = np.concatenate([tables, terms]) if appends_terms else tables
    return constant(np.pad(tables.ravel(), (0, _TABLE_PADDING)).astype(I32))


def _pack_depthwise(kernel: DepthwiseKernel, tiling: Tiling) -> dict[str, View]:
    """Weights are `[panels, rows, taps, channels]`."""
    channel_count, panel_channels = kernel.channel_count, tiling.config.channel_count
    padding = -channel_count % panel_channels
    filters = kernel.filters.array.reshape(channel_count, -1).astype(kernel.accumulator_type)
    panels = np.pad(filters, [(0, padding), (0, 0)]).reshape(-1, panel_channels, filters.shape[1])
    bias = constant(np.pad(kernel.bias.array, (0, padding)), kernel.accumulator_type)
    return {"weights": constant(panels.swapaxes(1, 2).flatten()), "initial_values": bias}


def _pack_int8_depthwise(
    kernel: Int8DepthwiseKernel, tiling: Tiling, offsets: np.ndarray | int
) -> dict[str, View]:
    """Weights are `[panels, row groups, taps, channels, rows of a group]`."""
    space, panel_channels = kernel.space, kernel.PANEL_CHANNELS
    filters = kernel.filters.array.reshape(kernel.channel_count, space.window_row_count, -1, 1)
    terms = _compute_zero_point_terms(filters, kernel.input_zero_point, tiling.tap_sets)
    group_size = DOT_DEPTH if kernel.uses_sdot else 1
    padding = (-kernel.channel_count % panel_channels, -space.window_row_count % group_size, 0)
    padded = np.pad(filters[..., 0], [(0, size) for size in padding])
    _, row_count, tap_count = padded.shape
    panels = padded.reshape(-1, panel_channels, row_count // group_size, group_size, tap_count)
    return {
        "weights": constant(panels.transpose(0, 2, 4, 1, 3).ravel()),
        "initial_values": _fold_zero_point(kernel.bias.array + offsets, terms, False),
    } | _make_padding_row(kernel, tiling)


def _make_padding_row(kernel: ChannelwiseKernel, tiling: Tiling) -> dict[str, View]:
    """Return a row of zero points, which the kernel reads instead of a padding row."""
    if not kernel.space.has_padding_rows:
        return {}
    size = 2 * kernel.get_padding_row_origin(tiling.config) + tiling.config.channel_count
    return {"padding_row": constant(np.full(size, kernel.input_zero_point, kernel.input.dtype))}


def _pack_coefficients(kernel: WinogradTransformKernel) -> dict[str, View]:
    if kernel.is_integer:
        return {}
    values = np.pad(kernel.coefficients, (0, kernel.vector_type.lane_count))
    return {"coefficients": constant(values, kernel.accumulator_type)}
