"""The reference semantics of expressions and the simpler primitives, used for constant folding."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbuild.ir import ops
from nbuild.ir.dtypes import BF16, BOOL, F16, F64, FLOATS, DType
from nbuild.ir.expr import Expr
from nbuild.ir.quantization import dequantize_array

Array = np.ndarray


def _divide(a: Array, b: Array) -> Array:
    """Integers round towards zero, and give zero where the divisor is zero."""
    return a / b if a.dtype in FLOATS else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Array:
    if a.dtype in FLOATS:
        return np.power(a, b)
    return np.where(b < 0, np.where(abs(a) == 1, np.power(a, b & 1), 0), np.power(a, abs(b)))


def _saturate(x: Array, dtype: DType) -> Array:
    """An integral float as an integer; NaN gives zero."""
    limits = np.iinfo(dtype)
    inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(dtype)
    low, high = dtype.type(limits.min), dtype.type(limits.max)
    return np.where(x <= limits.min, low, np.where(x >= limits.max, high, inside))


def _cast(x: Array, dtype: DType) -> Array:
    """Integers wrap. Floats round towards zero and saturate at 32 or 64 bits, then wrap."""
    if x.dtype in FLOATS and dtype.kind in "iu":
        x = _saturate(np.trunc(x).astype(float), dtype if dtype.itemsize >= 4 else np.dtype("i4"))
    return x.astype(dtype)


def _quantize(x: Array, scale: Array, zero_point: Array) -> Array:
    return _saturate(np.nan_to_num(np.rint(x / scale)).astype(float) + zero_point, zero_point.dtype)


# min and max propagate NaN. A shift by the width or more shifts everything out.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.abs,
    "not": np.invert,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "to_float16": lambda x: x.astype(F16),
    "to_bfloat16": lambda x: x.astype(BF16),
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x.astype(float))),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "pow": _power,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "where": np.where,
    "quantize": _quantize,
    "dequantize": dequantize_array,
}


def evaluate(expr: Expr, inputs: Sequence[Array]) -> Array:
    values: dict[Expr, Array] = {}
    with np.errstate(all="ignore"):
        for node in expr.list_nodes():
            args = [values[operand] for operand in node.args]
            match node.op:
                case "arg":
                    value = inputs[node.value]
                case "const":
                    value = node.value
                case "cast":
                    value = _cast(args[0], node.dtype)
                case "bitcast":
                    value = args[0].view(node.dtype)
                case name:
                    value = FUNCTIONS[name](*args)
            values[node] = np.asarray(value).astype(node.dtype, copy=False)
    return values[expr]


def get_identity(combine: str, dtype: DType) -> Any:
    """The identity element of `combine`."""
    if combine in ("add", "mul"):
        return dtype.type(combine == "mul")
    if dtype == BOOL:
        return dtype.type(combine == "min")
    if dtype in FLOATS:
        return dtype.type(np.inf if combine == "min" else -np.inf)
    return dtype.type(np.iinfo(dtype).max if combine == "min" else np.iinfo(dtype).min)


def fold_op(op: ops.Op) -> Array | None:
    """The output of a newly built operation on constants, or None to leave it to run time."""
    x, *rest = (view.array for view in op.inputs)
    combiner: Any = FUNCTIONS.get(getattr(op, "combine", ""))
    with np.errstate(all="ignore"):
        match op:
            case ops.Reduce():
                axes = tuple(range(op.output.rank, x.ndim))
                start = get_identity(op.combine, op.accumulator)
                dtype = F64 if op.accumulator in FLOATS else op.accumulator
                return combiner.reduce(x, axes, dtype, initial=start)
            case ops.MatMul():
                dtype = F64 if op.accumulator in FLOATS else op.accumulator
                return x.astype(dtype) @ rest[0].astype(dtype)
            case ops.Cumulate():
                return combiner.accumulate(x, axis=-1, dtype=F64 if x.dtype in FLOATS else None)
            case ops.Gather():
                return np.take_along_axis(x, rest[0][..., None], axis=-1)[..., 0]
            case ops.Sort():
                if op.descending:
                    order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
                else:
                    order = np.argsort(x, kind="stable")
                return order[..., : op.output.shape[-1]]
    return None
