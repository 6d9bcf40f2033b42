"""Builds straight-line vector code: loads, stores, conversions and expressions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbuild.arithmetic import ceil_div
from nbuild.backends.dialect import Dialect, format_literal
from nbuild.backends.indexing import format_affine_index
from nbuild.backends.neon.epilogue.magic_bias import MAGIC_BIAS
from nbuild.backends.neon.isa.vector_types import BYTE_TYPES, MASK_TYPE, VECTOR_TYPES
from nbuild.ir.dims import Extent
from nbuild.ir.dtypes import BOOL, F16, F32, I32, QUANTIZED_TYPES, DType
from nbuild.ir.expr import Expr

_F32_VECTOR = VECTOR_TYPES[F32].vector


@dataclass(frozen=True)
class StridedAccess:
    """`count` elements, `stride` apart, starting at `pointer[offset]`.

    In a masked access, only the first `tail_count - tail_index` elements exist. `tail_count` is a C
    variable: the elements of the partial vector at the end of a dynamic axis.
    """

    pointer: str
    offset: Extent
    count: int
    dtype: DType
    stride: Extent = 1
    tail_index: int | None = None  # None unless it is masked

    @property
    def address(self) -> str:
        return format_affine_index([(self.pointer, 1)], self.offset)

    def split_into_vectors(self) -> list[StridedAccess]:
        size = VECTOR_TYPES[self.dtype].lane_count
        return [
            replace(
                self,
                offset=self.offset + i * self.stride,
                count=min(size, self.count - i),
                tail_index=None if self.tail_index is None else self.tail_index + i,
            )
            for i in range(0, self.count, size)
        ]


def format_load(access: StridedAccess) -> str:
    """`access` covers at most one vector. No element outside it is read."""
    vector_type, address = VECTOR_TYPES[access.dtype], access.address
    if access.stride == 0:
        return f"vld1q_dup_{vector_type.suffix}({address})"
    if access.tail_index is not None:
        count = _format_masked_count(access.tail_index)
        if access.stride != 1:
            return f"nb_vgather_masked_{vector_type.suffix}({address}, {count}, {access.stride})"
        return f"nb_vload_masked_{vector_type.suffix}({address}, {count})"
    if access.stride != 1:
        return f"nb_vgather_{vector_type.suffix}({address}, {access.count}, {access.stride})"
    if access.count < vector_type.lane_count:
        return f"nb_vload_partial_{vector_type.suffix}({address}, {access.count})"
    return f"vld1q_{vector_type.suffix}({address})"


def format_volatile_load(address: str, dtype: DType) -> str:
    """Load a full vector that an instruction then overwrites; see NB_VOLATILE_LOAD."""
    return f"NB_VOLATILE_LOAD({VECTOR_TYPES[dtype].suffix}, {address})"


def format_store(access: StridedAccess, value: str) -> str:
    vector_type, arguments = VECTOR_TYPES[access.dtype], f"{access.address}, {value}"
    if access.tail_index is not None:
        arguments += f", {_format_masked_count(access.tail_index)}"
        if access.stride != 1:
            return f"nb_vscatter_masked_{vector_type.suffix}({arguments}, {access.stride});"
        return f"nb_vstore_masked_{vector_type.suffix}({arguments});"
    if access.stride != 1:
        return f"nb_vscatter_{vector_type.suffix}({arguments}, {access.count}, {access.stride});"
    if access.count < vector_type.lane_count:
        return f"nb_vstore_partial_{vector_type.suffix}({arguments}, {access.count});"
    return f"vst1q_{vector_type.suffix}({arguments});"


def format_broadcast(value: Any, dtype: DType) -> str:
    """`value` is a NumPy scalar."""
    vector_type = VECTOR_TYPES[dtype]
    return f"vdupq_n_{vector_type.suffix}(({vector_type.scalar}){format_literal(value)})"


def format_lookup(table: str, indices: str, dtype: DType) -> str:
    return f"({VECTOR_TYPES[dtype].vector})nb_vlookup({table}, (uint8x16_t){indices})"


def format_exact_division(dividend: str, divisor: int, addend: str) -> str:
    """Return `addend + dividend / divisor`, for int32 multiples of `divisor` modulo 2^32.

    It multiplies by the modular inverse of the divisor's odd part, and shifts out the rest.
    """
    shift = (divisor & -divisor).bit_length() - 1
    inverse = (pow(divisor >> shift, -1, 2**32) + 2**31) % 2**32 - 2**31
    product = f"nb_vmla_wrapping_s32(vdupq_n_s32(0), {dividend}, {inverse})"
    return f"vsraq_n_s32({addend}, {product}, {shift})"


def format_narrowing(values: Sequence[str], dtype: DType) -> list[str]:
    """The inverse of `VectorBuilder.widen`. Magic-bias floats saturate if they fit 16 bits."""
    if dtype == F16:
        return [f"vcvt_high_f16_f32(vcvt_f16_f32({a}), {b})" for a, b in _pair_up(values)]
    if dtype not in BYTE_TYPES:
        return list(values)
    halves = _pair_up([f"nb_vnarrow({a}, {b})" for a, b in _pair_up(values)])
    if dtype == BOOL:
        return [f"(uint8x16_t)vnegq_s8(nb_vsaturate_s8({a}, {b}))" for a, b in halves]
    return [f"nb_vsaturate_{VECTOR_TYPES[dtype].suffix}({a}, {b})" for a, b in halves]


class VectorBuilder:
    """Appends statements and returns the names of their values. Equal expressions share a name."""

    def __init__(self, name_prefix: str = "v") -> None:
        self._name_prefix = name_prefix
        self._statements: list[str] = []
        self._names: dict[str, str] = {}

    @property
    def code(self) -> str:
        return "\n".join(self._statements)

    def forget_values(self) -> None:
        """Stop reusing the values so far, which ends their live ranges."""
        self._names.clear()

    def define_pointer(self, name: str, dtype: DType, address: str, is_const: bool) -> None:
        pointee = ("const " if is_const else "") + VECTOR_TYPES[dtype].scalar
        self._statements.append(f"{pointee} *const {name} = {address};")

    def load(self, access: StridedAccess) -> list[str]:
        c_type = VECTOR_TYPES[access.dtype].vector
        return [
            self._define_variable(c_type, format_load(part)) for part in access.split_into_vectors()
        ]

    def load_as(self, access: StridedAccess, dtype: DType, zero_point: int = 0) -> list[str]:
        """Load, convert to `dtype`, and subtract `zero_point` from quantized values."""
        vectors, source = self.load(access), access.dtype
        if source == dtype:
            return vectors
        if source in QUANTIZED_TYPES and dtype == I32:
            return self._widen_to_int32(vectors, source, access.count, -zero_point)
        widened = self.widen(vectors, source, access.count)
        if source not in QUANTIZED_TYPES:
            return widened
        bias = f"vdupq_n_f32({MAGIC_BIAS + zero_point}f)"
        return [
            self._define_variable(_F32_VECTOR, f"vsubq_f32({vector}, {bias})") for vector in widened
        ]

    def store(self, access: StridedAccess, vectors: Sequence[str]) -> None:
        self._statements += map(format_store, access.split_into_vectors(), vectors)

    def widen(self, vectors: Sequence[str], dtype: DType, count: int) -> list[str]:
        """Return `count` elements in 32-bit lanes: floats, magic-bias floats or masks."""
        indices = range(ceil_div(count, 4))
        if dtype == F16:
            halves = ("vcvt_f32_f16(vget_low_f16({}))", "vcvt_high_f32_f16({})")
            texts = (halves[i % 2].format(vectors[i // 2]) for i in indices)
            return [self._define_variable(_F32_VECTOR, text) for text in texts]
        if dtype == BOOL:
            integers = self._widen_to_int32(vectors, dtype, count, 0)
            return [
                self._define_variable(MASK_TYPE, f"vtstq_s32({name}, {name})") for name in integers
            ]
        if dtype in BYTE_TYPES:
            texts = (f"nb_vadd_magic_bias({self._widen_half(vectors, dtype, i)})" for i in indices)
            return [self._define_variable(_F32_VECTOR, text) for text in texts]
        return list(vectors)

    def transpose(self, rows: Sequence[str]) -> list[str]:
        """Return the columns of four float32 vectors."""
        columns = self._define_variable("float32x4x4_t", f"nb_vtranspose({', '.join(rows)})")
        return [f"{columns}.val[{index}]" for index in range(4)]

    def pad_with_nan(self, vectors: Sequence[str], dtype: DType, count: int) -> list[str]:
        """Replace the lanes past `count` elements with NaN, if `dtype` is a float."""
        padded, vector_type = list(vectors), VECTOR_TYPES[dtype]
        index, remainder = divmod(count, vector_type.lane_count)
        if remainder and dtype in (F16, F32):
            call = f"nb_vpad_with_nan((uint8x16_t){vectors[index]}, {remainder * dtype.itemsize})"
            padded[index] = self._define_variable(
                vector_type.vector, f"({vector_type.vector}){call}"
            )
        return padded

    def pad_masked_with_nan(
        self, vectors: Sequence[str], dtype: DType, tail_index: int
    ) -> list[str]:
        """As `pad_with_nan`, for the vectors of a masked `StridedAccess` at `tail_index`."""
        if dtype not in (F16, F32):
            return list(vectors)
        vector_type, padded = VECTOR_TYPES[dtype], []
        for index, vector in enumerate(vectors):
            count = _format_masked_count(tail_index + index * vector_type.lane_count)
            nan = f"({vector_type.vector})vdupq_n_s8(-1)"
            call = f"nb_vblend_masked_{vector_type.suffix}({vector}, {count}, {nan})"
            padded.append(self._define_variable(vector_type.vector, call))
        return padded

    def accumulate(self, accumulator: str, operator: str, dtype: DType, *operands: str) -> None:
        """`operator` is add, min, max or fma."""
        call = f"v{operator}q_{VECTOR_TYPES[dtype].suffix}({accumulator}, {', '.join(operands)})"
        self._statements.append(f"{accumulator} = {call};")

    def call_math_function(self, function: str, vectors: Sequence[str]) -> list[str]:
        """Apply one of `MATH_FUNCTIONS` to at most `MAX_MATH_VECTORS` vectors."""
        name = self._make_name()
        self._statements.append(f"{_F32_VECTOR} {name}[] = {{{', '.join(vectors)}}};")
        self._statements.append(f"nb_v{function}({name}, {len(vectors)});")
        return [f"{name}[{index}]" for index in range(len(vectors))]

    def evaluate(self, expr: Expr, dialect: Dialect, arguments: Sequence[str]) -> str:
        printed = dialect.print(expr, arguments, f"t{len(self._statements)}_")
        self._statements += printed.statements
        return self._define_variable(dialect.types[expr.dtype], printed.value)

    def _define_variable(self, c_type: str, expression: str) -> str:
        if expression.isidentifier():
            return expression
        if expression not in self._names:
            self._names[expression] = name = self._make_name()
            self._statements.append(f"const {c_type} {name} = {expression};")
        return self._names[expression]

    def _make_name(self) -> str:
        return f"{self._name_prefix}{len(self._statements)}"

    def _widen_to_int32(
        self, vectors: Sequence[str], dtype: DType, count: int, addend: int
    ) -> list[str]:
        halves = (self._widen_half(vectors, dtype, i) for i in range(ceil_div(count, 4)))
        return [
            self._define_variable("int32x4_t", f"nb_vwiden_add({half}, {addend})")
            for half in halves
        ]

    def _widen_half(self, vectors: Sequence[str], dtype: DType, index: int) -> str:
        """Return the arguments `int16 vector, half` that select bytes `4 * index` and onward."""
        call = (
            f"nb_vwiden_half_{VECTOR_TYPES[dtype].suffix}({vectors[index // 4]}, {index // 2 % 2})"
        )
        return f"{self._define_variable('int16x8_t', call)}, {index % 2}"


def _format_masked_count(tail_index: int) -> str:
    return format_affine_index([("tail_count", 1)], -tail_index)


def _pair_up(values: Sequence[str]) -> list[tuple[str, str]]:
    """An odd last value is paired with itself."""
    return [(values[i], values[min(i + 1, len(values) - 1)]) for i in range(0, len(values), 2)]
