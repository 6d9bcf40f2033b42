"""The largest magnitude of each tensor, from the measured outputs of the model's nodes.

A node may become several operations. Their intermediate tensors, such as the squares inside a norm,
were not measured, and may be far larger than the node's result.
"""

from collections.abc import Mapping

import numpy as np

from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Conv, Map, Op, Resample
from nbuild.ir.tensor import Tensor


class MeasuredRanges:
    """An unknown magnitude is None."""

    def __init__(self, graph: GraphRewriter, ranges: Mapping[str, float]) -> None:
        self._of_tensor: dict[Tensor, float | None] = {}
        self._of_op: dict[Op, float | None] = {}
        self._ranges = {} if graph.is_nested else ranges  # a body may reuse the names outside it
        intermediate_ops: set[Op] = set()
        for op in reversed(list(graph)):
            readers = (reader for view in op.outputs for reader in graph.get_readers(view.tensor))
            same_node_readers = (
                each for each in readers if op.sources and op.sources[-1] in each.sources
            )
            is_intermediate = any(
                each in intermediate_ops or not _preserves_magnitude(each)
                for each in same_node_readers
            )
            if is_intermediate and not op.sources[-1].has_bounded_intermediates:
                intermediate_ops.add(op)
        for op in graph:
            measured = self._ranges.get(op.sources[-1].name) if op.sources else None
            abs_max = self._of_op[op] = (
                self._bound_output(op) if op in intermediate_ops else measured
            )
            for view in op.outputs:
                self._of_tensor[view.tensor] = _find_maximum(
                    [abs_max, self._of_tensor.get(view.tensor, 0)]
                )

    def get_tensor_abs_max(self, tensor: Tensor) -> float | None:
        return self._of_tensor.get(tensor, self._ranges.get(tensor.name))

    def get_op_abs_max(self, op: Op) -> float | None:
        """Of its result, and of the nodes that are fused into it."""
        return _find_maximum(
            [self._of_op[op], *(self._ranges.get(each.name, 0) for each in op.sources)]
        )

    def _bound_output(self, op: Op) -> float | None:
        abs_max = self.get_tensor_abs_max(op.inputs[0].tensor) if op.inputs else None
        if abs_max is None or _preserves_magnitude(op):
            return abs_max
        if not isinstance(op, Conv) or op.has_epilogue:
            return None
        _, weights, bias = op.inputs
        if not (weights.is_constant and bias.is_constant):
            return None
        gains = np.abs(weights.array).sum(tuple(range(1, weights.rank)), float)
        return float(np.max(abs_max * gains + np.abs(bias.array)))


def _find_maximum(values: list[float | None]) -> float | None:
    return None if None in values else max(filter(None, values), default=0)


def _preserves_magnitude(op: Op) -> bool:
    return (isinstance(op, Map) and op.is_copy) or isinstance(op, Resample)
