"""The description that all microkernels share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from nbuild.arithmetic import ceil_div
from nbuild.backends.neon.isa.intrinsics import count_instructions
from nbuild.backends.neon.isa.vector_types import VECTOR_TYPES, VectorType
from nbuild.backends.neon.kernels.iteration_space import IterationSpace
from nbuild.backends.neon.kernels.tiles import TileConfig, Tiling
from nbuild.backends.neon.settings import NeonSettings
from nbuild.backends.neon.sizes import LARGEST, SizeSample, select_samples
from nbuild.ir.dims import Extent, require_static
from nbuild.ir.dtypes import F16, F32, I64, DType, get_short_name
from nbuild.ir.ops import FastMath
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import View

AccumulatorBounds = tuple[np.ndarray, np.ndarray]  # each channel's minimum and maximum


@dataclass(frozen=True)
class FoldedImage:
    """The image under the rows of a folded Winograd step. It may end early in the last row."""

    width: Extent
    tile_width: int  # in output pixels
    dilation: int  # the tiles that interleave


@dataclass(frozen=True, eq=False, kw_only=True)
class Microkernel:
    """A C function that computes a range of tiles and panels of one output row.

    A description is cheap to make, so that candidates can be compared. It holds no packed data.
    """

    slides_window: ClassVar[bool] = True

    family: str  # the first part of its name
    space: IterationSpace
    settings: NeonSettings
    accumulator_type: DType | None  # None if it is only an epilogue
    input_zero_point: int = 0
    uses_fast_math: bool = False  # whether it reassociates where `space.fast_math` allows that
    folded_image: FoldedImage | None = None  # if set, calls skip the tiles past its end

    @property
    def input(self) -> View:
        assert self.space.input
        return self.space.input

    @property
    def vector_type(self) -> VectorType:
        """The type of its accumulators."""
        return VECTOR_TYPES[self.accumulator_type or F32]

    @property
    def rows_per_call(self) -> int:
        """The output rows that one call computes."""
        return 1

    @property
    def takes_call_index(self) -> bool:
        """Whether a call depends on its index along the last axis of `call_shape`."""
        return self.rows_per_call > 1

    @cached_property
    def call_shape(self) -> Shape:
        """The shape of the loops around the calls."""
        outer = self.space.outer_shape
        return (*outer[:-1], ceil_div(outer[-1], self.rows_per_call)) if outer else ()

    @cached_property
    def call_count(self) -> Extent:
        return math.prod(self.call_shape)

    @cached_property
    def samples(self) -> tuple[SizeSample, ...]:
        """The sizes at which to rank its tiles."""
        return select_samples(extent for view in self.space.views for extent in view.shape)

    @cached_property
    def epilogue_instruction_count(self) -> int:
        """Per vector, without the store."""
        return count_instructions(self.space.epilogue.expr)

    @property
    def requires_exact_rounding(self) -> bool:
        return not (self.uses_fast_math and FastMath.REASSOCIATE in self.space.fast_math)

    @property
    def padding_value(self) -> float:
        """The input value that contributes nothing to the accumulators."""
        return self.input_zero_point

    @property
    def needs_outlier_guard(self) -> bool:
        return False

    @property
    def checks_overflow(self) -> bool:
        """Whether FPSR's overflow flag means an fp16 overflow; see `transforms.overflow`."""
        expr, views = self.space.epilogue.expr, self.space.epilogue.views
        source = views[expr.value] if expr.op == "arg" else None
        is_exact = expr.op == "to_float16" or bool(source and source.dtype == F16)
        narrows = self.space.output.dtype == F16 and not is_exact
        return self.accumulator_type == F16 or (narrows and self.settings.checks_overflow)

    def bound_accumulators(self) -> AccumulatorBounds | None:
        """Return the range of int32 accumulators, if the kernel can offset them per channel."""
        return None

    def get_tap_offset(self, pixel: int, tap: int) -> Extent:
        """Return the offset, in elements, of a tap's input pixel from the tile's origin."""
        return self.space.get_column(pixel, tap) * self.input.strides[-2]

    def make_tiling(self, config: TileConfig) -> Tiling:
        return Tiling(self.space, config, self.vector_type.lane_count, self.slides_window)


@dataclass(frozen=True, eq=False)
class TiledKernel:
    """A microkernel with its selected tile, and the cost model's estimates for that tile."""

    kernel: Microkernel
    tiling: Tiling
    cycles_by_sample: Mapping[SizeSample, float]  # of all calls, on one thread
    weight_bytes: int

    def __str__(self) -> str:
        return f"{self.kernel.family} {self._type_name} tile {self.tiling.config}"

    def get_cycles(self, sample: SizeSample = LARGEST) -> float:
        return self.cycles_by_sample.get(sample, self.cycles_by_sample[LARGEST])

    @property
    def name(self) -> str:
        return f"{self.kernel.family}_{self._type_name}_{self.tiling.config}"

    @property
    def _type_name(self) -> str:
        space = self.kernel.space
        return get_short_name((space.input or space.output).dtype)


def bound_int8_convolution(filters: View, bias: View, zero_point: int) -> AccumulatorBounds:
    weights = filters.array.reshape(require_static(filters.shape[0]), -1)
    positive, negative = (weights.clip(*limits).sum(1, I64) for limits in ((0, None), (None, 0)))
    low, high = -128 - zero_point, 127 - zero_point
    return (
        bias.array + positive * low + negative * high,
        bias.array + positive * high + negative * low,
    )
