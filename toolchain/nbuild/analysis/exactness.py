"""Where rounding is observable. Every rewrite that can move a result's last bits asks this.

Two facts decide it. Forward, a value is *noisy* once it depends on a learned layer: its last bits
already differ between engines. Backward, a tensor's `Sensitivity` collects the consumers that
would expose a change in its last bits, up to the next learned layer, whose own noise hides it.

A noisy value may be perturbed unless a discontinuous consumer follows. Any other value may be
perturbed only on its direct way into learned layers. A value that is derived from shapes is never
perturbed, since it takes the place of a constant.
"""

from collections import defaultdict
from enum import Flag, auto
from functools import lru_cache

import numpy as np

from nbuild.analysis.shape_derived import ShapeDerivedTensors
from nbuild.analysis.value_ranges import bound_expression
from nbuild.analysis.weights import MAX_ACCUMULATOR_BIAS, is_learned_layer
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dtypes import FLOATS
from nbuild.ir.evaluate import evaluate
from nbuild.ir.expr import COMPARISONS, Expr, call
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import (
    Control,
    Fused,
    Gather,
    Map,
    MatMul,
    Op,
    Pool,
    Reduce,
    Softmax,
    Sort,
    Suppress,
)
from nbuild.ir.tensor import Tensor, View


class Sensitivity(Flag):
    NONE = 0
    VALUE = auto()  # it reaches an output, or a sum in which its leading bits may cancel
    QUANTIZATION = auto()
    ROUNDING = auto()  # floor, a cast to an integer, an index or an order
    COMPARISON = auto()
    SINGULARITY = auto()  # a root, logarithm or divisor whose operand may be zero
    ZERO = auto()  # a discontinuity follows bias-free learned layers, which keep zeros exact
    TIE = auto()  # pixels are compared with their neighbors, so equal windows must give equal sums
    DISCONTINUITY = ROUNDING | COMPARISON | SINGULARITY


_ROUNDING_OPERATORS = frozenset({"floor", "ceil", "round", "bitcast", "rem"})
# By operator: the index of the operand with a singular point, and that point.
_SINGULAR_POINTS = {"sqrt": (0, 0), "log": (0, 0), "log1p": (0, -1), "pow": (0, 0), "div": (1, 0)}
_SINGULARITY_MARGIN = 1e-3


class Exactness:
    """The analysis of a graph's operations, as they are when it is constructed."""

    def __init__(self, graph: GraphRewriter) -> None:
        ops, self._derived = list(graph), ShapeDerivedTensors(graph)
        local = {op: _find_local_sensitivity(op, self._derived) for op in ops}
        self._noisy_ops: set[Op] = set()
        self._noisy_tensors: set[Tensor] = set()
        for op in ops:
            if is_learned_layer(op) or any(x.tensor in self._noisy_tensors for x in op.inputs):
                self._noisy_ops.add(op)
                if not local[op] & ~Sensitivity.SINGULARITY:  # a step function removes noise
                    self._noisy_tensors.update(view.tensor for view in op.outputs)

        self._of_tensor: dict[Tensor, Sensitivity] = defaultdict(lambda: Sensitivity.NONE)
        self._of_op: dict[Op, Sensitivity] = {}
        at_outputs = Sensitivity.DISCONTINUITY if graph.is_nested else Sensitivity.VALUE
        self._of_tensor.update(dict.fromkeys(graph.output_tensors, at_outputs))
        self._of_tensor.update(dict.fromkeys(self._derived.tensors, Sensitivity.DISCONTINUITY))
        for op in reversed(ops):
            sensitivity = local[op]
            for view in op.outputs:
                if view.dtype in FLOATS:
                    sensitivity |= self._of_tensor[view.tensor]
            self._of_op[op] = sensitivity
            for view in op.inputs:
                self._of_tensor[view.tensor] |= self._propagate_to_inputs(op, sensitivity)

    def allows_approximate_power(self, op: Op) -> bool:
        """The singularity of a power concerns its operand, and so does not count here."""
        if not isinstance(op, Map | Fused):
            return False
        expr = BoundExpr.from_op(op).expr.rewrite(
            lambda node: node.args[0] if node.op == "pow" else node
        )
        sensitivity = _classify_expression(expr) | self._of_tensor[op.output.tensor]
        return not sensitivity & Sensitivity.DISCONTINUITY

    def allows_reassociation(self, op: Op) -> bool:
        """Whether the elementwise arithmetic of `op` may round differently."""
        if op in self._noisy_ops:
            return not self._of_op[op] & Sensitivity.DISCONTINUITY
        return not self._of_op[op] & ~Sensitivity.TIE

    def allows_transform(self, op: Op) -> bool:
        """Whether a convolution may give rounding error where its direct sum is exactly zero."""
        if not is_learned_layer(op) or self._of_op[op] & Sensitivity.DISCONTINUITY:
            return False
        sensitivity = self._of_op[op]
        needs_exact_zeros = Sensitivity.ZERO in sensitivity and _keeps_zeros(op)
        return not (needs_exact_zeros or Sensitivity.TIE in sensitivity)

    def requires_float32(self, tensor: Tensor) -> bool:
        """A comparison or a root of a noisy value tolerates float16. Nothing else does."""
        critical = Sensitivity.ROUNDING | Sensitivity.QUANTIZATION
        if tensor not in self._noisy_tensors:
            critical |= Sensitivity.DISCONTINUITY
        return bool(self._of_tensor[tensor] & critical)

    def _propagate_to_inputs(self, op: Op, sensitivity: Sensitivity) -> Sensitivity:
        """The sensitivity of the inputs of `op`, given that of its result."""
        is_max_pool = isinstance(op, Pool) and op.combine == "max"
        if is_max_pool and Sensitivity.COMPARISON in sensitivity:
            sensitivity |= Sensitivity.TIE
        if is_learned_layer(op):
            is_critical = sensitivity & (Sensitivity.DISCONTINUITY | Sensitivity.ZERO)
            zero = Sensitivity.ZERO if is_critical and _keeps_zeros(op) else Sensitivity.NONE
            return zero | sensitivity & Sensitivity.TIE
        if op in self._noisy_ops and (isinstance(op, MatMul | Softmax) or _is_range_statistic(op)):
            return Sensitivity.VALUE | sensitivity & Sensitivity.TIE
        is_stable = _is_well_conditioned(op, self._derived)
        return sensitivity if is_stable else sensitivity | Sensitivity.VALUE


