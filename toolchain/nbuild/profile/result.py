"""The result types of profiling, and their JSON and trace formats.

The field names of `Profile`, `StageProfile` and `StageCounters` are the keys of `profile --json`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

_JSON_FORMAT = 1

JsonObject = dict[str, Any]
CostUnit = Literal["nanoseconds", "modelled cycles", "instructions"]


@dataclass(frozen=True)
class StageCounters:
    """Counters from the QEMU trace. All except `busiest` are summed over the threads."""

    instructions: int
    busiest: int  # the instruction count of the busiest thread
    misses: list[int]  # per cache level, innermost first
    miss_cycles: float
    core_cycles: float | None  # pipeline cycles if every load hits; None without llvm-mca
    vector_share: float | None  # the fraction of instructions that use a 128-bit register


@dataclass(frozen=True)
class RegionCost:
    """The total for one region in one run. A step in a loop is called many times."""

    call_count: int
    cost: float
    counters: StageCounters | None = None


@dataclass(frozen=True)
class RunMeasurement:
    unit: CostUnit
    method: str
    plan_index: int
    thread_count: int
    steps: Sequence[RegionCost]
    binding: RegionCost  # nb_run's setup before the first step
    timeline: Sequence[tuple[int, float]]  # (step index, cost) of each call, in execution order
    symbol_values: Mapping[str, int]  # of the run-time extents, at the end of the run
    open_instructions: int | None = None

    @property
    def total_cost(self) -> float:
        return self.binding.cost + sum(step.cost for step in self.steps)


@dataclass(frozen=True)
class StageProfile:
    index: int  # in the plan's stages
    backend: str | None
    kernel: str
    nodes: list[JsonObject]
    shapes: str
    calls: int
    cost: float
    share: float
    multiply_adds: int
    multiply_adds_per_cycle: float | None
    share_of_peak: float | None
    counts: StageCounters | None


@dataclass(frozen=True)
class Profile:
    """All costs are for one run, in `unit`."""

    name: str
    target: str
    ghz: float
    unit: CostUnit
    method: str
    backends: list[str]
    threads: int
    dims: Mapping[str, int]  # the run-time extents, by name
    total: float
    open_instructions: int | None
    stages: list[StageProfile]
    visits: Sequence[tuple[int, float]]  # (stage index, cost) of each call, in execution order

    @property
    def milliseconds(self) -> float | None:
        units_per_nanosecond = {"nanoseconds": 1, "modelled cycles": self.ghz}.get(self.unit)
        return self.total / units_per_nanosecond / 1e6 if units_per_nanosecond else None

    @property
    def busiest_instructions(self) -> int:
        """The sum over the stages of the busiest thread's instructions; 0 for measured times."""
        return sum(stage.counts.busiest for stage in self.stages if stage.counts)

    def as_json(self) -> JsonObject:
        fields = {key: value for key, value in vars(self).items() if key != "visits"}
        fields["stages"] = [asdict(stage) for stage in self.stages]
        return {"format": _JSON_FORMAT, "milliseconds": self.milliseconds, **fields}

    def as_trace(self) -> JsonObject:
        """Return the Trace Event Format that Perfetto opens. One instruction is one nanosecond."""
        nanoseconds_per_unit = 1 / self.ghz if self.unit == "modelled cycles" else 1
        title = f"{self.name} on {self.target} ({self.unit})"
        events: list[JsonObject] = [
            {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": title}}
        ]
        stages = {stage.index: stage for stage in self.stages}
        start = 0
        for index, cost in self.visits:
            stage = stages[index]
            duration = round(cost * nanoseconds_per_unit)  # an integer, so events never overlap
            nodes = ", ".join(f"{node['operator']} {node['name']}" for node in stage.nodes)
            events.append(
                {"ph": "X", "pid": 1, "tid": 1, "ts": start / 1e3, "dur": duration / 1e3}
                | {"name": stage.kernel, "cat": stage.backend or "control"}
                | {"args": {"stage": index, "nodes": nodes, "shapes": stage.shapes}}
            )
            start += duration
        return {"traceEvents": events, "displayTimeUnit": "ns", "otherData": {"how": self.method}}
