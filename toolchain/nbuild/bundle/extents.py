"""Run-time extents as expressions in report.json, which `profile` evaluates.

An expression is an integer, the name of a symbol, or a list of an operator and its operands.
"""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

from nbuild.ir.dims import Atom, Dim, Extent, Symbol

Expression: TypeAlias = "int | str | list[Expression]"

_OPERATORS: dict[object, Callable[[list[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "min": min,
    "max": max,
    "floor_div": lambda pair: pair[1] and pair[0] // pair[1],
}


def encode_extent(extent: Extent) -> Expression:
    if not isinstance(extent, Dim):
        return int(extent)
    terms: list[Expression] = [
        ["*", factor, *map(_encode_atom, atoms)] for atoms, factor in extent.terms
    ]
    return ["+", *terms]


def evaluate_expression(expression: Expression, symbol_values: Mapping[str, int]) -> int:
    if isinstance(expression, list):
        operator, *operands = expression
        return _OPERATORS[operator]([evaluate_expression(x, symbol_values) for x in operands])
    return symbol_values[expression] if isinstance(expression, str) else expression


def _encode_atom(atom: Atom) -> Expression:
    if isinstance(atom, Symbol):
        return atom.name
    return [atom.operator, *map(encode_extent, atom.operands)]
