"""The operations that the backend refuses. Each docstring is the reason that users see."""

from nbuild.backends.base import Constraint
from nbuild.backends.opencl.dialect import dialect
from nbuild.ir import ops
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dims import require_static
from nbuild.ir.dtypes import F64, FLOATS, MAX_SEQUENTIAL_TERMS
from nbuild.target import Target

_MAX_SORT_LENGTH = 4096
_MAX_OPERANDS = 60  # two arguments each, within the 1024 bytes that every device allows


def _is_data_movement(op: ops.Op) -> bool:
    if isinstance(op, ops.Scatter):
        return op.combine is None
    return isinstance(op, ops.Gather) or (isinstance(op, ops.Map) and op.is_copy)


def _avoids_float64(op: ops.Op, target: Target) -> bool:
    """Mali GPUs have no float64 arithmetic."""
    dtypes = [view.dtype for view in op.operands]
    if isinstance(op, ops.Map | ops.Fused):
        dtypes += [node.dtype for node in BoundExpr.from_op(op).expr.list_nodes()]
    if isinstance(op, ops.Fused):
        dtypes.append(op.accumulator)
    return _is_data_movement(op) or F64 not in dtypes


def _has_supported_operators(op: ops.Map | ops.Fused, target: Target) -> bool:
    """It has no integer powers or transcendental functions, and quantizes to at most 16 bits."""
    return _is_data_movement(op) or dialect(1).missing(BoundExpr.from_op(op).expr) is None


def _fits_operand_limit(op: ops.Op, target: Target) -> bool:
    """A kernel takes at most 60 tensors."""
    return len(op.operands) <= _MAX_OPERANDS


def _fits_sort_limit(op: ops.Sort, target: Target) -> bool:
    """It sorts rows of at most 4096 elements."""
    return op.inputs[0].shape[-1] <= _MAX_SORT_LENGTH


def _fits_sequential_sum_limit(op: ops.Op, target: Target) -> bool:
    """A window, a resize or a running sum of floats has at most 8,192 terms."""
    if isinstance(op, ops.Windowed):
        term_count = op.window.tap_count
    else:
        term_count = require_static(op.inputs[isinstance(op, ops.Resample)].shape[-1])
    return op.inputs[0].dtype not in FLOATS or term_count <= MAX_SEQUENTIAL_TERMS


CONSTRAINTS = (
    Constraint(ops.Op, _avoids_float64),
    *(Constraint(kind, _has_supported_operators) for kind in (ops.Map, ops.Fused)),
    Constraint(ops.Op, _fits_operand_limit),
    Constraint(ops.Sort, _fits_sort_limit),
    *(
        Constraint(kind, _fits_sequential_sum_limit)
        for kind in (ops.Conv, ops.Pool, ops.Resample, ops.Cumulate)
    ),
)
