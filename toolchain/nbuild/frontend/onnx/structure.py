"""Queries on ONNX graphs: names, subgraphs, dependencies and topological order."""

import heapq
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from nbuild.errors import NbuildError

FunctionKey = tuple[str, str, str]  # domain, name and overload
FunctionTable = Mapping[FunctionKey, FunctionProto]


def normalize_domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def get_operator_name(node: NodeProto) -> str:
    """Return the operator's name, qualified by its domain unless that is the default one."""
    return f"{node.domain}.{node.op_type}" if normalize_domain(node.domain) else node.op_type


def get_node_name(node: NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def get_function_key(proto: NodeProto | FunctionProto) -> FunctionKey:
    name = proto.op_type if isinstance(proto, NodeProto) else proto.name
    return normalize_domain(proto.domain), name, proto.overload


def list_subgraphs(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute if each.type == AttributeProto.GRAPH]


def walk_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield `nodes` and, recursively, the nodes of their subgraphs."""
    for node in nodes:
        yield node
        for graph in list_subgraphs(node):
            yield from walk_nodes(graph.node)


def get_initializer_names(graph: GraphProto) -> set[str]:
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return {tensor.name for tensor in (*graph.initializer, *sparse)}


def list_operand_names(node: NodeProto) -> list[str]:
    """Return the names of the node's inputs, and of the values that its subgraphs capture."""
    names = [name for name in node.input if name]
    for graph in list_subgraphs(node):
        local = get_initializer_names(graph) | {value.name for value in graph.input}
        local.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in list_operand_names(inner)]
        names += (name for name in (*used, *(x.name for x in graph.output)) if name not in local)
    return list(dict.fromkeys(names))


def find_ancestors(graph: GraphProto, outputs: Iterable[str]) -> set[str]:
    """Return `outputs` and the names of all values that they depend on."""
    producers, ancestors, worklist = _index_producers(graph.node), set(), list(outputs)
    while worklist:
        if (name := worklist.pop()) not in ancestors:
            ancestors.add(name)
            worklist += list_operand_names(graph.node[producers[name]]) if name in producers else ()
    return ancestors


def sort_required_nodes(
    nodes: Sequence[NodeProto], outputs: Sequence[str], defined: Container[str]
) -> list[NodeProto]:
    """Return the nodes that `outputs` need, in topological order. Ties keep the file's order.

    `defined` holds the names that no node needs to produce: inputs and initializers.
    """
    predecessors = _find_predecessors(nodes, outputs, defined)
    sorter = TopologicalSorter(predecessors)
    with suppress(CycleError):  # it still yields every node that does not depend on a cycle
        sorter.prepare()
    ready, order = sorted(sorter.get_ready()), []
    while ready:
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
    if blocked := predecessors.keys() - set(order):
        index = min(blocked)
        for _ in blocked:  # a path of this length through blocked predecessors ends on a cycle
            index = min(predecessors[index] & blocked)
        raise NbuildError(
            f"the graph has a cycle: node {get_node_name(nodes[index])!r} depends on its own "
            "output. Export the model again."
        )
    return [nodes[index] for index in order]


def _find_predecessors(
    nodes: Sequence[NodeProto], outputs: Sequence[str], defined: Container[str]
) -> dict[int, set[int]]:
    """Map the index of each node that `outputs` need to the indices of its inputs' producers."""
    producers = _index_producers(nodes)

    def find_producers(names: Sequence[str], message_prefix: str) -> set[int]:
        for name in names:
            if name not in producers and name not in defined:
                raise NbuildError(
                    f"{message_prefix} {name!r}, which is not defined: no node, input or "
                    "initializer gives it. Export the model again."
                )
        return {producers[name] for name in names if name in producers}

    predecessors: dict[int, set[int]] = {}
    worklist = list(find_producers(outputs, "the graph has the output"))
    while worklist:
        if (index := worklist.pop()) not in predecessors:
            node = nodes[index]
            predecessors[index] = find_producers(
                list_operand_names(node), f"node {get_node_name(node)!r} reads"
            )
            worklist += predecessors[index]
    return predecessors


def _index_producers(nodes: Sequence[NodeProto]) -> dict[str, int]:
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise NbuildError(f"tensor {name!r} is defined twice. Export the model again.")
            producers[name] = index
    return producers
