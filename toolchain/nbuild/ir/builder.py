"""Builds graphs from NumPy-like calls. It folds constants and chooses layouts as it goes.

A result is stored in the memory order of its largest operand and returned as a permuted view.
A channels-last layout therefore propagates from each convolution to its consumers, and no
transpose operation is emitted.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any, Literal

import numpy as np

from nbuild.ir import ops
from nbuild.ir.constant_folding import FoldingBudget, copy_constant, fold_expr
from nbuild.ir.dims import (
    Dim,
    Extent,
    get_upper_bound,
    is_static,
)
from nbuild.ir.dtypes import BOOL, I32, I64, DType, get_compute_type
from nbuild.ir.evaluate import fold_op
from nbuild.ir.expr import Expr, arg, cast, const
from nbuild.ir.extent_checks import ExtentChecks
from nbuild.ir.graph import Graph
from nbuild.ir.shapes import Permutation, Shape, broadcast_shapes, get_max_shape, invert_permutation
from nbuild.ir.tensor import Tensor, View, check_size, constant


class Builder(ExtentChecks):
    """Axes may be negative. Invalid operands raise ValueError, TypeError or IndexError."""

    def __init__(self, folding_budget: FoldingBudget | None = None) -> None:
        super().__init__()
        self.folding_budget = folding_budget or FoldingBudget()
        self._dense_copies: dict[View, View] = {}
        self._nonzero_indices: dict[View, View] = {}
        self._extent_scalars: dict[Expr, View] = {}

    def build_graph(
        self, inputs: Sequence[Tensor], outputs: Sequence[View], names: Sequence[str] = ()
    ) -> Graph:
        return Graph(tuple(inputs), tuple(self.ops), tuple(outputs), tuple(names))

    def empty(
        self, shape: Sequence[Extent], dtype: DType, order: Permutation | None = None
    ) -> View:
        """A new tensor with the memory order `order`."""
        order = order or tuple(range(len(shape)))
        name = self.sources[0].name if self.sources else "tensor"
        tensor = Tensor(name, tuple(_normalize_extent(shape[axis]) for axis in order), dtype)
        if tensor.size == 0:
            tensor.data = np.empty(0, dtype)
        return tensor.view().permute(invert_permutation(order))

    def map(self, function: Callable[..., Expr], *inputs: View, dtype: DType | None = None) -> View:
        """Apply `function`, which takes one expression per input, with broadcasting.

        `dtype` says how a float32 result is stored; by default, as the first such input is.
        `function` may use a run-time extent wherever it may use a number.
        """
        inputs = tuple(self.align_extents(inputs))
        shape = broadcast_shapes(*(view.shape for view in inputs))
        distinct = [view.unbroadcast() for view in inputs]
        scalar = [view.is_constant and view.size == 1 for view in distinct]
        kept = list(dict.fromkeys(x for x, skip in zip(inputs, scalar, strict=True) if not skip))
        expr = function(
            *(
                const(x.unbroadcast().array.flat[0], x.dtype)
                if skip
                else arg(kept.index(x), x.dtype)
                for x, skip in zip(inputs, scalar, strict=True)
            )
        )
        expr = expr.rewrite(partial(self._bind_extent, kept))
        if dtype is None:
            dtype = next(
                (x.dtype for x in inputs if get_compute_type(x.dtype) == expr.dtype), expr.dtype
            )
        if get_compute_type(dtype) != expr.dtype:
            raise TypeError(f"the result must be {dtype}; the operands give {expr.dtype}")
        check_size(self.sources[0].name if self.sources else "tensor", shape, dtype)
        distinct_count = get_upper_bound(math.prod(broadcast_shapes(*(x.shape for x in distinct))))
        if all(view.is_constant for view in kept) and self.folding_budget.try_consume(
            distinct_count
        ):
            return fold_expr(expr, kept, dtype).broadcast(shape)
        views = [view.broadcast(shape) for view in kept]
        if expr.op == "arg" and views[expr.value].dtype == dtype:
            return views[expr.value]
        order = _choose_memory_order(views)
        result = self.empty(shape, dtype, order)
        inputs = tuple(view.permute(order) for view in views)
        self.add_op(ops.Map(inputs=inputs, outputs=(result.permute(order),), expr=expr))
        return result

    def evaluate_extents(self, extents: Sequence[Extent]) -> View:
        """`extents` as an int64 vector."""
        if is_static(extents):
            return constant(get_max_shape(extents), I64)
        result = self.empty((len(extents),), I64)
        self.add_op(ops.EvaluateExtents(inputs=(), outputs=(result,), extents=tuple(extents)))
        return result

    def make_dense(self, x: View) -> View:
        if x.is_dense:
            return x
        if self._can_fold([x], x.max_size):
            return copy_constant(x)
        if x not in self._dense_copies:
            self._dense_copies[x] = self.empty(x.shape, x.dtype)
            self.add_op(ops.make_copy_op(x, self._dense_copies[x]))
        return self._dense_copies[x]

    def reshape(self, x: View, shape: Sequence[Extent]) -> View:
        """A view if strides can express it; else a copy in a similar memory order."""
        if result := x.try_reshape(shape):
            return result
        order = tuple(range(x.rank)) if x.is_constant else _choose_reshape_order(x, shape)
        result = (
            self.make_dense(x.permute(order)).permute(invert_permutation(order)).try_reshape(shape)
        )
        assert result is not None
        return result

    def cast(self, x: View, dtype: DType) -> View:
        return x if x.dtype == dtype else self.map(lambda v: cast(v, dtype), x, dtype=dtype)

    def assemble(
        self, shape: Sequence[Extent], parts: Sequence[tuple[View, Callable[[View], View]]]
    ) -> View:
        """A tensor made of parts: each a value and a function that selects its region.

        The regions must partition the result.
        """
        values = [value for value, _ in parts]
        if len({value.dtype for value in values}) != 1:
            dtypes = ", ".join(dict.fromkeys(str(value.dtype) for value in values))
            raise TypeError(f"inputs must share one dtype; got {dtypes}")
        same_rank = [value for value in values if value.rank == len(shape)]
        result = self.empty(
            shape, values[0].dtype, _choose_memory_order(same_rank) if same_rank else None
        )
        if result.is_static and self._can_fold(values, result.max_size):
            result.tensor.data = np.empty(get_max_shape(result.tensor.shape), result.dtype)
        for value, select_region in parts:
            region = select_region(result)
            if result.is_constant:
                region.array[...] = value.array
            else:
                order = region.get_memory_order()
                self.add_op(
                    ops.make_copy_op(
                        value.broadcast(region.shape).permute(order), region.permute(order)
                    )
                )
        return result

    def concat(self, inputs: Sequence[View], axis: int) -> View:
        inputs = [x for x in inputs if x.shape[axis]] or inputs[:1]
        if len(inputs) == 1:
            return inputs[0]
        axis = range(-inputs[0].rank, 0)[axis]
        inputs = self.align_extents(inputs, skipped_axes=[axis], broadcasts=False)
        shape, parts = list(inputs[0].shape), []
        shape[axis] = 0
        for x in inputs:
            if (
                x.rank != len(shape)
                or x.slice(axis, 0, 0).shape != inputs[0].slice(axis, 0, 0).shape
            ):
                raise ValueError(
                    f"cannot concatenate shapes {list(inputs[0].shape)} and {list(x.shape)}"
                )
            parts.append((x, _make_slicer(axis, shape[axis], x.shape[axis])))
            shape[axis] += x.shape[axis]
        return self.assemble(shape, parts)

    def conv(
        self,
        x: View,
        weights: View,
        bias: View | None,
        window: ops.Window,
        space: Shape,
        groups: int = 1,
    ) -> View:
        """Operands are channels-last, as for `ops.Conv`. `space` is the output's extent."""
        count, *size, depth = weights.shape
        if x.shape[-1] != depth * groups or count % groups or tuple(size) != window.size:
            raise ValueError(
                f"{count} filters of {depth} channels in {groups} groups do not fit "
                f"{x.shape[-1]} input channels and a window of {list(window.size)}"
            )
        if len(space) == 1:
            x, weights = x.unsqueeze(1), weights.unsqueeze(1)
            return self.conv(x, weights, bias, _add_unit_height(window), (1, *space), groups).index(
                1, 0
            )
        bias = (bias or constant(0, x.dtype)).broadcast((count,))
        result = self.empty((x.shape[0], *space, count), x.dtype)
        return self._add_fused_op(
            ops.Conv, (x, weights, bias), result, window=window, groups=groups
        )

    def pool(
        self, x: View, combine: Literal["add", "max"], window: ops.Window, space: Shape
    ) -> View:
        """`x` is channels-last. `space` is the output's extent."""
        shape = (x.shape[0], *space, x.shape[-1])
        is_global = window.size == x.shape[1:-1] and set(window.dilations) == set(space) == {1}
        if is_global and not any(window.pads):
            return self.reshape(self.reduce(x, combine, range(1, x.rank - 1)), shape)
        if len(space) == 1:
            return self.pool(x.unsqueeze(1), combine, _add_unit_height(window), (1, *space)).index(
                1, 0
            )
        result = self.empty(shape, x.dtype)
        return self._add_fused_op(ops.Pool, (x,), result, window=window, combine=combine)

    def matmul(self, a: View, b: View) -> View:
        """Both have rank two or more, and their batch axes broadcast."""
        a, b = self.align_extents([a, b], skipped_axes=[-2, -1])
        if not is_static((a.shape[-1], b.shape[-2])):
            message = "its inputs have {} columns and {} rows, which must be equal"
            depth = self.require_equal(a.shape[-1], b.shape[-2], message)
            a, b = a.with_extent(-1, depth), b.with_extent(-2, depth)
        if a.shape[-1] != b.shape[-2]:
            raise ValueError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (x.broadcast((*batch, *x.shape[-2:])) for x in (a, b))
        shape = (*batch, a.shape[-2], b.shape[-1])
        if a.size and b.size and a.is_constant != b.is_constant:
            if _is_constant_matrix(b):
                return self._multiply_by_constant(a, b, shape)
            if _is_constant_matrix(a):
                transposed = self.matmul(b.move_axis(-1, -2), a.move_axis(-1, -2))
                return transposed.move_axis(-1, -2)
        return self._add_fused_op(ops.MatMul, (a, b), self.empty(shape, a.dtype))

    def reduce(self, x: View, combine: ops.Combine, axes: Sequence[int]) -> View:
        """The reduced axes stay, with length one."""
        reduced = {range(x.rank)[axis] for axis in axes}
        shape = [1 if axis in reduced else n for axis, n in enumerate(x.shape)]
        if tuple(shape) == x.shape:
            return x
        order = x.get_memory_order()
        kept = [axis for axis in order if axis not in reduced]
        result = self.empty(shape, x.dtype, order)
        traversal = x.permute(kept + [axis for axis in order if axis in reduced])
        self._add_fused_op(ops.Reduce, (traversal,), result.permute(kept), combine=combine)
        return result

    def softmax(self, x: View, axis: int, log: bool = False) -> View:
        return self._add_rowwise_op(
            x, axis, lambda row, out: self._add_fused_op(ops.Softmax, (row,), out, log=log)
        )

    def normalize(self, x: View, axis: int, epsilon: float, centred: bool = True) -> View:
        options = {"epsilon": epsilon, "subtracts_mean": centred}
        return self._add_rowwise_op(
            x, axis, lambda row, out: self._add_fused_op(ops.Normalize, (row,), out, **options)
        )

    def cumulate(self, x: View, axis: int, combine: Literal["add", "mul"]) -> View:
        return self._add_rowwise_op(
            x,
            axis,
            lambda row, out: self.add_op(
                ops.Cumulate(inputs=(row,), outputs=(out,), combine=combine)
            ),
        )

    def argsort(self, x: View, axis: int, count: Extent, descending: bool) -> View:
        self.require_at_most(0, count, "the count must be at least {}; got {}")
        self.require_at_most(count, x.shape[axis], "cannot take {} of {} elements")
        row = x.move_axis(axis, -1)
        result = self.empty((*row.shape[:-1], count), I64)
        self.add_op(ops.Sort(inputs=(row,), outputs=(result,), descending=descending))
        return result.move_axis(-1, axis)

    def compact(self, x: View, count_name: str) -> View:
        """The row-major indices of the nonzero elements. Equal views share the result."""
        if x not in self._nonzero_indices:
            mask = self.reshape(self.cast(x, BOOL), (x.size,))
            indices, count = self.empty(mask.shape, I64), self.empty((), I64)
            self.add_op(ops.Compact(inputs=(mask,), outputs=(indices, count)))
            length = self.define_extent(count, count_name, 0, x.max_size)
            self._nonzero_indices[x] = indices.slice(0, 0, length)
        return self._nonzero_indices[x]

    def resample(self, x: View, axis: int, indices: View, weights: View) -> View:
        """`indices` and `weights` are `[outputs, taps]`, as for `ops.Resample`."""
        shape, order = list(x.shape), x.get_memory_order()
        shape[axis] = indices.shape[0]
        result = self.empty(shape, x.dtype, order)
        inputs = (
            x.permute(order),
            self.make_dense(self.cast(indices, I32)),
            self.make_dense(self.cast(weights, get_compute_type(x.dtype))),
        )
        self._add_fused_op(
            ops.Resample, inputs, result.permute(order), axis=order.index(axis % x.rank)
        )
        return result

    def gather(self, x: View, axis: int, indices: View) -> View:
        """NumPy's `take_along_axis`: the ranks are equal, and the other axes broadcast."""
        table = x.unsqueeze(-1).permute(_make_swap_permutation(x.rank + 1, axis % x.rank, x.rank))
        table, indices = self.align_extents([table, indices.unsqueeze(-1)])
        indices = indices.index(-1, 0)
        shape = broadcast_shapes(table.shape[:-1], indices.shape)
        _check_indices(indices, x, axis)
        order = x.get_memory_order()
        result = self.empty(shape, x.dtype, order)
        table = table.broadcast((*shape, x.shape[axis])).permute((*order, x.rank))
        inputs = (table, indices.broadcast(shape).permute(order))
        self.add_op(ops.Gather(inputs=inputs, outputs=(result.permute(order),)))
        return result

    def scatter(
        self, x: View, axis: int, indices: View, updates: View, combine: ops.Combine | None = None
    ) -> View:
        """A copy of `x` after NumPy's `put_along_axis`. Other axes of `updates` may be shorter."""
        _check_indices(indices, x, axis)
        indices, updates = self.align_extents([indices, updates])
        result = self.empty(x.shape, x.dtype)
        self.add_op(ops.make_copy_op(x, result))
        table = result.unsqueeze(-1).permute(
            _make_swap_permutation(x.rank + 1, axis % x.rank, x.rank)
        )
        for other in range(x.rank):
            if other != axis % x.rank:
                message = f"the updates have length {{}} on axis {other}, and the data only {{}}"
                self.require_at_most(updates.shape[other], x.shape[other], message)
                table = table.slice(other, 0, updates.shape[other])
        inputs = (updates, indices.broadcast(updates.shape))
        table = table.broadcast((*updates.shape, x.shape[axis]))
        self.add_op(ops.Scatter(inputs=inputs, outputs=(table,), combine=combine))
        return result

    def add_op(self, op: ops.Op) -> None:
        """Append `op`, unless it writes nothing or its result can be folded."""
        if not (op.has_side_effects or any(view.size for view in op.outputs)):
            return
        work = max(op.multiply_adds // 16, *(x.max_size for x in _list_traversed_operands(op)))
        is_foldable = op.inputs and not op.symbols and self._can_fold(op.inputs, work)
        if is_foldable and (values := fold_op(op)) is not None:
            tensor = op.output.tensor
            tensor.data = np.empty(get_max_shape(tensor.shape), tensor.dtype)
            op.output.array[...] = values
            return
        self._append_op(op)

    def _bind_extent(self, operands: list[View], node: Expr) -> Expr:
        """Replace an extent by an argument, and append the scalar that holds it to `operands`."""
        if node.op != "extent":
            return node
        if node not in self._extent_scalars:
            value = self.evaluate_extents([node.value]).index(0, 0)
            self._extent_scalars[node] = self.cast(value, node.dtype)
        operands.append(self._extent_scalars[node])
        return arg(len(operands) - 1, node.dtype)

    def _can_fold(self, inputs: Sequence[View], element_count: int) -> bool:
        are_known = all(view.tensor.is_constant and view.is_static for view in inputs)
        return are_known and self.folding_budget.try_consume(element_count)

    def _add_fused_op(
        self, kind: type[ops.Fused], inputs: tuple[View, ...], out: View, **rest: Any
    ) -> View:
        if kind is not ops.Resample and len({view.dtype for view in inputs}) != 1:
            raise TypeError(
                f"operands must share one dtype; got {', '.join(str(x.dtype) for x in inputs)}"
            )
        compute_type = get_compute_type(out.dtype)
        self.add_op(
            kind(
                inputs=inputs,
                outputs=(out,),
                accumulator=compute_type,
                epilogue=arg(0, compute_type),
                **rest,
            )
        )
        return out

    def _add_rowwise_op(self, x: View, axis: int, emit: Callable[[View, View], object]) -> View:
        axis, order = range(x.rank)[axis], x.get_memory_order()
        result = self.empty(x.shape, x.dtype, order)
        traversal = [*(other for other in order if other != axis), axis]
        emit(x.permute(traversal), result.permute(traversal))
        return result

    def _multiply_by_constant(self, a: View, b: View, shape: Shape) -> View:
        rows = (1, 1, *a.shape[:-1])
        x = self.reshape(a, (math.prod(rows[:-2]), *rows[-2:], a.shape[-1]))
        weights = View(b.tensor, b.shape[-2:], b.strides[-2:], b.offset).move_axis(1, 0)
        weights = weights.unsqueeze(1).unsqueeze(1)
        return self.reshape(
            self.conv(x, weights, None, ops.Window.make_pointwise(), x.shape[1:3]), shape
        )


def _is_constant_matrix(x: View) -> bool:
    return x.is_constant and not any(x.strides[:-2]) and is_static(x.shape[-2:])


def _normalize_extent(extent: Extent) -> Extent:
    return extent if isinstance(extent, Dim) else int(extent)


def _list_traversed_operands(op: ops.Op) -> tuple[View, ...]:
    """The operands of which an operation accesses every element."""
    return op.operands[1:] if isinstance(op, ops.Gather) else op.operands


def _choose_memory_order(views: Sequence[View]) -> Permutation:
    """The memory order of the largest run-time view; on a tie, one that is already permuted."""

    def rank_view(view: View) -> tuple[bool, int, bool]:
        order = view.get_memory_order()
        return not view.is_constant, view.unbroadcast().max_size, list(order) != sorted(order)

    return max(views, key=rank_view).get_memory_order()


def _choose_reshape_order(x: View, shape: Sequence[Extent]) -> Permutation:
    """An order of the axes of `x` in which those that the reshape mixes stay together."""
    boundaries = set(accumulate(shape, mul))
    groups: list[list[int]] = [[]]
    for axis, size in enumerate(accumulate(x.shape, mul)):
        groups[-1].append(axis)
        if size in boundaries:
            groups.append([])
    groups = [group for group in groups if group]
    longest = x.permute([max(group, key=get_max_shape(x.shape).__getitem__) for group in groups])
    return tuple(axis for index in longest.get_memory_order() for axis in groups[index])


def _add_unit_height(window: ops.Window) -> ops.Window:
    return ops.Window(
        (1, *window.size), (1, *window.strides), (1, *window.dilations), (0, *window.pads)
    )


def _make_slicer(axis: int, start: Extent, count: Extent) -> Callable[[View], View]:
    return lambda result: result.slice(axis, start, count)


def _make_swap_permutation(rank: int, first: int, second: int) -> list[int]:
    order = list(range(rank))
    order[first], order[second] = second, first
    return order


def _check_indices(indices: View, x: View, axis: int) -> None:
    if indices.dtype not in (I32, I64):
        raise TypeError(f"indices must be int32 or int64; got {indices.dtype}")
    if indices.is_constant and indices.size:
        values, extent = indices.unbroadcast().array, get_upper_bound(x.shape[axis])
        for index in (int(values.min()), int(values.max())):
            if not -extent <= index < extent:
                raise IndexError(
                    f"index {index} is outside [{-extent}, {extent - 1}] on axis {axis % x.rank}"
                )
