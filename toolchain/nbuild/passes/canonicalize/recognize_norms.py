"""Finds layer norm and RMS norm in decomposed form, and replaces each by one operation."""

import math

from nbuild.analysis.pattern_matching import (
    PatternMatcher,
    get_constant,
    get_view,
    make_term,
    replace_matches,
)
from nbuild.analysis.shape_derived import match_extent
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dims import maximum
from nbuild.ir.dtypes import F32
from nbuild.ir.expr import arg
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Normalize, merge_sources
from nbuild.ir.tensor import View


def run(graph: GraphRewriter) -> None:
    replace_matches(graph, lambda op: _NormMatcher(graph, op).match())


class _NormMatcher(PatternMatcher):
    def match(self) -> Normalize | None:
        if self.op.expr.dtype != F32 or self.op.expr.op not in ("div", "mul"):
            return None
        match self.decompose_term(BoundExpr.from_op(self.op)):
            case ("div", [value, root]):
                return self.match_norm(value, root)
            case ("mul", [first, second]):
                for value, factor in ((first, second), (second, first)):
                    match self.decompose_term(factor):
                        case ("div", [one, root]) if get_constant(one) == 1:
                            return self.match_norm(value, root)
        return None

    def match_norm(self, value: BoundExpr, root: BoundExpr) -> Normalize | None:
        """`value / root`, where `root` is `sqrt(mean(value * value) + epsilon)`."""
        x, radicand = get_view(value), self.match_operator(root, "sqrt")
        terms = self.match_operator(radicand[0], "add") if radicand else None
        if not x or not terms or (epsilon := get_constant(terms[1])) is None:
            return None
        if not (mean := self.match_mean(terms[0])):
            return None
        squares, axes = mean
        factors = self.match_operator(make_term(squares), "mul")
        if not factors or any(get_view(factor) != x for factor in factors):
            return None
        difference = self.match_operator(value, "sub")
        raw = get_view(difference[0]) if difference else None
        if not (difference and self.match_mean(difference[1]) == (raw, axes)):
            raw = None
        if not (rows := self.merge_into_last_axis(raw or x, axes)):
            return None
        return Normalize(
            inputs=rows[:1],
            outputs=rows[1:],
            sources=merge_sources(*reversed(self.matched_ops), self.op),
            accumulator=F32,
            epilogue=arg(0, F32),
            epsilon=epsilon,
            subtracts_mean=raw is not None,
        )

    def match_mean(self, term: BoundExpr) -> tuple[View, list[int]] | None:
        """The view that `term` is a mean of, and the axes of that mean."""
        match self.decompose_term(term):
            case ("mul" | "div" as operator, [total, factor]):
                found = self.match_reduction(total, "add")
            case _:
                return None
        if not found:
            return None
        count = math.prod(found[0].shape[axis] for axis in found[1])
        if isinstance(count, int) and (n := get_constant(factor)):
            weight = n if operator == "mul" else 1 / n
            return found if math.isclose(weight * count, 1, rel_tol=1e-6) else None
        divisor = get_view(factor) if operator == "div" else None
        extent = divisor and match_extent(self.graph, divisor)
        return found if extent in (count, maximum(count, 1)) else None
