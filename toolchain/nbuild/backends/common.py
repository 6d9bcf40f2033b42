"""Operands and expressions that the ref and OpenCL kernel generators share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from nbuild.backends.indexing import format_affine_index
from nbuild.ir import ops
from nbuild.ir.dtypes import FLOATS, DType, get_compute_type
from nbuild.ir.evaluate import get_identity
from nbuild.ir.expr import Expr, arg, call, cast, const
from nbuild.ir.tensor import View


@dataclass(frozen=True)
class NamedOperand:
    """A view, and the name of the kernel's pointer to its first element."""

    name: str
    view: View

    @classmethod
    def from_views(cls, views: Sequence[View], *input_names: str) -> list[Self]:
        """Name the last view `out`. Inputs beyond `input_names` are `in1`, `in2` and so on."""
        numbered = (f"in{index}" for index in range(len(input_names), len(views) - 1))
        return list(map(cls, [*input_names, *numbered, "out"], views))

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    def format_offset(self, indices: Sequence[str], displacement: int = 0) -> str:
        return format_affine_index(zip(indices, self.view.strides, strict=True), displacement)

    def format_element(self, indices: Sequence[str], displacement: int = 0) -> str:
        return f"{self.name}[{self.format_offset(indices, displacement)}]"


def make_term(index: int, operand: NamedOperand, accumulator: DType) -> Expr:
    """Return argument `index`, loaded from `operand`, in the compute type of `accumulator`."""
    return cast(arg(index, operand.dtype), get_compute_type(accumulator))


def subtract_zero_point(op: ops.Windowed, term: Expr) -> Expr:
    return term - op.input_zero_point if op.input_zero_point else term


def make_identity(combine: str, dtype: DType) -> Expr:
    """Return the initial value of an accumulator for the operator `combine`."""
    return const(get_identity(combine, dtype), dtype)


def make_sort_predicate(dtype: DType, descending: bool) -> Expr:
    """Return whether argument 0 sorts strictly before argument 1. NaN is the largest value."""
    low, high = arg(int(descending), dtype), arg(int(not descending), dtype)
    if dtype in FLOATS:
        return (low < high) | (call("eq", low, low) & ~call("eq", high, high))
    return low < high
