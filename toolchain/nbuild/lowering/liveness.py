"""Computes the live range of each tensor and scratch buffer in a list of steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from nbuild.arithmetic import align_up
from nbuild.backends.base import HOST, Memory
from nbuild.ir.ops import RuntimeOp
from nbuild.ir.tensor import Tensor
from nbuild.lowering.control_flow import Goto, Label
from nbuild.lowering.memory_planner import LiveRange
from nbuild.lowering.transfers import PlacedStage, Transfer

# A tensor, or the index of the step that owns a scratch buffer; and the memory that holds it.
BufferKey = tuple[Tensor | int, Memory]
UnresolvedStep = PlacedStage | RuntimeOp | Transfer | Goto


def compute_live_ranges(
    steps: Sequence[UnresolvedStep], label_indices: Mapping[Label, int], thread_count: int
) -> dict[BufferKey, LiveRange]:
    ranges: dict[BufferKey, LiveRange] = {}
    for index, step in enumerate(steps):
        for tensor, memory in _list_accesses(step):
            if not tensor.is_constant:
                previous = ranges.get((tensor, memory))
                first_step = previous.first_step if previous else index
                ranges[tensor, memory] = LiveRange(tensor.nbytes, first_step, index)
        if isinstance(step, PlacedStage) and step.stage.scratch_bytes:
            stride = align_up(step.stage.scratch_bytes, step.backend.memory.alignment)
            nbytes = stride * step.count_tasks(thread_count)
            ranges[index, step.backend.memory] = LiveRange(nbytes, index, index)
    for index, step in enumerate(steps):
        if isinstance(step, Goto) and (header := label_indices[step.label]) <= index:
            ranges = {key: _extend_over_loop(each, header, index) for key, each in ranges.items()}
    return ranges


def _extend_over_loop(live_range: LiveRange, header: int, latch: int) -> LiveRange:
    """A buffer that is live on entry to a loop or on exit is live in all of its iterations."""
    first, last = live_range.first_step, live_range.last_step
    if first < header <= last or first <= latch < last:
        return replace(live_range, first_step=min(first, header), last_step=max(last, latch))
    return live_range


def _list_accesses(step: UnresolvedStep) -> Iterator[tuple[Tensor, Memory]]:
    if isinstance(step, PlacedStage):
        views = step.stage.inputs + step.stage.outputs
        yield from ((view.tensor, step.backend.memory) for view in views)
    elif isinstance(step, RuntimeOp):
        yield from ((view.tensor, HOST) for view in step.operands)
    elif isinstance(step, Transfer):
        yield from ((step.tensor, HOST), (step.tensor, step.backend.memory))
    elif step.unless:
        yield step.unless.tensor, HOST
