"""Inserts the copies between host memory and device memories."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nbuild.backends.base import HOST, Backend, Memory
from nbuild.backends.stage import Stage
from nbuild.ir.dims import Extent, get_upper_bound, is_static
from nbuild.ir.ops import RuntimeOp
from nbuild.ir.tensor import Tensor, View
from nbuild.lowering.control_flow import Goto, Label

_CYCLES_PER_TASK = 4000  # the cost of dispatching a task to a waiting thread and joining it


@dataclass(frozen=True)
class PlacedStage:
    backend: Backend
    stage: Stage

    def count_tasks(self, thread_count: int) -> int:
        if self.backend.memory != HOST:
            return 1
        work = get_upper_bound(self.stage.work)
        return max(1, min(thread_count, work, int(self.stage.cycles / _CYCLES_PER_TASK)))

    def count_run_time_tasks(self, thread_count: int) -> Extent:
        """A dynamic stage's cycles are taken to grow with its largest dynamic operand."""
        task_count, stage = self.count_tasks(thread_count), self.stage
        sizes = (view.size for view in stage.inputs + stage.outputs if not is_static(view.shape))
        if task_count == 1 or (size := max(sizes, key=get_upper_bound, default=None)) is None:
            return task_count
        return size // math.ceil(get_upper_bound(size) * _CYCLES_PER_TASK / stage.cycles)


@dataclass(frozen=True)
class Transfer:
    """A copy of a whole tensor between host memory and the memory of `backend`."""

    tensor: Tensor
    backend: Backend
    to_host: bool


StagedItem = PlacedStage | RuntimeOp | Transfer | Label | Goto


def insert_transfers(
    items: Sequence[StagedItem], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Iterator[StagedItem]:
    """Transfer a tensor when a memory that lacks its latest value first needs it.

    At each jump and label, a tensor is valid in every memory that uses it in that region. Its state
    is then the same on every path, and a loop invariant is transferred once, before the loop.
    """
    owners = {item.backend.memory: item.backend for item in items if isinstance(item, PlacedStage)}
    valid_memories = {tensor: {HOST} for tensor in inputs}

    def make_valid(tensor: Tensor, memory: Memory) -> Iterator[Transfer]:
        valid = valid_memories.get(tensor)
        if valid is None or memory in valid or not tensor.size:
            return
        if HOST not in valid:
            yield Transfer(tensor, owners[next(iter(valid))], to_host=True)
        if memory != HOST:
            yield Transfer(tensor, owners[memory], to_host=False)
        valid |= {HOST, memory}

    for region in _split_regions(items):
        used_memories = _find_used_memories(region)
        for index, item in enumerate(region):
            if isinstance(item, PlacedStage | RuntimeOp):
                memory, read, written = _get_accesses(item)
                for view in read + written:  # a stage may write part of a tensor
                    yield from make_valid(view.tensor, memory)
                valid_memories |= {view.tensor: {memory} for view in written}
            else:
                for tensor, memories in used_memories.items():
                    for memory in sorted(memories, key=lambda each: each.name):
                        yield from make_valid(tensor, memory)
                if index == 0:  # a tensor that only one memory uses stays valid there
                    used_memories = {t: each for t, each in used_memories.items() if len(each) > 1}
            yield item
    for tensor in outputs:
        yield from make_valid(tensor, HOST)


def _get_accesses(
    item: PlacedStage | RuntimeOp,
) -> tuple[Memory, tuple[View, ...], tuple[View, ...]]:
    """The memory in which it runs, its inputs and its outputs."""
    if isinstance(item, RuntimeOp):
        return HOST, item.inputs, item.outputs
    return item.backend.memory, item.stage.inputs, item.stage.outputs


def _find_used_memories(items: Sequence[StagedItem]) -> dict[Tensor, set[Memory]]:
    """For each run-time tensor, the memories in which `items` write or read it."""
    memories: dict[Tensor, set[Memory]] = defaultdict(set)
    for item in items:
        if isinstance(item, Goto) and item.unless:
            memories[item.unless.tensor].add(HOST)
        elif isinstance(item, PlacedStage | RuntimeOp):
            memory, read, written = _get_accesses(item)
            for view in written + read:
                memories[view.tensor].add(memory)
    return {tensor: each for tensor, each in memories.items() if not tensor.is_constant}


def _split_regions(items: Sequence[StagedItem]) -> Iterator[Sequence[StagedItem]]:
    """The minimal runs of items that no jump enters or leaves."""
    labels = [item.label if isinstance(item, Goto) else item for item in items]
    last_use = {label: index for index, label in enumerate(labels) if isinstance(label, Label)}
    start = end = 0
    for index, label in enumerate(labels):
        end = max(end, last_use[label] if isinstance(label, Label) else index)
        if index == end:
            yield items[start : end + 1]
            start = end + 1
