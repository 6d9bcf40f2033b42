"""Makes a model's random operators read the numbers that a bundle draws with the seed 0.

Each such node reads a table that is a new input of the model, with an axis for the iterations of
each enclosing loop and one for the elements. How long those axes must be depends on the data, so a
run that indexes past a table is repeated with a longer one.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    helper,
    inliner,
    numpy_helper,
)

from nbuild.data.arrays import NamedArrays
from nbuild.frontend.onnx import structure
from nbuild.frontend.onnx.node import decode_attribute
from nbuild.ir import random
from nbuild.verification.onnx_reference.editing import NodeRewriter, list_graphs

_NORMAL_OPERATORS = {"RandomNormal", "RandomNormalLike"}
_RANDOM_OPERATORS = {
    *_NORMAL_OPERATORS,
    *("RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"),
}
_INITIAL_ITERATIONS, _INITIAL_ELEMENTS, _GROWTH_FACTOR = 8, 1 << 10, 4
_MAX_TABLE_SIZE = 1 << 28
_FAILED_LOOKUP = re.compile(r"Name:'(nbuild\.random\.\d+)\.axis(\d+)'.*out of data bounds")


@dataclass
class _Table:
    stream: int
    is_normal: bool
    shape: list[int]

    def generate_values(self, run_index: int) -> np.ndarray:
        return _generate_table(self.stream, self.is_normal, tuple(self.shape), run_index)


@lru_cache(maxsize=128)  # each noise run repeats the draws
def _generate_table(
    stream: int, is_normal: bool, shape: tuple[int, ...], run_index: int
) -> np.ndarray:
    generate = random.generate_normal if is_normal else random.generate_uniform
    run_key = random.derive_key(0, run_index)
    keys = (reduce(random.derive_key, index, run_key) for index in np.ndindex(shape[:-1]))
    return np.reshape([generate(key, stream, shape[-1]) for key in keys], shape)


class RandomDraws:
    """The tables of one model. Every variant of it that `replace_nodes` rewrites shares them."""

    def __init__(self) -> None:
        self._tables: dict[str, _Table] = {}

    def replace_nodes(self, model: ModelProto) -> None:
        if not has_random_nodes(model):
            return
        _label_nodes(model)
        nodes = list(_list_labeled_nodes(model.graph, []))
        rewriter, lookups = NodeRewriter(model, "draw"), {}
        for index, (node, iterations) in enumerate(nodes):
            name = f"nbuild.random.{index}"
            seed = next((x.f for x in node.attribute if x.name == "seed"), 0.0)
            stream = random.derive_stream(json.loads(node.doc_string)["path"], seed)
            shape = [_INITIAL_ITERATIONS] * len(iterations) + [_INITIAL_ELEMENTS]
            self._tables.setdefault(name, _Table(stream, node.op_type in _NORMAL_OPERATORS, shape))
            declared = helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * len(shape))
            model.graph.input.append(declared)
            lookups[node.doc_string] = name, iterations

        def replace_node(node: NodeProto) -> bool:
            if lookup := lookups.get(node.doc_string):
                _emit_replacement(rewriter, node, lambda x: _emit_lookup(rewriter, *lookup, x))
            return bool(lookup)

        rewriter.rewrite_nodes(replace_node)

    def run(
        self, run: Callable[[NamedArrays], NamedArrays], feed: NamedArrays, run_index: int
    ) -> NamedArrays:
        """Call `run` with `feed`, and the draws of a session's run number `run_index`."""
        while True:
            try:
                return run(
                    feed | {k: x.generate_values(run_index) for k, x in self._tables.items()}
                )
            except Exception as error:  # ONNX Runtime's errors share no narrower class
                if not (match := _FAILED_LOOKUP.search(str(error))):
                    raise
                shape = self._tables[match[1]].shape
                if math.prod(shape) >= _MAX_TABLE_SIZE:
                    raise
                shape[int(match[2])] *= _GROWTH_FACTOR


