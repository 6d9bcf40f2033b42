"""Converts a plan to the rows of its `nb_share` and `nb_step` tables."""

from collections.abc import Iterable
from dataclasses import dataclass

from nbuild.backends.base import HOST, Backend
from nbuild.backends.stage import Stage
from nbuild.emit.c_text import format_string_literal
from nbuild.emit.kernels import KernelTable
from nbuild.emit.memory_map import MemoryMap
from nbuild.emit.shape_functions import ShapeFunctionTable
from nbuild.ir.dims import format_extent
from nbuild.ir.tensor import Tensor, View
from nbuild.lowering.program import Address, Plan, PlanStep, RunStep, ShapeStep, TransferStep

_MAX_NODES_PER_COMMENT = 12


@dataclass(frozen=True)
class StepRow:
    comment_lines: list[str]
    fields: dict[str, object]  # of nb_step, without those that are zero
    operands: list[str]


@dataclass(frozen=True)
class ShareRow:
    backend_id: str
    device_bytes: int
    weight_range: tuple[int, int]


@dataclass(frozen=True)
class PlanTable:
    name: str
    shares: list[ShareRow]
    steps: list[StepRow]
    rollback_step_count: int  # at the end of `steps`


def make_plan_table(
    plan: Plan, memory_map: MemoryMap, kernels: KernelTable, shape_functions: ShapeFunctionTable
) -> PlanTable:
    return PlanTable(
        ",".join(backend.id for backend in plan.backends),
        [_make_share_row(plan, backend, memory_map) for backend in plan.backends],
        [
            _make_step_row(plan, step, memory_map, kernels, shape_functions)
            for step in plan.steps + plan.rollback_steps
        ],
        len(plan.rollback_steps),
    )


def format_tensor_type(value: Tensor | View) -> str:
    return f"{value.dtype.name}[{', '.join(map(format_extent, value.shape))}]"


def describe_stage(stage: Stage) -> list[str]:
    """Return comment lines: the source nodes of `stage`, and then its tensor types."""
    lines = [f"{source.operator} {source.name}" for source in stage.sources]
    if (omitted_count := len(lines) - _MAX_NODES_PER_COMMENT) > 0:
        lines[_MAX_NODES_PER_COMMENT:] = [f"and {omitted_count} more nodes"]
    inputs, outputs = map(_format_variable_types, (stage.inputs, stage.outputs))
    return [*lines, f"{inputs} -> {outputs}".strip()]


def _format_variable_types(views: Iterable[View]) -> str:
    return ", ".join(format_tensor_type(view) for view in views if not view.is_constant)


def _make_share_row(plan: Plan, backend: Backend, memory_map: MemoryMap) -> ShareRow:
    steps = [step for step in plan.steps if isinstance(step, RunStep) and step.backend is backend]
    device_bytes = 0 if backend.memory == HOST else plan.memory_bytes.get(backend.memory.name, 0)
    weight_range = memory_map.get_weight_range(
        [address for step in steps for address in step.operands]
    )
    return ShareRow(backend.id, device_bytes, weight_range)


def _make_step_row(
    plan: Plan,
    step: PlanStep,
    memory_map: MemoryMap,
    kernels: KernelTable,
    shape_functions: ShapeFunctionTable,
) -> StepRow:
    fields: dict[str, object]
    operands: Iterable[Address]
    if isinstance(step, RunStep):
        stage, symbol = step.stage, kernels.add_step(step)
        comment_lines, operands = describe_stage(stage), step.operands
        if step.backend.memory != HOST:
            fields = {"kind": "NB_STEP_DEVICE", "code": f"&{symbol}", "work": stage.work}
        elif stage.is_dynamic:
            function = shape_functions.add_step(step)
            fields = {"kind": "NB_STEP_DYNAMIC", "kernel": symbol, "shape_function": function}
        else:
            fields = {"kind": "NB_STEP_KERNEL", "kernel": symbol, "work": stage.work}
        fields |= {
            "share": plan.backends.index(step.backend),
            "task_count": step.task_count,
            "scratch_offset": step.scratch_offset,
            "scratch_stride": step.scratch_stride,
            "node": format_string_literal(
                comment_lines[0][:100] if stage.sources else stage.code.name
            ),
        }
    elif isinstance(step, ShapeStep):
        comment_lines = [f"{each.operator} {each.name}" for each in step.op.sources[:1]]
        comment_lines, operands = comment_lines or [step.op.kind], step.operands
        fields = {
            "kind": "NB_STEP_DYNAMIC",
            "shape_function": shape_functions.add_step(step),
            "node": format_string_literal(comment_lines[0][:100]),
        }
    elif isinstance(step, TransferStep):
        direction = "upload" if step.destination.space == "device" else "download"
        comment_lines, operands = (
            [f"{direction} {step.tensor_name}"],
            (step.source, step.destination),
        )
        fields = {
            "kind": f"NB_STEP_{direction.upper()}",
            "share": plan.backends.index(step.backend),
            "bytes": step.nbytes,
            "node": format_string_literal(comment_lines[0][:100]),
        }
    else:
        comment_lines = [
            f"go to step {step.target_step}"
            + (" if the condition is false" if step.condition else "")
        ]
        operands = [step.condition] if step.condition else []
        fields = {"kind": "NB_STEP_JUMP", "target_step": step.target_step}
    nonzero_fields = {key: value for key, value in fields.items() if value}
    return StepRow(
        comment_lines, nonzero_fields, [memory_map.format_address(address) for address in operands]
    )
