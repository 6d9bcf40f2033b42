"""Decodes the window attributes that convolution and pooling operators share."""

from collections.abc import Sequence

from nbuild.frontend.common.windows import PaddingMode, WindowGeometry, compute_geometry
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.ir.ops import Window
from nbuild.ir.shapes import Shape, require_static_shape
from nbuild.ir.tensor import View

_MAX_VALUE = (1 << 30) - 1  # indices must fit 32 bits
_PADDING_MODES = {
    "NOTSET": PaddingMode.EXPLICIT,
    "VALID": PaddingMode.VALID,
    "SAME_UPPER": PaddingMode.SAME_UPPER,
    "SAME_LOWER": PaddingMode.SAME_LOWER,
}


def decode_per_axis(node: OnnxNode, name: str, count: int, minimum: int) -> tuple[int, ...]:
    """Return an attribute of `count` integers, each of which defaults to `minimum`."""
    values = tuple(node.get(name) or [minimum] * count)
    _check_values(name, values, count, minimum)
    return values


def _check_values(name: str, values: Sequence[int], count: int, minimum: int) -> None:
    if len(values) != count or not all(minimum <= value <= _MAX_VALUE for value in values):
        raise ValueError(
            f"{name} must have {count} values in [{minimum}, {_MAX_VALUE}]; got {list(values)}"
        )


def decode_kernel_shape(node: OnnxNode, weights: View | None = None) -> tuple[int, ...]:
    """With `weights`, the attribute is optional and must match them."""
    if weights is None:
        return tuple(node["kernel_shape"])
    expected = require_static_shape(weights.shape)[2:]
    if tuple(node.get("kernel_shape") or expected) != expected:
        raise ValueError(
            f"kernel_shape must be {list(expected)}, as in the weights; got {node['kernel_shape']}"
        )
    return expected


def decode_window(node: OnnxNode, rank: int, kernel_shape: tuple[int, ...]) -> tuple[Window, Shape]:
    """Return the window over `rank` spatial axes and the trailing pads, ignoring `auto_pad`."""
    _check_values("kernel_shape", kernel_shape, rank, 1)
    strides, dilations = (decode_per_axis(node, name, rank, 1) for name in ("strides", "dilations"))
    pads = decode_per_axis(node, "pads", 2 * rank, 0)
    return Window(kernel_shape, strides, dilations, pads[:rank]), pads[rank:]


def decode_padding_mode(node: OnnxNode) -> PaddingMode:
    return _PADDING_MODES[node.get_choice("auto_pad", *_PADDING_MODES)]


def decode_geometry(
    node: OnnxNode, input_size: Shape, kernel_shape: tuple[int, ...]
) -> WindowGeometry:
    window, trailing_pads = decode_window(node, len(input_size), kernel_shape)
    mode, ceil_mode = decode_padding_mode(node), bool(node.get("ceil_mode"))
    return compute_geometry(node.builder, input_size, window, trailing_pads, mode, ceil_mode)
