"""Which backend gets each operation, and which transfers follow from that."""

import numpy as np
import pytest
from nbuild.errors import NbuildError
from nbuild.ir.builder import Builder
from nbuild.ir.control_flow import build_loop
from nbuild.ir.dtypes import F32, F64, I64
from nbuild.ir.expr import call
from nbuild.ir.ops import Source
from nbuild.ir.tensor import Tensor, constant
from nbuild.lowering.program import JumpStep, RunStep, TransferStep
from support.harness import lower_graph


class NamedBuilder(Builder):
    def name_node(self, name):
        self.sources = (Source(name, name.rstrip("0123456789[]").title()),)
        return self

    def add_layer(self, name, x):
        return self.name_node(name).matmul(x, constant(np.eye(x.shape[-1]), x.dtype))


def lower_plans(build, backends, pins=(), shape=(64, 256), dtype=F32):
    builder, x = NamedBuilder(), Tensor("x", shape, dtype)
    outputs = build(builder, x.view())
    graph = builder.build_graph([x], outputs, [f"y{index}" for index in range(len(outputs))])
    return lower_graph(graph, "rpi5", backends, pins).plans


def summarize_steps(plan):
    """A entry for each step, with the stages of one node as one."""
    summary = []
    for step in plan.steps:
        if isinstance(step, TransferStep):
            summary.append(
                f"{'up' if step.destination.space == 'device' else 'down'}:{step.tensor_name}"
            )
        elif isinstance(step, RunStep) and step.stage.sources:
            summary.append(f"{step.backend.id}:{step.stage.sources[0].name}")
        elif isinstance(step, JumpStep):
            summary.append("jump")
    return [
        entry for entry, before in zip(summary, ["", *summary], strict=False) if entry != before
    ]


def build_three_layers(builder, x):
    x = builder.add_layer("first", x)
    return [builder.add_layer("last", builder.name_node("soft[0]").softmax(x, 1))]


def test_whole_graph_is_placed_on_the_first_backend():
    first, second = lower_plans(build_three_layers, ["opencl", "neon"], shape=(1, 4))
    assert summarize_steps(first) == [
        "up:x",
        "opencl:first",
        "opencl:soft[0]",
        "opencl:last",
        "down:y0",
    ]
    assert summarize_steps(second) == ["neon:first", "neon:soft[0]", "neon:last"]


def test_pin_splits_the_graph():
    first, _ = lower_plans(build_three_layers, ["opencl", "neon"], [("soft[0]", "neon")])
    assert summarize_steps(first) == [
        *("up:x", "opencl:first", "down:first", "neon:soft[0]"),
        *("up:soft[0]", "opencl:last", "down:y0"),
    ]


def test_unprofitable_partition_moves_to_the_cpu_with_a_reason():
    (plan,) = lower_plans(build_three_layers, ["opencl", "neon"], [("*st", "neon")])
    assert summarize_steps(plan) == ["neon:first", "neon:soft[0]", "neon:last"]
    ((backend, reason),) = plan.decisions[1].refusals
    assert backend == "opencl" and "131,072 bytes of transfers" in reason


def test_pinned_partition_stays_on_its_device():
    first, second = lower_plans(build_three_layers, ["neon"], [("Soft", "opencl")])
    assert summarize_steps(first)[1:-1] == ["up:first", "opencl:soft[0]", "down:soft[0]"]
    assert "opencl" not in " ".join(summarize_steps(second))


def test_tensor_is_transferred_once_for_all_readers():
    def build_fan_out(builder, x):
        shared = builder.add_layer("cpu", x)
        return [builder.add_layer(name, shared) for name in ("gpu1", "cpu2", "gpu3")]

    summary = summarize_steps(lower_plans(build_fan_out, ["opencl", "neon"], [("Cpu", "neon")])[0])
    assert [entry for entry in summary if entry[:2] in ("up", "do")] == [
        "up:cpu",
        "down:y0",
        "down:y2",
    ]


def test_loop_transfers_only_its_iteration_index():
    def build_recurrent_loop(builder, x):
        body, iteration, state = (
            NamedBuilder(),
            Tensor("iteration", (), I64),
            Tensor("state", x.shape, F32),
        )
        mixed = body.add_layer("step", state.view())
        new = body.map(lambda a, b: call("tanh", a + b), mixed, x)
        graph = body.build_graph([iteration, state], [constant(True), new, new])
        return build_loop(builder.name_node("loop"), constant(5), constant(True), [x], graph, 5)

    plan = lower_plans(build_recurrent_loop, ["opencl", "neon"])[0]
    latch, back_edge = next(
        (index, step)
        for index, step in enumerate(plan.steps)
        if isinstance(step, JumpStep) and step.target_step <= index
    )
    inside = plan.steps[back_edge.target_step : latch]
    assert [step.tensor_name for step in inside if isinstance(step, TransferStep)] == ["iteration"]
    assert any(isinstance(step, RunStep) and step.backend.id == "opencl" for step in inside)


def test_refusal_by_every_backend_is_an_error():
    with pytest.raises(NbuildError, match=r"'first'.*opencl: Mali GPUs have no float64.*Add ref"):
        lower_plans(build_three_layers, ["opencl"], dtype=F64)
    with pytest.raises(NbuildError, match="Change --place"):
        lower_plans(build_three_layers, ["ref"], [("last", "opencl")], dtype=F64)


def test_unmatched_pin_is_an_error():
    with pytest.raises(NbuildError, match="matches no node"):
        lower_plans(build_three_layers, ["ref"], [("frist", "ref")])
