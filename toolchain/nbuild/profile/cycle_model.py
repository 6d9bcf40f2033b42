"""Estimates cycles from a QEMU trace.

For each region, cycles = instructions x CPI + the sum over the caches of misses x miss cost. The
CPI (cycles per instruction) comes from llvm-mca, which simulates sampled windows of the region's
instructions. With several threads, the result is scaled to the busiest thread's instructions.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from nbuild.profile.instrumentation import BINDING_REGION, FIRST_STEP_REGION, OPEN_REGION
from nbuild.profile.llvm_mca import PipelineModel, PipelineStatistics, find_pipeline_model
from nbuild.profile.result import JsonObject, RegionCost, RunMeasurement, StageCounters
from nbuild.profile.tracing import QemuTrace, RegionTrace
from nbuild.target import Target

# llvm-mca is slow, so kernels share a budget of windows in proportion to their instruction counts.
_WINDOW_BUDGET, _MIN_WINDOW_COUNT = 500, 8


def estimate_cycles(
    trace: QemuTrace, target: Target, stages: Sequence[JsonObject], thread_count: int
) -> RunMeasurement:
    """`trace` is of the plan that consists of `stages`. Without llvm-mca, count instructions."""
    regions, model = trace.regions, find_pipeline_model(target)
    if isinstance(model, PipelineModel):
        labels = [OPEN_REGION, BINDING_REGION, *(stage["kernel"] for stage in stages)]
        statistics = _simulate_regions(model, trace, labels)
        method = f"Modelled, not measured: QEMU's trace, llvm-mca's {model.cpu} and the caches."
    else:
        statistics = {}
        method = f"Instructions counted under QEMU. {model}"
    if thread_count > 1:
        method += " A stage's cost is that of its busiest thread, without synchronization."

    costs = [
        _compute_region_cost(region, statistics.get(index), target)
        for index, region in enumerate(regions)
    ]
    return RunMeasurement(
        unit="modelled cycles" if isinstance(model, PipelineModel) else "instructions",
        method=method,
        plan_index=-1,
        thread_count=thread_count,
        steps=costs[FIRST_STEP_REGION:],
        binding=costs[BINDING_REGION],
        timeline=[
            (
                index - FIRST_STEP_REGION,
                costs[index].cost * instructions / max(regions[index].busiest_instructions, 1),
            )
            for index, instructions in trace.timeline
            if index >= FIRST_STEP_REGION
        ],
        symbol_values=trace.symbol_values,
        open_instructions=regions[OPEN_REGION].instructions,
    )


def _simulate_regions(
    model: PipelineModel, trace: QemuTrace, labels: Sequence[int | str]
) -> dict[int, PipelineStatistics]:
    """Return statistics by region index. Regions of equal label and length are simulated once."""
    groups = defaultdict(list)
    for index, region in enumerate(trace.regions):
        if region.windows:
            groups[labels[index], region.instructions].append(index)
    total_instructions = sum(region.instructions for region in trace.regions)
    streams = []
    for (_, instructions), indices in groups.items():
        budget = round(_WINDOW_BUDGET * instructions * len(indices) / total_instructions)
        windows = trace.regions[indices[0]].windows
        count = min(max(budget, _MIN_WINDOW_COUNT), len(windows))
        midpoints = ((2 * interval + 1) * len(windows) // (2 * count) for interval in range(count))
        streams.append(np.concatenate([windows[index] for index in midpoints]))
    results = zip(groups.values(), model.simulate_streams(streams), strict=True)
    return {index: statistics for indices, statistics in results for index in indices}


def _compute_region_cost(
    region: RegionTrace, statistics: PipelineStatistics | None, target: Target
) -> RegionCost:
    levels = zip(target.core.caches, region.misses, strict=True)
    miss_cycles = sum(cache.miss_cycles * miss_count for cache, miss_count in levels)
    core_cycles = vector_share = None
    cost: float = region.busiest_instructions
    if statistics:
        core_cycles = statistics.cycles_per_instruction * region.instructions
        vector_share = statistics.vector_share
        cost = (core_cycles + miss_cycles) * region.busiest_instructions / region.instructions
    counters = StageCounters(
        instructions=region.instructions,
        busiest=region.busiest_instructions,
        misses=region.misses,
        miss_cycles=miss_cycles,
        core_cycles=core_cycles,
        vector_share=vector_share,
    )
    return RegionCost(region.call_count, cost, counters)
