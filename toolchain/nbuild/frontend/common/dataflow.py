"""The writers of each tensor in the graphs under construction, and the range of its values."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from nbuild.analysis.value_ranges import (
    Interval,
    bound_expression,
    convert_interval,
    get_dtype_range,
)
from nbuild.frontend.common.constants import MAX_TABLE_ELEMENTS
from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent, get_bounds
from nbuild.ir.dtypes import F64, FLOATS, I64, DType
from nbuild.ir.tensor import Tensor, View

MAX_TRACE_DEPTH = 48  # operations, from a value back to the point where it counts as unknown


class Dataflow:
    def __init__(self) -> None:
        self._writers: dict[Tensor, list[ops.Op]] = defaultdict(list)
        self._shape_dependent: set[Tensor] = set()
        self._indexed_op_counts: dict[Builder, int] = defaultdict(int)
        self._ranges: dict[Tensor, Interval] = {}

    def index_new_ops(self, builder: Builder) -> None:
        for op in builder.ops[self._indexed_op_counts[builder] :]:
            for view in op.outputs:
                self._writers[view.tensor].append(op)
            if isinstance(op, ops.EvaluateExtents) or any(map(self.depends_on_shapes, op.inputs)):
                self._shape_dependent.update(view.tensor for view in op.outputs)
        self._indexed_op_counts[builder] = len(builder.ops)

    def get_writers(self, tensor: Tensor) -> Sequence[ops.Op]:
        return self._writers.get(tensor, ())

    def depends_on_shapes(self, value: View) -> bool:
        """Whether a run-time extent contributes to the elements of `value`."""
        return value.tensor in self._shape_dependent

    def assume_range(self, value: View, low: int, high: int) -> None:
        """Record inclusive bounds on all elements of the tensor of `value`."""
        self._ranges[value.tensor] = _make_interval([low, high], value.dtype)

    def find_range(self, value: View, depth: int = 0) -> Interval:
        """Return bounds on the elements of `value`. NaN and infinity may violate them."""
        tensor = value.tensor
        if tensor.is_constant and 0 < tensor.max_size <= MAX_TABLE_ELEMENTS:
            elements = (value.unbroadcast() if value.is_constant else tensor.view()).array
            return _make_interval(elements.astype(F64).ravel(), value.dtype)
        if tensor not in self._ranges:
            writers = self.get_writers(tensor)
            if not writers or depth > MAX_TRACE_DEPTH:
                return get_dtype_range(value.dtype)
            ends = [end for op in writers for end in self._bound_result(op, depth + 1)]
            self._ranges[tensor] = _make_interval(np.array(ends, F64), value.dtype)
        return self._ranges[tensor]

    def _bound_result(self, op: ops.Op, depth: int) -> Iterable[np.typing.ArrayLike]:
        """Return values whose hull contains everything that `op` writes."""
        match op:
            case ops.EvaluateExtents():
                return [end for extent in op.extents for end in get_bounds(extent)]
            case ops.Map():
                ranges = [self.find_range(x, depth) for x in op.inputs]
                intervals, source = bound_expression(op.expr, ranges), [op.expr, *op.expr.args][-1]
                if op.expr.op == "cast" and source.dtype in FLOATS and op.expr.dtype == I64:
                    return np.clip(np.trunc(np.array(intervals[source], F64)), -(2**63), 2**63)
                return intervals[op.expr]
            case ops.Gather() | ops.Scatter(combine=None):
                return self.find_range(op.inputs[0], depth)
            case ops.Sort() | ops.Compact():
                return [0, get_bounds(op.inputs[0].shape[-1])[1]]
            case ops.Suppress():
                return [-1, get_bounds(op.inputs[1].shape[-1])[1]]
            case ops.Softmax(log=False):
                return [0, 1]
            case ops.Reduce(combine="min" | "max") if get_bounds(_count_terms(op))[0] > 0:
                return self.find_range(op.inputs[0], depth)
            case ops.Reduce(combine="add") | ops.Cumulate(combine="add"):
                return _bound_sums(op, self.find_range(op.inputs[0], depth))
        return [-np.inf, np.inf]


def _bound_sums(op: ops.Reduce | ops.Cumulate, terms: Interval) -> list[float]:
    min_count, max_count = get_bounds(_count_terms(op))
    min_count = min(min_count, 1) if isinstance(op, ops.Cumulate) else min_count
    sums = [count * float(end) for count in (min_count, max_count) for end in terms]
    # Rounding is monotonic, so it cannot pass sums that are integers of float32.
    is_exact = all(x.is_integer() and abs(x) < 2**24 for x in (*map(float, terms), *sums))
    margin = 1 if is_exact or op.output.dtype not in FLOATS else 1 + 2**-10
    return [total * factor for total in sums for factor in (margin, 1 / margin)]


def _count_terms(op: ops.Reduce | ops.Cumulate) -> Extent:
    x, first_axis = op.inputs[0], op.output.rank - isinstance(op, ops.Cumulate)
    return x.permute(range(first_axis, x.rank)).size


def _make_interval(values: np.typing.ArrayLike, dtype: DType) -> Interval:
    elements = np.asarray(values, F64)
    if not elements.size or np.isnan(elements).any():
        return get_dtype_range(dtype)
    low, high = np.asarray(elements.min()), np.asarray(elements.max())
    with np.errstate(all="ignore"):
        interval = convert_interval(Interval(low, high), dtype)
    if dtype.kind == "i" and low >= 0 and high <= np.iinfo(dtype).max:  # no value wraps
        return interval._replace(low=np.maximum(interval.low, np.array(min(low, 2**30), dtype)))
    return interval
