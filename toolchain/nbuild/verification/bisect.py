"""Finds the first layer that differs from the reference, in about log2(nodes) comparisons.

The candidates are the ancestors of a wrong output, in topological order. If the middle one is
wrong, the search continues among its ancestors; if it is right, among the other candidates.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from nbuild.verification.reference_runtime import ModelTopology
from nbuild.verification.tolerance import OutputComparison


@dataclass(frozen=True)
class DivergentLayer:
    name: str
    operator: str
    comparison: OutputComparison

    def __str__(self) -> str:
        return f"{self.operator} {self.name!r}: {self.comparison}"


def find_divergent_layer(
    topology: ModelTopology,
    output: str,
    compare_tensor: Callable[[str], OutputComparison | None],
    cut_inputs: Collection[str] = (),
) -> DivergentLayer | None:
    """Return a node with correct inputs and a wrong result, among the ancestors of `output`.

    `compare_tensor` returns None for a tensor that it cannot compare. `cut_inputs` are tensors that
    the bundle takes as inputs.
    """
    topology = replace(
        topology,
        input_types={**topology.input_types, **dict.fromkeys(cut_inputs)},
        producers={k: x for k, x in topology.producers.items() if k not in cut_inputs},
    )
    producers, failure = topology.producers, compare_tensor(output)
    if output not in producers or failure is None or failure.passed:
        return None
    candidates = _list_ancestors(topology, output)[:-1]
    while candidates:
        tensor = candidates.pop(len(candidates) // 2)
        if (comparison := compare_tensor(tensor)) is None:
            continue
        ancestors = set(_list_ancestors(topology, tensor))
        candidates = [name for name in candidates if (name in ancestors) != comparison.passed]
        failure = failure if comparison.passed else comparison
    node = producers[failure.output]
    # An int8 layer runs as one kernel only if the cut includes the quantization of its result.
    while node.converted_input and node.converted_input in producers:
        node = producers[node.converted_input]
    return DivergentLayer(node.name, node.operator, failure)


def _list_ancestors(topology: ModelTopology, tensor: str) -> list[str]:
    """Return `tensor` and its ancestors that are computed from an input, in topological order."""
    producers = topology.producers
    inputs = topology.input_types.keys() - topology.constant_names
    order: dict[str, None] = {}
    visited, stack = set(), [tensor]
    while stack:
        name = stack[-1]
        if name in producers and name not in visited:
            visited.add(name)
            stack += (source for source in producers[name].inputs if source not in visited)
        elif stack.pop() in producers and any(
            source in order or source in inputs for source in producers[name].inputs
        ):
            order[name] = None
    return list(order)
