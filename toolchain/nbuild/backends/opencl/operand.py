"""Formats vector loads and stores for any layout and storage type."""

from collections.abc import Sequence
from dataclasses import dataclass

from nbuild.backends.common import NamedOperand
from nbuild.backends.opencl.dialect import format_width_suffix, get_unsigned_type, type_name
from nbuild.backends.opencl.tile import AxisBlocking
from nbuild.ir.dims import require_static
from nbuild.ir.dtypes import BF16, BOOL, F16, DType, get_compute_type

_MAX_ACCESS_BYTES = 16  # Arm advises against wider loads and stores


@dataclass(frozen=True)
class OpenCLOperand(NamedOperand):
    """A method's `lanes` gives the vector's width and its axis of `view`; None is a scalar."""

    as_bits: bool = False  # the kernel only copies it, as unsigned integers of the same size

    @property
    def dtype(self) -> DType:
        return get_unsigned_type(self.view.dtype) if self.as_bits else self.view.dtype

    @property
    def storage_type(self) -> str:
        return "half" if self.dtype == F16 else type_name(self._register_dtype)

    def format_load(self, indices: Sequence[str], lanes: AxisBlocking | None = None) -> str:
        width, stride = self._get_width_and_stride(lanes)
        n = format_width_suffix(width)
        if self.dtype == F16:
            return self._format_read(indices, width, stride, f"float{n}", "vload_half{}")
        value = self._format_read(indices, width, stride, self.storage_type + n, "vload{}")
        if self.dtype == BOOL:
            return f"convert_int{n}({value} != (uchar)0)"
        return f"nb_load_bfloat{n}({value})" if self.dtype == BF16 else value

    def format_half_load(self, indices: Sequence[str], lanes: AxisBlocking | None) -> str:
        """Load fp16 values, and widen them only if the device has no half arithmetic."""
        width, stride = self._get_width_and_stride(lanes)
        vector_type = f"NB_HALF({format_width_suffix(width)})"
        return self._format_read(indices, width, stride, vector_type, "NB_LOAD_HALF({})")

    def format_store(
        self, indices: Sequence[str], value: str, lanes: AxisBlocking | None = None
    ) -> str:
        width, stride = self._get_width_and_stride(lanes)
        n = format_width_suffix(width)
        if self.dtype == BOOL:
            value = f"convert_uchar{n}(abs({value}))"
        elif self.dtype == BF16:
            value = f"nb_store_bfloat{n}({value})"
        if width == 1:
            return self._format_write(indices, 0, value)
        assert lanes
        lane_stores = [self._format_write(indices, i * stride, f"y.s{i}") for i in range(width)]
        lines = lane_stores
        if stride == 1:
            step, digits = self._get_access_width(width), "01234567"
            function = f"vstore_half{step}_rte" if self.dtype == F16 else f"vstore{step}"
            parts = [f"y.s{digits[first : first + step]}" for first in range(0, width, step)]
            lines = [
                f"{function}({part}, {index}, {self._format_pointer(indices)});"
                for index, part in enumerate(parts if parts[1:] else ["y"])
            ]
        if lanes.overlap:
            remainder = lane_stores[lanes.overlap :]
            lines = [f"if ({lanes.not_last_condition}) {{", *lines, "} else {", *remainder, "}"]
        return "\n".join([f"const {type_name(self._register_dtype, width)} y = {value};", *lines])

    @property
    def _register_dtype(self) -> DType:
        """The type of a value that is ready to be stored."""
        return (
            get_unsigned_type(self.dtype)
            if self.dtype in (BOOL, BF16)
            else get_compute_type(self.dtype)
        )

    def _get_width_and_stride(self, lanes: AxisBlocking | None) -> tuple[int, int]:
        return (lanes.size, require_static(self.view.strides[lanes.axis])) if lanes else (1, 0)

    def _get_access_width(self, width: int) -> int:
        return min(width, _MAX_ACCESS_BYTES // self.dtype.itemsize)

    def _format_pointer(self, indices: Sequence[str], displacement: int = 0) -> str:
        offset = self.format_offset(indices, displacement)
        return self.name if offset == "0" else f"&{self.name}[{offset}]"

    def _format_read(
        self, indices: Sequence[str], width: int, stride: int, vector_type: str, vload: str
    ) -> str:
        """`vload` is the name of the contiguous load function, with `{}` for its width."""
        if width > 1 and stride == 1:
            step, pointer = self._get_access_width(width), self._format_pointer(indices)
            parts = [f"{vload.format(step)}({i}, {pointer})" for i in range(width // step)]
            return f"({vector_type})({', '.join(parts)})" if parts[1:] else parts[0]
        offsets = [lane * stride for lane in range(width if stride else 1)]
        if self.dtype != F16:
            elements = [self.format_element(indices, offset) for offset in offsets]
        else:
            narrowing = "" if vector_type.startswith("float") else "(NB_HALF())"
            pointers = (self._format_pointer(indices, offset) for offset in offsets)
            elements = [f"{narrowing}vload_half(0, {pointer})" for pointer in pointers]
        return f"({vector_type})({', '.join(elements)})" if width > 1 else elements[0]

    def _format_write(self, indices: Sequence[str], displacement: int, value: str) -> str:
        element = self.format_element(indices, displacement)
        if self.dtype == F16:
            return f"vstore_half_rte({value}, 0, &{element});"
        return f"{element} = {value};"
