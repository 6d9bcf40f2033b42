"""Random numbers. A work item is one block of the generator."""

from nbuild.arithmetic import ceil_div
from nbuild.backends.base import Settings
from nbuild.backends.ref.kernel import RefLoopNest, RefOperand, make_stages
from nbuild.backends.stage import Stage
from nbuild.ir import ops

_BLOCK_SIZE = 4
_CYCLES_PER_ELEMENT = 20


def lower_random(op: ops.Random, settings: Settings) -> list[Stage]:
    (count,), (stride,) = op.output.shape, op.output.strides
    return make_stages(
        op,
        "random",
        RefOperand.from_views(op.operands, "key"),
        RefLoopNest((ceil_div(count, _BLOCK_SIZE),), 1),
        op.output.max_size * _CYCLES_PER_ELEMENT,
        stream=op.stream,
        count=count,
        stride=stride,
    )
