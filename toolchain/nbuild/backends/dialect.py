"""Prints an expression as straight-line statements of a C-like language, using a format table."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbuild.ir.dtypes import BOOL, F32, F64, DType, get_short_name
from nbuild.ir.expr import COMPARISONS, Expr

# An operator, the type of its first operand, and the type of its result.
Signature = tuple[str, DType, DType]

# These are inlined if they have one use. Arithmetic never is, since a C compiler may contract
# a multiplication and an addition in one expression to a fused multiply-add.
_INLINED_OPERATORS = frozenset({"arg", "cast", "bitcast"})


@dataclass(frozen=True)
class PrintedExpr:
    statements: tuple[str, ...]
    value: str  # an expression that is valid after the statements


@dataclass(frozen=True)
class Dialect:
    """`operators` holds format strings, in which `{0}`, `{1}` and `{2}` are the operands.

    An operand needs no parentheses and may appear more than once. The formats of "cast", "bitcast"
    and "const" must produce such an operand themselves. That of "const" takes a C literal.
    """

    types: Mapping[DType, str]
    operators: Mapping[Signature, str]

    def missing(self, expr: Expr) -> Expr | None:
        """Return the first node that this dialect cannot print, or None."""
        return next((node for node in expr.list_nodes() if not self._can_print(node)), None)

    def print(self, expr: Expr, args: Sequence[str], prefix: str = "t") -> PrintedExpr:
        """`args` are names, calls or subscripts. Each is evaluated once, or never if unused."""
        nodes = expr.list_nodes()
        use_counts: Counter[Expr] = Counter()
        for node in nodes:
            for index, operand in enumerate(node.args):
                use_counts[operand] += self.operators[get_signature(node)].count(f"{{{index}}}")
        statements: list[str] = []
        texts: dict[Expr, str] = {}
        for node in nodes:
            if node.op == "arg":
                text = args[node.value]
            else:
                operands = [texts[operand] for operand in node.args] or [format_literal(node.value)]
                text = self.operators[get_signature(node)].format(*operands)
            is_inlined = node.op == "const" or (
                node.op in _INLINED_OPERATORS and use_counts[node] == 1
            )
            if not (is_inlined or node is expr or text.isidentifier()):
                name = f"{prefix}{len(statements)}"
                statements.append(f"const {self.types[node.dtype]} {name} = {text};")
                text = name
            texts[node] = text
        return PrintedExpr(tuple(statements), texts[expr])

    def format_assignment(
        self, destination: str, expr: Expr, args: Sequence[str] = (), prefix: str = "t"
    ) -> str:
        """Return statements that assign `expr` to `destination`, an lvalue or a declaration."""
        printed = self.print(expr, args, prefix)
        return "\n".join([*printed.statements, f"{destination} = {printed.value};"])

    def _can_print(self, node: Expr) -> bool:
        return node.dtype in self.types and (
            node.op == "arg" or get_signature(node) in self.operators
        )


def get_signature(node: Expr) -> Signature:
    return node.op, node.args[0].dtype if node.args else node.dtype, node.dtype


def rows(dtypes: Iterable[DType], formats: Mapping[str, str]) -> dict[Signature, str]:
    """Return the table entries of `formats` for each of `dtypes`.

    In a format, `$` stands for the type's short name.
    """
    return {
        (op, BOOL if op == "where" else dtype, BOOL if op in COMPARISONS else dtype): text.replace(
            "$", get_short_name(dtype)
        )
        for dtype in dtypes
        for op, text in formats.items()
    }


def format_literal(value: Any) -> str:
    """Format a NumPy scalar as an exact C literal. Infinity and NaN are NB_INFINITY and NB_NAN."""
    if value.dtype == BOOL:
        return "true" if value else "false"
    if value.dtype in (F32, F64):
        if np.isnan(value):
            return "NB_NAN"
        digits = str(abs(value)) + ("f" if value.dtype == F32 else "")
        text = "NB_INFINITY" if np.isinf(value) else digits
        return f"(-{text})" if np.signbit(value) else text
    if value.dtype.kind == "u":
        return f"{value}u"
    if value.dtype.itemsize >= 4 and value == np.iinfo(value.dtype).min:
        return f"({value + 1} - 1)"  # its magnitude would overflow the type
    return f"({value})" if value < 0 else str(value)
