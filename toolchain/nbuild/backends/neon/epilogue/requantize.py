"""Requantizes a layer's int32 accumulators to 8 bits with one multiply-add.

Floats from 2^23 to 2^24 are consecutive integers with consecutive bit patterns. So an accumulator
that starts at the bits of the float `base` ends as the float `base + sum`, without a conversion.
Then

    (base + sum) * multiplier + (MAGIC_BIAS + zero_point - base * multiplier)

is the result in magic-bias form (see `magic_bias`), rounded once. The addend must be an integer
to be representable, so each channel's base is searched for one whose product with the multiplier
is nearly an integer. If a channel has no such base, the accumulators are converted instead.
"""

from dataclasses import dataclass

import numpy as np

from nbuild.backends.neon.epilogue.contraction import make_fma
from nbuild.backends.neon.epilogue.magic_bias import (
    MAGIC_BIAS,
    MagicBiasValue,
    has_constant_parameters,
    has_frequent_ties,
    peel_clamps,
)
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dtypes import F32, F64, I32, QUANTIZED_TYPES
from nbuild.ir.expr import Expr, arg, bitcast, cast, const
from nbuild.ir.tensor import View

_INTEGER_BINADE = 2**23  # floats from here to twice this value are one apart
_BASE_CANDIDATE_COUNT = 2048
_MAX_ADDEND_ERROR = 4e-5  # in quantization steps: float32's own rounding error on 8-bit values


@dataclass(frozen=True)
class Requantization:
    node: Expr  # the `quantize` node that `value` replaces
    value: MagicBiasValue
    constants: tuple[np.ndarray, ...]  # per channel; the arguments after the epilogue's own
    accumulator_offsets: np.ndarray  # per channel


def match_requantization(
    epilogue: BoundExpr, low: np.ndarray, high: np.ndarray
) -> Requantization | None:
    """Match `quantize(accumulator * factor)` as the accumulator's only use.

    `low` and `high` bound each channel's accumulator.
    """
    accumulator = arg(0, I32)
    matches = [
        (node, factor)
        for node in epilogue.expr.list_nodes()
        if (factor := _match_factor(node, epilogue.views)) is not None
    ]
    if len(matches) != 1:
        return None
    ((node, factor),) = matches
    without_node = epilogue.expr.rewrite(lambda other: node.args[2] if other == node else other)
    if accumulator in without_node.list_nodes():
        return None
    scale, zero_point = float(node.args[1].value), int(node.args[2].value)
    multiplier = (np.broadcast_to(factor, low.shape) / scale).astype(F32).astype(F64)
    if not np.all((multiplier >= 0) & (multiplier < 1e6)):
        return None
    minimum = (low * multiplier).min() + zero_point - 1
    maximum = (high * multiplier).max() + zero_point + 1
    # The odd part of the zero point is added after the rounding, or ties would round to odd.
    odd_part = zero_point % 2 if has_frequent_ties(multiplier[multiplier > 0]) else 0
    addend, index = MAGIC_BIAS + zero_point - odd_part, len(epilogue.views)
    base = _search_bases(multiplier, low, high)
    if base is None:
        biased = make_fma(cast(accumulator, F32), arg(index, F32), const(addend, F32))
        constants, offsets = [multiplier], np.zeros(low.shape, np.int64)
    else:
        biased = make_fma(bitcast(accumulator, F32), arg(index, F32), arg(index + 1, F32))
        constants = [multiplier, addend - np.rint(base * multiplier)]
        # With a large bias, `base` itself is outside the binade; only `base + sum` is inside.
        binade_bits = int(np.float32(_INTEGER_BINADE).view(I32))
        offsets = (base - _INTEGER_BINADE).astype(np.int64) + binade_bits
    biased = biased + odd_part if odd_part else biased
    value = MagicBiasValue(biased, *peel_clamps(node)[1:], (minimum, maximum))
    return Requantization(node, value, tuple(values.astype(F32) for values in constants), offsets)


def _match_factor(node: Expr, views: tuple[View | None, ...]) -> np.ndarray | None:
    """Return the scalar or per-channel `factor` if `node` is `quantize(accumulator * factor)`."""
    is_quantize = node.op == "quantize" and node.dtype in QUANTIZED_TYPES
    if not (is_quantize and has_constant_parameters(node)):
        return None
    value, accumulator = peel_clamps(node)[0], cast(arg(0, I32), F32)
    if value == accumulator:
        return np.ones(1)
    if value.op != "mul" or value.args[0] != accumulator:
        return None
    factor = value.args[1]
    if factor.op == "const":
        return np.full(1, factor.value, F64)
    view = views[factor.value] if factor.op == "arg" else None
    values = view.channel_values if view else None
    return None if values is None else values.astype(F64)


def _search_bases(multiplier: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray | None:
    min_base, max_base = _INTEGER_BINADE - low, 2 * _INTEGER_BINADE - 1 - high
    if np.any(min_base > max_base) or np.any(multiplier > 1):
        return None
    multiplier = np.maximum(multiplier, 1e-30)[:, None]
    products = np.ceil(min_base[:, None] * multiplier) + np.arange(_BASE_CANDIDATE_COUNT)
    bases = np.clip(np.rint(products / multiplier), min_base[:, None], max_base[:, None])
    errors = np.abs(bases * multiplier - np.rint(bases * multiplier))
    best = errors.argmin(axis=1)[:, None]
    if np.take_along_axis(errors, best, 1).max() > _MAX_ADDEND_ERROR:
        return None
    return np.take_along_axis(bases, best, 1)[:, 0]
