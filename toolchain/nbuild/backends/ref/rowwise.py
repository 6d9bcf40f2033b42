"""Operations along the last axis. A work item is one row, which `k` indexes."""

import math
from typing import Any

import numpy as np

from nbuild.backends import scalar_c
from nbuild.backends.base import Settings
from nbuild.backends.common import make_sort_predicate
from nbuild.backends.dialect import format_literal
from nbuild.backends.ref import kernel
from nbuild.backends.ref.kernel import RefLoopNest, RefOperand
from nbuild.backends.scalar_c import SCALAR_C
from nbuild.backends.stage import Stage
from nbuild.ir import ops
from nbuild.ir.dims import get_upper_bound
from nbuild.ir.dtypes import F64, get_compute_type
from nbuild.ir.expr import arg, cast
from nbuild.ir.tensor import coalesce_axes


def lower_softmax(op: ops.Softmax, settings: Settings) -> list[Stage]:
    exp = "nb_exp_f64" if op.accumulator == F64 else "nb_exp_fast"
    return _lower_in_double(op, cycles_per_element=60, is_log=op.log, exp=exp)


def lower_normalize(op: ops.Normalize, settings: Settings) -> list[Stage]:
    epsilon = format_literal(np.float64(op.epsilon))
    return _lower_in_double(
        op, cycles_per_element=25, subtracts_mean=op.subtracts_mean, epsilon=epsilon
    )


def lower_cumulate(op: ops.Cumulate, settings: Settings) -> list[Stage]:
    (x, out), loop_nest = _split_into_rows(op)
    indices = [*loop_nest.indices, "k"]
    term = kernel.make_wide_term(0, x, x.dtype)
    declaration = f"{SCALAR_C.types[term.dtype]} acc"
    narrowed = cast(arg(0, term.dtype), get_compute_type(x.dtype))
    return kernel.make_stages(
        op,
        "cumulate",
        [x, out],
        loop_nest,
        op.output.max_size * 4,
        row_length=x.view.shape[-1],
        initialize=kernel.format_initialization(declaration, op.combine, term.dtype),
        update=kernel.format_update("acc", op.combine, term, [x.format_load(indices)]),
        store=out.format_store(indices, narrowed, ["acc"]),
    )


def lower_sort(op: ops.Sort, settings: Settings) -> list[Stage]:
    (x, out), loop_nest = _split_into_rows(op)
    output_count, row_start = out.view.shape[-1], [*loop_nest.indices, "0"]
    loads = [scalar_c.load(x.dtype, f"x[{offset}]") for offset in "ab"]
    return kernel.make_stages(
        op,
        "sort",
        [x, out],
        loop_nest,
        x.view.max_size * 20 * math.log2(get_upper_bound(output_count) + 1),
        precedes=SCALAR_C.print(make_sort_predicate(x.dtype, op.descending), loads),
        first_input=x.format_element(row_start),
        first_output=out.format_element(row_start),
        input_stride=x.view.strides[-1],
        output_stride=out.view.strides[-1],
        row_length=x.view.shape[-1],
        output_count=output_count,
    )


def _split_into_rows(op: ops.Op) -> tuple[list[RefOperand], RefLoopNest]:
    operands = RefOperand.from_views(coalesce_axes(op.operands, op.output.rank - 1), "x")
    outer_shape = operands[0].view.shape[:-1]
    return operands, RefLoopNest(outer_shape, len(outer_shape))


def _lower_in_double(op: ops.Fused, cycles_per_element: int, **params: Any) -> list[Stage]:
    """Use the template named `op.kind`, which computes each `result` as a double."""
    operands, loop_nest = _split_into_rows(op)
    indices = [*loop_nest.indices, "k"]
    return kernel.make_stages(
        op,
        op.kind,
        operands,
        loop_nest,
        op.output.max_size * cycles_per_element,
        row_length=op.output.shape[-1],
        x=operands[0].format_load(indices),
        epilogue=kernel.format_epilogue(op, operands, indices, F64, "result"),
        **params,
    )