def has_random_nodes(model: ModelProto) -> bool:
    is_random = _make_predicate(model)
    return any(map(is_random, _walk_model(model)))


def _walk_model(model: ModelProto) -> Iterator[NodeProto]:
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        yield from structure.walk_nodes(nodes)


def _make_predicate(model: ModelProto) -> Callable[[NodeProto], bool]:
    """Return a test for random nodes. A Dropout is one unless it is known not to be in training."""
    constants = [(x.name, x) for graph in list_graphs(model.graph) for x in graph.initializer]
    constants += [
        (x.output[0], x.attribute[0].t) for x in _walk_model(model) if x.op_type == "Constant"
    ]
    false_names = {
        name
        for name, tensor in constants
        if tensor.data_type == TensorProto.BOOL
        and tensor.data_location == TensorProto.DEFAULT
        and not numpy_helper.to_array(tensor).any()
    }

    def is_random(node: NodeProto) -> bool:
        operator = structure.get_operator_name(node)
        is_training = operator == "Dropout" and bool(set(node.input[2:]) - false_names - {""})
        return is_training or operator in _RANDOM_OPERATORS

    return is_random


def _label_nodes(model: ModelProto) -> None:
    """Store in each random node the path that names its stream, and inline its functions."""
    is_random, copies = _make_predicate(model), list[FunctionProto]()
    functions = {structure.get_function_key(function): function for function in model.functions}

    def label(nodes: Iterable[NodeProto], outer_path: list[str]) -> bool:
        has_label = False
        for node in nodes:
            path, node.doc_string = [*outer_path, *node.output[:1]], ""
            if function := functions.get(structure.get_function_key(node)):
                copy = FunctionProto()
                copy.CopyFrom(function)
                if label(copy.node, path):
                    copy.name = node.op_type = f"nbuild.{len(copies)}.{function.name}"
                    copies.append(copy)
                    has_label = True
            elif is_random(node):
                node.doc_string, has_label = json.dumps({"path": path}), True
            for subgraph in structure.list_subgraphs(node):
                has_label |= label(subgraph.node, path)
        return has_label

    label(model.graph.node, [])
    if copies:
        model.functions.extend(copies)
        function_ids = [(copy.domain, copy.name) for copy in copies]
        model.CopyFrom(inliner.inline_selected_functions(model, function_ids))


def _list_labeled_nodes(
    graph: GraphProto, iterations: list[str]
) -> Iterator[tuple[NodeProto, list[str]]]:
    """Yield each random node, with the names of the iteration indices of the enclosing loops."""
    for node in graph.node:
        if node.doc_string:
            yield node, iterations
        for body in structure.list_subgraphs(node):
            if not any(inner.doc_string for inner in structure.walk_nodes(body.node)):
                continue
            if node.op_type == "Scan":
                _add_iteration_index(graph, node, body)
            index = [body.input[0].name] if node.op_type in ("Loop", "Scan") else []
            yield from _list_labeled_nodes(body, iterations + index)


def _add_iteration_index(graph: GraphProto, scan: NodeProto, body: GraphProto) -> None:
    """Give `scan` a counter as its first state variable."""
    zero, one, index, following, last = (f"{scan.output[0]}.nbuild.{n}" for n in range(5))
    graph.initializer.append(numpy_helper.from_array(np.array(0, np.int64), zero))
    body.initializer.append(numpy_helper.from_array(np.array(1, np.int64), one))
    body.node.append(helper.make_node("Add", [index, one], [following]))
    body.input.insert(0, helper.make_tensor_value_info(index, TensorProto.INT64, []))
    body.output.insert(0, helper.make_tensor_value_info(following, TensorProto.INT64, []))
    scan.input.insert(0, zero)
    scan.output.insert(0, last)


