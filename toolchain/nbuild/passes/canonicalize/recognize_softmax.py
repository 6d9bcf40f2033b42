"""Finds softmax and its logarithm in decomposed form, and replaces each by one operation."""

from nbuild.analysis.pattern_matching import PatternMatcher, get_view, make_term, replace_matches
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.expr import arg
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Softmax, merge_sources


def run(graph: GraphRewriter) -> None:
    replace_matches(graph, lambda op: _SoftmaxMatcher(graph, op).match())


class _SoftmaxMatcher(PatternMatcher):
    def match(self) -> Softmax | None:
        """`exp(d) / sum(exp(d))` or `d - log(sum(exp(d)))`, where `d` is `x - max(x)`."""
        match self.op.expr.op in ("div", "sub") and self.decompose_term(BoundExpr.from_op(self.op)):
            case ("div", [power, total]) if shifted := self.match_operator(power, "exp"):
                return self.match_softmax(shifted[0], total, log=False)
            case ("sub", [value, logarithm]) if totals := self.match_operator(logarithm, "log"):
                return self.match_softmax(value, totals[0], log=True)
        return None

    def match_softmax(self, shifted: BoundExpr, total: BoundExpr, log: bool) -> Softmax | None:
        if not (summed := self.match_reduction(total, "add")):
            return None
        powers, axes = summed
        exponent, difference = (
            self.match_operator(make_term(powers), "exp"),
            self.match_operator(shifted, "sub"),
        )
        if not (exponent and difference and get_view(shifted)):
            return None
        x = get_view(difference[0])
        if get_view(exponent[0]) != get_view(shifted) or not x:
            return None
        if self.match_reduction(difference[1], "max") != (x, axes) or not (
            rows := self.merge_into_last_axis(x, axes)
        ):
            return None
        dtype = self.op.expr.dtype
        return Softmax(
            inputs=rows[:1],
            outputs=rows[1:],
            sources=merge_sources(*reversed(self.matched_ops), self.op),
            accumulator=dtype,
            epilogue=arg(0, dtype),
            log=log,
        )
