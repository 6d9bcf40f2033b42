"""Element types. They are NumPy's."""

import ml_dtypes
import numpy as np

DType = np.dtype

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
I16: DType = np.dtype(np.int16)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
U8: DType = np.dtype(np.uint8)
U16: DType = np.dtype(np.uint16)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

FLOATS = (F16, BF16, F32, F64)
INTEGERS = (I8, I16, I32, I64, U8, U16, U32, U64)
QUANTIZED_TYPES = (I8, U8)
ALL_TYPES = (BOOL, *INTEGERS, *FLOATS)

# An fp16 accumulator stalls at 2,048 equal terms, and is inaccurate well before.
MAX_FP16_TERMS = 1024
# A longer fp16 sum of run-time length has at most this many blocks, of this many terms.
FP16_BLOCK_TERMS = 256
# One float32 accumulator can lose 2**-25 of its value on each term: 2.4e-4 over this many.
MAX_SEQUENTIAL_TERMS = 8192


def get_compute_type(dtype: DType) -> DType:
    """The type of a loaded element: 16-bit floats are a storage format for float32."""
    return F32 if dtype in (F16, BF16) else dtype


def get_short_name(dtype: DType) -> str:
    """f32, i8, u64, bf16 or bool."""
    return dtype.name.replace("float", "f").replace("uint", "u").replace("int", "i")
