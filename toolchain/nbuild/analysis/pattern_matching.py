"""Pattern matching across elementwise operations and reductions."""

import math
from collections.abc import Callable
from functools import partial

from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.expr import arg
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Combine, Map, Op, Reduce
from nbuild.ir.tensor import View, coalesce_axes


class PatternMatcher:
    """Treats a Map and its producers as one expression, indexed like the Map's output."""

    def __init__(self, graph: GraphRewriter, op: Map) -> None:
        self.graph, self.op = graph, op
        self.matched_ops: list[Op] = []

    def match_reduction(self, term: BoundExpr, combine: Combine) -> tuple[View, list[int]] | None:
        """The view that `term` is a reduction of, and the axes of that reduction."""
        view = get_view(term)
        reduce = self.graph.get_sole_producer(view.tensor) if view else None
        if not view or not isinstance(reduce, Reduce) or reduce.combine != combine:
            return None
        reduced_input, rank = reduce.inputs[0], reduce.output.rank
        rows = view.compose_view(reduce.output, reduced_input.permute(range(rank)))
        reduced_axes = reduced_input.permute(range(rank, reduced_input.rank))
        axes = [
            axis for axis, n in enumerate(view.shape) if n not in (0, 1) and not view.strides[axis]
        ]
        lengths = [view.shape[axis] for axis in axes]
        if not rows or not axes or math.prod(lengths) != reduced_axes.size or reduce.has_epilogue:
            return None
        if not (split := reduced_axes.try_reshape(lengths)):
            return None
        strides = dict(enumerate(rows.strides)) | dict(zip(axes, split.strides, strict=True))
        self.matched_ops.append(reduce)
        return View(reduced_input.tensor, view.shape, tuple(strides.values()), rows.offset), axes

    def merge_into_last_axis(self, x: View, axes: list[int]) -> tuple[View, View] | None:
        """`x` and the output, with `axes` as one last axis."""
        order = axes + [axis for axis in range(x.rank) if axis not in axes]
        rows = coalesce_axes((view.permute(order) for view in (x, self.op.output)), len(axes))
        if rows[0].rank != x.rank - len(axes) + 1:
            return None
        return rows[0].move_axis(0, -1), rows[1].move_axis(0, -1)

    def match_operator(self, term: BoundExpr, operator: str) -> list[BoundExpr] | None:
        before = len(self.matched_ops)
        found, operands = self.decompose_term(term)
        if found != operator:
            del self.matched_ops[before:]
        return operands if found == operator else None

    def decompose_term(self, term: BoundExpr) -> tuple[str, list[BoundExpr]]:
        """The operator at the root of a term and its operands, looking into earlier operations."""
        if (view := get_view(term)) and isinstance(
            source := self.graph.get_sole_producer(view.tensor), Map
        ):
            inner = BoundExpr.from_op(source).map_views(partial(view.compose_view, source.output))
            if inner and source.expr.args:
                self.matched_ops.append(source)
                term = inner
        return term.expr.op, [BoundExpr(operand, term.views) for operand in term.expr.args]


def replace_matches(graph: GraphRewriter, match: Callable[[Map], Op | None]) -> None:
    for op in graph:
        if isinstance(op, Map) and (found := match(op)):
            producers = [writer for view in op.inputs for writer in graph.get_writers(view.tensor)]
            graph.replace(op, found)
            graph.remove_dead_ops(producers)


def make_term(view: View) -> BoundExpr:
    return BoundExpr(arg(0, view.dtype), (view,))


def get_view(term: BoundExpr) -> View | None:
    return term.views[term.expr.value] if term.expr.op == "arg" else None


def get_constant(term: BoundExpr) -> float | None:
    return float(term.expr.value) if term.expr.op == "const" else None
