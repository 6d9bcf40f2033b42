"""The 128-bit vector type of each element type."""

from dataclasses import dataclass

from nbuild.ir.dtypes import BOOL, F16, F32, I8, I16, I32, U8

REGISTER_COUNT = 32
VECTOR_BYTES = 16
BYTE_TYPES = (I8, U8, BOOL)
MASK_TYPE = "uint32x4_t"


@dataclass(frozen=True)
class VectorType:
    suffix: str  # of its intrinsics
    scalar: str  # the C type of an element
    vector: str  # the C type of a register
    lane_count: int


VECTOR_TYPES = {
    F32: VectorType("f32", "float", "float32x4_t", 4),
    F16: VectorType("f16", "float16_t", "float16x8_t", 8),
    I32: VectorType("s32", "int32_t", "int32x4_t", 4),
    I16: VectorType("s16", "int16_t", "int16x8_t", 8),
    I8: VectorType("s8", "int8_t", "int8x16_t", 16),
    U8: VectorType("u8", "uint8_t", "uint8x16_t", 16),
    BOOL: VectorType("u8", "uint8_t", "uint8x16_t", 16),
}
