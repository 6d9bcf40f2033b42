"""Makes overwrites of a state reversible: each saves the old values for a failed run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from nbuild.ir import ops
from nbuild.ir.dtypes import BOOL
from nbuild.ir.expr import const
from nbuild.ir.tensor import Tensor, View
from nbuild.lowering.control_flow import Goto, Label, LinearItem


@dataclass(frozen=True)
class Rollback:
    setup: list[LinearItem] = field(default_factory=list)  # precedes everything that can fail
    items: list[LinearItem] = field(default_factory=list)  # cannot fail

    @property
    def tensors(self) -> set[Tensor]:
        operations = (x for x in (*self.setup, *self.items) if isinstance(x, ops.Op))
        return {view.tensor for op in operations for view in op.operands}


def insert_backups(
    items: Sequence[LinearItem], overwrites: Collection[ops.Op]
) -> tuple[list[LinearItem], Rollback]:
    """`overwrites` are scatters and copies among `items`, none of them in a loop."""
    if not overwrites:
        return list(items), Rollback()
    flags = Tensor("has_backup", (len(overwrites),), BOOL, is_mutable=True).view()
    unused_flags = (flags.index(0, index) for index in range(len(overwrites)))
    result: list[LinearItem] = []
    restores: list[LinearItem] = []
    for item in items:
        if isinstance(item, ops.Op) and item in overwrites:
            (save, restore), flag, skip = _make_backup_ops(item), next(unused_flags), Label()
            result += [save, _make_fill_op(flag, True)]
            restores[:0] = [Goto(skip, unless=flag), restore, skip]
        result.append(item)
    return result, Rollback([_make_fill_op(flags, False)], restores)


def _make_backup_ops(op: ops.Op) -> tuple[ops.Op, ops.Op]:
    """The operations that save and restore what `op` overwrites.

    The gather fails on an index that is out of range, before the scatter has written anything.
    """
    backup = Tensor("backup", op.inputs[0].shape, op.output.dtype).view()
    if not isinstance(op, ops.Scatter):
        return (
            ops.make_copy_op(op.output, backup, op.sources),
            ops.make_copy_op(backup, op.output, op.sources),
        )
    indices = op.inputs[1]
    return (
        ops.Gather(inputs=(op.output, indices), outputs=(backup,), sources=op.sources),
        ops.Scatter(inputs=(backup, indices), outputs=op.outputs, sources=op.sources),
    )


def _make_fill_op(destination: View, value: bool) -> ops.Op:
    return ops.Map(inputs=(), outputs=(destination,), expr=const(value, BOOL))
