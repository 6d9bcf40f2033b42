"""Finds the tensors that depend only on run-time extents and on constants.

With static shapes they would be constants: the count of a mean, a table of positions, a causal
mask. The passes treat them as such wherever they do not need the values.
"""

from functools import cached_property

import numpy as np

from nbuild.analysis.value_ranges import Interval, bound_expression, get_dtype_range
from nbuild.ir.dims import Extent, get_bounds
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Control, DrawRandomKey, EvaluateExtents, Map
from nbuild.ir.tensor import Tensor, View


class ShapeDerivedTensors:
    def __init__(self, graph: GraphRewriter) -> None:
        self._graph, self.tensors = graph, set[Tensor]()
        written, data_dependent = set[Tensor](), set[Tensor]()
        for op in graph:
            inputs = {view.tensor for view in op.inputs if not view.tensor.is_constant}
            outputs = {view.tensor for view in op.outputs}
            if (
                isinstance(op, Control | DrawRandomKey)
                or inputs - written
                or inputs & data_dependent
            ):
                data_dependent |= outputs
            elif op.symbols or inputs & self.tensors:
                self.tensors |= outputs
            written |= outputs
        self.tensors -= data_dependent

    def __contains__(self, view: View) -> bool:
        """A run-time slice of a constant counts too."""
        return view.tensor in self.tensors or (view.tensor.is_constant and not view.is_constant)

    def get_range(self, view: View) -> Interval:
        return self._ranges.get(view.tensor) or get_dtype_range(view.dtype)

    @cached_property
    def _ranges(self) -> dict[Tensor, Interval]:
        ranges: dict[Tensor, Interval] = {}
        for op in self._graph:
            if isinstance(op, EvaluateExtents):
                ends = np.array([get_bounds(extent) for extent in op.extents])
                ranges[op.output.tensor] = Interval(ends.min(), ends.max())
            elif isinstance(op, Map) and op.output in self and self._is_sole_producer(op):
                operands = [ranges.get(x.tensor) or get_dtype_range(x.dtype) for x in op.inputs]
                ranges[op.output.tensor] = bound_expression(op.expr, operands)[op.expr]
        return ranges

    def _is_sole_producer(self, op: Map) -> bool:
        return self._graph.get_sole_producer(op.output.tensor) is op


def match_extent(graph: GraphRewriter, view: View) -> Extent | None:
    """The extent that every element of `view` holds, possibly rounded to its type."""
    element = view.unbroadcast()
    producer = graph.get_sole_producer(view.tensor) if element.size == 1 else None
    if isinstance(producer, EvaluateExtents) and isinstance(element.offset, int):
        return producer.extents[element.offset]
    if isinstance(producer, Map) and producer.expr.op == "cast" and producer.expr.dtype.kind == "f":
        is_of_operand = producer.expr.args[0].op == "arg" and len(producer.inputs) == 1
        source = (
            element.compose_view(producer.output, producer.inputs[0]) if is_of_operand else None
        )
        return match_extent(graph, source) if source else None
    return None
