"""The parts of every ref kernel: operands, the outer loop nest, statements and the stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from nbuild.backends import indexing, scalar_c
from nbuild.backends.common import NamedOperand, make_identity, make_term
from nbuild.backends.scalar_c import SCALAR_C
from nbuild.backends.stage import Code, Stage
from nbuild.ir import ops
from nbuild.ir.dims import Extent
from nbuild.ir.dtypes import F64, FLOATS, DType, get_compute_type, get_short_name
from nbuild.ir.expr import UNARY, Expr, arg, call, cast
from nbuild.ir.shapes import Shape, get_max_shape

_CHEAP_OPERATORS = {"neg", "abs", "not", "floor", "ceil", "round", "to_float16", "to_bfloat16"}
_FUNCTION_CYCLES = dict.fromkeys((UNARY - _CHEAP_OPERATORS) | {"pow", "rem"}, 80)


class RefOperand(NamedOperand):
    @property
    def type(self) -> str:
        return scalar_c.STORAGE_TYPES[self.dtype]

    def format_load(self, indices: Sequence[str]) -> str:
        return scalar_c.load(self.dtype, self.format_element(indices))

    def format_store(
        self, indices: Sequence[str], expr: Expr, args: Sequence[str], checks_overflow: bool = False
    ) -> str:
        """Return statements that evaluate `expr` on `args`, and store it at `indices`."""
        printed = SCALAR_C.print(expr, args, prefix="v")
        used_indices = {node.value for node in expr.list_nodes() if node.op == "arg"}
        lines = [f"(void){text};" for index, text in enumerate(args) if index not in used_indices]
        lines += printed.statements
        if checks_overflow:
            lines.append(f"if (nb_overflows_f16({printed.value})) return NB_ERROR_OVERFLOW;")
        value = scalar_c.stored(self.dtype, printed.value)
        return "\n".join([*lines, f"{self.format_element(indices)} = {value};"])


@dataclass(frozen=True)
class RefLoopNest:
    """Iterates over `shape`. The first `parallel_rank` axes are work items; the rest are loops."""

    shape: Shape
    parallel_rank: int

    @classmethod
    def split_by_rows(cls, shape: Shape) -> Self:
        """Make each row a work item, or each element if there is only one row."""
        return cls(shape, len(shape) - (math.prod(get_max_shape(shape[:-1])) > 1))

    @property
    def indices(self) -> list[str]:
        return indexing.make_index_names(self.shape)

    @property
    def item_count(self) -> Extent:
        return math.prod(self.shape[: self.parallel_rank])

    @property
    def coordinates(self) -> list[tuple[str, str]]:
        """The name and value of each parallel index, in terms of `item`."""
        rank = self.parallel_rank
        return indexing.unravel_index("item", self.indices[:rank], self.shape[:rank])

    @property
    def loops(self) -> list[tuple[str, Extent]]:
        """The name and extent of each sequential index."""
        axes = list(zip(self.indices, self.shape, strict=True))[self.parallel_rank :]
        return [(name, extent) for name, extent in axes if extent != 1]


def make_wide_term(index: int, operand: RefOperand, accumulator: DType) -> Expr:
    """Like `make_term`, but floats widen to double, so that long sums keep their precision."""
    term = make_term(index, operand, accumulator)
    return cast(term, F64 if accumulator in FLOATS else accumulator)


def format_initialization(accumulator: str, combine: str, dtype: DType) -> str:
    return SCALAR_C.format_assignment(accumulator, make_identity(combine, dtype))


def format_update(accumulator: str, combine: str, term: Expr, args: Sequence[str]) -> str:
    combined = call(combine, arg(len(args), term.dtype), term)
    return SCALAR_C.format_assignment(accumulator, combined, [*args, accumulator])


def format_epilogue(
    op: ops.Fused, operands: Sequence[RefOperand], indices: Sequence[str], dtype: DType, result: str
) -> str:
    """Return statements that apply the epilogue to `result`, of type `dtype`, and store it."""
    *inputs, out = operands[op.ARITY :]
    values = [cast(arg(0, dtype), get_compute_type(op.accumulator))]
    values += [arg(index, operand.dtype) for index, operand in enumerate(inputs, 1)]
    loads = [operand.format_load(indices) for operand in inputs]
    return out.format_store(indices, op.epilogue.bind(values), [result, *loads], op.checks_overflow)


def estimate_expression_cycles(expr: Expr) -> int:
    return sum(_FUNCTION_CYCLES.get(node.op, 1) for node in expr.list_nodes())


def make_stages(
    op: ops.Op,
    template: str,
    operands: Sequence[RefOperand],
    loop_nest: RefLoopNest,
    cycles: float,
    **params: Any,
) -> list[Stage]:
    """Return the one stage of `op`. `cycles` excludes the epilogue."""
    if isinstance(op, ops.Fused):
        cycles += op.output.max_size * estimate_expression_cycles(op.epilogue)
    kind = "copy" if isinstance(op, ops.Map) and op.is_copy else op.kind
    name = f"ref_{kind}_{get_short_name(op.outputs[0].dtype)}"
    code = Code(name, f"ref/{template}.c.j2", {"operands": operands, "walk": loop_nest, **params})
    return [
        Stage(
            code=code,
            inputs=op.inputs,
            outputs=op.outputs,
            work=loop_nest.item_count,
            cycles=cycles,
            multiply_adds=op.run_time_multiply_adds,
            sources=op.sources,
        )
    ]
