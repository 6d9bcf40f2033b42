"""Gives extents that are asserted to be equal one expression throughout the graph.

Two inputs may name one length differently, and a skip connection may meet an upsampled map whose
height is another expression. A view with the other expression does not cover its tensor, which
would prevent fusion and the elision of copies.

An assertion is solved for one of its atoms, and moves up to the definition of its symbols.
Everything that follows has the solution in place of that atom.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from nbuild.ir.dims import (
    Atom,
    Dim,
    Extent,
    Symbol,
    collect_symbols,
    get_bounds,
    get_upper_bound,
    maximum,
    minimum,
)
from nbuild.ir.graph import Graph
from nbuild.ir.ops import AssertExtents, Control, DefineSymbol, Op, ShapeOp
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import Tensor, View

_MAX_BOUND_GROWTH = 1.125  # of a solution over its atom, since tensors are allocated for it
_MAX_SUBSTITUTIONS = 32  # each one rebuilds the graph


def unify_extents(graph: Graph) -> Graph:
    """The inputs keep their shapes, and the outputs keep their bounds."""
    solved: list[Op] = []  # they keep their original expressions
    while len(solved) < _MAX_SUBSTITUTIONS and (found := _find_solvable_assertion(graph, solved)):
        assertion, position, atom, solution = found
        solved.append(assertion)
        substitution = _Substitution(atom, solution, graph.inputs)
        ops = [op if op in solved else substitution.apply_to_op(op) for op in graph.ops]
        ops.insert(position, ops.pop(ops.index(assertion)))
        outputs = (_keep_bounds(x, substitution.apply_to_view(x)) for x in graph.outputs)
        graph = replace(graph, ops=_remove_tautologies(ops), outputs=tuple(outputs))
    return graph


def _find_solvable_assertion(graph: Graph, solved: list[Op]) -> tuple[Op, int, Atom, Extent] | None:
    """Return it with the earliest position that it can have, an atom and that atom's value."""
    positions = dict.fromkeys(collect_symbols(n for x in graph.inputs for n in x.shape), 0)
    for index, op in enumerate(graph.ops):
        if isinstance(op, DefineSymbol):
            positions[op.symbol] = index + 1
        elif isinstance(op, AssertExtents) and op.relation == "==" and op not in solved:
            if not op.symbols <= positions.keys():
                continue  # a nested graph defines one of them
            position = max(map(positions.__getitem__, op.symbols), default=0)
            solutions = _list_solutions(op.extents[0] - op.extents[1], positions, position)
            if best := min(solutions, key=lambda each: _rank_solution(each[1]), default=None):
                while graph.ops[position] in solved:  # they were solved first, so they stay first
                    position += 1
                return op, position, *best
    return None


def _list_solutions(
    difference: Extent, positions: Mapping[Symbol, int], position: int
) -> Iterator[tuple[Atom, Extent]]:
    """Solve `difference == 0` for each atom that nothing can use before `position`.

    A solution may contain its atom, as `2 * (n // 2)` does for an `n` that must be even.
    """
    for atoms, factor in difference.terms if isinstance(difference, Dim) else ():
        if len(atoms) == abs(factor) == 1:
            variable = Dim(((atoms, 1),))
            solution = variable - difference * factor
            is_latest = position in map(positions.__getitem__, variable.symbols)
            is_solved = _Substitution(atoms[0], solution, ()).apply(difference) == 0
            limit = get_upper_bound(variable) * _MAX_BOUND_GROWTH
            if is_latest and is_solved and 0 < get_upper_bound(solution) <= limit:
                yield atoms[0], solution


def _rank_solution(solution: Extent) -> tuple[int, int, int]:
    """Prefer tight bounds, and then a short expression."""
    low, high = get_bounds(solution)
    return high, -low, len(repr(solution))


def _remove_tautologies(ops: Iterable[Op]) -> tuple[Op, ...]:
    return tuple(
        op for op in ops if not (isinstance(op, AssertExtents) and op.extents[0] == op.extents[1])
    )


def _keep_bounds(old: View, new: View) -> View:
    pairs = zip(old.shape, new.shape, strict=True)
    return replace(new, shape=tuple(b if get_bounds(a) == get_bounds(b) else a for a, b in pairs))


class _Substitution:
    def __init__(self, atom: Atom, value: Extent, inputs: tuple[Tensor, ...]) -> None:
        self._atoms = {atom: value}
        self._extents: dict[Extent, Extent] = {}
        self._tensors = {tensor: tensor for tensor in inputs}

    def apply(self, extent: Extent) -> Extent:
        if isinstance(extent, Dim) and extent not in self._extents:
            products = (math.prod(map(self._apply_to_atom, x), start=n) for x, n in extent.terms)
            self._extents[extent] = sum(products)
        return self._extents.get(extent, extent)

    def apply_to_view(self, view: View) -> View:
        shape, strides = self._apply_to_shape(view.shape), self._apply_to_shape(view.strides)
        return View(self._apply_to_tensor(view.tensor), shape, strides, self.apply(view.offset))

    def apply_to_op(self, op: Op) -> Op:
        if isinstance(op, ShapeOp):
            op = replace(op, extents=self._apply_to_shape(op.extents))
        elif isinstance(op, Control):
            op = replace(op, graphs=tuple(map(self._apply_to_graph, op.graphs)))
        return op.with_operands([self.apply_to_view(view) for view in op.operands])

    def _apply_to_graph(self, graph: Graph) -> Graph:
        return Graph(
            tuple(map(self._apply_to_tensor, graph.inputs)),
            _remove_tautologies(map(self.apply_to_op, graph.ops)),
            tuple(map(self.apply_to_view, graph.outputs)),
        )

    def _apply_to_tensor(self, tensor: Tensor) -> Tensor:
        if tensor not in self._tensors:
            shape = self._apply_to_shape(tensor.shape)
            self._tensors[tensor] = (
                tensor if shape == tensor.shape else replace(tensor, shape=shape)
            )
        return self._tensors[tensor]

    def _apply_to_shape(self, shape: Shape) -> Shape:
        return tuple(map(self.apply, shape))

    def _apply_to_atom(self, atom: Atom) -> Extent:
        if atom in self._atoms:
            return self._atoms[atom]
        if isinstance(atom, Symbol):
            return atom.as_extent()
        a, b = self._apply_to_shape(atom.operands)
        if atom.operator == "floor_div":
            return a // b if b != 0 else 0
        return (minimum if atom.operator == "min" else maximum)(a, b)
