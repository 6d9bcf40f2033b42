"""Generates a tile's epilogue: loads its operands, evaluates it and stores the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nbuild.arithmetic import ceil_div
from nbuild.backends.neon.codegen.addressing import format_tile_offset
from nbuild.backends.neon.codegen.vector_builder import (
    StridedAccess,
    VectorBuilder,
    format_load,
    format_lookup,
    format_narrowing,
    format_volatile_load,
)
from nbuild.backends.neon.epilogue.lowering import VectorEpilogue
from nbuild.backends.neon.isa.intrinsics import FP16_DIALECT, MATH_FUNCTIONS, MAX_MATH_VECTORS
from nbuild.backends.neon.isa.vector_types import VECTOR_TYPES
from nbuild.backends.neon.kernels.base import Microkernel
from nbuild.backends.neon.kernels.iteration_space import is_transposed
from nbuild.ir.dtypes import F32
from nbuild.ir.expr import Expr, arg
from nbuild.ir.tensor import View, constant

VectorsByPixel = Sequence[Sequence[str]]
_Arguments = Mapping[int, Sequence[str]]  # one pixel's vectors, by argument index

_OUTPUT, _TABLE = "output", "table"  # C parameters


@dataclass(frozen=True)
class _Block:
    """The part of a tile whose loads, arithmetic and stores are generated together."""

    pixels: range
    channels: range
    is_masked: bool

    def needs_transpose(self, view: View) -> bool:
        return _can_transpose(view) and len(self.pixels) == 4 and not self.is_masked


class EpilogueGenerator:
    """`operands` holds the microkernel parameters that the code reads, by C name."""

    def __init__(self, kernel: Microkernel, epilogue: VectorEpilogue) -> None:
        self._epilogue, self._output = epilogue, kernel.space.output
        self.operands = {_name_operand(index): view for index, view in epilogue.operands.items()}
        self._views = self.operands | {_OUTPUT: self._output}
        if epilogue.table is not None:
            self.operands[_TABLE] = constant(epilogue.table)
        self._dtypes = {0: kernel.accumulator_type or F32}
        self._dtypes |= {index: view.dtype for index, view in epilogue.operands.items()}
        nodes = epilogue.expr.list_nodes()
        self._used_arguments = [node.value for node in nodes if node.op == "arg"]
        # Unused lanes hold zeros, for which an expression such as `(x - 900) ** 2` overflows.
        has_arithmetic = any(node.op not in ("arg", "const", "min", "max") for node in nodes)
        self._pads_with_nan = kernel.checks_overflow and has_arithmetic
        self._argument_count = max(self._dtypes) + 1
        self._math_calls, self._result = _extract_math_calls(epilogue.expr, self._argument_count)

    def generate(
        self,
        pixel_count: int,
        channel_count: int,
        accumulators: VectorsByPixel = (),
        row: int = 0,
        *,
        is_masked: bool = False,
    ) -> str:
        """`row` selects one of the output rows of a call. `is_masked` is as in `TileShape`."""
        builder = VectorBuilder("e")
        for name, view in self._views.items():
            address = name + format_tile_offset(view, row)
            builder.define_pointer(f"{name}_tile", view.dtype, address, is_const=name != _OUTPUT)
        # A block is about four vectors: enough to hide latency, and few enough for the registers.
        dtypes = (*self._dtypes.values(), self._output.dtype)
        block_channels = max(VECTOR_TYPES[dtype].lane_count for dtype in dtypes)
        if pixel_count < 4:
            block_channels = max(block_channels, 16 if pixel_count == 1 else 8)
        block_pixels = max(1, 16 // min(block_channels, channel_count))
        if any(map(_can_transpose, self._views.values())):
            block_pixels = 4
        for channels in _split_range(channel_count, block_channels):
            for pixels in _split_range(pixel_count, block_pixels):
                self._generate_block(builder, _Block(pixels, channels, is_masked), accumulators)
            builder.forget_values()
        return builder.code

    def _generate_block(
        self, builder: VectorBuilder, block: _Block, accumulators: VectorsByPixel
    ) -> None:
        first_vector = block.channels.start // VECTOR_TYPES[self._dtypes[0]].lane_count
        arguments = [
            {i: self._load(builder, i, pixel, block) for i in self._epilogue.operands}
            | ({0: accumulators[pixel][first_vector:]} if accumulators else {})
            for pixel in block.pixels
        ]
        results = self._compute_results(builder, arguments, block)
        if not block.needs_transpose(self._output):
            for pixel, vectors in zip(block.pixels, results, strict=True):
                builder.store(self._get_access(_OUTPUT, pixel, block), vectors)
            return
        for index, rows in enumerate(zip(*results, strict=True)):
            accesses = self._list_column_accesses(_OUTPUT, block, index)
            for access, column in zip(accesses, builder.transpose(rows), strict=False):
                builder.store(access, [column])

    def _load(self, builder: VectorBuilder, index: int, pixel: int, block: _Block) -> list[str]:
        name = _name_operand(index)
        access = self._get_access(name, pixel, block)
        if index == self._epilogue.addend_index and access.stride:
            return [format_volatile_load(part.address, F32) for part in access.split_into_vectors()]
        if not block.needs_transpose(self._views[name]):
            return builder.load(access)
        vectors = []
        for vector in range(ceil_div(len(block.channels), 4)):
            loads = [*map(format_load, self._list_column_accesses(name, block, vector))]
            loads += loads[-1:] * (4 - len(loads))
            vectors.append(builder.transpose(loads)[pixel - block.pixels.start])
        return vectors

    def _compute_results(
        self, builder: VectorBuilder, pixels: Sequence[_Arguments], block: _Block
    ) -> VectorsByPixel:
        """Arguments and results have their stored types."""
        expr, dtype = self._epilogue.expr, self._epilogue.dtype
        results: VectorsByPixel
        if expr.op == "arg" and self._dtypes[expr.value] == dtype:
            vector_count = ceil_div(len(block.channels), VECTOR_TYPES[dtype].lane_count)
            results = [arguments[expr.value][:vector_count] for arguments in pixels]
        else:
            results = self._evaluate(builder, pixels, block)
        if self._epilogue.table is None:
            return results
        return [[format_lookup(_TABLE, v, self._output.dtype) for v in row] for row in results]

    def _evaluate(
        self, builder: VectorBuilder, pixels: Sequence[_Arguments], block: _Block
    ) -> VectorsByPixel:
        dialect, used, dtypes = self._epilogue.dialect, self._used_arguments, self._dtypes
        is_fp16, count = dialect is FP16_DIALECT, len(block.channels)
        vector_count = ceil_div(count, 8 if is_fp16 else 4)
        argument_lists: list[list[str]] = []  # one for each result vector
        for arguments in pixels:
            if self._pads_with_nan and block.is_masked:
                start = block.channels.start
                arguments = {
                    i: builder.pad_masked_with_nan(arguments[i], dtypes[i], start) for i in used
                }
            elif self._pads_with_nan:
                arguments = {i: builder.pad_with_nan(arguments[i], dtypes[i], count) for i in used}
            if not is_fp16:
                arguments = {i: builder.widen(arguments[i], dtypes[i], count) for i in used}
            argument_lists += (
                [arguments[i][vector] if i in used else "" for i in range(self._argument_count)]
                for vector in range(vector_count)
            )
        values: list[str] = []
        for start in range(0, len(argument_lists), MAX_MATH_VECTORS):
            batch = argument_lists[start : start + MAX_MATH_VECTORS]
            for call in self._math_calls:
                operands = [builder.evaluate(call.args[0], dialect, names) for names in batch]
                results = builder.call_math_function(call.op, operands)
                batch = [[*names, result] for names, result in zip(batch, results, strict=True)]
            values += (builder.evaluate(self._result, dialect, names) for names in batch)
        rows = [values[i : i + vector_count] for i in range(0, len(values), vector_count)]
        return rows if is_fp16 else [format_narrowing(row, self._epilogue.dtype) for row in rows]

    def _get_access(self, name: str, pixel: int, block: _Block) -> StridedAccess:
        view, channels = self._views[name], block.channels
        pixel_stride, channel_stride = view.strides[-2:]
        offset = pixel * pixel_stride + channels.start * channel_stride
        tail_index = channels.start if block.is_masked else None
        return StridedAccess(
            f"{name}_tile", offset, len(channels), view.dtype, channel_stride, tail_index
        )

    def _list_column_accesses(self, name: str, block: _Block, vector: int) -> list[StridedAccess]:
        """Return the four contiguous pixels of each channel in one vector of a transposed view."""
        first = self._get_access(name, block.pixels.start, block)
        return [
            StridedAccess(first.pointer, first.offset + index * first.stride, 4, first.dtype)
            for index in range(4 * vector, min(4 * vector + 4, len(block.channels)))
        ]


def _extract_math_calls(expr: Expr, argument_count: int) -> tuple[list[Expr], Expr]:
    """Replace each math function's result with a new argument, so that calls can be batched."""
    calls: list[Expr] = []

    def extract(node: Expr) -> Expr:
        if node.op not in MATH_FUNCTIONS:
            return node
        calls.append(node)
        return arg(argument_count + len(calls) - 1, F32)

    return calls, expr.rewrite(extract)


def _name_operand(index: int) -> str:
    return f"operand{index}"


def _split_range(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def _can_transpose(view: View) -> bool:
    return is_transposed(view) and view.dtype == F32
