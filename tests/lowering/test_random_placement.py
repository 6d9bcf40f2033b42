"""Wherever a graph's operations run, its answers are the same."""

import os
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from nbuild import passes
from nbuild.backends.base import Settings
from nbuild.backends.registry import get_registry
from nbuild.frontend.onnx.importer import convert_model
from nbuild.ir.ops import Control, Source
from nbuild.lowering.program import TransferStep
from nbuild.target import load_target
from support import graphs
from support.harness import Library, lower_graph
from support.model_cases import merge_cases
from support.opencl_drivers import get_oclgrind_environment

FIRST_SEED = int(os.environ.get("PLACEMENT_SEED", 0))


def pin_randomly(graph, backends, target, rng):
    """The graph with a name for each operation, and pins to random backends that accept them."""
    pins, numbers = [], count()

    def pin_op(op):
        name = f"op{next(numbers)}"
        if isinstance(op, Control):
            op = replace(op, graphs=tuple(map(pin_graph, op.graphs)))
            supporting = backends  # its copies and counters
        else:
            supporting = [
                each for each in backends if not get_registry().get(each).supports(op, target)
            ]
        pins.append((name, str(rng.choice(supporting))))
        return replace(op, sources=(Source(name, op.kind),))

    def pin_graph(graph):
        return replace(graph, ops=tuple(map(pin_op, graph.ops)))

    return pin_graph(graph), pins


def select_control_flow_seeds(seeds):
    return (
        seed
        for seed in seeds
        if any(map(is_control, graphs.generate_graph(seed)[0].model.graph.node))
    )


def is_control(node):
    return node.op_type in ("If", "Loop", "Scan", "LSTM", "GRU", "RNN")


@pytest.mark.parametrize(
    "choose", [lambda seeds: seeds[:30], select_control_flow_seeds], ids=["any", "flow"]
)
def test_random_graphs_on_random_backends(choose, tmp_path):
    seeds = list(choose(range(FIRST_SEED, FIRST_SEED + 120)))
    jobs, expected = zip(*map(graphs.generate_graph, seeds), strict=True)
    model, feed = merge_cases(jobs)
    host, backends = load_target("host"), ["opencl", "ref"]
    graph = passes.optimize(convert_model(model), Settings(host))
    graph, pins = pin_randomly(graph, backends, host, np.random.default_rng(FIRST_SEED))
    program = lower_graph(graph, "host", backends, pins, run_passes=False)
    assert sum(isinstance(step, TransferStep) for step in program.plans[0].steps) > 2 * len(seeds)

    library = Library(program, tmp_path)
    results = library.run(feed, **get_oclgrind_environment())
    assert "opencl" in library.plan
    mismatches = [
        f"seed {seed}: {value.name} is {miss}"
        for job, (seed, values) in enumerate(zip(seeds, expected, strict=True))
        for index, value in enumerate(values)
        if (miss := value.describe_mismatch(results[f"{job}.{index}"]))
    ]
    assert not mismatches
