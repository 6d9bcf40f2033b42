"""Reads the elements of small integer tensors, such as shapes and slice bounds, as extents.

Shape arithmetic is ordinary IR that starts at `EvaluateExtents`. An element is evaluated
symbolically through the operations that write it, which then become dead code. Where that reaches
run-time data, the element defines a symbol.

Such a symbol may be any index, so it is saturated to `_MAX_VALUE`, and never appears in a shape:
`bound_extent` first gives the expression a symbol of its own, with bounds that can be allocated.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import count

import numpy as np

from nbuild.frontend.common.broadcasting import Broadcaster
from nbuild.frontend.common.dataflow import MAX_TRACE_DEPTH, Dataflow
from nbuild.frontend.common.extent_folding import fold_to_extent
from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.dims import (
    Dim,
    Extent,
    Symbol,
    collect_symbols,
    get_bounds,
    is_static,
    maximum,
)
from nbuild.ir.dtypes import BOOL, FLOATS, I64, INTEGERS
from nbuild.ir.evaluate import evaluate
from nbuild.ir.expr import Expr, arg, call, cast, clamp, const
from nbuild.ir.shapes import require_static_shape
from nbuild.ir.tensor import View, constant

_MAX_TRACED_ELEMENTS = 256
_MAX_EXPRESSION_NODES = 64
_MAX_VALUE = 1 << 30  # a sum of two stays within int32
MAX_GRAPH_BOUND = 1 << 24  # a larger bound comes from a type, and not from the graph


class UnboundedExtentError(Exception):
    """Neither the graph nor `max_extent` bounds a data-dependent extent."""

    def __init__(self, extent: Extent) -> None:
        self.extent = extent


@dataclass(frozen=True)
class ShapeValues:
    """An element is a scalar view. Its value is an expression whose arguments index `_extents`."""

    builder: Builder
    max_extent: int | None = None
    parent: ShapeValues | None = None
    # Shared by all graphs of a model:
    dataflow: Dataflow = field(default_factory=Dataflow)
    broadcaster: Broadcaster = field(default_factory=Broadcaster)
    _names: set[str] = field(default_factory=set)
    _extents: dict[Extent, int] = field(default_factory=dict)
    _data_symbols: set[Symbol] = field(default_factory=set)
    _max_extent_symbols: set[Symbol] = field(default_factory=set)
    _shape_elements: dict[View, Expr | None] = field(default_factory=dict)
    # These depend on symbols that a graph defines, so its parent does not see them:
    _data_elements: ChainMap[View, Expr | None] = field(default_factory=ChainMap)
    _bounded_extents: ChainMap[Extent, Extent] = field(default_factory=ChainMap)

    def create_nested(self, builder: Builder) -> ShapeValues:
        return replace(
            self,
            builder=builder,
            parent=self,
            _data_elements=self._data_elements.new_child(),
            _bounded_extents=self._bounded_extents.new_child(),
        )

    def reserve_names(self, names: Iterable[str]) -> None:
        self._names.update(names)

    def make_unique_name(self, name: str = "") -> str:
        """Return a name for a new symbol. By default, it is that of the current node."""
        name = name or (self.builder.sources[0].name if self.builder.sources else "extent")
        candidates = (f"{name}#{index}" if index > 1 else name for index in count(1))
        unique = next(each for each in candidates if each not in self._names)
        self._names.add(unique)
        return unique

    def fold_value(self, value: View) -> View:
        """Return `value` as a constant or as one `EvaluateExtents`, if it is shape arithmetic."""
        self._index_new_ops()
        if not (self.dataflow.depends_on_shapes(value) and _is_traceable(value)):
            return value
        traced = [self._trace_element(element, None) for element in _list_elements(value)]
        elements = [each for each in traced if each is not None]
        if len(elements) < len(traced):
            return value
        if value.dtype == BOOL:
            elements = [self._simplify_expr(cast(each, I64)) or each for each in elements]
        shape = require_static_shape(value.shape)
        if all(each.op == "const" for each in elements):
            return constant(np.reshape([each.value for each in elements], shape), value.dtype)
        writer = self.dataflow.get_writers(value.tensor)[0]
        if value.dtype != I64 or isinstance(writer, ops.EvaluateExtents):
            return value
        vector = self.builder.evaluate_extents(list(map(self._get_extent, elements)))
        return self.builder.reshape(vector, shape)

    def read_extents(self, value: View, saturates: bool = False) -> list[Extent]:
        """Return the elements of an integer tensor of static shape, in row-major order.

        With `saturates`, a huge run-time element is clamped, and does not fail the run.
        """
        if value.dtype not in INTEGERS:
            value = self.builder.cast(value, I64)
        self._index_new_ops()
        extents = []
        for element in _list_elements(value):
            expr = self._trace_element(element, 0)
            assert expr is not None
            if not saturates:
                self._require_unsaturated(expr)
            extent = self._get_extent(expr)
            extents.append(self._find_bounded(extent) or extent)
        return extents

    def bound_extent(self, extent: Extent) -> Extent:
        """Return `extent` for use in a shape. The run fails if it is negative or too large."""
        self.builder.require_at_most(0, extent, "a size must be at least {}; got {}")
        low, high = get_bounds(extent)
        symbols = collect_symbols([extent]) & self._data_symbols
        if not symbols or max(high, *(x.high - x.low for x in symbols)) <= MAX_GRAPH_BOUND:
            return extent
        if bounded := self._find_bounded(extent) or self._find_bounded(maximum(extent, 0)):
            return bounded
        if is_unbounded := high > MAX_GRAPH_BOUND:
            if self.max_extent is None:
                raise UnboundedExtentError(extent)
            high = max(self.max_extent, low)
        value = self.builder.evaluate_extents([extent])
        bounded = self.builder.define_extent(value, self.make_unique_name(), max(low, 0), high)
        self._bounded_extents[extent] = bounded
        self._max_extent_symbols.update(collect_symbols([bounded] * is_unbounded))
        return bounded

    def depends_on_max_extent(self, extent: Extent) -> bool:
        """Whether `max_extent`, and not the graph, bounds a symbol of `extent`."""
        return bool(collect_symbols([extent]) & self._max_extent_symbols)

    def is_data_dependent(self, extent: Extent) -> bool:
        """Whether `extent` is a result of `read_extents` that involves run-time data."""
        return bool(collect_symbols([extent]) & self._data_symbols)

    def _find_bounded(self, extent: Extent) -> Extent | None:
        """Express `extent` by an earlier result of `bound_extent`, plus a constant."""
        offsets = ((extent - old, new) for old, new in self._bounded_extents.items())
        return next((new + offset for offset, new in offsets if not isinstance(offset, Dim)), None)

    def _index_new_ops(self) -> None:
        if self.parent:
            self.parent._index_new_ops()
        self.dataflow.index_new_ops(self.builder)

    def _trace_element(self, element: View, depth: int | None) -> Expr | None:
        """With a `depth`, run-time integers define symbols. Without, they are unknown."""
        if element.is_constant:
            return const(element.array[()], element.dtype)
        if element not in self._shape_elements:
            is_candidate = self.dataflow.depends_on_shapes(element)
            self._shape_elements[element] = (
                self._expand_element(element, None) if is_candidate else None
            )
        if self._shape_elements[element] is not None or depth is None:
            return self._shape_elements[element]
        if element not in self._data_elements:
            expr = self._expand_element(element, depth + 1) if depth < MAX_TRACE_DEPTH else None
            if expr is None and element.dtype in INTEGERS:
                expr = self._define_symbol(element)
            self._data_elements[element] = expr
        return self._data_elements[element]

    def _expand_element(self, element: View, depth: int | None) -> Expr | None:
        """Return the value of `element` from the operands of the operation that writes it."""
        op, position = self._find_writer(element)
        match op:
            case ops.EvaluateExtents():
                return self._make_leaf(op.extents[position[0]], element)
            case ops.Map() if element.dtype == op.expr.dtype:
                expr, operands = op.expr, [_index_view(x, position) for x in op.inputs]
            case ops.Reduce() if element.dtype in INTEGERS and _is_traceable(op.inputs[0]):
                operands = _list_elements(_index_view(op.inputs[0], position))
                terms = [arg(index, element.dtype) for index in range(len(operands))]
                expr = reduce(partial(call, op.combine), terms)
            case ops.Gather() if op.inputs[1].is_constant and op.inputs[0].is_static:
                table, index = (_index_view(x, position) for x in op.inputs)
                return self._trace_element(table.index(0, int(index.array) % table.shape[0]), depth)
            case _:
                return None
        values = []
        for operand in operands:
            if (value := self._trace_element(operand, depth)) is None:
                return None
            values.append(value)
        bound = expr.bind(values)
        is_widening = expr.op == "cast" and np.can_cast(expr.args[0].dtype, expr.dtype)
        is_copy = (expr.args[0] if is_widening else expr).op == "arg"
        if (result := self._simplify_expr(bound)) is not None and not is_copy:
            self._require_unsaturated(bound)
        return result

    def _find_writer(self, element: View) -> tuple[ops.Op | None, tuple[int, ...]]:
        """Return the operation that writes `element`, and the position in its output."""
        writers = self.dataflow.get_writers(element.tensor)
        if element.is_static and all(
            len(op.outputs) == 1 and _is_traceable(op.output) and not isinstance(op, ops.Scatter)
            for op in writers
        ):
            for op in writers:
                for position in np.ndindex(require_static_shape(op.output.shape)):
                    if _index_view(op.output, position) == element:
                        return op, position
        return None, ()

    def _simplify_expr(self, expr: Expr) -> Expr | None:
        """Fold an integer expression to one leaf. Others are folded where an integer uses them."""
        nodes = expr.list_nodes()
        if all(node.op != "arg" for node in nodes):
            return const(evaluate(expr, ())[()], expr.dtype)
        if expr.dtype == BOOL or expr.dtype in FLOATS:
            return expr if len(nodes) <= _MAX_EXPRESSION_NODES else None
        extent = fold_to_extent(expr, list(self._extents))
        return None if extent is None else self._make_leaf(extent, expr)

    def _make_leaf(self, extent: Extent, like: View | Expr) -> Expr:
        if isinstance(extent, Dim):
            return arg(self._extents.setdefault(extent, len(self._extents)), like.dtype)
        return const(extent, like.dtype)

    def _get_extent(self, leaf: Expr) -> Extent:
        return list(self._extents)[leaf.value] if leaf.op == "arg" else int(leaf.value)

    def _define_symbol(self, element: View) -> Expr:
        bounds = [int(end) for end in self.dataflow.find_range(element)]
        low, high = (min(max(end, -_MAX_VALUE), _MAX_VALUE) for end in bounds)
        tensor, value = element.tensor, element
        if [low, high] != bounds:
            lowest = max(np.iinfo(element.dtype).min, -_MAX_VALUE)
            value = self.builder.map(lambda v: clamp(v, lowest, _MAX_VALUE), element)
        name = tensor.name if tensor.size == 1 else f"{tensor.name}[{element.offset!r}]"
        value = self.builder.cast(value, I64)
        extent = self.builder.define_extent(value, self.make_unique_name(name), low, high)
        self._data_symbols.update(collect_symbols([extent]))
        return self._make_leaf(extent, element)

    def _require_unsaturated(self, expr: Expr) -> None:
        extents = [self._get_extent(node) for node in expr.list_nodes() if node.op == "arg"]
        for symbol in sorted(collect_symbols(extents) & self._data_symbols, key=str):
            self.builder.require_at_most(
                abs(symbol.as_extent()),
                _MAX_VALUE - 1,
                "a run-time size or index has a magnitude of {} or more, and the limit is {}",
            )


def _is_traceable(value: View) -> bool:
    return is_static(value.shape) and 0 < value.max_size <= _MAX_TRACED_ELEMENTS


def _index_view(x: View, position: tuple[int, ...]) -> View:
    """Index the leading axes of `x`."""
    offset = x.offset + sum(i * stride for i, stride in zip(position, x.strides, strict=False))
    return View(x.tensor, x.shape[len(position) :], x.strides[len(position) :], offset)


def _list_elements(x: View) -> list[View]:
    return [_index_view(x, position) for position in np.ndindex(require_static_shape(x.shape))]
