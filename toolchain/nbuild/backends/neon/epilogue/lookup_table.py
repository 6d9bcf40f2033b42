"""Replaces the part of an expression that depends on one 8-bit value with a lookup table."""

import numpy as np

from nbuild.backends.neon.isa.intrinsics import count_instructions
from nbuild.ir.dtypes import QUANTIZED_TYPES, U8
from nbuild.ir.evaluate import evaluate
from nbuild.ir.expr import Expr, arg

_LOOKUP_INSTRUCTIONS = 7  # per four elements, comparable with `count_instructions`


def extract_lookup_table(expr: Expr) -> tuple[Expr, np.ndarray | None]:
    """Return the index expression and its 256-byte table, or `(expr, None)` if that is cheaper."""
    if expr.dtype not in QUANTIZED_TYPES:
        return expr, None
    for node in expr.list_nodes()[:-1]:
        if node.dtype in QUANTIZED_TYPES and node.op != "const":
            function = _express_as_function_of(expr, node)
            if function is not None and count_instructions(function) > _LOOKUP_INSTRUCTIONS:
                indices = np.arange(256, dtype=U8).view(node.dtype)
                return node, np.broadcast_to(evaluate(function, [indices]), 256).view(U8)
    return expr, None


def _express_as_function_of(expr: Expr, index: Expr) -> Expr | None:
    """Return `expr` with `index` as its only argument, or None if it reads another."""
    parameter = arg(-1, index.dtype)
    function = expr.rewrite(lambda node: parameter if node == index else node)
    is_unary = all(node == parameter for node in function.list_nodes() if node.op == "arg")
    return function if is_unary else None
