"""The operations that the backend refuses. Each docstring is the reason that users see."""

import numpy as np

from nbuild.backends.base import Constraint
from nbuild.backends.neon.epilogue.lowering import is_vectorizable
from nbuild.backends.neon.isa.vector_types import BYTE_TYPES
from nbuild.backends.neon.kernels.im2col import MAX_WINDOW_ROWS, lacks_integer_kernel
from nbuild.ir import ops
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dims import get_upper_bound, is_static
from nbuild.ir.dtypes import F16, F32, I8, I32, MAX_SEQUENTIAL_TERMS, U8
from nbuild.target import Target


def has_vector_types(op: ops.Op, target: Target) -> bool:
    """Tensors must be float32, float16, int32, int8, uint8 or bool."""
    return all(view.dtype in (F32, F16, I32, *BYTE_TYPES) for view in op.operands)


def has_elements(op: ops.Op, target: Target) -> bool:
    """No tensor may be empty."""
    return all(view.size for view in op.operands)


def has_vector_expression(op: ops.Map | ops.Fused, target: Target) -> bool:
    """An expression must have no remainder, no trigonometry, and only small constant exponents."""
    return is_vectorizable(BoundExpr.from_op(op).expr)


def allows_approximate_power(op: ops.Map | ops.Fused, target: Target) -> bool:
    """A fractional power must not feed a comparison, a rounding or a root."""
    nodes = BoundExpr.from_op(op).expr.list_nodes()
    return ops.FastMath.APPROXIMATE in op.fast_math or all(node.op != "pow" for node in nodes)


def has_constant_filters(op: ops.Conv, target: Target) -> bool:
    """A convolution's weights and bias must be constants."""
    return op.inputs[1].is_constant and op.inputs[2].is_constant


def has_float_or_int8_operands(op: ops.Conv | ops.MatMul, target: Target) -> bool:
    """Operands must be floats, or int8."""
    dtypes = {view.dtype for view in op.inputs[:2]}
    if op.accumulator == I32:
        is_shallow_matmul = isinstance(op, ops.MatMul) and op.inputs[0].shape[-1] in range(4)
        return dtypes == {I8} and not is_shallow_matmul
    return dtypes <= {F16, F32} and op.accumulator == F32


def has_supported_window_size(op: ops.Conv | ops.Pool, target: Target) -> bool:
    """A window must have at most 1,024 taps, unless they are contiguous."""
    x = op.inputs[0]
    is_contiguous = isinstance(op, ops.Conv) and op.groups == 1 and x.shape[-1] == 1
    return op.window.tap_count <= MAX_WINDOW_ROWS or (
        is_contiguous and op.window.tap_count == max(op.window.size) == op.window.size[-1]
    )


def has_exact_float_sums(op: ops.Conv, target: Target) -> bool:
    """An int8 window that no integer kernel takes must have sums that fit 24 bits."""
    if not (op.inputs[1].is_constant and op.inputs[1].size and lacks_integer_kernel(op)):
        return True
    weight_sum = np.abs(op.inputs[1].array.astype(F32)).reshape(op.output_channels, -1).sum(1).max()
    return weight_sum * (128 + abs(op.input_zero_point)) <= 2**24


def has_supported_reduction(op: ops.Fused, target: Target) -> bool:
    """It must sum or compare in float32, int32 or 8 bits, and not multiply."""
    x, combine = op.inputs[0].dtype, getattr(op, "combine", "add")
    allowed = {F32: (F32, F16, I8, U8), I32: (I32, I8, U8), I8: (I8,), U8: (U8,)}
    is_8_bit_sum = op.accumulator in (I8, U8) and combine == "add"
    return x in allowed.get(op.accumulator, ()) and combine != "mul" and not is_8_bit_sum


def has_vectorizable_axis(op: ops.Resample, target: Target) -> bool:
    """A resized tensor must have a second axis to vectorize."""
    return op.output.size != op.output.shape[op.axis] and op.accumulator == F32


def has_short_resample_sum(op: ops.Resample, target: Target) -> bool:
    """An output of a resize must sum at most 8,192 inputs."""
    return get_upper_bound(op.inputs[1].shape[1]) <= MAX_SEQUENTIAL_TERMS


def has_static_channels(op: ops.Conv | ops.Pool, target: Target) -> bool:
    """The number of channels must be known at build time."""
    return is_static((op.inputs[0].shape[-1], op.output.shape[-1]))


def has_dense_tables(op: ops.Resample, target: Target) -> bool:
    """The indices and weights of a resize must be constants, or dense int32 and float32."""
    tables = zip(op.inputs[1:3], (I32, F32), strict=True)
    return all(
        view.is_constant or (view.is_dense and view.dtype == dtype) for view, dtype in tables
    )


CONSTRAINTS = (
    Constraint(ops.Op, has_vector_types),
    Constraint(ops.Op, has_elements),
    *(Constraint(kind, has_static_channels) for kind in (ops.Conv, ops.Pool)),
    Constraint(ops.Map, has_vector_expression),
    Constraint(ops.Fused, has_vector_expression),
    *(Constraint(kind, allows_approximate_power) for kind in (ops.Map, ops.Fused)),
    Constraint(ops.Conv, has_constant_filters),
    *(Constraint(kind, has_float_or_int8_operands) for kind in (ops.Conv, ops.MatMul)),
    *(Constraint(kind, has_supported_window_size) for kind in (ops.Conv, ops.Pool)),
    Constraint(ops.Conv, has_exact_float_sums),
    *(
        Constraint(kind, has_supported_reduction)
        for kind in (ops.Pool, ops.Reduce, ops.Softmax, ops.Normalize, ops.Resample)
    ),
    Constraint(ops.Resample, has_vectorizable_axis),
    Constraint(ops.Resample, has_dense_tables),
    Constraint(ops.Resample, has_short_resample_sum),
)
