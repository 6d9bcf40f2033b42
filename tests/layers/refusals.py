"""The layers that each built-in backend is expected to refuse.

The rules cover the operations that the families generate for any seed. They must not call the
backends' own constraints, which they check.
"""

from nbuild.ir import ops
from nbuild.ir.dtypes import BOOL, F16, F32, F64, I8, I32, U8

_NEON_DTYPES = {F32, F16, I32, I8, U8, BOOL}
_SCALAR_ONLY_INT32 = {"div", "rem", "pow", "shl", "shr"}
_SCALAR_ONLY_INT8 = _SCALAR_ONLY_INT32 | {"abs", "neg", "add", "sub", "mul", "and", "or", "xor"}
_SCALAR_ONLY_OPERATORS = {  # by the type of the first operand
    F32: {"sin", "cos", "atan", "rem", "pow", "to_bfloat16"},
    I32: _SCALAR_ONLY_INT32,
    I8: _SCALAR_ONLY_INT8,
    U8: _SCALAR_ONLY_INT8,
    BOOL: {"eq", "lt", "le"},
}


def get_main_op(layer):
    """Return the first operation that is not a copy. A layer without one tests a copy."""
    compute_ops = (op for op in layer.ops if not (isinstance(op, ops.Map) and op.is_copy))
    return next(compute_ops, None) or ops.make_copy_op(layer.output, layer.output)


def list_operators(op):
    """Return (operator, dtype of its first operand) for each inner node of a Map."""
    return [(node.op, node.args[0].dtype) for node in op.expr.list_nodes() if node.args]


def is_refused_by_neon(op):
    if any(view.dtype not in _NEON_DTYPES or view.size == 0 for view in op.operands):
        return True
    dtype = op.inputs[0].dtype
    match op:
        case ops.Map():
            return any(name in _SCALAR_ONLY_OPERATORS[key] for name, key in list_operators(op))
        case ops.Conv():
            return dtype == U8 or not op.inputs[1].is_constant
        case ops.MatMul():
            return dtype in (U8, I32)
        case ops.Reduce():
            is_8_bit_sum = op.combine == "add" and dtype in (I8, U8)
            return op.combine == "mul" or dtype == BOOL or is_8_bit_sum
        case ops.Resample():
            return op.output.size == op.output.shape[op.axis]  # no other axis to vectorize
    return isinstance(op, ops.Gather | ops.Scatter | ops.Cumulate | ops.Sort)


def is_refused_by_opencl(op):
    if isinstance(op, ops.Map):
        if op.is_copy:
            return False
        if any(name == "pow" and dtype != F32 for name, dtype in list_operators(op)):
            return True
    return any(view.dtype == F64 for view in op.operands)


REFUSAL_RULES = {
    "ref": lambda op: False,
    "neon": is_refused_by_neon,
    "opencl": is_refused_by_opencl,
}
