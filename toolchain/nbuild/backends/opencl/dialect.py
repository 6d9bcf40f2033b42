"""The OpenCL C dialect, for scalars and vectors. `ir.evaluate` is its semantics.

A bool is an int, and true is 1 in a scalar and -1 in a vector, as in OpenCL's comparisons. The
`nb_` helpers are in the runtime's prelude.h.
"""

from functools import cache
from itertools import product

import numpy as np

from nbuild.backends.dialect import Dialect, Signature, rows
from nbuild.ir.dtypes import BOOL, F32, I32, I64, INTEGERS, U32, U64, DType

_INTEGER_TYPE_BY_SIZE = {1: "char", 2: "short", 4: "int", 8: "long"}
_BUILT_IN_FUNCTIONS = ("floor", "ceil", "sqrt", "exp", "expm1", "log", "log1p", "erf")
_TRIGONOMETRIC_FUNCTIONS = ("sin", "cos", "atan")


def format_width_suffix(width: int) -> str:
    return str(width) if width > 1 else ""


def type_name(dtype: DType, width: int = 1) -> str:
    if dtype in (F32, BOOL):
        return ("float" if dtype == F32 else "int") + format_width_suffix(width)
    return (
        "u" * (dtype.kind == "u")
        + _INTEGER_TYPE_BY_SIZE[dtype.itemsize]
        + format_width_suffix(width)
    )


def get_unsigned_type(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


@cache
def dialect(width: int) -> Dialect:
    operators = (
        _make_bool_operators(width) | _make_float_operators(width) | _make_conversions(width)
    )
    for dtype in INTEGERS:
        operators |= _make_integer_operators(dtype, width)
    return Dialect({dtype: type_name(dtype, width) for dtype in (BOOL, F32, *INTEGERS)}, operators)


def _make_bool_operators(width: int) -> dict[Signature, str]:
    return rows(
        [BOOL],
        dict.fromkeys(("or", "add", "max"), "{0} | {1}")
        | dict.fromkeys(("and", "mul", "min"), "{0} & {1}")
        | {"xor": "{0} ^ {1}", "eq": "{0} == {1}", "lt": "!{0} && {1}", "le": "!{0} || {1}"}
        | {"not": "!{0}", "abs": "{0}", "where": "{0} ? {1} : {2}"}
        | {"const": f"(int{width})(-{{0}})" if width > 1 else "(int){0}"},
    )


def _make_float_operators(width: int) -> dict[Signature, str]:
    n = format_width_suffix(width)
    return rows(
        [F32],
        {name: f"{name}({{0}})" for name in (*_BUILT_IN_FUNCTIONS, *_TRIGONOMETRIC_FUNCTIONS)}
        | {"const": f"(float{n})({{0}})" if n else "{0}", "where": "{0} ? {1} : {2}"}
        | {"neg": "-{0}", "abs": "fabs({0})", "round": "rint({0})"}
        | {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "nb_divide({0}, {1})"}
        | {"eq": "{0} == {1}", "lt": "{0} < {1}", "le": "{0} <= {1}"}
        | {"rem": "fmod({0}, {1})", "pow": "pow({0}, {1})", "sigmoid": "1.0f / (1.0f + exp(-{0}))"}
        # A driver's tanh may saturate one ULP below 1.
        | {"tanh": "fabs({0}) > 10.0f ? sign({0}) : tanh({0})"}
        | {"min": "{0} < {1} || {0} != {0} ? {0} : {1}"}
        | {"max": "{0} > {1} || {0} != {0} ? {0} : {1}"}
        | {"to_float16": f"nb_round_half{n}({{0}})"}
        | {"to_bfloat16": f"nb_load_bfloat{n}(nb_store_bfloat{n}({{0}}))"},
    )


def _make_integer_operators(dtype: DType, width: int) -> dict[Signature, str]:
    """Arithmetic is unsigned, so that it wraps. A scalar operand may have been promoted to int."""
    name, unsigned_name = type_name(dtype, width), type_name(get_unsigned_type(dtype), width)
    wide = type_name(U64 if dtype.itemsize == 8 else U32, width)
    mask = type_name(np.dtype(f"i{dtype.itemsize}"), width)
    a, b = (f"convert_{wide}({{{index}}})" for index in range(2))
    zero, one, bits = f"({name})(0)", f"({name})(1)", 8 * dtype.itemsize
    negated = f"convert_{name}(-{a})"
    is_special_divisor = f"{{1}} == {zero}"
    if dtype.kind == "i":
        is_special_divisor += f" || {{1}} == ({name})(-1)"
    divisor = f"select({{1}}, {one}, convert_{mask}({is_special_divisor}))"
    is_shift_in_range = f"convert_{unsigned_name}({{1}}) < ({unsigned_name})({bits})"
    shifted_out = f"{{0}} >> ({name})({bits - 1})" if dtype.kind == "i" else zero
    symbols = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
    comparisons = {"eq": "==", "lt": "<", "le": "<="}
    return rows(
        [dtype],
        {op: f"convert_{name}({a} {symbol} {b})" for op, symbol in symbols.items()}
        | {
            op: f"convert_{type_name(BOOL, width)}({{0}} {symbol} {{1}})"
            for op, symbol in comparisons.items()
        }
        | dict.fromkeys(("floor", "ceil", "round"), "{0}")
        | {
            "const": f"({name})({{0}})",
            "where": f"convert_{name}(convert_{mask}({{0}}) ? {{1}} : {{2}})",
            "neg": negated,
            "abs": f"convert_{name}(abs({{0}}))",
            "not": f"convert_{name}(~{{0}})",
            "min": "min({0}, {1})",
            "max": "max({0}, {1})",
            "div": f"convert_{name}({{1}} == {zero} ? {zero} : {is_special_divisor} ? {negated} : "
            f"{{0}} / {divisor})",
            "rem": f"convert_{name}({{0}} % {divisor})",
            "shl": f"convert_{name}({is_shift_in_range} ? convert_{name}({a} << {b}) : {zero})",
            "shr": f"convert_{name}({is_shift_in_range} ? {{0}} >> {{1}} : {shifted_out})",
        },
    )


def _make_conversions(width: int) -> dict[Signature, str]:
    n, table = format_width_suffix(width), {}
    for source, result in product((BOOL, F32, *INTEGERS), repeat=2):
        name = type_name(result, width)
        if result == BOOL:
            value = f"{{0}} != ({type_name(source, width)})(0)"
        elif source == F32 and result != F32:
            integer = type_name(result if result.itemsize >= 4 else I32, width)
            value = f"convert_{integer}_sat(nb_nan_to_zero{n}({{0}}))"
        else:
            value = "abs({0})" if source == BOOL else "{0}"
        table["cast", source, result] = f"convert_{name}({value})"
        if source.itemsize == result.itemsize and BOOL not in (source, result):
            table["bitcast", source, result] = f"as_{name}({{0}})"
    for dtype in INTEGERS:
        wide = type_name(I64 if dtype.itemsize >= 4 else I32, width)
        difference = f"convert_{wide}({{0}}) - convert_{wide}({{2}})"
        table["dequantize", dtype, F32] = f"convert_float{n}({difference}) * {{1}}"
        if dtype.itemsize < 4:  # float32 represents these exactly
            scaled = f"rint(nb_nan_to_zero{n}(nb_divide({{0}}, {{1}}))) + convert_float{n}({{2}})"
            table["quantize", F32, dtype] = f"convert_{type_name(dtype, width)}_sat({scaled})"
    return table
