"""Evaluates operations on constants at build time, within a budget."""

from collections.abc import Sequence

import numpy as np

from nbuild.ir.dtypes import DType
from nbuild.ir.evaluate import evaluate
from nbuild.ir.expr import Expr
from nbuild.ir.quantization import QuantizedArray
from nbuild.ir.tensor import Tensor, View, constant


class FoldingBudget:
    """The number of elements that may still be computed at build time.

    A small file can describe huge constants. Those past the budget are computed at run time.
    """

    _MIN_ELEMENTS = 1024  # always granted, since shape arithmetic must fold

    def __init__(self, element_count: int = 1 << 25) -> None:
        self._remaining = element_count

    def try_consume(self, element_count: int) -> bool:
        if element_count > max(self._remaining, self._MIN_ELEMENTS):
            return False
        self._remaining -= element_count
        return True


def fold_expr(expr: Expr, inputs: Sequence[View], dtype: DType) -> View:
    """A dequantization is not evaluated: its result keeps the integers."""
    arrays = [view.unbroadcast().array for view in inputs]
    if expr.op == "dequantize" and dtype == expr.dtype:
        values, scale, zero_point = (evaluate(operand, arrays) for operand in expr.args)
        shape = np.broadcast_shapes(values.shape, scale.shape, zero_point.shape)
        values = np.broadcast_to(values, shape)
        return _make_quantized_constant(
            "constant", QuantizedArray(values, scale, zero_point), dtype
        )
    with np.errstate(all="ignore"):
        return constant(evaluate(expr, arrays), dtype)


def copy_constant(x: View) -> View:
    """A dense copy."""
    if quantized := x.quantized_array:
        return _make_quantized_constant(x.tensor.name, quantized, x.dtype)
    return constant(x.array, name=x.tensor.name)


def _make_quantized_constant(name: str, array: QuantizedArray, dtype: DType) -> View:
    dense = QuantizedArray(np.asarray(array.values, order="C"), array.scale, array.zero_point)
    return Tensor(name, array.values.shape, dtype, quant=dense).view()
