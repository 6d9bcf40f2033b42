"""Elementwise arithmetic as an expression DAG, which each dialect prints from its own table.

An expression never has a 16-bit float type: see `get_compute_type`. Integer arithmetic wraps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from nbuild.ir.dims import Dim
from nbuild.ir.dtypes import BF16, BOOL, F16, F32, DType, get_compute_type

# Operators whose result has their operands' type, by arity.
UNARY = frozenset(
    {"neg", "abs", "not", "floor", "ceil", "round", "to_float16", "to_bfloat16", "sqrt", "exp"}
    | {"expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "atan"}
)
BINARY = frozenset(
    {"add", "sub", "mul", "div", "rem", "pow", "min", "max", "and", "or", "xor", "shl", "shr"}
)
COMPARISONS = frozenset({"eq", "lt", "le"})
# The rest: arg, const, where, cast, bitcast, quantize and dequantize.
# `evaluate.FUNCTIONS` defines what each one means. An "extent" leaf never reaches a graph:
# `Builder.map` replaces it with an argument.

Operand: TypeAlias = "Expr | float | Dim"


@dataclass(frozen=True, eq=False)
class Expr:
    op: str
    dtype: DType
    args: tuple[Expr, ...] = ()
    value: Any = None  # the index of an "arg", the NumPy scalar of a "const", or an "extent"
    _key: tuple = field(init=False, repr=False)
    _hash: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        bits = self.value.tobytes() if self.op == "const" else self.value
        object.__setattr__(self, "_key", (self.op, self.dtype, self.args, bits))
        object.__setattr__(self, "_hash", hash(self._key))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Expr) or self._hash != other._hash:
            return False
        return self is other or self._flatten_nodes() == other._flatten_nodes()

    def _flatten_nodes(self) -> list[tuple]:
        # A recursive comparison would take exponential time on shared subexpressions.
        return [(*node._key[:2], node._key[3], *map(hash, node.args)) for node in self.list_nodes()]

    def __repr__(self) -> str:
        if self.args:
            return f"{self.op}({', '.join(map(repr, self.args))})"
        return f"x{self.value}" if self.op == "arg" else str(self.value)

    def list_nodes(self) -> list[Expr]:
        """Each distinct node once, operands first."""
        seen: dict[Expr, None] = {}

        def visit_node(node: Expr) -> None:
            if node not in seen:
                for operand in node.args:
                    visit_node(operand)
                seen[node] = None

        for operand in self.args:
            visit_node(operand)
        return [*seen, self]

    def rewrite(self, rule: Callable[[Expr], Expr]) -> Expr:
        """Apply `rule` to every node, operands first."""
        rewritten: dict[Expr, Expr] = {}
        for node in self.list_nodes():
            args = tuple(rewritten[operand] for operand in node.args)
            result = rule(Expr(node.op, node.dtype, args) if args != node.args else node)
            rewritten[node] = result
        return result

    def bind(self, values: Sequence[Expr]) -> Expr:
        """Substitute `values[i]` for argument `i`."""
        return self.rewrite(lambda node: values[node.value] if node.op == "arg" else node)

    def __add__(self, other: Operand) -> Expr:
        return call("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return call("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return call("mul", self, other)

    def __rmul__(self, other: float) -> Expr:
        return call("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return call("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return call("div", other, self)

    def __neg__(self) -> Expr:
        return call("neg", self)

    def __invert__(self) -> Expr:
        return call("not", self)

    def __and__(self, other: Operand) -> Expr:
        return call("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return call("or", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return call("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return call("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return call("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return call("le", other, self)


def arg(index: int, dtype: DType) -> Expr:
    return Expr("arg", get_compute_type(dtype), value=index)


def const(value: Any, dtype: DType) -> Expr:
    """`value` is a number, or a run-time extent in a function that is passed to `Builder.map`."""
    dtype = get_compute_type(dtype)
    if isinstance(value, Dim):
        return Expr("extent", dtype, value=value)
    return Expr("const", dtype, value=dtype.type(value))


def call(op: str, *operands: Operand) -> Expr:
    """A unary, binary or comparison operator. Python numbers take the other operand's type."""
    if op not in {1: UNARY, 2: BINARY | COMPARISONS}.get(len(operands), ()):
        raise TypeError(f"{op} cannot take {len(operands)} operands")
    args = _unify_operands(operands)
    return Expr(op, BOOL if op in COMPARISONS else args[0].dtype, args)


def where(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    if condition.dtype != BOOL:
        raise TypeError(f"the condition must be bool; got {condition.dtype}")
    branches = _unify_operands((then, otherwise))
    return Expr("where", branches[0].dtype, (condition, *branches))


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    return call("min", call("max", x, low), high)


def cast(x: Expr, dtype: DType) -> Expr:
    if dtype in (F16, BF16):
        return call(f"to_{dtype.name}", cast(x, F32))
    return x if x.dtype == dtype else Expr("cast", dtype, (x,))


def bitcast(x: Expr, dtype: DType) -> Expr:
    assert dtype == get_compute_type(dtype) and dtype.itemsize == x.dtype.itemsize
    return Expr("bitcast", dtype, (x,))


def quantize(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
    """`round(x / scale) + zero_point` with ties to even, saturated to the zero point's type."""
    return Expr("quantize", zero_point.dtype, (*_unify_operands((x, scale)), zero_point))


def dequantize(value: Expr, scale: Expr, zero_point: Expr) -> Expr:
    """`(value - zero_point) * scale`, in the type of `scale`."""
    _unify_operands((value, zero_point))
    return Expr("dequantize", scale.dtype, (value, scale, zero_point))


def _unify_operands(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    types: set[np.dtype] = {x.dtype for x in operands if isinstance(x, Expr)}
    if len(types) != 1:
        raise TypeError(
            f"operands must share one dtype; got {' and '.join(sorted(map(str, types)))}"
        )
    (dtype,) = types
    return tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)
