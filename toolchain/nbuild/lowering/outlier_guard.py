"""Guards the stages that are accurate only while their inputs hold no outlier.

Outliers come from the model's inputs, and from operations such as a logarithm. The plan computes
and checks those sources first. It then runs either the fast stages, or a second copy of the
remaining operations without `FastMath.GUARDED_TRANSFORM`. The two share the arena, and the kernels
and weights that are identical. An operation loses the flag if it precedes the guard, or follows a
source that comes too late to be checked. The guard goes where the most work keeps the flag.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from nbuild.analysis.outliers import OUTLIER_THRESHOLD, find_outlier_sources
from nbuild.ir.builder import Builder
from nbuild.ir.dtypes import BOOL, F32
from nbuild.ir.expr import Expr, cast
from nbuild.ir.ops import Conv, FastMath, Gather, Op, Scatter, Softmax
from nbuild.ir.tensor import Tensor, View, constant
from nbuild.lowering.control_flow import Goto, Label, LinearItem
from nbuild.lowering.transfers import PlacedStage, StagedItem


def needs_guard(items: Sequence[StagedItem]) -> bool:
    return any(isinstance(item, PlacedStage) and item.stage.needs_outlier_guard for item in items)


def insert_guard(
    items: Sequence[LinearItem], inputs: Sequence[Tensor], outputs: Sequence[Tensor], label: Label
) -> list[LinearItem]:
    """`items` with a guard, whose fallback starts at `label` and runs to the end."""
    source_ops = find_outlier_sources([item for item in items if isinstance(item, Op)])
    candidates = (
        (start, _restrict_transforms(items, start, source_ops))
        for start in _list_guard_positions(items, source_ops)
    )
    start, restricted = max(candidates, key=lambda candidate: _count_guarded_work(candidate[1]))
    relevant = _find_relevant_tensors(restricted)
    sources = {
        index: op.output
        for index, op in enumerate(items[:start])
        if isinstance(op, Op) and op in source_ops and op.output.tensor in relevant
    }
    items = restricted
    checked = [*(tensor.view() for tensor in inputs if tensor in relevant), *sources.values()]
    if not (checked := [view for view in checked if view.size]):
        return items
    split = max(sources, default=-1) + 1
    computed = (x.tensor for op in items[:split] if isinstance(op, Op) for x in op.outputs)
    fallback, end = _make_fallback(items[split:], {*inputs, *outputs, *computed}), Label()
    guard = _build_guard(checked, label)
    return [*items[:split], *guard, *items[split:], Goto(end), label, *fallback, end]


def mark_fallback(items: Sequence[StagedItem], label: Label) -> list[StagedItem]:
    start = items.index(label) if label in items else len(items)
    return [
        replace(item, stage=replace(item.stage, is_outlier_fallback=True))
        if index > start and isinstance(item, PlacedStage)
        else item
        for index, item in enumerate(items)
    ]


def _is_guarded(op: Op) -> bool:
    has_window = isinstance(op, Conv) and op.groups == 1 and op.window.tap_count > 1
    return has_window and FastMath.GUARDED_TRANSFORM in op.fast_math


def _disable_transform(op: Op) -> Op:
    return replace(op, fast_math=op.fast_math & ~FastMath.GUARDED_TRANSFORM)


def _list_value_operands(op: Op) -> list[View]:
    """Indices, 8-bit values and the operand of a softmax pass no outlier on."""
    operands = op.inputs[:1] if isinstance(op, Gather | Scatter) else op.inputs
    return [x for x in operands[isinstance(op, Softmax) :] if x.dtype.itemsize > 1]


def _list_guard_positions(items: Sequence[LinearItem], source_ops: set[Op]) -> Iterator[int]:
    """The first guarded operation, and the first after each source, up to any control flow."""
    is_candidate = True
    for index, item in enumerate(items):
        if is_candidate and (not isinstance(item, Op) or _is_guarded(item)):
            yield index
            is_candidate = False
        if not isinstance(item, Op):
            return
        is_candidate |= item in source_ops
    if is_candidate:
        yield len(items)


def _count_guarded_work(items: Sequence[LinearItem]) -> int:
    """The multiply-adds of the convolutions whose windows overlap enough for a transform."""
    convs = (item for item in items if isinstance(item, Conv) and _is_guarded(item))
    return sum(op.multiply_adds for op in convs if set(op.window.strides) == {1})


def _restrict_transforms(
    items: Sequence[LinearItem], start: int, source_ops: set[Op]
) -> list[LinearItem]:
    """Disable the transforms that a guard before `items[start]` would not protect."""
    ops = [item for item in items[start:] if isinstance(item, Op)]
    tensors = {op.output.tensor for op in ops if op in source_ops}
    affected: set[Op] = set()
    previous_count = -1
    while len(affected) > previous_count:  # a loop carries values backwards
        previous_count = len(affected)
        for op in ops:
            if any(view.tensor in tensors for view in _list_value_operands(op)):
                affected.add(op)
                tensors.update(view.tensor for view in op.outputs)
    affected.update(op for op in items[:start] if isinstance(op, Op) and _is_guarded(op))
    return [_disable_transform(x) if isinstance(x, Op) and x in affected else x for x in items]


def _find_relevant_tensors(items: Sequence[LinearItem]) -> set[Tensor]:
    """The tensors whose values reach a guarded transform."""
    ops = [item for item in reversed(items) if isinstance(item, Op)]
    relevant: set[Tensor] = set()
    previous_count = -1
    while len(relevant) > previous_count:
        previous_count = len(relevant)
        for op in ops:
            if _is_guarded(op) or any(view.tensor in relevant for view in op.outputs):
                relevant.update(view.tensor for view in _list_value_operands(op))
    return relevant


def _build_guard(views: Sequence[View], fallback: Label) -> list[LinearItem]:
    """Jump to `fallback` if any element of `views` is NaN or above the threshold."""

    def is_within_threshold(previous: Expr, low: Expr, high: Expr) -> Expr:
        low, high = cast(low, F32), cast(high, F32)
        return previous & (low >= -OUTLIER_THRESHOLD) & (high <= OUTLIER_THRESHOLD)

    builder, condition = Builder(), constant(True, BOOL)
    for view in views:
        elements = builder.reshape(view.permute(view.get_memory_order()), (view.size,))
        low, high = builder.reduce(elements, "min", [0]), builder.reduce(elements, "max", [0])
        condition = builder.map(is_within_threshold, condition, low, high)
    return [*builder.ops, Goto(fallback, unless=builder.reshape(condition, ()))]


def _make_fallback(items: Sequence[LinearItem], shared: Collection[Tensor]) -> list[LinearItem]:
    """A copy of `items` without guarded transforms, with labels and tensors of its own."""
    tensors = {tensor: tensor for tensor in shared}
    labels = {item: Label() for item in items if isinstance(item, Label)}

    def clone_view(view: View) -> View:
        if view.tensor.is_constant:
            return view
        return replace(view, tensor=tensors.setdefault(view.tensor, replace(view.tensor)))

    def clone_item(item: LinearItem) -> LinearItem:
        if isinstance(item, Op):
            return _disable_transform(item.with_operands([clone_view(x) for x in item.operands]))
        if isinstance(item, Goto):
            return Goto(labels[item.label], item.unless and clone_view(item.unless))
        return labels[item]

    return [clone_item(item) for item in items]
