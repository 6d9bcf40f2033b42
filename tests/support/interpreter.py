"""Runs an IR graph in NumPy, straight from the definitions of the primitives."""

import itertools
import operator

import numpy as np
from nbuild.ir import ops
from nbuild.ir.dims import Dim, evaluate_extent
from nbuild.ir.dtypes import FLOATS, get_compute_type
from nbuild.ir.evaluate import FUNCTIONS, evaluate, get_identity
from nbuild.ir.random import derive_key, generate_uniform
from nbuild.ir.tensor import View

_RELATIONS = {"==": operator.eq, "<=": operator.le}
_POISON = -(2**62)  # the value of undefined elements


class ShapeError(Exception):
    """Where the runtime returns NB_ERROR_SHAPE."""


def interpret(graph, inputs, seed=0):
    """The graph's outputs in order, for `inputs` by name."""
    return Interpreter(seed).run(graph, inputs)


class Interpreter:
    """A session: the count of random draws persists from one run to the next."""

    def __init__(self, seed=0):
        self.keys = (derive_key(seed, index) for index in itertools.count())
        self.symbol_values = {}

    def run(self, graph, inputs):
        self.symbol_values = {}
        storage = {tensor: np.asarray(inputs[tensor.name]) for tensor in graph.inputs}
        for tensor, array in storage.items():
            self._bind_input(tensor, array.shape)
        with np.errstate(all="ignore"):
            return self._run_graph(graph, storage)

    def _bind_input(self, tensor, shape):
        for extent, value in zip(tensor.shape, shape, strict=False):
            if isinstance(extent, Dim) and not extent.symbols <= self.symbol_values.keys():
                self._define_symbol(*extent.symbols, value)
        if not tensor.view().is_static and self._evaluate(tensor.shape) != shape:
            raise ShapeError(f"{tensor} has the shape {list(shape)}")

    def _define_symbol(self, symbol, value):
        if not symbol.low <= value <= symbol.high:
            raise ShapeError(f"{symbol} is {value}, outside {symbol.low}..{symbol.high}")
        self.symbol_values[symbol] = value

    def _evaluate(self, extents):
        return tuple(int(evaluate_extent(extent, self.symbol_values)) for extent in extents)

    def _specialize(self, view):
        """`view` at the current values of its symbols."""
        shape, strides = self._evaluate(view.shape), self._evaluate(view.strides)
        return View(view.tensor, shape, strides, *self._evaluate([view.offset]))

    def _get_array(self, view, storage):
        """A tensor has exactly its run-time size, so NumPy rejects a view that exceeds it."""
        view = self._specialize(view)
        if view.tensor.is_constant or view.size == 0:
            return view.array
        if view.tensor not in storage:
            storage[view.tensor] = np.zeros(self._evaluate(view.tensor.shape), view.dtype)
        return view.apply_to_array(storage[view.tensor])

    def _run_graph(self, graph, storage):
        for op in graph.ops:
            results = self._run_op(op, storage)
            for view, result in zip(op.outputs, results, strict=True):
                self._get_array(view, storage)[...] = result
        return [self._get_array(view, storage).copy() for view in graph.outputs]

    def _run_op(self, op, storage):
        """The values of its outputs."""
        arrays = [self._get_array(view, storage) for view in op.inputs]
        match op:
            case ops.DefineSymbol():
                self._define_symbol(op.symbol, int(arrays[0]))
                return []
            case ops.AssertExtents():
                if not _RELATIONS[op.relation](*self._evaluate(op.extents)):
                    raise ShapeError(op.message.format(*self._evaluate(op.extents)))
                return []
            case ops.EvaluateExtents():
                return [self._evaluate(op.extents)]
            case ops.DrawRandomKey():
                return [np.uint64(next(self.keys))]
            case ops.If():
                results = self._run_graph(op.graphs[0 if arrays[0] else 1], dict(storage))
                return self._define_extents(op, op.outputs, results)
            case ops.Loop():
                return self._run_loop(op, arrays, storage)
            case ops.Compact():
                indices = np.flatnonzero(arrays[0])
                undefined = np.full(arrays[0].size - indices.size, _POISON)
                return [np.concatenate([indices, undefined]), indices.size]
        op = op.with_operands([self._specialize(view) for view in op.operands])
        if not any(view.size for view in op.outputs):
            return [view.array for view in op.outputs]
        values = [array.astype(get_compute_type(array.dtype)) for array in arrays]
        if isinstance(op, ops.Scatter):
            return [_run_scatter(op, self._get_array(op.output, storage), *values)]
        if isinstance(op, ops.Fused):
            result = _FUSED[type(op)](op, *map(_widen, values[: op.ARITY]))
            result = np.asarray(result).astype(get_compute_type(op.accumulator))
            return [evaluate(op.epilogue, [result, *values[op.ARITY :]])]
        return [_PLAIN[type(op)](op, *values)]

    def _define_extents(self, op, variables, arrays):
        shapes = ([x.shape for x in each] for each in (variables, arrays))
        for symbol, value in op.match_extents(*shapes).items():
            self._define_symbol(symbol, value)
        return arrays

    def _run_loop(self, op, values, storage):
        (body,) = op.graphs
        count, rows = len(body.inputs) - 1, []
        iteration_count, condition, *carried = values[: 2 + count]
        for symbol in op.new_symbols:
            self.symbol_values[symbol] = 0
        self._define_extents(op, body.inputs[1:], carried)
        while condition and len(rows) < iteration_count:
            arguments = dict(zip(body.inputs, [np.array(len(rows)), *carried], strict=True))
            condition, *results = self._run_graph(body, storage | arguments)
            carried = self._define_extents(op, body.inputs[1:], results[:count])
            rows.append(results[count:])
        if len({tuple(x.shape for x in row) for row in rows}) > 1:
            raise ShapeError("a scan output changes its shape")
        if not rows:
            return carried + [np.empty(self._evaluate(x.shape)) for x in op.outputs[count:]]
        stacks = [np.stack(each) for each in zip(*rows, strict=True)]
        self._define_extents(op, op.outputs[count:], stacks)
        assert [x.shape for x in stacks] == [self._evaluate(x.shape) for x in op.outputs[count:]]
        return carried + stacks


