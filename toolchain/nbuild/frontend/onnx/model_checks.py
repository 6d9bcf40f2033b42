"""Whole-model checks that need no translation: size limits and unsupported operators."""

from collections import Counter
from collections.abc import Iterable, Sequence

import onnx

from nbuild.errors import NbuildError
from nbuild.frontend.onnx import structure
from nbuild.frontend.onnx.limits import (
    MAX_MODEL_BYTES,
    MAX_NESTING_DEPTH,
    MAX_NODES,
    SUPPORTED_OPSETS,
)
from nbuild.frontend.onnx.registry import HANDLERS
from nbuild.frontend.onnx.schemas import find_schema
from nbuild.frontend.onnx.structure import FunctionTable
from nbuild.ir.graph import Graph
from nbuild.ir.ops import Conv


def check_graph_limits(graph: onnx.GraphProto, functions: FunctionTable) -> None:
    node_count = 0

    def visit_nodes(nodes: Sequence[onnx.NodeProto], depth: int) -> None:
        nonlocal node_count
        node_count += len(nodes)
        if node_count > MAX_NODES:
            raise NbuildError(f"the model is too large: the limit is {MAX_NODES:,} nodes")
        if depth > MAX_NESTING_DEPTH:
            raise NbuildError(
                f"the model's subgraphs and functions nest past the limit of {MAX_NESTING_DEPTH} "
                "levels, or a function is recursive"
            )
        for node in nodes:
            for body in _list_bodies(node, functions):
                visit_nodes(body, depth + 1)

    visit_nodes(graph.node, 0)


def check_weight_size(graph: Graph) -> None:
    """Limit the packed size of the weights, which includes those that the file only describes."""
    packed = {op.inputs[1] for op in graph.walk_ops() if isinstance(op, Conv)}
    total = sum(
        x.max_size * (x.tensor.quant.zero_point if x.tensor.quant else x).dtype.itemsize
        for x in packed
        if x.is_constant
    )
    if total > MAX_MODEL_BYTES:
        raise NbuildError(
            f"the model is too large: its weights come to {total / 2**30:,.1f} GiB, and the limit "
            f"is {MAX_MODEL_BYTES >> 30} GiB"
        )


def find_unsupported_nodes(
    nodes: Iterable[onnx.NodeProto], functions: FunctionTable
) -> list[onnx.NodeProto]:
    unsupported = []
    for node in nodes:
        if structure.get_function_key(node) not in functions and not is_supported(node):
            unsupported.append(node)
        for body in _list_bodies(node, functions):
            unsupported += find_unsupported_nodes(body, functions)
    return unsupported


def is_supported(node: onnx.NodeProto) -> bool:
    if structure.get_operator_name(node) in HANDLERS:
        return True
    schema = find_schema(
        structure.normalize_domain(node.domain), node.op_type, SUPPORTED_OPSETS[-1]
    )
    return schema is not None and schema.has_body


def describe_unsupported(nodes: Sequence[onnx.NodeProto], max_length: int) -> str:
    """List each operator with its count and a node's name, abbreviated to `max_length`."""
    counts = Counter(map(structure.get_operator_name, nodes))
    examples = {
        structure.get_operator_name(node): structure.get_node_name(node) for node in reversed(nodes)
    }
    text = ", ".join(f"{op} ({n}x, as in node {examples[op]!r})" for op, n in counts.items())
    if len(text) > max_length:
        suffix = f" (the first in node {structure.get_node_name(nodes[0])[-60:]!r})"
        text = ", ".join(f"{op} {n}x" for op, n in counts.items())
        available = max_length - len(suffix)
        text = (text if len(text) <= available else f"{text[:available]}...") + suffix
    return f"{len(counts)} unsupported operator{'s' * (len(counts) > 1)}: {text}"


def _list_bodies(node: onnx.NodeProto, functions: FunctionTable) -> list[Sequence[onnx.NodeProto]]:
    """Return the nodes of each subgraph of `node`, and of the function that it calls."""
    callee = functions.get(structure.get_function_key(node)) if functions else None
    return [each.node for each in (*structure.list_subgraphs(node), callee) if each]
