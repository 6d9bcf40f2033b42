"""Order-preserving conversion between uint8 and int8, which adds or subtracts 128."""

from nbuild.ir.dtypes import I8, QUANTIZED_TYPES, U8
from nbuild.ir.expr import Expr, call, cast, const


def convert_signedness(value: Expr) -> Expr:
    dtype, offset = (I8, -128) if value.dtype == U8 else (U8, 128)
    if source := match_signedness_conversion(value):
        return source
    if value.op == "const":
        return const(int(value.value) + offset, dtype)
    return cast(call("xor", value, const(-offset, value.dtype)), dtype)


def match_signedness_conversion(value: Expr) -> Expr | None:
    """The operand of `value`, if it is such a conversion."""
    match value.op, value.args:
        case "cast", (Expr(op="xor", args=(source, Expr(op="const") as mask)),):
            if {value.dtype, source.dtype} == set(QUANTIZED_TYPES) and abs(int(mask.value)) == 128:
                return source
    return None


def is_monotonic_conversion(expr: Expr) -> bool:
    """Whether `expr` dequantizes one 8-bit argument per tensor, or converts its signedness."""
    if expr.op == "dequantize":
        values, scale, zero_point = expr.args
        is_per_tensor = scale.op == zero_point.op == "const" and 0 < scale.value < float("inf")
        return is_per_tensor and values.op == "arg" and values.dtype in QUANTIZED_TYPES
    source = match_signedness_conversion(expr)
    return source is not None and source.op == "arg"
