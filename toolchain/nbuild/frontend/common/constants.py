"""Constant tables of indices or coefficients, whose size the model determines."""

import math

import numpy as np

from nbuild.ir.builder import Builder
from nbuild.ir.dims import Dim, Extent, get_upper_bound
from nbuild.ir.dtypes import I32, I64, DType
from nbuild.ir.expr import cast
from nbuild.ir.shapes import get_max_shape
from nbuild.ir.tensor import View, constant

MAX_TABLE_ELEMENTS = 1 << 25
_MAX_STORED_INDICES = 4096


def check_table_size(*shape: Extent) -> None:
    """Call this before NumPy allocates a table for the upper bounds of `shape`."""
    if (size := math.prod(get_max_shape(shape))) > MAX_TABLE_ELEMENTS:
        raise ValueError(
            f"a constant table of {size:,} elements is too large: the limit is "
            f"{MAX_TABLE_ELEMENTS:,}"
        )


def arange(count: Extent, dtype: DType = I64) -> View:
    """Return 0, 1, ... from a table that is stored up to the upper bound of `count`."""
    check_table_size(count)
    return constant(np.arange(get_upper_bound(count)), dtype).slice(0, 0, count)


def generate_indices(builder: Builder, count: Extent, dtype: DType = I64) -> View:
    """As `arange`, but computed at run time if a run-time `count` has a large upper bound."""
    if not isinstance(count, Dim) or get_upper_bound(count) <= _MAX_STORED_INDICES:
        return arange(count, dtype)
    counts = builder.cumulate(constant(1, I32).broadcast((count,)), 0, "add")
    return builder.map(lambda v: cast(v - 1, dtype), counts, dtype=dtype)
