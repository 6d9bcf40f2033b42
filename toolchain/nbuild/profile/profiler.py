"""Selects the measurement method, and joins its results with the stages in report.json."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from nbuild.backends.neon.isa.multiply_accumulate import compute_peak_rate
from nbuild.bundle.bundle import Bundle
from nbuild.bundle.extents import evaluate_expression
from nbuild.errors import NbuildError
from nbuild.execute.launch import is_native
from nbuild.ir.dtypes import F16, F32, I8
from nbuild.profile.cycle_model import estimate_cycles
from nbuild.profile.result import JsonObject, Profile, RunMeasurement, StageProfile
from nbuild.profile.timing import ProgramRunner, measure_times
from nbuild.profile.tracing import trace_run
from nbuild.target import Target


def profile(
    bundle: Bundle,
    inputs: Mapping[str, Any] | None = None,
    threads: int | None = None,
    on: ProgramRunner | None = None,
    modelled: bool = False,
    report_progress: Callable[[str], None] = lambda step: None,
) -> Profile:
    """Profile one run. `threads` defaults to the bundle's count, or to 1 for modelled cycles."""
    target, report = bundle.target, bundle.report
    feed = (
        bundle.build_spec.samples[0]
        if inputs is None
        else bundle.input_schema.convert_sample(inputs)
    )
    arrays = [feed[spec.name] for spec in bundle.inputs]
    plans = [report, *report["fallback_plans"]]
    if modelled and on:
        raise NbuildError("--modelled cannot be combined with --board. Omit one of them.")
    if modelled and target.arch != "aarch64":
        raise NbuildError(f"--modelled needs an aarch64 target; got a bundle for {target.arch}.")
    modelled = modelled or not (on or is_native(target))
    thread_count = min(threads or (1 if modelled else report["threads"]), report["threads"])

    with tempfile.TemporaryDirectory(prefix="nbuild-") as name:
        directory = Path(name)
        if modelled:
            stages = plans[-1]["stages"]
            trace = trace_run(bundle, arrays, len(stages), thread_count, directory, report_progress)
            run = estimate_cycles(trace, target, stages, thread_count)
        else:
            run = measure_times(bundle, arrays, thread_count, on, directory, report_progress)

    plan = plans[run.plan_index]
    note = " This is the CPU plan: the first plan did not run." if run.plan_index > 0 else ""
    extents = {
        name: evaluate_expression(expression, run.symbol_values)
        for name, expression in report.get("extents", {}).items()
    }
    return Profile(
        name=bundle.name,
        target=target.name,
        ghz=target.core.ghz,
        unit=run.unit,
        method=run.method + note,
        backends=plan["backends"],
        threads=run.thread_count,
        dims=run.symbol_values,
        total=run.total_cost,
        open_instructions=run.open_instructions,
        stages=_make_stage_profiles(plan["stages"], run, target, extents),
        visits=run.timeline,
    )


def _make_stage_profiles(
    stages: Sequence[JsonObject], run: RunMeasurement, target: Target, extents: Mapping[str, int]
) -> list[StageProfile]:
    """`extents` has the run's value for each name of a run-time extent in `stages`."""
    device_backends = {stage["backend"] for stage in stages if stage["kind"] == "transfer"}
    total_cost, profiles = run.total_cost, []
    for index, (stage, step) in enumerate(zip(stages, run.steps, strict=True)):
        per_call = extents.get(stage.get("multiply_adds_name", ""), stage.get("multiply_adds", 0))
        multiply_adds = per_call * step.call_count
        is_clock_known = target.cpu != "generic" and stage["backend"] not in device_backends
        measured_cycles = step.cost * target.core.ghz if is_clock_known else None
        cycles = {"nanoseconds": measured_cycles, "modelled cycles": step.cost}.get(run.unit)
        rate = multiply_adds / cycles if cycles and multiply_adds else None
        peak_rate = _compute_peak_rate(stage, target) * run.thread_count if rate else None
        shapes = (_format_shapes(stage.get(key, ()), extents) for key in ("inputs", "outputs"))
        profiles.append(
            StageProfile(
                index=index,
                backend=stage["backend"],
                kernel=stage["kernel"],
                nodes=stage.get("nodes", []),
                shapes=" -> ".join(filter(None, shapes)),
                calls=step.call_count,
                cost=step.cost,
                share=step.cost / total_cost if total_cost else 0,
                multiply_adds=multiply_adds,
                multiply_adds_per_cycle=rate,
                share_of_peak=rate / peak_rate if rate and peak_rate else None,
                counts=step.counters,
            )
        )
    return profiles


def _format_shapes(operands: Sequence[JsonObject], extents: Mapping[str, int]) -> str:
    def format_shape(operand: JsonObject) -> str:
        axes = zip_longest(operand.get("axis_names", ()), operand["shape"])
        return "x".join(str(extents[name] if name else size) for name, size in axes) or "1"

    return ", ".join(map(format_shape, operands))


def _compute_peak_rate(stage: JsonObject, target: Target) -> float:
    """Return one core's multiply-adds per cycle for the dtype of the stage's first input."""
    dtype_name = stage["inputs"][0]["type"] if stage["inputs"] else "float32"
    dtypes = {"int8": I8, "uint8": I8, "float16": F16 if "fp16" in target.features else F32}
    return compute_peak_rate(dtypes.get(dtype_name, F32), target)
