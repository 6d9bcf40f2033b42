"""Discrete Fourier transforms, as multiplications by a matrix of twiddle factors.

A signal is `[..., samples, components]`, with one component (real) or two (real, imaginary).
"""

import math

from nbuild.frontend.common.axes import extend_rank, orient_vector, require_shape
from nbuild.frontend.common.constants import arange, check_table_size
from nbuild.frontend.common.matmul import matmul
from nbuild.frontend.common.movement import reshape_axes
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent, get_upper_bound, is_static, minimum
from nbuild.ir.dtypes import F64
from nbuild.ir.expr import Expr, call, cast, const, where
from nbuild.ir.tensor import View


def dft(
    builder: Builder, signal: View, length: Extent, is_inverse: bool, is_onesided: bool
) -> View:
    """Transform `signal`, truncated or zero-padded to `length`.

    A one-sided spectrum, whether it is the output or the input, has `length // 2 + 1` bins.
    """
    matrix = _make_matrix(builder, signal, length, is_inverse, is_onesided)
    return _apply_matrix(builder, signal, matrix)


def stft(
    builder: Builder,
    signal: View,
    frame_length: Extent,
    frame_step: int,
    window: View | None,
    is_onesided: bool,
) -> View:
    """Transform the frames of a signal of rank 3, into `[batch, frames, bins, 2]`."""
    batch_size, sample_count, components = signal.shape
    if frame_step < 1:
        raise ValueError(f"frame_step must be positive; got {frame_step}")
    message = "frame_length is {}, and must be at most the signal's length, {}"
    builder.require_at_most(frame_length, sample_count, message)
    window = window and require_shape(builder, "window", window, (frame_length,))
    signal = builder.make_dense(signal)
    shape = (batch_size, (sample_count - frame_length) // frame_step + 1, frame_length, components)
    strides = (signal.strides[0], frame_step * components, components, 1)
    frames = View(signal.tensor, shape, strides, signal.offset)
    matrix = _make_matrix(builder, frames, frame_length, is_inverse=False, is_onesided=is_onesided)
    if window and window.is_constant:
        matrix = builder.map(Expr.__mul__, matrix, extend_rank(window, 4))
    elif window:
        frames = builder.map(Expr.__mul__, frames, extend_rank(window, 2))
    return _apply_matrix(builder, frames, matrix)


def _make_matrix(
    builder: Builder, signal: View, length: Extent, is_inverse: bool, is_onesided: bool
) -> View:
    """Return the transform as `[inputs, input components, outputs, output components]`."""
    components, has_real_output = signal.shape[-1], is_inverse and is_onesided
    builder.require_at_most(1, length, "the DFT length must be at least {}; got {}")
    if components not in (1, 2):
        raise ValueError(
            f"the signal's last axis must have length 1 (real) or 2 (complex); got {components!r}"
        )
    onesided_length = length // 2 + 1
    input_count = minimum(signal.shape[-2], onesided_length if has_real_output else length)
    output_count = onesided_length if is_onesided and not is_inverse else length
    check_table_size(input_count, components, output_count, 2)

    def compute_factor(index: Expr, component: Expr, frequency: Expr, part: Expr) -> Expr:
        phase = cast(call("rem", index * frequency, length), F64) / length
        # An imaginary input advances the phase by a quarter turn; an imaginary output delays it.
        turns = (phase if is_inverse else -phase) + cast(component - part, F64) / 4
        factor = call("cos", turns * math.tau) / (length if is_inverse else 1)
        if has_real_output:  # each bin other than DC and Nyquist also represents its conjugate
            factor *= where((index > 0) & (index * 2 < length), 2, const(1, F64))
        return cast(factor, signal.dtype)

    row_count = get_upper_bound(input_count) if is_static([length]) else input_count
    shape = row_count, components, output_count, 1 if has_real_output else 2
    indices = (orient_vector(arange(count), axis, 4) for axis, count in enumerate(shape))
    # A static length gives weights, which the model's folding budget must not leave to run time.
    table_builder = Builder() if is_static([length]) else builder
    return table_builder.map(compute_factor, *indices).slice(0, 0, input_count)


def _apply_matrix(builder: Builder, signal: View, matrix: View) -> View:
    rows = reshape_axes(builder, signal.slice(-2, 0, matrix.shape[0]), signal.rank - 2, signal.rank)
    weights = reshape_axes(builder, reshape_axes(builder, matrix, 2, 4), 0, 2)
    return builder.reshape(matmul(builder, rows, weights), (*signal.shape[:-2], *matrix.shape[2:]))
