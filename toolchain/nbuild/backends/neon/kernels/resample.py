"""The microkernel of every resize: a weighted sum of the input pixels that a table indexes."""

from dataclasses import dataclass
from typing import ClassVar

from nbuild.backends.neon.kernels.base import Microkernel
from nbuild.backends.neon.kernels.iteration_space import IterationSpace
from nbuild.backends.neon.settings import NeonSettings
from nbuild.backends.neon.sizes import TYPICAL
from nbuild.ir.dims import Extent
from nbuild.ir.dtypes import F32
from nbuild.ir.ops import Resample
from nbuild.ir.tensor import View


@dataclass(frozen=True, eq=False, kw_only=True)
class ResampleKernel(Microkernel):
    slides_window: ClassVar[bool] = False

    indices: View  # `[output pixels, taps]`
    weights: View  # the same shape

    @property
    def tap_count(self) -> Extent:
        return self.indices.shape[1]


def describe_resample(op: Resample, settings: NeonSettings) -> ResampleKernel:
    x, indices, weights = op.inputs[:3]
    others = [axis for axis in range(x.rank) if axis != op.axis]

    def rank_channel_axis(axis: int) -> tuple[bool, int]:
        return TYPICAL.evaluate(x.shape[axis]) < 3, TYPICAL.evaluate(abs(x.strides[axis]) or x.size)

    channel_axis = min(others, key=rank_channel_axis)
    order = [*(axis for axis in others if axis != channel_axis), op.axis, channel_axis]
    return ResampleKernel(
        family="resample",
        space=IterationSpace.from_op(op).map_views(lambda view: view.permute(order)),
        settings=settings,
        accumulator_type=F32,
        indices=indices,
        weights=weights,
    )
