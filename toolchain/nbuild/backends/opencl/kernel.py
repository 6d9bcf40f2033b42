"""The parts of every OpenCL kernel: the epilogue with its store, and the stage."""

import math
from collections.abc import Sequence
from typing import Any

from nbuild.backends.opencl.dialect import dialect, format_width_suffix
from nbuild.backends.opencl.operand import OpenCLOperand
from nbuild.backends.opencl.tile import WorkItemTile
from nbuild.backends.stage import Code, Stage
from nbuild.ir import ops
from nbuild.ir.dtypes import F16, DType, get_short_name
from nbuild.ir.expr import Expr
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import Tensor, View

ROW_ACCUMULATOR = "acc[row]"  # in opencl/accumulate.c.j2

# Not measured: they only give the stages of one plan relative costs.
_MULTIPLY_ADDS_PER_CYCLE, _ELEMENTS_PER_CYCLE = 32, 2


def format_epilogue(
    op: ops.Op,
    expr: Expr,
    values: Sequence[str],
    operands: Sequence[OpenCLOperand],
    tile: WorkItemTile,
) -> str:
    """Return statements that store `expr(*values, *operands[:-1])` to `operands[-1]`."""
    *inputs, out = operands
    loads = [operand.format_load(tile.indices, tile.lanes) for operand in inputs]
    printed = dialect(tile.width).print(expr, [*values, *loads], prefix="v")
    lines = [*printed.statements]
    if _checks_overflow(op, out):
        overflows = f"nb_overflows_half{format_width_suffix(tile.width)}({printed.value})"
        lines.append(f"if ({overflows}) atomic_cmpxchg(failed_step, 0u, (uint)step_number);")
    return "\n".join([*lines, out.format_store(tile.indices, printed.value, tile.lanes)])


def _checks_overflow(op: ops.Op, out: OpenCLOperand) -> bool:
    """Return False for the intermediate stages of `op`, which write float32 or copy bits."""
    return op.checks_overflow and out.dtype == F16


def allocate_temporary(op: ops.Op, shape: Shape, dtype: DType) -> View:
    """Return a tensor that one stage of `op` writes and a later one reads."""
    return Tensor(op.output.tensor.name, shape, dtype).view()


def make_stage(
    op: ops.Op,
    name: str,
    template: str,
    operands: Sequence[OpenCLOperand],
    tile: WorkItemTile,
    views: Sequence[View] | None = None,
    **params: Any,
) -> Stage:
    """`views` have the addresses of `operands`, and the shapes to report. They default to op's."""
    *inputs, output = views or op.operands
    variant = f"opencl_{name}_{get_short_name(output.dtype)}_{tile.height}x{tile.width}"
    params = {"operands": operands, "tile": tile, "checks_indices": False, **params}
    params["checks_overflow"] = _checks_overflow(op, operands[-1])
    multiply_adds = op.multiply_adds if output == op.output else 0
    element_count = sum(view.unbroadcast().max_size for view in (*inputs, output))
    return Stage(
        code=Code(variant, f"opencl/{template}.c.j2", params),
        inputs=tuple(inputs),
        outputs=(output,),
        work=math.prod(tile.item_counts),
        cycles=multiply_adds / _MULTIPLY_ADDS_PER_CYCLE + element_count / _ELEMENTS_PER_CYCLE,
        multiply_adds=multiply_adds,
        sources=op.sources,
    )
