"""The scalar C dialect. Its helpers are in ref/scalar.h, and `ir.evaluate` is its semantics."""

from itertools import product

from nbuild.backends.dialect import Dialect, Signature, rows
from nbuild.ir.dtypes import BF16, BOOL, F16, F32, F64, I32, INTEGERS, DType, get_short_name

_C_FLOATS = (F32, F64)
TYPES = {BOOL: "bool", F32: "float", F64: "double"} | {
    dtype: f"{dtype.name}_t" for dtype in INTEGERS
}
STORAGE_TYPES = TYPES | {BOOL: "uint8_t", F16: "uint16_t", BF16: "uint16_t"}

_ROUNDINGS = ("floor", "ceil", "round")
_FUNCTIONS = (
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "tanh",
    "sigmoid",
    "erf",
    "sin",
    "cos",
    "atan",
)


def load(dtype: DType, element: str) -> str:
    """Format the conversion of a stored `element` to its compute type."""
    if dtype in (F16, BF16):
        return f"nb_load_{get_short_name(dtype)}({element})"
    return f"(bool){element}" if dtype == BOOL else element


def stored(dtype: DType, value: str) -> str:
    """Format the conversion of `value` to the storage type of `dtype`."""
    return f"nb_store_{get_short_name(dtype)}({value})" if dtype in (F16, BF16) else value


def _make_calls(arity: int, *names: str) -> dict[str, str]:
    operands = ", ".join(f"{{{index}}}" for index in range(arity))
    return {name: f"nb_{name}_$({operands})" for name in names}


def _format_cast(source: DType, result: DType, value: str = "{0}") -> str:
    if source in _C_FLOATS and result in INTEGERS:
        if result.itemsize >= 4:
            return f"nb_saturate_{get_short_name(result)}({value})"
        value = _format_cast(source, I32, value)
    return f"({TYPES[result]}){value}"


def _make_conversions() -> dict[Signature, str]:
    table = {}
    for source, result in product(TYPES, TYPES):
        table["cast", source, result] = _format_cast(source, result)
        if source.itemsize == result.itemsize:
            bits = f"nb_bits_{get_short_name(source)}({{0}})" if source in _C_FLOATS else "{0}"
            as_float = f"nb_from_bits_{get_short_name(result)}({bits})"
            table["bitcast", source, result] = (
                as_float if result in _C_FLOATS else _format_cast(I32, result, bits)
            )
    for float_type, integer_type in product(_C_FLOATS, INTEGERS):
        table["quantize", float_type, integer_type] = (
            f"nb_saturate_{get_short_name(integer_type)}(nb_quantize({{0}} / {{1}}, {{2}}))"
        )
        table["dequantize", integer_type, float_type] = (
            f"({TYPES[float_type]})nb_sub_i64({{0}}, {{2}}) * {{1}}"
        )
    for integer_type, name in product(INTEGERS, _FUNCTIONS):
        table[name, integer_type, integer_type] = _format_cast(
            F64, integer_type, f"nb_{name}_f64({{0}})"
        )
    return table


# Even integer comparisons are calls, since constant operands would cause compiler warnings.
SCALAR_C = Dialect(
    TYPES,
    rows(TYPES, {"const": "{0}", "where": "{0} ? {1} : {2}"})
    | rows(_C_FLOATS, {"neg": "-{0}", "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}"})
    | rows(
        _C_FLOATS, {"div": "{0} / {1}", "eq": "{0} == {1}", "lt": "{0} < {1}", "le": "{0} <= {1}"}
    )
    | rows(_C_FLOATS, _make_calls(1, "abs", *_ROUNDINGS, *_FUNCTIONS))
    | rows(_C_FLOATS, _make_calls(2, "rem", "pow", "min", "max"))
    | rows([F32], {"to_float16": load(F16, stored(F16, "{0}"))})
    | rows([F32], {"to_bfloat16": load(BF16, stored(BF16, "{0}"))})
    | rows(INTEGERS, _make_calls(1, "neg", "abs", "not") | dict.fromkeys(_ROUNDINGS, "{0}"))
    | rows(INTEGERS, _make_calls(2, "add", "sub", "mul", "div", "rem", "pow", "min", "max"))
    | rows(INTEGERS, _make_calls(2, "and", "or", "xor", "shl", "shr", "eq", "lt", "le"))
    | rows([BOOL], dict.fromkeys(("or", "add", "max"), "nb_or_u8({0}, {1})"))
    | rows([BOOL], dict.fromkeys(("and", "mul", "min"), "nb_and_u8({0}, {1})"))
    | rows([BOOL], {name: f"nb_{name}_u8({{0}}, {{1}})" for name in ("xor", "eq", "lt", "le")})
    | rows([BOOL], {"not": "!{0}", "abs": "{0}"})
    | _make_conversions(),
)
