"""The steps of a GEMM's unrolled K loop, with their input loads.

A multiply-accumulate can take any lane of a register, so one full-vector load serves every step
and pixel whose input it contains.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbuild.arithmetic import ceil_div
from nbuild.backends.neon.isa.vector_types import VECTOR_TYPES
from nbuild.backends.neon.kernels.gemm import GemmKernel
from nbuild.backends.neon.kernels.tiles import TileShape
from nbuild.ir.dims import Dim, Extent, get_bounds, get_upper_bound
from nbuild.ir.tensor import View


class InputRegion(NamedTuple):
    """The inputs at constant offsets from each other, which can therefore share a load."""

    origin: Extent  # the run-time part of their offsets
    guarded_column: int | None


class InputLoad(NamedTuple):
    region: InputRegion
    offset: int  # from the region's origin
    element_count: int


@dataclass
class GemmStep:
    # by register, for the input registers that this step uses first
    loads: dict[int, InputLoad] = field(default_factory=dict)
    # (register, lane) by pixel, except for pixels whose tap is padding
    inputs: dict[int, tuple[int, int]] = field(default_factory=dict)


def plan_block_steps(kernel: GemmKernel, shape: TileShape) -> list[GemmStep]:
    return _plan_steps(kernel, shape, kernel.lane_starts[: kernel.lanes_per_block])


def plan_remainder_steps(kernel: GemmKernel, shape: TileShape) -> list[GemmStep]:
    """Offsets are relative to the end of the last full block."""
    return _plan_steps(kernel, shape, kernel.remainder_lane_starts)


def plan_single_step(kernel: GemmKernel, shape: TileShape) -> GemmStep:
    """Return the step of one of `kernel.remainder_loops`, which loads one lane of each pixel."""
    lane_depth, pixels = kernel.instruction.lane_depth, range(shape.pixel_count)
    regions = (InputRegion(kernel.get_tap_offset(pixel, 0), None) for pixel in pixels)
    loads = dict(enumerate(InputLoad(region, 0, lane_depth) for region in regions))
    return GemmStep(loads, {pixel: (pixel, 0) for pixel in pixels})


def count_input_registers(steps: Sequence[GemmStep]) -> int:
    """Return the peak number of live input registers."""
    last_uses = {
        register: index for index, step in enumerate(steps) for register, _ in step.inputs.values()
    }
    live: set[int] = set()
    peak = 0
    for index, step in enumerate(steps):
        live = {register for register in live if last_uses[register] >= index} | set(step.loads)
        peak = max(peak, len(live))
    return peak


def _plan_steps(kernel: GemmKernel, shape: TileShape, lane_starts: Sequence[int]) -> list[GemmStep]:
    def locate_input(pixel: int, tap: int, channel: int) -> tuple[InputRegion, int]:
        offset = kernel.get_tap_offset(pixel, tap) + channel * kernel.input.strides[-1]
        constant = dict(offset.terms).get((), 0) if isinstance(offset, Dim) else offset
        column = kernel.space.get_column(pixel, tap)
        guarded_column = column if column in shape.guarded_columns else None
        return InputRegion(offset - constant, guarded_column), constant

    locations_by_step = [
        {
            pixel: locate_input(pixel, tap, start)
            for pixel, taps in enumerate(shape.taps)
            if tap in taps
        }
        for tap in kernel.tap_order
        for start in lane_starts
    ]
    return _assign_loads(locations_by_step, kernel.input, kernel.instruction.lane_depth)


def _assign_loads(
    locations_by_step: Sequence[dict[int, tuple[InputRegion, int]]], x: View, lane_depth: int
) -> list[GemmStep]:
    """No load starts before the lowest offset of its region, or ends past the tensor of `x`."""
    ranges: dict[InputRegion, tuple[int, int]] = {}
    for region, offset in (each for locations in locations_by_step for each in locations.values()):
        low, high = ranges.get(region, (offset, offset))
        ranges[region] = min(low, offset), max(high, offset)
    readable_count = lane_depth + _count_trailing_elements(x)  # from the highest offset
    vector_size = VECTOR_TYPES[x.dtype].lane_count
    loaded: dict[tuple[InputRegion, int], tuple[int, int]] = {}
    steps, register = [], 0
    for locations in locations_by_step:
        step = GemmStep()
        for pixel, (region, offset) in locations.items():
            if (region, offset) not in loaded:
                low, high = ranges[region][0], ranges[region][1] + readable_count
                # Near the end, start earlier so that the load stays a full vector.
                excess_lanes = max(0, ceil_div(offset + vector_size - high, lane_depth))
                start = offset - lane_depth * excess_lanes
                start = start if start >= low else offset
                count = min(vector_size, high - start)
                step.loads[register] = InputLoad(region, start, count)
                for lane in range(count // lane_depth):
                    loaded.setdefault((region, start + lane * lane_depth), (register, lane))
                register += 1
            step.inputs[pixel] = loaded[region, offset]
        steps.append(step)
    return steps


def _count_trailing_elements(view: View) -> int:
    """Return how many elements of its tensor always follow the last element of `view`."""
    axes = zip(view.shape, view.strides, strict=True)
    last = view.offset + sum((n - 1) * stride for n, stride in axes if get_upper_bound(stride) > 0)
    return max(0, get_bounds(view.tensor.size - 1 - last)[0])
