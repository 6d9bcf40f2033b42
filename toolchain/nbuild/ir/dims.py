"""Extents that are known only at run time, within bounds that are known at build time.

A `Dim` is a polynomial with integer coefficients. Its variables are atoms: symbols, floor
quotients, minima and maxima. Arithmetic keeps it in canonical form, and gives a plain `int` if the
result is constant, so a static model never constructs one.

`==` is structural, so `dim != 0` and `bool(dim)` mean "not known to be zero". An ordering that the
bounds do not decide raises `UndecidableDimError`, and there is no conversion to `int`, so code that
does not handle run-time extents refuses them.

`repr` uses the model's names, for messages. `str` is a C operand over the symbols' identifiers, so
a template prints a `Dim` wherever it prints an integer.
"""

from __future__ import annotations

import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import product
from numbers import Integral
from typing import Any, Literal, TypeAlias

import numpy as np

Monomial: TypeAlias = "tuple[Atom, ...]"

# Bounds are exact, by enumeration, if the symbols have at most this many combinations of values.
_MAX_ENUMERATED_POINTS = 1 << 20
# Otherwise the cost of tight bounds is exponential in the number of atoms, up to this many.
_MAX_BRANCHING_ATOMS = 6

# The cost model repeats the same arithmetic for each candidate.
_memoize = lru_cache(maxsize=1 << 16, typed=True)


class UndecidableDimError(ValueError):
    """A property of a run-time extent is needed at build time."""


@dataclass(frozen=True)
class Symbol:
    """The extent of an input's axis, or a count that the graph computes. Bounds are inclusive."""

    name: str
    low: int
    high: int

    def __str__(self) -> str:
        return self.name

    def as_extent(self) -> Extent:
        return make_dim(self.name, self.low, self.high)

    @cached_property
    def identifier(self) -> str:
        """The name of the C variable that holds its value."""
        stem = re.sub(r"\W+", "_", self.name, flags=re.ASCII)[-40:]
        return f"dim_{stem}" + ("" if stem == self.name else f"_{zlib.crc32(self.name.encode()):x}")


@dataclass(frozen=True)
class Operation:
    """An atom that is not polynomial in its operands. A quotient by zero is zero."""

    operator: Literal["floor_div", "min", "max"]
    operands: tuple[Extent, Extent]

    def __str__(self) -> str:
        return f"{self.operator}({self.operands[0]!r}, {self.operands[1]!r})"

    def format_c(self) -> str:
        a, b = self.operands
        if self.operator == "floor_div" and get_bounds(a)[0] >= 0 and get_bounds(b)[0] > 0:
            return f"({a} / {b})"
        return f"nb_dim_{self.operator}({a}, {b})"


Atom: TypeAlias = Symbol | Operation