def _widen(x):
    if x.dtype.kind in "bu" and x.itemsize in (1, 8):
        return x.astype(np.int64) if x.dtype == np.uint8 else x
    return x.astype(np.float64 if x.dtype in FLOATS else np.int64)


def _iterate_taps(op, x):
    """For each tap: its index, the region of outputs that use it, and their inputs."""
    for tap in itertools.product(*map(range, op.window.size)):
        regions, inputs = [], x
        for axis, count in enumerate(op.output.shape[1:-1]):
            positions = op.window.get_input_index(axis, np.arange(count), tap[axis])
            inside = np.flatnonzero((positions >= 0) & (positions < x.shape[axis + 1]))
            regions.append(slice(inside[0], inside[-1] + 1) if inside.size else slice(0))
            inputs = inputs.take(positions[inside], axis + 1)
        yield (
            tap,
            (slice(None), *regions),
            inputs - op.input_zero_point if op.input_zero_point else inputs,
        )


def _run_conv(op, x, weights, bias):
    result = np.zeros(op.output.shape, np.result_type(x, weights)) + bias
    for tap, region, inputs in _iterate_taps(op, x):
        filters = np.stack(np.split(weights[(slice(None), *tap)], op.groups))
        grouped = np.stack(np.split(inputs, op.groups, axis=-1))
        sums = np.einsum("g...c,gmc->...gm", grouped, filters)
        result[region] += sums.reshape(result[region].shape)
    return result


def _run_pool(op, x):
    result = np.full(
        op.output.shape, get_identity(op.combine, get_compute_type(op.accumulator)), x.dtype
    )
    for _, region, inputs in _iterate_taps(op, x):
        result[region] = FUNCTIONS[op.combine](result[region], inputs)
    return result


def _run_reduce(op, x):
    start = get_identity(op.combine, get_compute_type(op.accumulator))
    return FUNCTIONS[op.combine].reduce(x, tuple(range(op.output.rank, x.ndim)), initial=start)


def _run_softmax(op, x):
    shifted = x - x.max(-1, keepdims=True)
    total = np.exp(shifted).sum(-1, keepdims=True)
    return shifted - np.log(total) if op.log else np.exp(shifted) / total


def _run_normalize(op, x):
    deviation = x - x.mean(-1, keepdims=True) if op.subtracts_mean else x
    return deviation / np.sqrt((deviation**2).mean(-1, keepdims=True) + op.epsilon)


def _run_resample(op, x, indices, weights):
    terms = np.moveaxis(x, op.axis, -1)[..., indices] * weights
    return np.moveaxis(terms.sum(-1), -1, op.axis)


def _sort_row(row, descending):
    keys = [(value != value, value if value == value else 0) for value in row.tolist()]
    return sorted(range(len(row)), key=keys.__getitem__, reverse=descending)


def _run_sort(op, x):
    return np.apply_along_axis(_sort_row, -1, x, op.descending)[..., : op.output.shape[-1]]


def _run_suppress(op, boxes, scores, is_candidate, threshold):
    lows = np.minimum(boxes[..., :2], boxes[..., 2:])
    highs = np.maximum(boxes[..., :2], boxes[..., 2:])
    result = np.full(op.output.shape, -1)
    for row in np.ndindex(scores.shape[:-1]):
        low, high, selected = lows[row], highs[row], []
        areas = (high - low).prod(-1)
        for index in filter(is_candidate[row].__getitem__, _sort_row(scores[row], True)):
            sides = np.minimum(high[selected], high[index]) - np.maximum(low[selected], low[index])
            common = np.maximum(sides, 0).prod(-1)
            ious = common / (areas[selected] + areas[index] - common)
            if len(selected) < result.shape[-1] and not (ious > max(threshold, 0)).any():
                selected.append(index)
        result[row][: len(selected)] = selected
    return result


def _run_scatter(op, table, updates, indices):
    for position in np.ndindex(updates.shape):
        region, value = (*position, indices[position]), updates[position]
        table[region] = FUNCTIONS[op.combine](table[region], value) if op.combine else value
    return table


_FUSED = {
    ops.Conv: _run_conv,
    ops.MatMul: lambda op, a, b: a @ b,
    ops.Pool: _run_pool,
    ops.Reduce: _run_reduce,
    ops.Softmax: _run_softmax,
    ops.Normalize: _run_normalize,
    ops.Resample: _run_resample,
}
_PLAIN = {
    ops.Map: lambda op, *inputs: evaluate(op.expr, inputs),
    ops.Gather: lambda op, table, at: np.take_along_axis(table, at[..., None], -1)[..., 0],
    ops.Cumulate: lambda op, x: FUNCTIONS[op.combine].accumulate(_widen(x), -1),
    ops.Sort: _run_sort,
    ops.Suppress: _run_suppress,
    ops.Random: lambda op, key: generate_uniform(int(key), op.stream, op.output.size),
}
