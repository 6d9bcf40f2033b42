"""Operations whose results depend on the order of a row's elements."""

from nbuild.backends.base import Settings
from nbuild.backends.common import make_identity, make_sort_predicate
from nbuild.backends.opencl.dialect import dialect, type_name
from nbuild.backends.opencl.kernel import make_stage
from nbuild.backends.opencl.operand import OpenCLOperand
from nbuild.backends.opencl.tile import WorkItemTile
from nbuild.backends.stage import Stage
from nbuild.ir import ops
from nbuild.ir.dtypes import BOOL, get_compute_type
from nbuild.ir.expr import arg, call, where
from nbuild.ir.tensor import coalesce_axes


def lower_cumulate(op: ops.Cumulate, settings: Settings) -> list[Stage]:
    """A work-item scans one row."""
    x, out = OpenCLOperand.from_views(coalesce_axes(op.operands, op.output.rank - 1), "x")
    tile, dtype = WorkItemTile(x.view.shape[:-1]), get_compute_type(x.dtype)
    indices = [*tile.indices, "k"]
    identity = make_identity(op.combine, dtype)
    combined = call(op.combine, arg(0, dtype), arg(1, dtype))
    stage = make_stage(
        op,
        op.kind,
        "cumulate",
        [x, out],
        tile,
        row_length=x.view.shape[-1],
        initialize=dialect(1).format_assignment(f"{type_name(dtype)} acc", identity),
        update=dialect(1).format_assignment("acc", combined, ["acc", x.format_load(indices)]),
        store=out.format_store(indices, "acc"),
    )
    return [stage]


def lower_sort(op: ops.Sort, settings: Settings) -> list[Stage]:
    """Rank sort: a work-item counts the elements that precede one element. Ties go by index."""
    x, out = OpenCLOperand.from_views(coalesce_axes(op.operands, op.output.rank - 1), "x")
    tile = WorkItemTile(x.view.shape)
    *row, column = tile.indices
    is_before = make_sort_predicate(x.dtype, op.descending)
    is_after = make_sort_predicate(x.dtype, not op.descending)
    precedes = where(arg(2, BOOL), ~is_after, is_before)
    args = [x.format_load([*row, "k"]), x.format_load(tile.indices), f"(k < {column})"]
    stage = make_stage(
        op,
        op.kind,
        "sort",
        [x, out],
        tile,
        row_length=x.view.shape[-1],
        output_count=out.view.shape[-1],
        compare=dialect(1).format_assignment("const int precedes", precedes, args),
        store=out.format_store([*row, "rank"], column),
    )
    return [stage]