def _emit_lookup(rewriter: NodeRewriter, table: str, iterations: Sequence[str], shape: str) -> str:
    """Emit the table's first elements for the current iterations, in `shape`."""
    emit, row = rewriter.emit_node, table
    scalar_shape = rewriter.emit_constant(np.zeros(0, np.int64))
    for axis, iteration in enumerate(iterations):
        index = emit("Reshape", iteration, scalar_shape)
        row = emit("Gather", row, index, name=f"{table}.axis{axis}")
    # NonZero takes the place of Range, which needs opset 11.
    one = rewriter.emit_constant(np.float32(1))
    ones = emit("Expand", one, shape)
    flat_ones = emit("Reshape", ones, rewriter.emit_constant(np.array([-1], np.int64)))
    positions = emit("Reshape", emit("NonZero", flat_ones), emit("Shape", flat_ones))
    values = emit("Gather", row, positions, name=f"{table}.axis{len(iterations)}")
    return emit("Reshape", values, shape)


def _emit_replacement(
    rewriter: NodeRewriter, node: NodeProto, emit_draws: Callable[[str], str]
) -> None:
    emit = rewriter.emit_node
    attributes = {attribute.name: decode_attribute(attribute) for attribute in node.attribute}
    source = node.input[0] if node.input else ""
    element_type = rewriter.get_type(source).element_type or TensorProto.FLOAT

    def emit_float(value: float) -> str:
        return rewriter.emit_constant(np.float32(value))

    def cast_to_float(name: str) -> str:
        return emit("Cast", name, to=TensorProto.FLOAT)

    if node.op_type == "Multinomial":
        element_type = TensorProto.INT32
        count = attributes.get("sample_size", 1)
        result = _emit_multinomial(rewriter, cast_to_float(source), count, emit_draws)
    elif node.op_type == "Bernoulli":
        result = emit("Less", emit_draws(emit("Shape", source)), cast_to_float(source))
    elif node.op_type == "Dropout":
        ratio = cast_to_float(node.input[1]) if node.input[1] else emit_float(0.5)
        ratio = emit("Mul", ratio, cast_to_float(node.input[2]))
        is_dropped = emit("Less", emit_draws(emit("Shape", source)), ratio)
        mask = emit("Not", is_dropped, output="".join(node.output[1:]))
        scaled = emit("Div", cast_to_float(source), emit("Sub", emit_float(1), ratio))
        result = emit("Mul", scaled, cast_to_float(mask))
    else:
        static_shape = np.array(attributes.get("shape", ()), np.int64)
        shape = emit("Shape", source) if source else rewriter.emit_constant(static_shape)
        offset = attributes.get("mean", attributes.get("low", 0.0))
        scale = attributes.get("scale", 1.0)
        if node.op_type not in _NORMAL_OPERATORS:
            scale = attributes.get("high", 1.0) - offset
        result = emit("Add", emit("Mul", emit_draws(shape), emit_float(scale)), emit_float(offset))
    name, element_type = structure.get_node_name(node), attributes.get("dtype", element_type)
    emit("Cast", result, output=node.output[0], name=name, to=element_type)


def _emit_multinomial(
    rewriter: NodeRewriter, logits: str, sample_count: int, emit_draws: Callable[[str], str]
) -> str:
    """Count the classes whose cumulative probability is at most the draw."""
    emit = rewriter.emit_node

    def emit_integers(*values: int) -> str:
        return rewriter.emit_constant(np.array(values, np.int64))

    probabilities = emit("Softmax", logits, axis=1)
    cumulative = emit("CumSum", probabilities, rewriter.emit_constant(np.int64(1)))
    cumulative = emit("Div", cumulative, emit("Gather", cumulative, emit_integers(-1), axis=1))
    batch = emit("Gather", emit("Shape", logits), emit_integers(0))
    draws = emit_draws(emit("Concat", batch, emit_integers(sample_count, 1), axis=0))
    is_above = emit("Less", draws, emit("Reshape", cumulative, emit_integers(0, 1, -1)))
    return emit("ArgMax", emit("Cast", is_above, to=TensorProto.INT32), axis=2, keepdims=0)