def _keeps_zeros(op: Op) -> bool:
    bias = op.inputs[2]
    return not bias.is_constant or not bias.unbroadcast().array.any()


def _is_range_statistic(op: Op) -> bool:
    """The extreme of a whole tensor, from which dynamic quantization takes its scale."""
    return isinstance(op, Reduce) and op.combine in ("min", "max") and op.output.size == 1


def _is_well_conditioned(op: Op, derived: ShapeDerivedTensors) -> bool:
    """Whether `op` passes a last-bit error on without magnifying it."""
    if isinstance(op, Map):
        return sum(not (view.is_constant or view in derived) for view in op.inputs) <= 1
    if isinstance(op, Pool | Reduce):
        return all(view in derived for view in op.epilogue_operands)
    return isinstance(op, Gather)


def _find_local_sensitivity(op: Op, derived: ShapeDerivedTensors) -> Sensitivity:
    if isinstance(op, Sort | Suppress | Control):
        return Sensitivity.DISCONTINUITY
    if not isinstance(op, Map | Fused):
        return Sensitivity.NONE
    bound = BoundExpr.from_op(op)

    def remove_constant_divisor(node: Expr) -> Expr:
        divisor = node.args[1] if node.op == "div" else None
        view = bound.views[divisor.value] if divisor and divisor.op == "arg" else None
        return call("mul", *node.args) if view and (view.is_constant or view in derived) else node

    sensitivity = _classify_expression(bound.expr.rewrite(remove_constant_divisor))
    sums = (n for n in bound.expr.list_nodes() if n.op in ("add", "sub") and n.dtype in FLOATS)
    if any(_is_large_constant(term, bound.views) for node in sums for term in node.args):
        sensitivity |= Sensitivity.ROUNDING  # as in (x + 1.5 * 2**23) - 1.5 * 2**23
    return sensitivity


def _is_large_constant(node: Expr, views: tuple[View | None, ...]) -> bool:
    if node.op == "arg" and (view := views[node.value]) and view.is_constant and view.size:
        return bool(np.abs(view.unbroadcast().array).min() > MAX_ACCUMULATOR_BIAS)
    return node.op == "const" and abs(node.value) > MAX_ACCUMULATOR_BIAS


@lru_cache(maxsize=4096)
def _classify_expression(expr: Expr) -> Sensitivity:
    expr = expr.rewrite(_remove_continuous_select)
    intervals, sensitivity = bound_expression(expr), Sensitivity.NONE
    for node in expr.list_nodes():
        if not node.args or node.args[0].dtype not in FLOATS:
            continue
        if node.op in _ROUNDING_OPERATORS or (node.op == "cast" and node.dtype not in FLOATS):
            sensitivity |= Sensitivity.ROUNDING
        elif node.op == "quantize":
            sensitivity |= Sensitivity.QUANTIZATION
        elif node.op in COMPARISONS:
            sensitivity |= Sensitivity.COMPARISON
        elif node.op in _SINGULAR_POINTS:
            index, point = _SINGULAR_POINTS[node.op]
            low, high = intervals[node.args[index]]
            is_near = low < point + _SINGULARITY_MARGIN and high > point - _SINGULARITY_MARGIN
            if is_near and node.args[index].op != "const":
                sensitivity |= Sensitivity.SINGULARITY
    return sensitivity


def _remove_continuous_select(node: Expr) -> Expr:
    """Drop the condition of a select whose branches meet at its threshold, as in PReLU."""
    if node.op != "where" or node.dtype not in FLOATS or node.args[0].op not in ("lt", "le"):
        return node
    condition, *branches = node.args
    variable, threshold = sorted(condition.args, key=lambda operand: operand.op == "const")
    if threshold.op != "const":
        return node
    others = {n.value: n.dtype for n in node.list_nodes() if n.op == "arg"}
    probes = [
        np.asarray(1.37 + i).astype(others.get(i, float)) for i in range(max(others, default=0) + 1)
    ]
    first, second = (
        evaluate(branch.rewrite(lambda n: threshold if n == variable else n), probes)
        for branch in branches
    )
    return call("max", *branches) if np.isclose(first, second, atol=1e-7) else node
