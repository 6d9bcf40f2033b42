"""Updates a state in its own buffer, where the next state is the previous one with a few changes.

The buffer has the strides of the state's upper bounds, so growth moves no element, and the copy
of the previous state disappears. An append touches nothing that a failed run must preserve. Any
other write is an overwrite, which `rollback` makes reversible.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from nbuild.ir import ops
from nbuild.ir.shapes import get_max_shape, invert_permutation
from nbuild.ir.tensor import Tensor, View
from nbuild.lowering.control_flow import Goto, Label, LinearItem
from nbuild.lowering.program import StateBuffer
from nbuild.lowering.state import assert_state_bounds


@dataclass
class InPlaceUpdate:
    """How one state's tensors map to its buffer, `storage`."""

    state: StateBuffer
    storage: Tensor
    covers: dict[Tensor, View] = field(default_factory=dict)  # oldest first, in the state's axes
    predecessors: dict[Tensor, Tensor] = field(default_factory=dict)  # of each later version
    removed_copies: set[ops.Op] = field(default_factory=set)
    assignments: set[ops.Op] = field(default_factory=set)  # copies of a whole new value
    overwrites: set[ops.Op] = field(default_factory=set)

    def select_region(self, value: View) -> View:
        return replace(self.storage.view(), shape=value.shape)

    def relocate_view(self, view: View) -> View | None:
        cover = self.covers.get(view.tensor)
        return view.compose_view(cover, self.select_region(cover)) if cover else view

    def relocate_op(self, op: ops.Op) -> ops.Op | None:
        views = [view for view in map(self.relocate_view, op.operands) if view]
        if len(views) < len(op.operands):
            return None
        if op in self.assignments:
            views[-1] = self.select_region(op.inputs[0])
        return op.with_operands(views)


class InPlaceRewriter:
    """`branch_results` are the outputs of every `If`, which have one writer in each branch."""

    def __init__(self, items: Sequence[LinearItem], branch_results: Collection[Tensor]) -> None:
        self.items = list(items)
        self.storage: dict[Tensor, Tensor] = {}  # by the state's input
        self.overwrites: set[ops.Op] = set()
        self._branch_results = branch_results
        self._index_items()

    def try_rewrite(self, state: StateBuffer) -> None:
        previous = state.input
        storage = Tensor(previous.name, get_max_shape(previous.shape), previous.dtype)
        storage.is_mutable = True
        update = InPlaceUpdate(state, storage, {previous: previous.view()})
        copies = self._writers[state.output]
        if len(copies) != 1 or not self._match_copy(update, copies[0]):
            return
        users = (op for t in update.covers for op in self._writers[t] + self._readers[t])
        relocated = {
            op: update.relocate_op(op)
            for op in (*users, *update.assignments)
            if op not in update.removed_copies
        }
        conditions = {x.unless.tensor for x in self.items if isinstance(x, Goto) and x.unless}
        if None in relocated.values() or not conditions.isdisjoint(update.covers):
            return
        if not any(self._destroys_needed_value(op, update) for op in update.overwrites):
            self._apply_update(update, {old: new for old, new in relocated.items() if new})

    def _match_copy(self, update: InPlaceUpdate, copy: ops.Op) -> bool:
        """Whether `copy` to the next state is needless once its source lives in the buffer."""
        value = copy.inputs[0]
        update.removed_copies.add(copy)
        if value.tensor in self._branch_results:
            return self._match_branches(update, value)
        return self._match_update(update, value)

    def _match_branches(self, update: InPlaceUpdate, value: View) -> bool:
        copies = self._writers[value.tensor]
        if value != value.tensor.view() or len(self._readers[value.tensor]) > 1:
            return False
        for copy in copies:
            is_update = self._match_update(update, copy.inputs[0])
            (update.removed_copies if is_update else update.assignments).add(copy)
        update.overwrites.update(update.assignments)
        return len(update.assignments) < len(copies) and not any(
            self._discards_update(copy, update) for copy in copies
        )

    def _discards_update(self, copy: ops.Op, update: InPlaceUpdate) -> bool:
        """Whether an update can run before `copy`, whose branch then does not build on it."""
        kept, version = set[Tensor](), copy.inputs[0].tensor
        while copy not in update.assignments and version in update.predecessors:
            kept.add(version)
            version = update.predecessors[version]
        return any(
            copy in _list_reachable_items(self.items, self._writers[version][0])
            for version in update.predecessors.keys() - kept
        )

    def _match_update(self, update: InPlaceUpdate, value: View) -> bool:
        """Whether `value` is the previous state, or starts as a copy of such a value."""
        tensor, writers = value.tensor, self._writers[value.tensor]
        if tensor in update.covers or tensor.is_mutable or not value.covers_tensor:
            return update.covers.get(tensor) == value
        if tensor in self._branch_results:
            return False
        for op in writers:
            if not (isinstance(op, ops.Map) and op.is_copy and op.inputs[0].covers_tensor):
                continue
            # A copy's axes are in the memory order of its destination.
            order = invert_permutation(value.get_memory_order())
            if op.output.rank != value.rank:
                continue
            source, destination = (view.permute(order) for view in op.operands)
            is_prefix = destination == replace(value, shape=source.shape)
            if is_prefix and self._match_update(update, source):
                update.covers[tensor] = value
                update.predecessors[tensor] = source.tensor
                update.removed_copies.add(op)
                update.overwrites.update(x for x in writers if isinstance(x, ops.Scatter))
                return True
        return False

    def _destroys_needed_value(self, overwrite: ops.Op, update: InPlaceUpdate) -> bool:
        """Whether an earlier version of the state is read during or after `overwrite`."""
        versions = takewhile(lambda tensor: tensor is not overwrite.output.tensor, update.covers)
        readers = {op for tensor in versions for op in self._readers[tensor]}
        later = _list_reachable_items(self.items, overwrite)
        return not (readers - update.removed_copies).isdisjoint(later)

    def _apply_update(self, update: InPlaceUpdate, relocated: dict[ops.Op, ops.Op]) -> None:
        first_writes = {op: op.inputs[0] for op in update.assignments}
        first_writes |= {
            self._writers[t][0]: x for t, x in update.covers.items() if self._writers[t]
        }
        items: list[LinearItem] = []
        for item in self.items:
            if not isinstance(item, ops.Op):
                items.append(item)
                continue
            if item in first_writes:
                items += assert_state_bounds(update.state.input, first_writes[item].shape)
            if item not in update.removed_copies:
                items.append(relocated.get(item, item))
        self.items = items
        self.storage[update.state.input] = update.storage
        self.overwrites = {relocated.get(op, op) for op in self.overwrites | update.overwrites}
        self._index_items()

    def _index_items(self) -> None:
        self._readers: dict[Tensor, list[ops.Op]] = defaultdict(list)
        self._writers: dict[Tensor, list[ops.Op]] = defaultdict(list)
        for op in self.items:
            if isinstance(op, ops.Op):
                for views, users in ((op.inputs, self._readers), (op.outputs, self._writers)):
                    for tensor in {view.tensor for view in views}:
                        users[tensor].append(op)


def _list_reachable_items(items: Sequence[LinearItem], start: ops.Op) -> Iterator[LinearItem]:
    """`start` is outside every loop, so a backward jump reaches nothing new."""
    is_reachable, targets = True, set[Label]()
    for item in items[items.index(start) :]:
        is_reachable |= isinstance(item, Label) and item in targets
        if is_reachable:
            yield item
            if isinstance(item, Goto):
                targets.add(item.label)
                is_reachable = item.unless is not None
