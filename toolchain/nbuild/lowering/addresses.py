"""Allocates the buffers of a list of stages, and resolves each operand to an address."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nbuild.arithmetic import align_up
from nbuild.backends.base import HOST, Backend
from nbuild.ir.dims import Dim
from nbuild.ir.ops import RuntimeOp
from nbuild.ir.tensor import Tensor, View
from nbuild.lowering.context import LoweringContext
from nbuild.lowering.control_flow import Goto, Label
from nbuild.lowering.liveness import BufferKey, UnresolvedStep, compute_live_ranges
from nbuild.lowering.memory_planner import LiveRange, plan_offsets
from nbuild.lowering.overlap_checker import check_allocations
from nbuild.lowering.program import (
    Address,
    AddressSpace,
    Allocation,
    JumpStep,
    PlacementDecision,
    Plan,
    PlanStep,
    RunStep,
    ShapeStep,
    TransferStep,
)
from nbuild.lowering.state import list_state_allocations
from nbuild.lowering.transfers import PlacedStage, StagedItem, Transfer


def make_plan(
    items: Sequence[StagedItem],
    rollback: Label,
    decisions: Sequence[PlacementDecision],
    context: LoweringContext,
) -> Plan:
    """A run ends at the label `rollback`. The items after it run only after a failure."""
    label_indices: dict[Label, int] = {}
    steps: list[UnresolvedStep] = []
    for item in items:
        if isinstance(item, Label):
            label_indices[item] = len(steps)
        else:
            steps.append(item)
    backends = dict.fromkeys(x.backend for x in steps if isinstance(x, PlacedStage | Transfer))
    context.backends.extend([backend for backend in backends if backend not in context.backends])

    external = _find_external_addresses(context)
    ranges = compute_live_ranges(steps, label_indices, context.settings.threads)
    ranges = {key: each for key, each in ranges.items() if key[0] not in external or key[1] != HOST}
    states = list(list_state_allocations(context.states, len(steps)))
    state_bytes = max((each.offset + each.nbytes for each in states), default=0)
    allocations, memory_bytes = _allocate_buffers(ranges, align_up(state_bytes, HOST.alignment))
    all_allocations = (*states, *allocations.values())
    check_allocations(all_allocations, memory_bytes)

    # A device uploads its weights as one range, so they get consecutive indices.
    for step in steps:
        if isinstance(step, PlacedStage) and step.backend.memory != HOST:
            for view in filter(lambda view: view.tensor.is_constant, step.stage.inputs):
                context.register_constant(view.tensor)

    resolver = _AddressResolver(context, external, allocations, label_indices)
    resolved = tuple(resolver.resolve_step(index, step) for index, step in enumerate(steps))
    end = label_indices[rollback]
    return Plan(
        tuple(backends),
        resolved[:end],
        memory_bytes,
        all_allocations,
        tuple(decisions),
        resolved[end:],
    )


def _find_external_addresses(context: LoweringContext) -> dict[Tensor, Address]:
    """The tensors whose base addresses the runtime sets for each run."""
    spaces: dict[AddressSpace, Sequence[Tensor]] = {
        "input": context.caller_inputs,
        "output": context.caller_outputs,
        "state": [state.storage or state.input for state in context.states],
        "next_state": [state.output for state in context.states],
    }
    return {
        tensor: Address(space, index, 0)
        for space, tensors in spaces.items()
        for index, tensor in enumerate(tensors)
    }


def _allocate_buffers(
    ranges: Mapping[BufferKey, LiveRange], reserved_host_bytes: int
) -> tuple[dict[BufferKey, Allocation], dict[str, int]]:
    """The allocation of each buffer, and the size of each memory."""
    allocations: dict[BufferKey, Allocation] = {}
    memory_bytes = {HOST.name: reserved_host_bytes}
    for memory in dict.fromkeys(memory for _, memory in ranges):
        keys = [key for key in ranges if key[1] == memory]
        base = memory_bytes.get(memory.name, 0)
        offsets = plan_offsets([ranges[key] for key in keys], memory.alignment)
        for key, offset in zip(keys, offsets, strict=True):
            name, live = key[0].name if isinstance(key[0], Tensor) else "scratch", ranges[key]
            allocations[key] = Allocation(
                name, memory.name, base + offset, live.nbytes, live.first_step, live.last_step
            )
        end = max(allocations[key].offset + allocations[key].nbytes for key in keys)
        memory_bytes[memory.name] = align_up(end, memory.alignment)
    return allocations, memory_bytes


@dataclass(frozen=True)
class _AddressResolver:
    context: LoweringContext
    external: Mapping[Tensor, Address]
    allocations: Mapping[BufferKey, Allocation]
    label_indices: Mapping[Label, int]

    def resolve_step(self, index: int, step: UnresolvedStep) -> PlanStep:
        if isinstance(step, Goto):
            condition = self._resolve_view(step.unless, None) if step.unless else None
            assert not (condition and condition.run_time_offset)
            return JumpStep(self.label_indices[step.label], condition)
        if isinstance(step, RuntimeOp):
            return ShapeStep(step, tuple(self._resolve_view(x, None) for x in step.operands))
        if isinstance(step, Transfer):
            tensor = step.tensor
            ends = [self._resolve_view(tensor.view(), owner) for owner in (None, step.backend)]
            source, destination = reversed(ends) if step.to_host else ends
            return TransferStep(step.backend, source, destination, tensor.nbytes, tensor.name)
        stage, memory = step.stage, step.backend.memory
        return RunStep(
            backend=step.backend,
            stage=stage,
            operands=tuple(
                self._resolve_view(x, step.backend) for x in stage.inputs + stage.outputs
            ),
            task_count=step.count_tasks(self.context.settings.threads),
            run_time_task_count=step.count_run_time_tasks(self.context.settings.threads),
            scratch_offset=self.allocations[index, memory].offset if stage.scratch_bytes else 0,
            scratch_stride=align_up(stage.scratch_bytes, memory.alignment),
        )

    def _resolve_view(self, view: View, backend: Backend | None) -> Address:
        """The address of `view` in the memory of `backend`, or without one in host memory."""
        tensor, offset = view.tensor, view.offset * view.dtype.itemsize
        if isinstance(offset, Dim):
            return replace(self._resolve_view(tensor.view(), backend), run_time_offset=offset)
        if view.tensor.is_constant:
            return Address("constant", self.context.register_constant(tensor), offset)
        if backend and backend.memory != HOST:
            offset += self.allocations[tensor, backend.memory].offset
            return Address("device", self.context.backends.index(backend), offset)
        if tensor in self.external:
            return replace(self.external[tensor], offset=offset)
        return Address("arena", 0, self.allocations[tensor, HOST].offset + offset)
