"""Materializes the padding along the row, which `kernels.im2col` requires."""

from dataclasses import replace

import numpy as np

from nbuild.arithmetic import ceil_div
from nbuild.backends.neon.isa.multiply_accumulate import DOT_DEPTH
from nbuild.backends.neon.isa.vector_types import VECTOR_BYTES
from nbuild.backends.neon.kernels.im2col import is_shallow
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dtypes import get_compute_type
from nbuild.ir.evaluate import get_identity
from nbuild.ir.expr import const
from nbuild.ir.ops import Conv, Op, Pool
from nbuild.ir.padding import materialize_padding
from nbuild.ir.tensor import constant


def pad_input_rows(op: Conv | Pool) -> list[Op]:
    """Return the copies that pad the input, then `op` without padding along the row."""
    x, extents, order = op.inputs[0], list(op.output.shape[1:-1]), None
    row_axis = len(op.window.size) - 1
    if isinstance(op, Conv) and is_shallow(op):
        is_planar = x.strides[-2] == 1 and op.input_channels > 1 and op.window.size[-1] > 2
        elements_per_tap = 1 if is_planar else op.input_channels
        op = _extend_filters(op, ceil_div(DOT_DEPTH, elements_per_tap))
        if not (is_planar or x.permute((-2, -1)).is_dense):
            order = tuple(range(x.rank))
        if order or any(op.window.get_padding(row_axis, x.shape[-2], extents[-1])):
            # Extra pixels let every load be a full vector.
            extents[-1] += ceil_div(VECTOR_BYTES, op.window.strides[-1] * elements_per_tap)
    is_max = isinstance(op, Pool) and op.combine == "max"
    value = get_identity("max", get_compute_type(x.dtype)) if is_max else op.input_zero_point
    fill = BoundExpr(const(value, x.dtype), ())
    copies, x, window = materialize_padding(x, op.window, tuple(extents), fill, [row_axis], order)
    copies = [replace(copy, sources=op.sources, backend=op.backend) for copy in copies]
    return [*copies, replace(op, inputs=(x, *op.inputs[1:]), window=window)]


def _extend_filters(op: Conv | Pool, min_tap_count: int) -> Conv | Pool:
    """Append zero taps along the row, up to `min_tap_count`."""
    x, filters = op.inputs[:2]
    if (missing := min_tap_count - op.window.size[-1]) <= 0:
        return op
    padded = np.pad(filters.array, [(0, 0)] * (x.rank - 2) + [(0, missing), (0, 0)])
    window = replace(op.window, size=padded.shape[1:-1])
    return replace(op, inputs=(x, constant(padded), *op.inputs[2:]), window=window)
