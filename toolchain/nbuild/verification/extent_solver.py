"""Chooses run-time extents for a graph's inputs that satisfy the graph's assertions."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from nbuild.ir.dims import Dim, Extent, Symbol, collect_symbols, evaluate_extent
from nbuild.ir.graph import Graph
from nbuild.ir.ops import AssertExtents, Conv, MatMul
from nbuild.ir.shapes import Shape

Extents = dict[Symbol, int]

_WORK_PER_ELEMENT = 32  # in multiply-adds
_MAX_DISTANCE = 1 << 20  # of a symbol's value from its target
_MAX_BACKTRACKS = 1 << 10


@dataclass(frozen=True)
class _Constraint:
    """`slack` must be zero, or at least zero."""

    slack: Dim
    is_equality: bool


class ExtentSolver:
    """The extents of the state are not free: each frame inherits them from the previous one."""

    def __init__(self, graph: Graph, state: Mapping[str, str]) -> None:
        """`state` maps the name of an output to that of the input that it feeds."""
        self._input_shapes = {tensor.name: tensor.shape for tensor in graph.inputs}
        outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
        self._next_state = {
            symbol: extent
            for output, name in state.items()
            for axis, extent in zip(self._input_shapes[name], outputs[output].shape, strict=True)
            for symbol in collect_symbols([axis])
        }
        symbols = collect_symbols(itertools.chain(*self._input_shapes.values()))
        # The narrowest first: `wide == 160 * narrow` then needs no backtracking.
        self.symbols = sorted(
            symbols - self._next_state.keys(), key=lambda x: (x.high - x.low, x.name)
        )
        slacks = [
            (op.extents[1] - op.extents[0], op.relation == "==")
            for op in graph.ops
            if isinstance(op, AssertExtents)
        ]
        for symbol, extent in self._next_state.items():
            slacks += [(symbol.high - extent, False), (extent - symbol.low, False)]
        self._constraints = [_Constraint(x, flag) for x, flag in slacks if isinstance(x, Dim)]
        self._work_by_shape = _count_work(graph)

    @property
    def initial_state(self) -> Extents:
        return {symbol: symbol.low for symbol in self._next_state}

    def advance_state(self, extents: Extents) -> Extents:
        """Return the next frame's state extents, without those that depend on the data."""
        return {
            symbol: int(evaluate_extent(extent, extents))
            for symbol, extent in self._next_state.items()
            if collect_symbols([extent]) <= extents.keys()
        }

    def read_extents(self, feed: Mapping[str, np.ndarray]) -> Extents:
        return {
            symbol: extent
            for name, array in feed.items()
            for axis, extent in zip(self._input_shapes[name], array.shape, strict=True)
            for symbol in collect_symbols([axis])
        }

    def interpolate_extents(self, fraction: float, min_offset: int = 0) -> Extents:
        """Return odd targets near `fraction` of each range, and unequal ones where it allows.

        They exceed the lower bounds by at least `min_offset`.
        """
        targets = {}
        for index, symbol in enumerate(self.symbols):
            width = symbol.high - symbol.low
            extent = (symbol.low + max(int(fraction * width), min_offset) + 2 * index) | 1
            targets[symbol] = min(extent, max((symbol.high - 1) | 1, symbol.low + 1), symbol.high)
        return targets

    def estimate_work(self, fraction: float) -> int:
        """Return the multiply-adds of a run with each symbol at `fraction` of its range."""

        @cache
        def evaluate(extent: Extent) -> int:
            symbols = collect_symbols([extent])
            values = {x: x.low + math.ceil(fraction * (x.high - x.low)) for x in symbols}
            return max(int(evaluate_extent(extent, values)), 0)

        return sum(n * math.prod(map(evaluate, shape)) for shape, n in self._work_by_shape.items())

    def solve(self, targets: Extents, state: Extents) -> Extents | None:
        """Return `state` with the valid extents nearest to `targets`, or None if none is found."""
        backtracks = itertools.count()

        def assign(symbols: Sequence[Symbol], extents: Extents) -> Extents | None:
            if not symbols:
                return extents
            for value in self._list_values(symbols[0], targets[symbols[0]], extents):
                if solution := assign(symbols[1:], extents | {symbols[0]: value}):
                    return solution
                if next(backtracks) >= _MAX_BACKTRACKS:
                    break
            return None

        return assign(self.symbols, state) if self._check_constraints(state) else None

    def _list_values(self, symbol: Symbol, target: int, extents: Extents) -> Iterator[int]:
        """Return the values of `symbol` that are consistent with `extents`, the nearest first."""
        low, high = (
            max(symbol.low, target - _MAX_DISTANCE),
            min(symbol.high, target + _MAX_DISTANCE),
        )
        values = np.arange(low, high + 1)
        is_valid = self._check_constraints({**extents, symbol: values})
        values = values[np.broadcast_to(is_valid, values.shape)]
        # An extent of 1 may be valid only because it broadcasts, so it is the last resort.
        return map(
            int, values[np.lexsort((np.abs(values - target), (values == 1) & (target != 1)))]
        )

    def _check_constraints(self, values: Mapping[Symbol, int | np.ndarray]) -> np.ndarray:
        """Evaluate the constraints whose symbols all have values."""
        is_valid = np.asarray(True)
        for constraint in self._constraints:
            if constraint.slack.symbols <= values.keys():
                slack = evaluate_extent(constraint.slack, values)
                is_valid = is_valid & (slack == 0 if constraint.is_equality else slack >= 0)
        return is_valid


def _count_work(graph: Graph) -> Counter[Shape]:
    """Return the multiply-adds for each element of a shape, summed over the operations."""
    work = Counter[Shape]()
    for op in graph.walk_ops():
        for view in op.outputs:
            work[view.shape] += _WORK_PER_ELEMENT
        if isinstance(op, Conv):
            work[op.output.shape + op.inputs[1].shape[1:]] += 1
        elif isinstance(op, MatMul):
            work[op.output.shape + op.inputs[0].shape[-1:]] += 1
    return work
