"""Loop. It takes the first of these forms that applies:

1. An IR loop, if no shape depends on the iteration, and the whole loop cannot be folded.
2. Unrolled code, if the iteration count is a small constant.
3. An IR loop in which the counters, and the extents that change, are run-time extents.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count as count_up

import numpy as np

from nbuild.frontend.common.loops import TRUE
from nbuild.frontend.common.movement import stack
from nbuild.frontend.common.shape_values import MAX_GRAPH_BOUND
from nbuild.frontend.onnx import limits
from nbuild.frontend.onnx.loop_analysis import LoopAnalysis, require_condition
from nbuild.frontend.onnx.node import NotConstantError, UnboundedSizeError, read_scalar
from nbuild.frontend.onnx.registry import register
from nbuild.frontend.onnx.scope import GraphScope, InvalidNodeError, ScopedNode
from nbuild.frontend.onnx.values import (
    ConcatenatedSequence,
    OnnxValue,
    StackedSequence,
    TensorSequence,
    flatten_values,
    list_types,
    require_tensors,
    unflatten_values,
)
from nbuild.ir import ops
from nbuild.ir.control_flow import build_loop
from nbuild.ir.dims import (
    Dim,
    Extent,
    Symbol,
    collect_symbols,
    get_bounds,
    get_upper_bound,
    minimum,
)
from nbuild.ir.dtypes import I64
from nbuild.ir.graph import Graph
from nbuild.ir.tensor import MAX_TENSOR_BYTES, View, constant

_UNLIMITED_ITERATIONS = int(np.iinfo(I64).max)
_MAX_FOLDED_ITERATIONS = 1024
_MAX_BOUNDING_ROUNDS = 4  # after which an extent that still grows takes --max-extent


@register(
    "Loop",
    restriction="a loop-carried value keeps its rank and type, and a sequence may only be appended "
    "to and then concatenated, unless the iteration count is a small constant",
)
def translate_loop(node: ScopedNode, *inputs: OnnxValue) -> Sequence[OnnxValue]:
    body = node["body"]
    padded_inputs: list[OnnxValue] = [*inputs, *[None] * (len(body.input) - len(inputs))]
    limit, condition, *initial = padded_inputs
    if len(body.input) != len(padded_inputs):
        raise ValueError(f"the subgraph must declare {len(inputs)} inputs; got {len(body.input)}")
    if len(body.output) <= len(initial):
        raise ValueError(
            f"body must have at least {len(initial) + 1} outputs, the condition and the "
            f"loop-carried values; got {len(body.output)}"
        )
    controls = [limit or constant(_UNLIMITED_ITERATIONS), condition or TRUE]
    limit, condition = (
        node.builder.reshape(x, ()) for x in require_tensors("M and cond", controls)
    )
    return _LoopTranslator(node, limit, condition, initial).translate()


@dataclass(frozen=True)
class _Body:
    graph: Graph
    carried: dict[str, OnnxValue]  # the initial values, by the names of the body's inputs
    appended_names: Sequence[str]  # of the sequences whose items are the first scan outputs

    @property
    def initial(self) -> list[View]:
        return flatten_values(list(self.carried.values()))

    @property
    def updated(self) -> Sequence[View]:
        return self.graph.outputs[1 : len(self.graph.inputs)]

    @property
    def rows(self) -> Sequence[View]:
        return self.graph.outputs[len(self.graph.inputs) :]


class _LoopTranslator:
    def __init__(
        self, node: ScopedNode, limit: View, condition: View, initial: Sequence[OnnxValue]
    ) -> None:
        self._node, self._proto = node, node["body"]
        self._limit, self._condition = limit, condition
        self._initial = dict(zip((x.name for x in self._proto.input[2:]), initial, strict=True))
        self._analysis = LoopAnalysis(node.scope, self._proto, limit, condition, initial)

    def translate(self) -> Sequence[OnnxValue]:
        translation = self._node.scope.translation
        with suppress(NotConstantError, InvalidNodeError), translation.unwind_on_error():
            body = self._translate_body(self._node.scope.create_nested())
            if body and self._has_invariant_shapes(body) and not self._is_foldable(body):
                return self._emit_loop(body)
        if (count := self._find_unroll_count()) is not None:
            return self._unroll(count)
        try:
            with translation.unwind_on_error():
                if body := self._translate_dynamic_body():
                    return self._emit_loop(body)
        except NotConstantError as error:
            if isinstance(error, UnboundedSizeError):
                raise
        return self._unroll(None)  # to report what prevents it

    def _translate_body(
        self,
        scope: GraphScope,
        extents: Mapping[tuple[int, int], Symbol] = {},
        counters: Mapping[str, Extent] = {},
        appended_items: Mapping[str, str] = {},
        iteration: View | None = None,
    ) -> _Body | None:
        """Return None if a loop-carried value changes its nesting, its rank or its type."""
        builder, names = scope.builder, [value.name for value in self._proto.input]
        next_names = dict(zip(names[1:], (x.name for x in self._proto.output), strict=False))
        varying_names = [x for x in self._analysis.varying_names if x not in appended_items]
        carried = {name: self._initial[name] for name in varying_names}
        initial = list(carried.values())
        iteration, variables = iteration or builder.empty((), I64), []
        for index, x in enumerate(flatten_values(initial)):
            shape = [
                extents[index, axis].as_extent() if (index, axis) in extents else extent
                for axis, extent in enumerate(x.shape)
            ]
            variables.append(builder.empty(shape, x.dtype))
        inputs = {**self._initial, names[0]: iteration, names[1]: TRUE}
        inputs.update(zip(carried, unflatten_values(initial, iter(variables)), strict=True))
        for name, extent in counters.items():
            (x,) = require_tensors("a counter", [inputs[name]])
            value = builder.cast(builder.evaluate_extents([extent]), x.dtype)
            inputs[name] = builder.reshape(value, x.shape)
        outputs = [next_names[name] for name in (names[1], *carried)]
        outputs += [
            *appended_items.values(),
            *(x.name for x in self._proto.output[len(names) - 1 :]),
        ]
        condition, *results = scope.for_iteration(iteration).translate_graph(
            self._proto, inputs, outputs
        )
        condition, updated = require_condition(builder, condition), results[: len(carried)]
        rows = require_tensors("the scan outputs of body", results[len(carried) :])
        if list_types(updated) != list_types(initial):
            return None
        graph = builder.build_graph(
            [x.tensor for x in (iteration, *variables)],
            [condition, *flatten_values(updated), *rows],
        )
        return _Body(graph, carried, list(appended_items))

    def _has_invariant_shapes(self, body: _Body) -> bool:
        """An extent that the body reads from a tensor may be a function of the iteration."""
        is_read = self._node.shape_values.is_data_dependent
        return [x.shape for x in body.initial] == [x.shape for x in body.updated] and not any(
            isinstance(op, ops.Control) or is_read(symbol.as_extent())
            for op in body.graph.walk_ops()
            for symbol in op.defined_symbols
        )

    def _is_foldable(self, body: _Body) -> bool:
        operands = self._limit, self._condition, *body.initial
        if body.graph.find_captured_tensors() or not all(x.is_constant for x in operands):
            return False
        count, is_exact = self._analysis.iteration_count
        return is_exact and 0 < get_upper_bound(count) <= _MAX_FOLDED_ITERATIONS

    def _find_unroll_count(self) -> int | None:
        translation = self._node.scope.translation
        previous_node_count = translation.unrolled_node_count
        count, is_exact = self._analysis.iteration_count
        has_scan_outputs = len(self._proto.output) >= len(self._proto.input)
        if not is_exact or isinstance(count, Dim) or (count == 0 and has_scan_outputs):
            return None
        if previous_node_count + count * len(self._proto.node) > limits.MAX_UNROLLED_NODES:
            return None
        translation.unrolled_node_count = previous_node_count  # unrolling repeats the analysis
        return count

    def _translate_dynamic_body(self) -> _Body | None:
        """Widen the bounds of the loop-carried extents until they hold for every iteration."""
        extents: dict[tuple[int, int], Symbol] = {}
        appended_items = {
            name: item
            for name, item in self._analysis.appended_items.items()
            if isinstance(self._initial[name], TensorSequence)
        }
        for round_index in count_up():
            scope = self._node.scope.create_nested()
            scope = scope.for_unrolling() if scope.iterations else scope  # it limits nested rounds
            iteration = scope.builder.empty((), I64)
            counters = self._define_counters(scope, iteration)
            body = self._translate_body(scope, extents, counters, appended_items, iteration)
            if (
                body is None
                or (widened := self._widen_extents(body, extents, round_index)) == extents
            ):
                break
            extents = widened
        return body and self._carry_ragged_sequences(body, extents.values())

    def _carry_ragged_sequences(self, body: _Body, symbols: Iterable[Symbol]) -> _Body | None:
        """Items that vary on one axis cannot be stacked, so the loop carries them concatenated."""
        local_symbols, is_changed = body.graph.find_defined_symbols().union(symbols), False
        for name, item in zip(body.appended_names, body.rows, strict=False):
            match [i for i, n in enumerate(item.shape) if collect_symbols([n]) & local_symbols]:
                case [axis]:
                    empty = constant(0, item.dtype).broadcast(item.with_extent(axis, 0).shape)
                    items = [*flatten_values([self._initial[name]]), empty]
                    tensor = self._node.builder.concat(items, axis)
                    self._initial[name], is_changed = ConcatenatedSequence(tensor, axis), True
                case [_, *_]:
                    return None
        return self._translate_dynamic_body() if is_changed else body

    def _define_counters(self, scope: GraphScope, iteration: View) -> dict[str, Extent]:
        count, _ = self._analysis.iteration_count
        low, high = get_bounds(count)
        if not 0 < high <= MAX_GRAPH_BOUND:
            return {}
        name = scope.shape_values.make_unique_name()
        index = scope.builder.define_extent(iteration, f"{name}:iteration", 0, high - 1)
        if low > 0:
            index = minimum(index, count - 1)  # the same value, whose relation to `count` folds
        return {x: start + step * index for x, (start, step) in self._analysis.counters.items()}

    def _widen_extents(
        self, body: _Body, extents: Mapping[tuple[int, int], Symbol], round_index: int
    ) -> dict[tuple[int, int], Symbol]:
        """The keys are the index of a loop-carried tensor, and an axis."""
        widened = dict(extents)
        for index, (first, updated) in enumerate(zip(body.initial, body.updated, strict=True)):
            for axis, (start, extent) in enumerate(zip(first.shape, updated.shape, strict=True)):
                if symbol := extents.get((index, axis)):
                    low = symbol.low if get_bounds(extent)[0] >= symbol.low else 0
                    high = self._bound_growth(
                        symbol, start, updated.move_axis(axis, 0), round_index
                    )
                    widened[index, axis] = Symbol(symbol.name, low, max(high, low + 1))
                elif start != extent:
                    ends = [max(end, 0) for end in (*get_bounds(start), *get_bounds(extent))]
                    name = self._node.shape_values.make_unique_name()
                    widened[index, axis] = Symbol(name, min(ends), max(*ends, min(ends) + 1))
        return widened

    def _bound_growth(self, symbol: Symbol, start: Extent, updated: View, round_index: int) -> int:
        """`symbol` begins as `start`, and each iteration sets it to the length of `updated`."""
        growth = updated.shape[0] - symbol.as_extent()
        count = self._analysis.iteration_count.limit
        high = get_upper_bound(start + get_upper_bound(growth) * count)
        if self._node.shape_values.depends_on_max_extent(growth):
            high = _UNLIMITED_ITERATIONS  # the graph does not bound the total either
        if min(high, get_upper_bound(updated.shape[0])) <= symbol.high:
            return symbol.high
        high = high if round_index < _MAX_BOUNDING_ROUNDS else _UNLIMITED_ITERATIONS
        return max(self._limit_growth(high, updated.index(0, 0)), get_upper_bound(start))

    def _limit_growth(self, graph_bound: int, row: View) -> int:
        """A bound that cannot be allocated only stands for infinity: --max-extent replaces it."""
        row_bytes = row.max_size * row.dtype.itemsize
        if graph_bound <= MAX_GRAPH_BOUND and graph_bound * row_bytes <= MAX_TENSOR_BYTES:
            return graph_bound
        if (max_extent := self._node.shape_values.max_extent) is None:
            raise UnboundedSizeError(self._limit)
        return min(max_extent, graph_bound)

    def _emit_loop(self, body: _Body) -> Sequence[OnnxValue]:
        node, analysis = self._node, self._analysis
        row_count, count_is_exact = analysis.iteration_count if body.rows else (0, True)
        if not count_is_exact:
            row_count = min(self._limit_growth(get_upper_bound(row_count), x) for x in body.rows)
        tensors = iter(
            build_loop(
                node.builder,
                self._limit,
                self._condition,
                body.initial,
                body.graph,
                row_count,
                not count_is_exact,
                node.shape_values.make_unique_name(),
            )
        )
        final = unflatten_values(list(body.carried.values()), tensors)
        results = self._initial | dict(zip(body.carried, final, strict=True))
        for name in body.appended_names:
            sequence = self._initial[name]
            assert isinstance(sequence, TensorSequence)
            results[name] = StackedSequence(sequence.items, next(tensors))
        return [*results.values(), *tensors]

    def _unroll(self, count: int | None) -> Sequence[OnnxValue]:
        """Without a `count`, M and each condition must be constant."""
        builder, scope = self._node.builder, self._node.scope.for_unrolling()
        condition, carried = self._condition, list(self._initial.values())
        rows: list[list[View]] = []  # by iteration
        limit = read_scalar("M", self._limit) if count is None else count
        while len(rows) < limit and (count or read_scalar("cond", condition)):
            iteration = constant(len(rows), I64)
            next_condition, *outputs = scope.for_iteration(iteration).translate_subgraph(
                self._proto, [iteration, TRUE, *carried]
            )
            condition, carried = require_condition(builder, next_condition), outputs[: len(carried)]
            rows.append(require_tensors("the scan outputs of body", outputs[len(carried) :]))
        return [*carried, *(stack(builder, each, 0) for each in zip(*rows, strict=True))]
