"""DFT, STFT and MelWeightMatrix."""

from nbuild.frontend.common import dft
from nbuild.frontend.common.axes import check_rank, extend_rank, normalize_axis
from nbuild.frontend.common.constants import arange
from nbuild.frontend.onnx.node import OnnxNode, read_integer
from nbuild.frontend.onnx.registry import register
from nbuild.frontend.onnx.tensors import decode_element_type
from nbuild.ir.dtypes import F64
from nbuild.ir.expr import Expr, call, where
from nbuild.ir.tensor import View

_QUADRATIC_SIZE = "a matrix multiplication, whose weights grow with the square of the length"
_MEL_CORNER_HERTZ = 700


@register("DFT", in_float32=True, restriction=_QUADRATIC_SIZE)
def dft_(node: OnnxNode, x: View, dft_length: View | None = None, axis: View | None = None) -> View:
    requested_axis = read_integer("axis", axis) if axis else node.get("axis", -2)
    signal_axis = normalize_axis(requested_axis, x.rank)
    if signal_axis == x.rank - 1:
        raise ValueError(
            f"axis must not be the last, which holds the real and imaginary parts; "
            f"got {requested_axis}"
        )
    is_inverse, is_onesided = bool(node["inverse"]), bool(node["onesided"])
    if dft_length:
        length = node.bound_extent(node.read_extent("dft_length", dft_length))
    else:
        length = x.shape[signal_axis]
        length = 2 * (length - 1) if is_inverse and is_onesided else length
    result = dft.dft(node.builder, x.move_axis(signal_axis, -2), length, is_inverse, is_onesided)
    return result.move_axis(-2, signal_axis)


@register("STFT", in_float32=True, restriction=_QUADRATIC_SIZE)
def stft(
    node: OnnxNode, signal: View, frame_step: View, window: View | None = None,
    frame_length: View | None = None,
) -> View:  # fmt: skip
    step = read_integer("frame_step", frame_step)
    signal = extend_rank(signal, 3)  # PyTorch omits the last axis
    check_rank("signal", signal, 3)
    length = window.size if window else signal.shape[1]
    if frame_length:
        length = node.bound_extent(node.read_extent("frame_length", frame_length))
    return dft.stft(node.builder, signal, length, step, window, bool(node["onesided"]))


@register("MelWeightMatrix")
def mel_weight_matrix(
    node: OnnxNode, num_mel_bins: View, dft_length: View, sample_rate: View, lower_edge: View,
    upper_edge: View,
) -> View:  # fmt: skip
    builder = node.builder
    band_count = read_integer("num_mel_bins", num_mel_bins)
    length = read_integer("dft_length", dft_length)

    def compute_edge_bin(index: Expr, rate: Expr, lower: Expr, upper: Expr) -> Expr:
        start, stop = (call("log1p", hertz / _MEL_CORNER_HERTZ) for hertz in (lower, upper))
        hertz = call("expm1", start + index * (stop - start) / (band_count + 2)) * _MEL_CORNER_HERTZ
        return call("floor", hertz * (length + 1) / rate)

    def compute_triangle(index: Expr, left: Expr, peak: Expr, right: Expr) -> Expr:
        rising, falling = (index - left) / (peak - left), (right - index) / (right - peak)
        weight = where((index > left) & (index < right), where(index < peak, rising, falling), 0)
        return where(call("eq", index, peak), 1, weight)

    frequencies = (
        builder.reshape(builder.cast(each, F64), ())
        for each in (sample_rate, lower_edge, upper_edge)
    )
    edges = builder.map(compute_edge_bin, arange(band_count + 2, F64), *frequencies)
    corners = (edges.slice(0, start, band_count) for start in range(3))
    weights = builder.map(compute_triangle, arange(length // 2 + 1, F64).unsqueeze(1), *corners)
    return builder.cast(weights, decode_element_type(node["output_datatype"]))
