"""A quick subset of `make random-graphs`."""

import numpy as np
import pytest
from support import graphs
from support.random_graphs import ENGINES, check_dynamic_graphs, list_mismatches, run_static_model

GRAPH_COUNTS = {"numpy": 300, "rpi5-neon": 30, "aarch64-neon": 20, "rpi4-neon": 15, "host-ref": 25}


@pytest.mark.parametrize("engine", ENGINES)
def test_graphs_match_onnx_runtime(engine):
    first_seed = 100_000 + 1000 * list(ENGINES).index(engine)
    assert (
        list_mismatches(range(first_seed, first_seed + GRAPH_COUNTS.get(engine, 10)), engine) == []
    )


@pytest.mark.parametrize(("engine", "count"), [("numpy", 40), ("rpi5-neon", 8)])
def test_dynamic_graphs_match_onnx_runtime_at_each_size(engine, count):
    first_seed = 200_000 + 1000 * list(ENGINES).index(engine)
    assert check_dynamic_graphs(range(first_seed, first_seed + count), engine) == ([], [])


def test_generation_is_deterministic():
    assert graphs.generate_graph(7)[0].model == graphs.generate_graph(7)[0].model


def test_tolerance_detects_small_errors():
    detected = []
    for case, expected in map(graphs.generate_graph, range(60)):
        for actual, tensor in zip(
            run_static_model("numpy", case.model, case.feed).values(), expected, strict=True
        ):
            if actual.dtype == np.float32 and actual.size >= 64:
                scaled = actual * np.float32(1.2 if tensor.is_coarse else 1.003)
                detected.append(tensor.describe_mismatch(scaled) is not None)
    assert np.mean(detected) > 0.95
