"""Split-K: a convolution as partial sums over ranges of its input channels.

It keeps a panel's weights in L1, and bounds the number of terms that are summed in fp16.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import TypeGuard

from nbuild.arithmetic import ceil_div
from nbuild.backends.neon.cost_model.cache import estimate_usable_bytes
from nbuild.backends.neon.kernels.im2col import needs_im2col
from nbuild.backends.neon.settings import NeonSettings
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dims import require_static
from nbuild.ir.dtypes import F16, MAX_FP16_TERMS
from nbuild.ir.expr import arg
from nbuild.ir.ops import Conv, Op
from nbuild.ir.tensor import Tensor, constant

_CHANNEL_ALIGNMENT = 16  # of the split points
_TYPICAL_PANEL_CHANNELS = 16


def propose_split_k(op: Op, settings: NeonSettings) -> Iterator[list[Op]]:
    if not _is_splittable(op):
        return
    x, min_count = op.inputs[0], _count_required_splits(op)
    depth = _get_depth(op)
    panel_bytes = depth * op.window.tap_count * _TYPICAL_PANEL_CHANNELS * x.dtype.itemsize
    l1_pressure = panel_bytes / estimate_usable_bytes(settings.target.core.caches[0])
    reuses_weights = op.output.size != op.output.shape[-1]
    counts = {min_count}
    if l1_pressure >= 0.7 and reuses_weights and settings.code_size_weight == 1:
        counts |= {max(2, min_count, round(l1_pressure * margin)) for margin in (1.3, 2, 3)}
    max_count = max(min_count, depth // _CHANNEL_ALIGNMENT)
    for count in sorted({min(count, max_count) for count in counts} - {1}):
        yield _split_channels(op, count)


def requires_split_k(op: Op) -> bool:
    """Whether one kernel would sum too many terms in fp16."""
    return _is_splittable(op) and _count_required_splits(op) > 1


def _is_splittable(op: Op) -> TypeGuard[Conv]:
    return isinstance(op, Conv) and op.groups == 1 and not needs_im2col(op)


def _get_depth(op: Conv) -> int:
    return require_static(op.inputs[0].shape[-1])


def _count_required_splits(op: Conv) -> int:
    depth, tap_count = _get_depth(op), op.window.tap_count
    if op.inputs[0].dtype != F16 or depth * tap_count <= MAX_FP16_TERMS:
        return 1
    blocks_per_split = max(1, MAX_FP16_TERMS // (_CHANNEL_ALIGNMENT * tap_count))
    return ceil_div(ceil_div(depth, _CHANNEL_ALIGNMENT), blocks_per_split)


def _split_channels(op: Conv, count: int) -> list[Op]:
    x, filters, bias = op.inputs[:3]
    depth = _get_depth(op)
    block_count = max(count, depth // _CHANNEL_ALIGNMENT)
    starts = (index * block_count // count * _CHANNEL_ALIGNMENT for index in range(count))
    # The partial sums are updated in place, which halves their cache footprint.
    partial = Tensor(op.output.tensor.name, op.output.shape, op.accumulator, is_mutable=True).view()
    parts: list[Op] = []
    for start, end in pairwise([*starts, depth]):
        is_last = end == depth
        epilogue = BoundExpr.from_op(op) if is_last else BoundExpr(arg(0, op.accumulator), (None,))
        epilogue = epilogue.add_to_result(partial, op.accumulator) if parts else epilogue
        part_bias = bias if is_last else constant(0, bias.dtype).broadcast(bias.shape)
        inputs = (*(view.slice(-1, start, end - start) for view in (x, filters)), part_bias)
        part = replace(op, inputs=inputs, outputs=op.outputs if is_last else (partial,))
        parts.append(epilogue.apply_to(part))
    return parts
