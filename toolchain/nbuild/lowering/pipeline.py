"""Runs the steps of lowering, once for each plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nbuild.backends.base import HOST, Backend, Settings
from nbuild.backends.registry import attribute_errors_to_plugins, get_registry
from nbuild.ir.graph import Graph, GraphRewriter
from nbuild.ir.instrumentation import record_checkpoint
from nbuild.ir.ops import If, RuntimeOp
from nbuild.ir.tensor import Tensor
from nbuild.lowering import outlier_guard
from nbuild.lowering.addresses import make_plan
from nbuild.lowering.context import LoweringContext
from nbuild.lowering.control_flow import (
    Label,
    LinearItem,
    flatten_ops,
    make_copies,
    split_basic_blocks,
)
from nbuild.lowering.in_place_state import InPlaceRewriter
from nbuild.lowering.layouts import elide_copies, insert_copies
from nbuild.lowering.overflow_checks import mark_overflow_checks
from nbuild.lowering.placement import Pins, check_pins, place_ops, resolve_backends
from nbuild.lowering.program import PlacementDecision, Plan, Program
from nbuild.lowering.rollback import insert_backups
from nbuild.lowering.shape_steps import (
    ReadInputShapes,
    WriteOutputShapes,
    hoist_runtime_ops,
    list_symbols,
)
from nbuild.lowering.state import allocate_states, assert_state_bounds, pair_states
from nbuild.lowering.transfers import PlacedStage, StagedItem, insert_transfers


@attribute_errors_to_plugins()
def lower(
    graph: Graph,
    settings: Settings,
    backend_ids: Sequence[str],
    pins: Pins = (),
    allow_unused_pins: bool = False,
    state: Mapping[str, str] = {},
) -> Program:
    """`state` maps the name of an output to that of the input that it feeds in the next run."""
    outputs = tuple(
        Tensor(name, view.shape, view.dtype)
        for name, view in zip(graph.output_names, graph.outputs, strict=True)
    )
    check_pins(() if allow_unused_pins else pins, list(graph.walk_ops()))
    backends = resolve_backends(backend_ids, settings.target)
    resolved = [
        *backends,
        *resolve_backends([backend_id for _, backend_id in pins], settings.target),
    ]
    states = pair_states(state, graph.inputs, outputs)
    checks = (op for each in states for op in assert_state_bounds(each.input, each.output.shape))
    items = [
        *flatten_ops([*graph.ops, *checks]),
        *make_copies(graph.outputs, [x.view() for x in outputs]),
    ]
    branch_results = {x.tensor for op in graph.walk_ops() if isinstance(op, If) for x in op.outputs}
    in_place = InPlaceRewriter(items, branch_results)
    if all(backend.memory == HOST for backend in resolved):  # a device can fail at any time
        for each in states:
            in_place.try_rewrite(each)
    items, rollback = insert_backups(in_place.items, in_place.overwrites)
    items = list(hoist_runtime_ops(items))
    context = LoweringContext(
        settings, graph.inputs, outputs, allocate_states(states, in_place.storage), rollback
    )

    plans = [_lower_plan(items, backends, pins, context)]
    mandatory = [backend for backend in backends if not backend.optional]
    if mandatory and any(backend.optional for backend in plans[0].backends):
        pins = [pin for pin in pins if not get_registry().get(pin[1]).optional]
        plans.append(_lower_plan(items, mandatory, pins, context))
    return Program(
        settings=settings,
        inputs=context.caller_inputs,
        outputs=context.caller_outputs,
        states=context.states,
        backends=tuple(context.backends),
        constants=tuple(context.constant_indices),
        plans=tuple(plans),
        symbols=list_symbols(graph.inputs, items),
    )


def _lower_plan(
    items: Sequence[LinearItem], backends: Sequence[Backend], pins: Pins, context: LoweringContext
) -> Plan:
    rollback, rollback_label = context.rollback, Label()
    prologue, epilogue = list(rollback.setup), [rollback_label, *rollback.items]
    if list_symbols(context.inputs, ()) or any(isinstance(item, RuntimeOp) for item in items):
        prologue.append(ReadInputShapes(inputs=(), outputs=()))
        epilogue.insert(0, WriteOutputShapes(inputs=(), outputs=()))
    staged, decisions = _make_stages([*prologue, *items, *epilogue], backends, pins, context)
    if outlier_guard.needs_guard(staged):
        fallback = Label()
        inputs = [*context.inputs, *context.in_place_buffers]
        shared = [*context.outputs, *rollback.tensors]
        items = outlier_guard.insert_guard(items, inputs, shared, fallback)
        staged, _ = _make_stages([*prologue, *items, *epilogue], backends, pins, context)
        staged = outlier_guard.mark_fallback(staged, fallback)
    if not context.backends:
        used_ids = {decision.backend for decision in decisions}
        context.backends.extend(backend for backend in backends if backend.id in used_ids)
    end = staged.index(rollback_label)
    staged[:end] = insert_transfers(staged[:end], context.inputs, context.outputs)
    return make_plan(staged, rollback_label, decisions, context)


def _make_stages(
    items: Sequence[LinearItem], backends: Sequence[Backend], pins: Pins, context: LoweringContext
) -> tuple[list[StagedItem], list[PlacementDecision]]:
    settings = context.settings
    staged: list[StagedItem] = []
    decisions: list[PlacementDecision] = []
    placed = place_ops(items, backends, pins, settings.target, {*context.inputs, *context.outputs})
    for part in split_basic_blocks(placed, [*context.outputs, *context.in_place_buffers]):
        if not isinstance(part, Graph):
            staged.append(part)
            continue
        block = GraphRewriter(part)
        insert_copies(block)
        elide_copies(block, settings.target)
        if settings.precision == "fp16":
            mark_overflow_checks(block)
        record_checkpoint("placement and layouts", block, is_block=True)
        decisions += (
            PlacementDecision(op.kind, op.sources, op.backend, op.refusals, op.notes)
            for op in block
        )
        for backend in map(get_registry().get, dict.fromkeys(op.backend for op in block)):
            backend.fuse(block, _restrict_settings(settings, backend))
            record_checkpoint(f"the {backend.id} backend's transforms", block, is_block=True)
        for op in block:
            backend = get_registry().get(op.backend)
            stages = backend.stages(op, _restrict_settings(settings, backend))
            staged += (PlacedStage(backend, stage) for stage in stages)
    return staged, decisions


def _restrict_settings(settings: Settings, backend: Backend) -> Settings:
    """A GPU may have fp16 where the CPU beside it has none."""
    return settings if backend.has_fp16(settings.target) else replace(settings, precision="fp32")
