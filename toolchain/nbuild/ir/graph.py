"""A graph is a list of operations in the order in which they run.

Every write to a tensor comes before every read of it, unless the tensor `is_mutable`. Most tensors
have one writer; a concatenation has several, each with its defined part. `verifier` checks this.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from nbuild.ir.dims import Symbol
from nbuild.ir.ops import Control, Op
from nbuild.ir.tensor import Tensor, View


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Tensor, ...]
    ops: tuple[Op, ...]
    outputs: tuple[View, ...]
    output_names: tuple[str, ...] = ()  # of a top-level graph; inputs take their tensors' names

    def walk_ops(self) -> Iterator[Op]:
        """Every operation, nested ones included."""
        for op in self.ops:
            yield op
            for nested in op.graphs if isinstance(op, Control) else ():
                yield from nested.walk_ops()

    def find_captured_tensors(self) -> list[Tensor]:
        """The run-time tensors that it reads from an enclosing graph."""
        defined = {*self.inputs, *(view.tensor for op in self.ops for view in op.outputs)}
        read = [*(view for op in self.ops for view in op.inputs), *self.outputs]
        outer = (
            view.tensor
            for view in read
            if view.tensor not in defined and not view.tensor.is_constant
        )
        return list(dict.fromkeys(outer))

    def find_free_symbols(self) -> frozenset[Symbol]:
        """The symbols that it uses and does not define."""
        users: list[Op | View] = [*self.ops, *self.outputs]
        used = frozenset[Symbol]().union(*(each.symbols for each in users))
        return used - self.find_defined_symbols()

    def find_defined_symbols(self) -> frozenset[Symbol]:
        return frozenset(symbol for op in self.ops for symbol in op.defined_symbols)


class GraphRewriter:
    """A mutable graph with use-def information."""

    def __init__(self, graph: Graph, is_nested: bool = False) -> None:
        self._graph, self.is_nested = graph, is_nested
        self.output_tensors = {view.tensor for view in graph.outputs}
        self._slots: list[list[Op]] = [[] for _ in graph.ops]
        self._slot_of: dict[Op, int] = {}
        self._writers: dict[Tensor, dict[Op, None]] = defaultdict(dict)
        self._readers: dict[Tensor, dict[Op, None]] = defaultdict(dict)
        for slot, op in enumerate(graph.ops):
            self._slots[slot].append(op)
            self._index_op(op, slot)

    def __iter__(self) -> Iterator[Op]:
        """The operations in order, with the replacements made so far."""
        for slot in self._slots:
            yield from (op for op in list(slot) if op in self._slot_of)

    def __contains__(self, op: Op) -> bool:
        return op in self._slot_of

    def to_graph(self) -> Graph:
        graph = self._graph
        return Graph(graph.inputs, tuple(self), graph.outputs, graph.output_names)

    def get_writers(self, tensor: Tensor) -> list[Op]:
        return list(self._writers[tensor])

    def get_readers(self, tensor: Tensor) -> list[Op]:
        return list(self._readers[tensor])

    def is_externally_used(self, tensor: Tensor) -> bool:
        """Whether it is a graph output or is read by a nested graph."""
        return tensor in self.output_tensors or any(
            isinstance(op, Control) for op in self._readers[tensor]
        )

    def get_sole_producer(self, tensor: Tensor) -> Op | None:
        """The operation that writes the whole tensor, and nothing else."""
        if len(self._writers[tensor]) != 1:
            return None
        (op,) = self._writers[tensor]
        return op if len(op.outputs) == 1 and op.output.covers_tensor else None

    def get_sole_consumer(self, tensor: Tensor) -> Op | None:
        """The only operation that depends on the tensor."""
        if len(self._readers[tensor]) != 1 or self.is_externally_used(tensor):
            return None
        return next(iter(self._readers[tensor]))

    def get_position(self, op: Op) -> tuple[int, int]:
        slot = self._slot_of[op]
        return slot, self._slots[slot].index(op)

    def replace(self, old: Op, *new: Op) -> None:
        """Replace `old` by zero or more operations."""
        slot, index = self.get_position(old)
        del self._slot_of[old]
        for views, users in ((old.inputs, self._readers), (old.outputs, self._writers)):
            for view in views:
                users[view.tensor].pop(old, None)
        self._slots[slot][index : index + 1] = new
        for op in new:
            self._index_op(op, slot)

    def remove_dead_ops(self, ops: Iterable[Op]) -> None:
        """Remove those of `ops` whose results are unused, and then their dead producers."""
        pending = list(ops)
        while pending:
            op = pending.pop()
            if op.has_side_effects:
                continue
            written = [view.tensor for view in op.outputs]
            if op in self and not any(
                self._readers[t] or t in self.output_tensors for t in written
            ):
                self.replace(op)
                pending += (writer for view in op.inputs for writer in self._writers[view.tensor])

    def _index_op(self, op: Op, slot: int) -> None:
        self._slot_of[op] = slot
        for view in op.inputs:
            self._readers[view.tensor][op] = None
        for view in op.outputs:
            self._writers[view.tensor][op] = None
