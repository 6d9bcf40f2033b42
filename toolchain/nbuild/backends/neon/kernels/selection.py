"""Maps a legalized operation to its microkernel."""

from nbuild.backends.neon.kernels import winograd
from nbuild.backends.neon.kernels.base import Microkernel
from nbuild.backends.neon.kernels.channelwise import describe_depthwise, describe_pooling
from nbuild.backends.neon.kernels.elementwise import describe_elementwise
from nbuild.backends.neon.kernels.gemm import PackedMatMul, describe_conv_gemm, describe_matmul_gemm
from nbuild.backends.neon.kernels.im2col import apply_im2col, convert_taps_to_rows, needs_im2col
from nbuild.backends.neon.kernels.iteration_space import IterationSpace
from nbuild.backends.neon.kernels.reduction import describe_reduction
from nbuild.backends.neon.kernels.resample import describe_resample
from nbuild.backends.neon.settings import NeonSettings
from nbuild.backends.neon.winograd_ops import (
    WinogradGemm,
    WinogradInputTransform,
    WinogradOutputTransform,
)
from nbuild.ir import ops


def select_kernel(op: ops.Op, settings: NeonSettings, keeps_rows: bool = False) -> Microkernel:
    """With `keeps_rows`, the kernel's rows are the image's rows, as a cascade requires."""
    match op:
        case ops.Map():
            return describe_elementwise(op, settings)
        case ops.Conv():
            return _select_conv_kernel(op, settings, keeps_rows)
        case ops.MatMul() | PackedMatMul():
            return describe_matmul_gemm(op, settings)
        case ops.Pool():
            space = IterationSpace.from_op(op, op.window)
            space = convert_taps_to_rows(space) if needs_im2col(op) else space
            return describe_pooling(op, space, settings)
        case ops.Reduce() | ops.Softmax() | ops.Normalize():
            return describe_reduction(op, settings, keeps_rows)
        case ops.Resample():
            return describe_resample(op, settings)
        case WinogradInputTransform():
            return winograd.describe_winograd_input(op, settings)
        case WinogradGemm():
            return winograd.describe_winograd_gemm(op, settings, keeps_rows)
        case WinogradOutputTransform():
            return winograd.describe_winograd_output(op, settings)
    raise TypeError(f"no NEON microkernel for an operation of kind {op.kind!r}")


def _select_conv_kernel(op: ops.Conv, settings: NeonSettings, keeps_rows: bool) -> Microkernel:
    space, filters = IterationSpace.from_op(op, op.window), op.inputs[1]
    if not keeps_rows and (pointwise := space.try_remove_window()):
        space = pointwise.coalesce_rows()
    elif needs_im2col(op):
        space, filters = apply_im2col(op, space)
    describe = describe_depthwise if op.is_depthwise else describe_conv_gemm
    return describe(op, space, filters, settings)
