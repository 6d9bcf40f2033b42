"""Operations that select elements by their values."""

from dataclasses import replace

from nbuild.backends.base import Settings
from nbuild.backends.ref.kernel import RefLoopNest, RefOperand, make_stages
from nbuild.backends.stage import Stage
from nbuild.ir import ops
from nbuild.ir.dims import get_upper_bound

_CYCLES_PER_SELECTED_BOX = 200
_BYTES_PER_CANDIDATE = 8
_BYTES_PER_BOX_NODE = 40


def lower_compact(op: ops.Compact, settings: Settings) -> list[Stage]:
    operands = RefOperand.from_views(op.operands, "mask", "indices")
    return make_stages(
        op, "compact", operands, RefLoopNest((), 0), op.inputs[0].max_size, written_count=2
    )


def lower_suppress(op: ops.Suppress, settings: Settings) -> list[Stage]:
    """A work item is one row."""
    operands = RefOperand.from_views(op.operands, "boxes", "scores", "mask", "threshold")
    scores, (*row_shape, max_count) = op.inputs[1], op.output.shape
    cycles = scores.max_size + op.output.max_size * _CYCLES_PER_SELECTED_BOX
    loop_nest = RefLoopNest(tuple(row_shape), len(row_shape))
    (stage,) = make_stages(
        op, "suppress", operands, loop_nest, cycles, node_bytes=_BYTES_PER_BOX_NODE
    )
    scratch_bytes = get_upper_bound(
        scores.shape[-1] * _BYTES_PER_CANDIDATE + max_count * _BYTES_PER_BOX_NODE
    )
    return [replace(stage, scratch_bytes=scratch_bytes)]