@dataclass(frozen=True, repr=False)
class Dim:
    terms: tuple[tuple[Monomial, int], ...]  # from the highest degree; the constant comes last

    __array_ufunc__ = None  # NumPy scalars defer to the reflected operators

    def __repr__(self) -> str:
        return self._text

    def __str__(self) -> str:
        text = self._format_terms(lambda x: x.identifier if isinstance(x, Symbol) else x.format_c())
        (atoms, factor), *others = self.terms
        return f"({text})" if others or factor != 1 or len(atoms) > 1 else text

    def __hash__(self) -> int:
        return hash(self._text)

    def __add__(self, other: Extent) -> Extent:
        return _add_extents(self, other)

    __radd__ = __add__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: int) -> Extent:
        return -self + other

    def __mul__(self, other: Extent) -> Extent:
        return _multiply_extents(self, other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Extent) -> Extent:
        return _divide_rounding_down(self, other)

    def __rfloordiv__(self, other: int) -> Extent:
        return _divide_rounding_down(other, self)

    def __mod__(self, other: Extent) -> Extent:
        return self - self // other * other

    def __rmod__(self, other: int) -> Extent:
        return other - other // self * self

    def __abs__(self) -> Extent:
        return maximum(self, -self)

    def __le__(self, other: Extent) -> bool:
        return _decide_non_negative(other - self, f"{self!r} <= {other!r}")

    def __lt__(self, other: Extent) -> bool:
        return _decide_non_negative(other - self - 1, f"{self!r} < {other!r}")

    def __ge__(self, other: Extent) -> bool:
        return _decide_non_negative(self - other, f"{self!r} >= {other!r}")

    def __gt__(self, other: Extent) -> bool:
        return _decide_non_negative(self - other - 1, f"{self!r} > {other!r}")

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        atoms = [atom for monomial, _ in self.terms for atom in monomial]
        operands = [x for atom in atoms if isinstance(atom, Operation) for x in atom.operands]
        return collect_symbols(operands).union(x for x in atoms if isinstance(x, Symbol))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The inclusive range of its values."""
        return _compute_bounds(self)

    @cached_property
    def _text(self) -> str:
        return self._format_terms(str)

    def _format_terms(self, format_atom: Callable[[Atom], str]) -> str:
        products = (
            " * ".join([str(abs(n))] * (abs(n) != 1 or not atoms) + [*map(format_atom, atoms)])
            for atoms, n in self.terms
        )
        signs = (" - " if factor < 0 else " + " for _, factor in self.terms)
        text = "".join(sign + each for sign, each in zip(signs, products, strict=True))
        return text[3:] if text.startswith(" + ") else f"-{text[3:]}"


Extent: TypeAlias = int | Dim


def make_dim(name: str, low: int, high: int) -> Extent:
    return low if low == high else _from_atom(Symbol(name, low, high))


def get_bounds(extent: Extent) -> tuple[int, int]:
    return extent.bounds if isinstance(extent, Dim) else (extent, extent)


def get_upper_bound(extent: Extent) -> int:
    return extent.bounds[1] if isinstance(extent, Dim) else extent


def format_extent(extent: Extent) -> str:
    """For users: an integer, or the inclusive range of a run-time extent."""
    return "{}..{}".format(*extent.bounds) if isinstance(extent, Dim) else str(extent)


def require_static(extent: Extent) -> int:
    if isinstance(extent, Dim):
        raise UndecidableDimError(f"the extent {extent!r} must be known at build time")
    return extent


def is_always_less(a: Extent, b: Extent) -> bool:
    return get_bounds(b - a)[0] > 0


def is_static(extents: Iterable[Extent]) -> bool:
    return not any(isinstance(extent, Dim) for extent in extents)


def collect_symbols(extents: Iterable[Extent]) -> frozenset[Symbol]:
    return frozenset().union(*(each.symbols for each in extents if isinstance(each, Dim)))


def minimum(a: Extent, b: Extent) -> Extent:
    return _make_extremum("min", a, b)


def maximum(a: Extent, b: Extent) -> Extent:
    return _make_extremum("max", a, b)


@_memoize
def divide_exactly(dividend: Extent, divisor: Extent) -> Extent | None:
    """The quotient, if it is a polynomial."""
    if not isinstance(dividend, Dim) and not isinstance(divisor, Dim):
        return dividend // divisor if divisor and dividend % divisor == 0 else None
    if divisor == 0:
        return None
    quotient, remainder = divide_polynomials(dividend, divisor)
    return quotient if remainder == 0 else None


@_memoize
def divide_polynomials(dividend: Extent, divisor: Extent) -> tuple[Extent, Extent]:
    """Long division. The divisor's leading term divides no term of the remainder."""
    (divisor_atoms, divisor_factor), *_ = _get_terms(divisor)
    quotient: Extent = 0
    remainder: Extent = 0
    while dividend != 0:
        (atoms, factor), *_ = _get_terms(dividend)
        if factor % divisor_factor or Counter(divisor_atoms) - Counter(atoms):
            term = _make_extent([(atoms, factor)])
            remainder, dividend = remainder + term, dividend - term
        else:
            remaining = tuple((Counter(atoms) - Counter(divisor_atoms)).elements())
            term = _make_extent([(remaining, factor // divisor_factor)])
            quotient, dividend = quotient + term, dividend - term * divisor
    return quotient, remainder


def evaluate_extent(extent: Extent, values: Mapping[Symbol, Any]) -> Any:
    """`values` may hold integers or NumPy arrays."""

    def evaluate_atom(atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return values[atom]
        a, b = (evaluate_extent(operand, values) for operand in atom.operands)
        if atom.operator == "floor_div":
            return a // (b + (b == 0)) * (b != 0)
        difference = (a - b) * (a < b)
        return b + difference if atom.operator == "min" else a - difference

    terms = _get_terms(extent)
    return sum(math.prod(map(evaluate_atom, atoms), start=factor) for atoms, factor in terms)


def _get_terms(extent: Extent) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(extent, Dim):
        return extent.terms
    if not isinstance(extent, Integral):
        raise UndecidableDimError(f"a run-time extent cannot be combined with {extent!r}")
    return (((), int(extent)),) if extent != 0 else ()


def _from_atom(atom: Atom) -> Extent:
    dim = Dim((((atom,), 1),))
    return dim.bounds[0] if dim.bounds[0] == dim.bounds[1] else dim


def _make_extent(terms: Iterable[tuple[Monomial, int]]) -> Extent:
    factors: Counter[Monomial] = Counter()
    for atoms, factor in terms:
        factors[tuple(sorted(atoms, key=str))] += factor
    nonzero = [(atoms, factor) for atoms, factor in factors.items() if factor]
    if not any(atoms for atoms, _ in nonzero):
        return factors[()]
    return Dim(tuple(sorted(nonzero, key=lambda term: (-len(term[0]), [*map(str, term[0])]))))


@_memoize
def _add_extents(a: Dim, b: Extent) -> Extent:
    return _make_extent([*a.terms, *_get_terms(b)])


@_memoize
def _multiply_extents(a: Dim, b: Extent) -> Extent:
    return _make_extent((x + y, m * n) for (x, m), (y, n) in product(a.terms, _get_terms(b)))


@_memoize
def _make_extremum(operator: Literal["min", "max"], a: Extent, b: Extent) -> Extent:
    low, high = get_bounds(a - b)
    if high <= 0 or low >= 0:
        return a if (high <= 0) == (operator == "min") else b
    first, second = sorted((a, b), key=repr)
    return _from_atom(Operation(operator, (first, second)))


@_memoize
def _divide_rounding_down(dividend: Extent, divisor: Extent) -> Extent:
    if divisor == 0:
        raise ZeroDivisionError(f"{dividend!r} is divided by zero")
    if (quotient := divide_exactly(dividend, divisor)) is not None:
        return quotient
    if isinstance(divisor, Dim):
        return _from_atom(Operation("floor_div", (dividend, divisor)))
    if divisor < 0:
        return -dividend // -divisor
    # Multiples of the divisor leave the quotient, so that its coefficients lie in [0, divisor).
    terms = _get_terms(dividend)
    multiple = _make_extent((atoms, factor // divisor) for atoms, factor in terms)
    remainder = dividend - multiple * divisor
    if not isinstance(remainder, Dim):
        return multiple
    common = math.gcd(divisor, *(factor for atoms, factor in remainder.terms if atoms))
    if common > 1:
        reduced = _make_extent((atoms, factor // common) for atoms, factor in remainder.terms)
        return multiple + reduced // (divisor // common)
    match remainder.terms:
        case (((Operation("floor_div", (inner, int(step))),), 1), *rest) if not any(dict(rest)):
            offset = _make_extent(rest)  # (inner // step + offset) // divisor
            return multiple + (inner + offset * step) // (step * divisor)
    return multiple + _from_atom(Operation("floor_div", (remainder, divisor)))


def _decide_non_negative(extent: Extent, question: str) -> bool:
    low, high = get_bounds(extent)
    if low < 0 <= high:
        raise UndecidableDimError(f"whether {question} is not known at build time")
    return low >= 0


@_memoize
def _compute_bounds(dim: Dim) -> tuple[int, int]:
    low, high = _bound_by_intervals(dim)
    symbols = list(dim.symbols)
    point_count = math.prod(each.high - each.low + 1 for each in symbols)
    if _has_exact_intervals(dim):
        return low, high
    if point_count > _MAX_ENUMERATED_POINTS or max(-low, high) >= 2**62:
        lows, highs = zip((low, high), *_list_sound_bounds(dim), strict=True)
        return max(lows), min(highs)
    grids = np.ix_(*(np.arange(each.low, each.high + 1) for each in symbols))
    values = evaluate_extent(dim, dict(zip(symbols, grids, strict=True)))
    return int(values.min()), int(values.max())


def _has_exact_intervals(dim: Dim) -> bool:
    """Whether it is affine, in symbols or in one monotonic function of an extent."""
    monomials = [atoms for atoms, _ in dim.terms if atoms]
    match monomials:
        case [(Operation(operator, (first, second)),)]:
            return isinstance(second, int) or (isinstance(first, int) and operator != "floor_div")
    return all(len(atoms) == 1 and isinstance(atoms[0], Symbol) for atoms in monomials)


def _list_sound_bounds(dim: Dim) -> Iterator[tuple[int, int]]:
    """Bounds that account for some of the correlations between terms."""
    atoms = list(dict.fromkeys(atom for monomial, _ in dim.terms for atom in monomial))
    if len(atoms) <= _MAX_BRANCHING_ATOMS and all(len({*m}) == len(m) for m, _ in dim.terms):
        # A polynomial that is linear in each atom has its extrema at the corners.
        corners = (dict(zip(atoms, x, strict=True)) for x in product(*map(_bound_atom, atoms)))
        values = [sum(n * math.prod(x[a] for a in m) for m, n in dim.terms) for x in corners]
        yield min(values), max(values)
    if len(dim.terms) == 1 or _count_operations(dim) > _MAX_BRANCHING_ATOMS:
        return
    for term in dim.terms:
        rest, factor = dim - Dim((term,)), term[1]
        match term[0]:
            case (Operation("min" | "max" as operator, operands),):
                lows, highs = zip(*(get_bounds(rest + factor * x) for x in operands), strict=True)
                select = min if (operator == "min") == (factor > 0) else max
                yield select(lows), select(highs)
                return
            case (Operation("floor_div", (dividend, int(divisor))),):
                # divisor * quotient = dividend - remainder, with a remainder in [0, divisor).
                low, high = get_bounds(rest * divisor + factor * dividend)
                error = -factor * (divisor - 1)
                yield -(-(low + min(error, 0)) // divisor), (high + max(error, 0)) // divisor
                return


def _count_operations(extent: Extent) -> int:
    atoms = {atom for monomial, _ in _get_terms(extent) for atom in monomial}
    return sum(
        1 + sum(map(_count_operations, x.operands)) for x in atoms if isinstance(x, Operation)
    )


def _bound_by_intervals(dim: Dim) -> tuple[int, int]:
    def multiply(a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
        corners = [x * y for x in a for y in b]
        return min(corners), max(corners)

    terms = [reduce(multiply, map(_bound_atom, atoms), (n, n)) for atoms, n in dim.terms]
    return sum(low for low, _ in terms), sum(high for _, high in terms)


def _bound_atom(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    a, b = map(get_bounds, atom.operands)
    if atom.operator != "floor_div":
        select = min if atom.operator == "min" else max
        return select(a[0], b[0]), select(a[1], b[1])
    divisors = {*b, *(each for each in (-1, 0, 1) if b[0] <= each <= b[1])}
    quotients = [x // y if y else 0 for x in a for y in divisors]
    return min(quotients), max(quotients)
