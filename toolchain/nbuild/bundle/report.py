"""Describes a lowered program in the schema of report.json."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from nbuild.backends.stage import Stage
from nbuild.bundle.extents import encode_extent
from nbuild.data.schema import TensorSpec
from nbuild.ir.dims import Dim, get_upper_bound
from nbuild.ir.ops import DrawRandomKey, Source
from nbuild.ir.tensor import Tensor, View
from nbuild.lowering.program import Plan, PlanStep, Program, RunStep, ShapeStep, TransferStep

Json = dict[str, Any]


def describe_program(program: Program, symbols: Mapping[Stage, str]) -> Json:
    """The preferred plan is at the top level, and the others are in `fallback_plans`."""
    preferred, *fallbacks = (_describe_plan(plan, symbols) for plan in program.plans)
    return {
        "target": program.settings.target.name,
        "precision": program.settings.precision,
        "threads": program.settings.threads,
        "inputs": [describe_tensor(tensor) for tensor in program.inputs],
        "outputs": [describe_tensor(tensor) for tensor in program.outputs],
        "states": [describe_tensor(state.input) for state in program.states],
        "symbols": [asdict(symbol) for symbol in program.symbols],
        "extents": {repr(dim): encode_extent(dim) for dim in _iterate_stage_dims(program)},
        "random": any(
            isinstance(step, ShapeStep) and isinstance(step.op, DrawRandomKey)
            for step in program.plans[0].steps
        ),
        "arena_bytes": program.arena_bytes,
        "weight_bytes": sum(tensor.nbytes for tensor in program.constants),
        **preferred,
        "fallback_plans": fallbacks,
    }


def describe_tensor(tensor: Tensor) -> Json:
    return {"name": tensor.name, **_describe_type(tensor), "bytes": tensor.nbytes}


def _describe_type(value: Tensor | View) -> Json:
    """`shape` has the upper bounds. A static axis has no name."""
    spec = TensorSpec.from_extents("", value.shape, value.dtype)
    description = {"type": spec.dtype.name, "shape": list(spec.shape)}
    if not spec.is_dynamic:
        return description
    names = {axis.index: axis.name for axis in spec.dynamic_axes}
    axis_names = [names.get(index) for index in range(len(spec.shape))]
    return description | {"min_shape": list(spec.min_shape), "axis_names": axis_names}


def _iterate_stage_dims(program: Program) -> Iterator[Dim]:
    steps = (step for plan in program.plans for step in plan.steps)
    for stage in (step.stage for step in steps if isinstance(step, RunStep)):
        extents = [extent for view in (*stage.inputs, *stage.outputs) for extent in view.shape]
        yield from (x for x in (*extents, stage.multiply_adds) if isinstance(x, Dim))


def _describe_sources(sources: Iterable[Source]) -> list[Json]:
    return [{"name": source.name, "operator": source.operator} for source in sources]


def _describe_plan(plan: Plan, symbols: Mapping[Stage, str]) -> Json:
    return {
        "backends": [backend.id for backend in plan.backends],
        "memory_bytes": plan.memory_bytes,
        "stages": [_describe_step(step, symbols) for step in plan.steps],
        "placement": [
            {
                "operation": decision.kind,
                "nodes": _describe_sources(decision.sources),
                "backend": decision.backend,
                "refusals": [
                    {"backend": backend, "reason": reason} for backend, reason in decision.refusals
                ],
                "notes": list(decision.notes),
            }
            for decision in plan.decisions
        ],
        "blocks": [
            {
                "name": allocation.name,
                "memory": allocation.memory,
                "offset": allocation.offset,
                "bytes": allocation.nbytes,
                "first": allocation.first_step,
                "last": allocation.last_step,
            }
            for allocation in plan.allocations
        ],
    }


def _describe_step(step: PlanStep, symbols: Mapping[Stage, str]) -> Json:
    if isinstance(step, RunStep):
        stage, multiply_adds = step.stage, step.stage.multiply_adds
        return {
            "kind": "run",
            "backend": step.backend.id,
            "kernel": symbols.get(stage, stage.code.name),
            "variant": stage.code.name,
            "nodes": _describe_sources(stage.sources),
            "inputs": [_describe_type(view) for view in stage.inputs if not view.is_constant],
            "outputs": [_describe_type(view) for view in stage.outputs],
            "multiply_adds": int(get_upper_bound(multiply_adds)),
            **(
                {"multiply_adds_name": repr(multiply_adds)}
                if isinstance(multiply_adds, Dim)
                else {}
            ),
            "estimated_cycles": 0 if stage.is_outlier_fallback else round(stage.cycles),
            "outlier_fallback": stage.is_outlier_fallback,
            "tasks": step.task_count,
        }
    if isinstance(step, ShapeStep):
        nodes = _describe_sources(step.op.sources)
        return {"kind": "shape", "backend": None, "kernel": step.op.kind, "nodes": nodes}
    if isinstance(step, TransferStep):
        direction = "upload" if step.destination.space == "device" else "download"
        return {
            "kind": "transfer",
            "backend": step.backend.id,
            "kernel": direction,
            "tensor": step.tensor_name,
            "bytes": step.nbytes,
        }
    kernel = "jump" if step.condition is None else "branch"
    return {"kind": "jump", "backend": None, "kernel": kernel, "to": step.target_step}
