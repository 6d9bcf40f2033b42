"""The parameters of templates/neon/reduction.j2, and of the templates that use it."""

from dataclasses import dataclass

import numpy as np

from nbuild.backends.neon.codegen.addressing import format_tile_offset
from nbuild.backends.neon.codegen.body import KernelBody
from nbuild.backends.neon.codegen.epilogue import EpilogueGenerator
from nbuild.backends.neon.codegen.vector_builder import (
    StridedAccess,
    VectorBuilder,
    format_broadcast,
    format_load,
    format_store,
)
from nbuild.backends.neon.isa.vector_types import VECTOR_TYPES, VectorType
from nbuild.backends.neon.kernels.reduction import ReductionKernel
from nbuild.backends.neon.kernels.tiles import TileShape
from nbuild.backends.neon.kernels.vector_loops import VectorLoop, split_into_loops
from nbuild.ir.dims import Dim, Extent
from nbuild.ir.dtypes import F32, get_compute_type
from nbuild.ir.evaluate import get_identity
from nbuild.ir.ops import Normalize, Reduce, Softmax


@dataclass(frozen=True)
class AxisChunk:
    """A loop over a range of the reduced axis, and the code for one of its iterations."""

    loop: VectorLoop
    load_code: str  # loads `vectors` from `x`
    vectors: list[str]
    tail_lane_count: int  # of the last vector, if it is partial at build time; otherwise 0
    cache_stores: list[str]  # of `exps[]` to `y`, if the kernel caches exponentials
    cache_loads: list[str]
    epilogue: str  # stores `result0`, `result1`, ...; empty for a Reduce


@dataclass(frozen=True)
class ReductionTile:
    accumulator: VectorType
    vector_count: int
    vectorizes_axis: bool
    input_scalar: str
    input_offset: str
    output_offset: str
    identities: dict[str, str]  # by combining operator
    sum_block_length: int
    chunks: list[AxisChunk]
    epilogue: str  # of a Reduce; stores `acc0`, `acc1`, ...


@dataclass(frozen=True)
class NormalizeParams:
    subtracts_mean: bool
    divides: bool  # by the deviation, instead of multiplying by its reciprocal
    length: str  # these three are vectors
    reciprocal_length: str
    epsilon: str


def make_reduction_body(kernel: ReductionKernel, epilogue: EpilogueGenerator) -> KernelBody:
    def make_tile(shape: TileShape) -> ReductionTile:
        return _make_tile(kernel, shape, epilogue)

    match op := kernel.op:
        case Reduce():
            return KernelBody("neon/reduce.c.j2", op.combine, make_tile)
        case Softmax(log=True):
            return KernelBody("neon/log_softmax.c.j2", None, make_tile)
        case Softmax():
            return KernelBody("neon/softmax.c.j2", None, make_tile)
        case Normalize():
            params = NormalizeParams(
                op.subtracts_mean,
                kernel.requires_exact_rounding,
                *_format_length_and_reciprocal(kernel.axis_length),
                format_broadcast(np.float32(op.epsilon), F32),
            )
            return KernelBody("neon/normalize.c.j2", params, make_tile)


def _format_length_and_reciprocal(length: Extent) -> tuple[str, str]:
    if isinstance(length, Dim):
        return f"vdupq_n_f32((float){length})", f"vdupq_n_f32(1.0f / (float){length})"
    return format_broadcast(np.float32(length), F32), format_broadcast(np.float32(1 / length), F32)


def _make_tile(
    kernel: ReductionKernel, shape: TileShape, epilogue: EpilogueGenerator
) -> ReductionTile:
    length, dtype = kernel.axis_length, kernel.accumulator_type or F32
    if kernel.vectorizes_axis:
        loops = split_into_loops(length, kernel.chunk_size, kernel.vector_type.lane_count)
        chunks = [_make_chunk(kernel, loop, loop.step, loop.is_masked, epilogue) for loop in loops]
    else:
        loop = VectorLoop(0, length, 1)
        chunks = [_make_chunk(kernel, loop, shape.channel_count, shape.is_masked, epilogue)]
    vector_count, operators, epilogue_code = len(chunks[0].vectors), ["add", "max"], ""
    if isinstance(kernel.op, Reduce):
        operators, accumulators = [kernel.op.combine], [f"acc{v}" for v in range(vector_count)]
        epilogue_code = epilogue.generate(
            1, shape.channel_count, [accumulators], is_masked=shape.is_masked
        )
    return ReductionTile(
        accumulator=kernel.vector_type,
        vector_count=vector_count,
        vectorizes_axis=kernel.vectorizes_axis,
        input_scalar=VECTOR_TYPES[kernel.input.dtype].scalar,
        input_offset=format_tile_offset(kernel.input),
        output_offset=format_tile_offset(kernel.space.output),
        identities={
            operator: format_broadcast(get_identity(operator, get_compute_type(dtype)), dtype)
            for operator in operators
        },
        sum_block_length=kernel.sum_block_length,
        chunks=chunks,
        epilogue=epilogue_code,
    )


def _make_chunk(
    kernel: ReductionKernel,
    loop: VectorLoop,
    element_count: int,
    is_masked: bool,
    epilogue: EpilogueGenerator,
) -> AxisChunk:
    builder, x, output = VectorBuilder(), kernel.input, kernel.space.output
    tail_index = 0 if is_masked else None
    access = StridedAccess("x", 0, element_count, x.dtype, x.strides[-1], tail_index)
    vectors = builder.load_as(access, kernel.accumulator_type or F32)
    cache_access = StridedAccess("y", 0, element_count, F32, output.strides[-1], tail_index)
    cache = cache_access.split_into_vectors() if kernel.caches_exponentials else []
    results = [f"result{v}" for v in range(len(vectors))]
    epilogue_code = ""
    if not isinstance(kernel.op, Reduce):
        epilogue_code = epilogue.generate(1, element_count, [results], is_masked=is_masked)
    return AxisChunk(
        loop=loop,
        load_code=builder.code,
        vectors=vectors,
        tail_lane_count=kernel.vectorizes_axis * element_count % kernel.vector_type.lane_count,
        cache_stores=[format_store(part, f"exps[{v}]") for v, part in enumerate(cache)],
        cache_loads=[format_load(part) for part in cache],
        epilogue=epilogue_code,
    )
