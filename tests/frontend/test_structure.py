"""The topological order of a graph's nodes."""

import random

import pytest
from nbuild import NbuildError
from nbuild.frontend.onnx import limits, structure
from onnx import helper


def make_nodes(inputs_by_output):
    return [helper.make_node("Sum", inputs, [name]) for name, inputs in inputs_by_output.items()]


def sort_names(inputs_by_output, outputs):
    nodes = structure.sort_required_nodes(make_nodes(inputs_by_output), outputs, {"x"})
    return [node.output[0] for node in nodes]


@pytest.mark.parametrize("seed", range(20))
def test_first_ready_node_in_file_order_is_next(seed):
    rng, names = random.Random(seed), [f"v{index}" for index in range(30)]
    edges = [(name, rng.choices(["x", *names[:index]], k=2)) for index, name in enumerate(names)]
    graph, expected = dict(rng.sample(edges, len(edges))), []
    for _ in names:
        ready = (name for name, inputs in graph.items() if set(inputs) <= {"x", *expected})
        expected.append(next(name for name in ready if name not in expected))
    assert sort_names(graph, names) == expected


def test_cycle_error_names_a_node_on_the_cycle():
    graph = {"y": ["after"], "after": ["b"], "before": ["x"], "a": ["before", "b"], "b": ["a"]}
    with pytest.raises(NbuildError, match=r"cycle: node '[ab]' depends on its own output"):
        sort_names(graph, ["y"])


def test_cycle_among_unused_nodes_is_ignored():
    assert sort_names({"a": ["b"], "b": ["a"], "y": ["x"]}, ["y"]) == ["y"]


def test_reversed_chain_of_maximum_length_is_sorted():
    names = ["x", *(f"v{index}" for index in range(limits.MAX_NODES))]
    graph = {names[index]: [names[index - 1]] for index in reversed(range(1, len(names)))}
    assert sort_names(graph, names[-1:]) == names[1:]
