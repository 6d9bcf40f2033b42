"""Makes a run fail where a data-dependent extent exceeds its bound, as it does in a bundle.

Generated inputs can ask for any amount of memory, so an operand that gives a size is first limited
to just above the bound.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from nbuild.frontend.onnx import structure
from nbuild.verification.onnx_reference.editing import NodeRewriter

GUARD_PREFIX = "nbuild.guard."  # of the name of a node that fails the run
_SIZE_OPERAND_INDEX = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1}


def insert_extent_guards(model: ModelProto, max_shapes: Mapping[str, Sequence[int]]) -> None:
    """`max_shapes` has the upper bounds of tensors of the top-level graph."""
    rewriter = NodeRewriter(model, "bound")
    emit = rewriter.emit_node

    def cast_to_double(name: str) -> str:
        return emit("Cast", name, to=TensorProto.DOUBLE)

    def limit_integers(name: str, limits: Sequence[int] | int) -> str:
        limited = emit("Min", cast_to_double(name), rewriter.emit_constant(np.array(limits, float)))
        return emit("Cast", limited, to=TensorProto.INT64)

    def limit_range(node: NodeProto, max_count: int) -> None:
        types = (rewriter.get_type(name).element_type for name in (*node.input, *node.output))
        if element_type := max(types):
            start, limit, delta = map(cast_to_double, node.input)
            count = emit("Div", emit("Sub", limit, start), delta)
            most = rewriter.emit_constant(np.float64(max_count + 2))
            end = emit("Add", start, emit("Mul", most, delta))
            limited = emit("Where", emit("Greater", count, most), end, limit)
            node.input[1] = emit("Cast", limited, to=element_type)

    def guard_node(node: NodeProto) -> bool:
        if not (names := [name for name in node.output if name in max_shapes]):
            return False
        excessive_extent = max(max_shapes[names[0]]) + 1
        if node.op_type == "Range":
            limit_range(node, excessive_extent)
        elif (index := _SIZE_OPERAND_INDEX.get(node.op_type)) is not None:
            node.input[index] = limit_integers(node.input[index], excessive_extent)
        node.name = structure.get_node_name(node)
        results = {name: rewriter.make_name() for name in names}
        node.output[:] = [results.get(name, name) for name in node.output]
        rewriter.append_node(node)
        for name, result in results.items():
            shape = limit_integers(emit("Shape", result), max_shapes[name])
            emit("Reshape", result, shape, output=name, name=GUARD_PREFIX + name)
        return True

    rewriter.rewrite_nodes(guard_node)
