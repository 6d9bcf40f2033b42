"""An expression bound to the views that its arguments read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from nbuild.ir.dtypes import DType
from nbuild.ir.expr import Expr, arg, const
from nbuild.ir.ops import Fused, Map, Op
from nbuild.ir.tensor import View

OpType = TypeVar("OpType", bound=Op)


@dataclass(frozen=True)
class BoundExpr:
    """Argument `i` is `views[i]`; None stands for the result of a fused operation."""

    expr: Expr
    views: tuple[View | None, ...]

    @staticmethod
    def from_op(op: Op) -> BoundExpr:
        if isinstance(op, Fused):
            return BoundExpr(op.epilogue, (None, *op.epilogue_operands))
        assert isinstance(op, Map)
        return BoundExpr(op.expr, op.inputs)

    @property
    def operands(self) -> list[View]:
        return [view for view in self.views if view is not None]

    def apply_to(self, op: OpType) -> OpType:
        """A copy of `op` that computes this expression, without duplicate or unused operands."""
        indices: dict[View | None, int] = {None: 0} if isinstance(op, Fused) else {}

        def renumber_argument(node: Expr) -> Expr:
            if node.op != "arg":
                return node
            view = self.views[node.value]
            if view is not None and view.is_constant and view.unbroadcast().size == 1:
                return const(view.unbroadcast().array.flat[0], view.dtype)
            return arg(indices.setdefault(view, len(indices)), node.dtype)

        expr = self.expr.rewrite(renumber_argument)
        operands = tuple(view for view in indices if view is not None)
        if isinstance(op, Fused):
            return replace(op, inputs=op.inputs[: op.ARITY] + operands, epilogue=expr)
        assert isinstance(op, Map)
        return replace(op, inputs=operands, expr=expr)

    def add_to_result(
        self, addend: View, dtype: DType, convert: Callable[[Expr], Expr] = lambda x: x
    ) -> BoundExpr:
        """This epilogue applied to `convert(result) + addend`. The result has type `dtype`."""
        views = (*self.views, addend)
        args = [arg(index, view.dtype if view else dtype) for index, view in enumerate(views)]
        return BoundExpr(self.expr.bind([convert(args[0]) + args[-1], *args[1:]]), views)

    def map_views(self, transform: Callable[[View], View | None]) -> BoundExpr | None:
        """The same expression over transformed views, or None if a transform fails."""
        views = tuple(view and transform(view) for view in self.views)
        return BoundExpr(self.expr, views) if views.count(None) == self.views.count(None) else None

    def inline(self, producers: Mapping[View, BoundExpr]) -> BoundExpr:
        """Substitute the expression in `producers` for each view that has one."""
        views = list(self.views)
        values: dict[int, Expr] = {}
        for index, view in enumerate(self.views):
            if view and view in producers:
                values[index] = _shift_arguments(producers[view].expr, len(views))
                views += producers[view].views
        expr = self.expr.rewrite(lambda n: values.get(n.value, n) if n.op == "arg" else n)
        return BoundExpr(expr, tuple(views))


def _shift_arguments(expr: Expr, offset: int) -> Expr:
    return expr.rewrite(
        lambda node: arg(node.value + offset, node.dtype) if node.op == "arg" else node
    )
