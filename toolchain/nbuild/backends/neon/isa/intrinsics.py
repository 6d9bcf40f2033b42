"""The intrinsic and the cost of each expression operator.

A bool is a lane mask. There are no 8-bit types: `epilogue.magic_bias` has rewritten them.
"""

from nbuild.backends.dialect import Dialect, rows
from nbuild.backends.neon.isa.vector_types import MASK_TYPE
from nbuild.ir.dtypes import BOOL, F32, I32
from nbuild.ir.expr import Expr

# `#` stands for the type suffix.
_ARITHMETIC = {
    "neg": "vnegq_#({0})",
    "abs": "vabsq_#({0})",
    "add": "vaddq_#({0}, {1})",
    "sub": "vsubq_#({0}, {1})",
    "mul": "vmulq_#({0}, {1})",
    "min": "vminq_#({0}, {1})",
    "max": "vmaxq_#({0}, {1})",
    "eq": "vceqq_#({0}, {1})",
    "lt": "vcltq_#({0}, {1})",
    "le": "vcleq_#({0}, {1})",
    "where": "vbslq_#({0}, {1}, {2})",
    "const": "vdupq_n_#({0})",
}
_BITWISE = {
    "and": "vandq_#({0}, {1})",
    "or": "vorrq_#({0}, {1})",
    "xor": "veorq_#({0}, {1})",
    "not": "vmvnq_#({0})",
}
_FLOATING_POINT = {
    "fma": "vfmaq_#({2}, {0}, {1})",
    "div": "vdivq_#({0}, {1})",
    "sqrt": "vsqrtq_#({0})",
    "floor": "vrndmq_#({0})",
    "ceil": "vrndpq_#({0})",
    "round": "vrndnq_#({0})",
    "to_float16": "vcvt_f32_f16(vcvt_f16_f32({0}))",
}
# Operator NAME is `nb_vNAME` in vector_math.h, which takes up to MAX_MATH_VECTORS vectors.
MATH_FUNCTIONS = ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "normal_cdf")
MAX_MATH_VECTORS = 4

# Operators that are not listed take one instruction.
_INSTRUCTION_COUNTS = dict.fromkeys(MATH_FUNCTIONS, 20) | {
    "arg": 0,
    "const": 0,
    "quantize": 3,
    "dequantize": 2,
    "pow": 45,
    "div": 12,
    "sqrt": 12,
}


def count_instructions(expr: Expr) -> int:
    """Estimate the instructions that evaluate `expr` on one vector."""
    return sum(_INSTRUCTION_COUNTS.get(node.op, 1) for node in expr.list_nodes())


def _add_suffix(formats: dict[str, str], suffix: str) -> dict[str, str]:
    return {op: text.replace("#", suffix) for op, text in formats.items()}


FP32_DIALECT = Dialect(
    {F32: "float32x4_t", I32: "int32x4_t", BOOL: MASK_TYPE},
    rows([F32], _add_suffix(_ARITHMETIC | _FLOATING_POINT, "f32"))
    | rows([F32], dict.fromkeys(MATH_FUNCTIONS, ""))
    | rows([I32], _add_suffix(_ARITHMETIC | _BITWISE, "s32"))
    | rows([BOOL], _add_suffix(_BITWISE | {"where": _ARITHMETIC["where"]}, "u32"))
    | {
        ("const", BOOL, BOOL): "vdupq_n_u32({0} ? ~0u : 0u)",
        ("cast", I32, F32): "vcvtq_f32_s32({0})",
        ("cast", F32, I32): "vcvtq_s32_f32({0})",
        ("cast", BOOL, F32): "vbslq_f32({0}, vdupq_n_f32(1.0f), vdupq_n_f32(0.0f))",
        ("cast", BOOL, I32): "vnegq_s32((int32x4_t){0})",
        ("cast", F32, BOOL): "vmvnq_u32(vceqzq_f32({0}))",
        ("cast", I32, BOOL): "vtstq_s32({0}, {0})",
        ("bitcast", I32, F32): "vreinterpretq_f32_s32({0})",
        ("bitcast", F32, I32): "vreinterpretq_s32_f32({0})",
    },
)

# Evaluates float32 nodes in eight fp16 lanes, for `--precision fp16`.
FP16_DIALECT = Dialect(
    {F32: "float16x8_t", BOOL: "uint16x8_t"},
    rows([F32], _add_suffix(_ARITHMETIC | {"fma": _FLOATING_POINT["fma"]}, "f16"))
    | {("to_float16", F32, F32): "{0}", ("const", F32, F32): "vdupq_n_f16((float16_t){0})"},
)
