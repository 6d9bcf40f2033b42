"""The NEON backend: kernels specialized to each layer's shape and to the target's core.

docs/neon.md describes it, and `pipeline` lists its steps.
"""

from collections.abc import Mapping
from typing import ClassVar

from nbuild.backends.base import Backend, Handler, Layout, Settings
from nbuild.backends.neon.codegen.stages import make_cascade_stages, make_loop_nest_stages
from nbuild.backends.neon.constraints import CONSTRAINTS
from nbuild.backends.neon.kernels.im2col import is_shallow
from nbuild.backends.neon.kernels.reduction import merge_reduced_axes
from nbuild.backends.neon.pipeline import run_pipeline
from nbuild.backends.neon.schedule.cascade import Cascade
from nbuild.backends.neon.schedule.loop_nest import LoopNest
from nbuild.backends.neon.settings import NeonSettings
from nbuild.ir import ops
from nbuild.ir.dims import get_upper_bound
from nbuild.ir.dtypes import I8
from nbuild.ir.graph import GraphRewriter
from nbuild.target import Target

_PRIMITIVES = (
    *(ops.Map, ops.Conv, ops.MatMul, ops.Pool),
    *(ops.Reduce, ops.Softmax, ops.Normalize, ops.Resample),
)


class Neon(Backend):
    id = "neon"
    fallback = "ref"
    supports_dynamic_shapes = True
    constraints = CONSTRAINTS
    handlers: ClassVar[Mapping[type[ops.Op], Handler]] = {
        LoopNest: make_loop_nest_stages,
        Cascade: make_cascade_stages,
    }

    def takes(self, kind: type[ops.Op]) -> bool:
        return kind in _PRIMITIVES

    def unavailable(self, target: Target) -> str | None:
        return None if target.arch == "aarch64" else "It needs an aarch64 core."

    def layouts(self, op: ops.Op) -> Mapping[int, Layout]:
        x = op.inputs[0] if op.inputs else op.output
        match op:
            case ops.MatMul():
                return {0 if x.dtype == I8 else 1: Layout.DENSE_ROWS}
            case ops.Reduce() if merge_reduced_axes(op) is None:
                return {0: Layout.DENSE}
            case ops.Conv() if x.dtype == I8 and not is_shallow(op):
                return {0: Layout.DENSE_ROWS}
            case ops.Conv() | ops.Pool() if _needs_dense_channels(op):
                return {0: Layout.DENSE_ROWS}
        return {}

    def fuse(self, graph: GraphRewriter, settings: Settings) -> None:
        run_pipeline(graph, NeonSettings.from_graph(graph, settings, self.id))


def _needs_dense_channels(op: ops.Conv | ops.Pool) -> bool:
    """Gathers are too slow for many channels and taps, and cannot be guarded (`kernels.tiles`)."""
    is_channelwise = isinstance(op, ops.Pool) or op.is_depthwise
    if is_channelwise and op.symbols and op.has_padding:
        return True
    return op.window.tap_count > 1 and get_upper_bound(op.inputs[0].shape[-1]) > 4


BACKEND = Neon()
