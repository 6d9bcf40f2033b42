"""The backend's lowering, from the primitives placed on it to `Cascade` and `LoopNest` operations.

`codegen.stages` then turns each of those into a stage.
"""

from nbuild.backends.neon.schedule.cascade_builder import build_cascades
from nbuild.backends.neon.schedule.loop_nest import build_loop_nests
from nbuild.backends.neon.settings import NeonSettings
from nbuild.backends.neon.transforms.algorithms import select_algorithms
from nbuild.backends.neon.transforms.attention import block_attention
from nbuild.backends.neon.transforms.channel_padding import pad_channel_strides
from nbuild.backends.neon.transforms.legalize import legalize
from nbuild.backends.neon.transforms.overflow import isolate_fp32_overflow
from nbuild.backends.neon.transforms.runtime_packing import pack_int8_matrices
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.instrumentation import record_checkpoint

_TRANSFORMS = (
    isolate_fp32_overflow,
    pack_int8_matrices,
    block_attention,
    pad_channel_strides,
    legalize,
)


def run_pipeline(graph: GraphRewriter, settings: NeonSettings) -> None:
    for transform in _TRANSFORMS:
        transform(graph, settings)
        record_checkpoint(f"neon {transform.__name__}", graph, is_block=True)
    kernels = select_algorithms(graph, settings)
    build_cascades(graph, kernels)
    build_loop_nests(graph, kernels)
