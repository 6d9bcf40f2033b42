"""Tells learned weights from hand-written filters.

A learned layer's sums carry rounding error that depends on the order of summation, so no two
engines agree in their last bits. A hand-written filter (box, Sobel, binomial, difference) sums
integers exactly in any order, or has one sign and so keeps the sign of its input.
"""

from weakref import WeakKeyDictionary

import numpy as np

from nbuild.ir.dtypes import F16, F64, FLOATS
from nbuild.ir.ops import Conv, Op
from nbuild.ir.tensor import Tensor, View

# A bias or shift up to this magnitude costs a sum of magnitude one at most 8 of its 24 bits.
MAX_ACCUMULATOR_BIAS = 256.0

# Exact weights are integers of this many bits, times a power of two. One filter alone is weaker
# evidence: a few bfloat16 weights may fit 13 bits by chance.
_LAYER_BITS, _FILTER_BITS = 13, 4
_SAMPLE_SIZE = 32  # weights of each filter that are tested before the rest

_cache: WeakKeyDictionary[Tensor, dict[tuple, bool]] = WeakKeyDictionary()


def is_learned_layer(op: Op) -> bool:
    if not isinstance(op, Conv) or not (weights := op.inputs[1]).is_constant or not weights.size:
        return False
    by_view = _cache.setdefault(weights.tensor, {})
    key = weights.shape, weights.strides, weights.offset
    if key not in by_view:
        by_view[key] = _are_learned(weights)
    return by_view[key]


def _are_learned(weights: View) -> bool:
    if weights.tensor.quant:
        return True
    values = weights.unbroadcast().array
    if not values.min() < 0 < values.max():
        return False
    size = values[0].size
    if weights.dtype not in FLOATS:
        return max(-int(values.min()), int(values.max())) > 2**_FILTER_BITS
    sample = values.flat[
        np.add.outer(np.arange(len(values)) * size, range(min(size, _SAMPLE_SIZE)))
    ]
    if _are_exact(sample.reshape(1, -1), _LAYER_BITS) and _are_exact(
        values.reshape(1, -1), _LAYER_BITS
    ):
        return False
    candidates = values[_are_exact(sample, _FILTER_BITS)].reshape(-1, size)
    if weights.dtype == F16:  # rounding makes small integers of a learned filter's tiny weights
        candidates = candidates[np.abs(candidates).max(1) >= np.finfo(F16).smallest_normal]
    return not np.any(_are_exact(candidates, _FILTER_BITS) & (np.count_nonzero(candidates, 1) > 1))


def _are_exact(rows: np.ndarray, bit_count: int) -> np.ndarray:
    """For each row: all are powers of two, or `bit_count`-bit integers times one power of two."""
    fractions, exponents = np.frexp(rows if rows.dtype == F64 else rows.astype(np.float32))
    top = exponents.max(1, keepdims=True, initial=-1100, where=rows != 0)
    with np.errstate(all="ignore"):
        integers = np.ldexp(fractions, np.maximum(exponents - top + bit_count, -1))
    are_integers = (integers == np.rint(integers)).all(1)
    return are_integers | np.isin(np.abs(fractions), (0, 0.5)).all(1)
