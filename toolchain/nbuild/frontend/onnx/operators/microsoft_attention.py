"""The com.microsoft attention operators.

Queries, keys and values that are split into heads have shape `[batch, heads, sequence, head size]`.
"""

import math
from collections.abc import Sequence

from nbuild.frontend.common.axes import broadcast_to, extend_rank, require_shape
from nbuild.frontend.common.constants import generate_indices
from nbuild.frontend.common.elementwise import add_all
from nbuild.frontend.common.extent_folding import compare_equal
from nbuild.frontend.common.indexing import take
from nbuild.frontend.common.matmul import matmul
from nbuild.frontend.common.movement import (
    Region,
    Span,
    crop_region,
    make_selector,
    pad,
    reshape_axes,
    reshape_checked,
    split,
    stack,
)
from nbuild.frontend.common.quantization import matmul_integer_to_float
from nbuild.frontend.onnx.node import OnnxNode, check_given_together
from nbuild.frontend.onnx.registry import register
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent, get_upper_bound, maximum, minimum, require_static
from nbuild.ir.dtypes import F32, I64
from nbuild.ir.expr import Expr, call, cast, const, where
from nbuild.ir.shapes import require_static_shape
from nbuild.ir.tensor import View, constant

_MASKED_SCORE = -3.4e38  # finite, because -inf would make a fully masked row NaN
_NO_ROTARY = "no rotary embeddings"


def _split_heads(builder: Builder, x: View, head_count: int) -> View:
    if x.rank == 4:
        return x
    if x.rank != 3 or head_count < 1 or x.shape[2] % head_count:
        raise ValueError(
            "the input must have rank 3, and a hidden size that is a multiple of a positive head "
            f"count; got shape {list(x.shape)} and {head_count} heads"
        )
    return reshape_axes(builder, x, 2, 3, (head_count, x.shape[2] // head_count)).move_axis(2, 1)


def _merge_heads(builder: Builder, x: View) -> View:
    return reshape_axes(builder, x.move_axis(1, 2), 2, 4)


def _compute_attention(
    node: OnnxNode,
    query: View,
    key: View,
    value: View,
    biases: Sequence[View | None],
    sink: View | None = None,
) -> View:
    """Return `[batch, sequence, heads * head size]`. Several query heads may share a key head.

    `sink` has one more logit for each head, which only adds to the denominator of the softmax.
    """
    builder, head_size = node.builder, require_static(query.shape[3])
    scale, softcap = node.get("scale") or 1 / math.sqrt(head_size), node.get("softcap")

    def multiply_grouped(a: View, b: View) -> View:
        """Stack the query heads that share a head of `b` as the rows of one matrix."""
        (head_count, query_count), group_count = a.shape[1:3], b.shape[1]
        grouped = reshape_axes(
            builder, a, 1, 3, (group_count, head_count // group_count * query_count)
        )
        return reshape_axes(builder, builder.matmul(grouped, b), 1, 3, (head_count, query_count))

    def scale_score(score: Expr) -> Expr:
        return call("tanh", score * (scale / softcap)) * softcap if softcap else score * scale

    scores = builder.map(scale_score, multiply_grouped(query, key.move_axis(-1, -2)))
    scores = add_all(builder, scores, *biases)
    *rows_shape, key_count = scores.shape
    if sink:
        scores = builder.concat([scores, extend_rank(sink, 3).broadcast((*rows_shape, 1))], 3)
    probabilities = builder.softmax(scores, -1).slice(3, 0, key_count)
    return _merge_heads(builder, multiply_grouped(probabilities, value))


def _convert_mask_to_bias(builder: Builder, is_visible: View, masked_score: float) -> View:
    return builder.map(lambda v: where(v, 0, const(masked_score, F32)), is_visible)


def _decode_padding_mask(
    builder: Builder, mask: View, batch_size: Extent, key_indices: View
) -> View:
    """Return a bool view that broadcasts to the scores."""
    if mask.rank == 1:
        # The end of each sequence, optionally followed by the start of each.
        row_count = 2 if get_upper_bound(mask.size) == get_upper_bound(2 * batch_size) else 1
        mask = require_shape(builder, "the mask", mask, (row_count * batch_size,))
        bounds = extend_rank(builder.reshape(builder.cast(mask, I64), (row_count, batch_size)), 5)
        starts = bounds.index(0, 1) if bounds.shape[0] == 2 else constant(0, I64)
        operands = key_indices, starts, bounds.index(0, 0)
        return builder.map(lambda key, start, end: (key >= start) & (key < end), *operands)
    if mask.rank not in (2, 3):
        raise ValueError(f"the mask must have rank 1, 2 or 3; got shape {list(mask.shape)}")
    is_visible = builder.map(lambda v: v > 0, mask.unsqueeze(1))
    return is_visible if is_visible.rank == 4 else is_visible.unsqueeze(1)


def _compute_mask_biases(node: OnnxNode, mask: View | None, query: View, key: View) -> list[View]:
    """Return the terms that the padding mask and the causal mask add to the scores."""
    builder, query_count = node.builder, query.shape[2]
    key_indices, biases = generate_indices(builder, key.shape[2]), []
    if mask:
        is_visible = _decode_padding_mask(builder, mask, query.shape[0], key_indices)
        masked_score = node.get("mask_filter_value", -10000)
        biases.append(_convert_mask_to_bias(builder, is_visible, masked_score))
    if node.get("unidirectional") and get_upper_bound(query_count) > 1:
        past_length = key.shape[2] - query_count
        query_indices = generate_indices(builder, query_count).unsqueeze(1)
        is_visible = builder.map(lambda q, k: k <= q + past_length, query_indices, key_indices)
        biases.append(_convert_mask_to_bias(builder, is_visible, _MASKED_SCORE))
    return biases


def _compute_self_attention(
    node: OnnxNode, qkv: View, mask: View | None, past: View | None, attention_bias: View | None
) -> list[View]:
    builder, sizes = node.builder, node.get("qkv_hidden_sizes") or [qkv.shape[-1] // 3] * 3
    query, key, value = (_split_heads(builder, x, node["num_heads"]) for x in split(qkv, 2, sizes))
    if past:
        key, value = (builder.concat([past.index(0, i), x], 2) for i, x in enumerate((key, value)))
    biases = [*_compute_mask_biases(node, mask, query, key), attention_bias]
    result = _compute_attention(node, query, key, value, biases)
    return [result, stack(builder, [key, value], 0)] if node.has_output(1) else [result]


@register("com.microsoft.Attention", in_float32=True, restriction=_NO_ROTARY)
def attention(
    node: OnnxNode, x: View, weights: View, bias: View | None = None, mask: View | None = None,
    past: View | None = None, attention_bias: View | None = None,
) -> list[View]:  # fmt: skip
    qkv = add_all(node.builder, matmul(node.builder, x, weights), bias)
    return _compute_self_attention(node, qkv, mask, past, attention_bias)


@register("com.microsoft.QAttention", restriction=_NO_ROTARY)
def quantized_attention(
    node: OnnxNode, x: View, weights: View, bias: View, x_scale: View, weight_scale: View,
    mask: View | None = None, x_zero_point: View | None = None,
    weight_zero_point: View | None = None, past: View | None = None,
) -> list[View]:  # fmt: skip
    qkv = matmul_integer_to_float(
        node.builder, x, x_scale, x_zero_point, weights, weight_scale, weight_zero_point, bias
    )
    return _compute_self_attention(node, qkv, mask, past, None)


@register(
    "com.microsoft.MultiHeadAttention",
    in_float32=True,
    restriction="query, key and value must be separate inputs",
)
def multi_head_attention(
    node: OnnxNode, query: View, key: View, value: View, bias: View | None = None,
    mask: View | None = None, attention_bias: View | None = None, past_key: View | None = None,
    past_value: View | None = None,
) -> list[View]:  # fmt: skip
    check_given_together(past_key=past_key, past_value=past_value)
    builder, width = node.builder, query.shape[-1]
    input_biases = split(bias, 0, [width, width, bias.size - 2 * width]) if bias else [None] * 3
    query, key, value = (
        _split_heads(builder, add_all(builder, x, term) if x.rank == 3 else x, node["num_heads"])
        for x, term in zip((query, key, value), input_biases, strict=True)
    )
    if node.get("unidirectional") and query.shape[2] != 1:
        message = "unidirectional requires equal lengths; got {} queries and {} keys"
        builder.require_equal(query.shape[2], key.shape[2], message)
    if past_key and past_value:
        key, value = builder.concat([past_key, key], 2), builder.concat([past_value, value], 2)
    biases = [*_compute_mask_biases(node, mask, query, key), attention_bias]
    return [_compute_attention(node, query, key, value, biases), key, value]


def _apply_rotary_embedding(
    builder: Builder, x: View, positions: View, cos_cache: View, sin_cache: View, interleaved: bool
) -> View:
    """Rotate pairs of each head's leading features. `positions` is `[batch, sequence]`."""
    pair_count, head_size = require_static_shape((cos_cache.shape[-1], x.shape[3]))
    positions = broadcast_to(builder, "position_ids", positions, (x.shape[0], x.shape[2]))
    positions = positions.unbroadcast()
    cos, sin = (take(builder, each, 0, positions).unsqueeze(1) for each in (cos_cache, sin_cache))
    rotated, unchanged = range(2 * pair_count), range(2 * pair_count, head_size)
    if interleaved:
        features = rotated[::2], rotated[1::2], unchanged
    else:
        features = rotated[:pair_count], rotated[pair_count:], unchanged
    rows = [Span(0, length) for length in x.shape[:3]]
    regions: list[Region] = [[*rows, each] for each in features]
    real, imaginary, tail = (crop_region(x, region) for region in regions)
    parts = (
        builder.map(lambda a, b, c, s: a * c - b * s, real, imaginary, cos, sin),
        builder.map(lambda a, b, c, s: b * c + a * s, real, imaginary, cos, sin),
        tail,
    )
    return builder.assemble(x.shape, list(zip(parts, map(make_selector, regions), strict=True)))


def _compute_positions(builder: Builder, starts: View, count: Extent) -> View:
    """Return `count` consecutive positions from each of `starts`."""
    starts = builder.reshape(starts, (starts.size, 1))
    offsets = generate_indices(builder, count)
    return builder.map(lambda start, offset: cast(start, I64) + offset, starts, offsets)


@register("com.microsoft.RotaryEmbedding", in_float32=True)
def rotary_embedding(
    node: OnnxNode, x: View, position_ids: View, cos_cache: View, sin_cache: View
) -> View:
    builder, rotary_dim = node.builder, node.get("rotary_embedding_dim", 0)
    if rotary_dim and not node.get("num_heads") and x.rank == 3:
        raise ValueError(f"rotary_embedding_dim = {rotary_dim} requires a positive num_heads")
    cached_dim = 2 * require_static(cos_cache.shape[-1])
    heads = _split_heads(
        builder, x, node.get("num_heads") or require_static(x.shape[-1]) // cached_dim
    )
    head_size = require_static(heads.shape[3])
    rotary_dim = rotary_dim or head_size
    if rotary_dim % 2 or not 0 < rotary_dim <= head_size:
        raise ValueError(
            f"rotary_embedding_dim must be even and in [2, {head_size}], the head size; "
            f"got {rotary_dim}"
        )
    if cached_dim not in (rotary_dim, head_size):
        raise ValueError(
            f"to rotate {rotary_dim} features, the last axis of cos_cache must have length "
            f"{rotary_dim // 2} or half the head size; got shape {list(cos_cache.shape)}"
        )

    def repack_cache(cache: View) -> View:
        """ONNX Runtime reads rows of `rotary_dim / 2` contiguous values from a wider cache too."""
        shape = (cache.shape[0], rotary_dim // 2)
        values = reshape_axes(builder, cache, 0, 2).slice(0, 0, math.prod(shape))
        return builder.reshape(values, shape)

    caches = repack_cache(cos_cache), repack_cache(sin_cache)
    if position_ids.size == 1:
        position_ids = _compute_positions(builder, position_ids, heads.shape[2])
    interleaved = bool(node.get("interleaved"))
    result = _apply_rotary_embedding(builder, heads, position_ids, *caches, interleaved)
    return result if x.rank == 4 else _merge_heads(builder, result)


def _read_total_length(node: OnnxNode, value: View, limit: Extent) -> Extent:
    """A length that is run-time data is at most `limit`, the number of past and new keys."""
    length = node.read_extent("total_sequence_length", value)
    if node.shape_values.is_data_dependent(length):
        message = "total_sequence_length is {}, and there are only {} past and new keys"
        node.builder.require_at_most(length, limit, message)
        return node.define_extent(
            node.builder.evaluate_extents([length]), 0, get_upper_bound(limit)
        )
    return length


def _select_prompt_positions(
    builder: Builder, position_ids: View, count: Extent, is_first_prompt: Extent
) -> View:
    """Where `is_first_prompt` is 1, all positions follow from the first of `position_ids`."""
    first = reshape_axes(builder, position_ids, 0, 2).slice(0, 0, 1)
    builder.require_at_most(
        minimum(count, 1), position_ids.size, "position_ids must have at least {} element; got {}"
    )
    consecutive = _compute_positions(builder, first, count)
    if is_first_prompt == 1:
        return consecutive
    is_selected = builder.map(lambda: call("eq", const(is_first_prompt, I64), 1))
    return builder.map(where, is_selected, consecutive, builder.cast(position_ids, I64))


@register(
    "com.microsoft.GroupQueryAttention",
    in_float32=True,
    restriction="no quantized or sliding cache, Q and K norms, or QK output",
)
def group_query_attention(
    node: OnnxNode, query: View, key: View | None, value: View | None, past_key: View | None,
    past_value: View | None, last_key_indices: View, total_sequence_length: View,
    cos_cache: View | None = None, sin_cache: View | None = None, position_ids: View | None = None,
    attention_bias: View | None = None, sink: View | None = None,
) -> list[View]:  # fmt: skip
    check_given_together(key=key, value=value)
    check_given_together(past_key=past_key, past_value=past_value)
    builder, head_counts = node.builder, [node["num_heads"], *[node["kv_num_heads"]] * 2]
    if key and value:
        inputs = zip((query, key, value), head_counts, strict=True)
        query, key, value = (_split_heads(builder, x, count) for x, count in inputs)
    else:
        query, key, value = split(_split_heads(builder, query, sum(head_counts)), 1, head_counts)
    query_count, window_size = query.shape[2], node.get("local_window_size", -1)
    if window_size == 0:
        raise ValueError("local_window_size must be positive, or -1 for no window; got 0")
    past_length = past_key.shape[2] if past_key else 0
    total_length = _read_total_length(node, total_sequence_length, past_length + query_count)
    cache_length = maximum(total_length, past_length)
    # The first prompt may be padded at its end, and starts at position 0.
    is_first_prompt = compare_equal(total_length, query_count)
    last_key_indices = reshape_checked(builder, last_key_indices, query.shape[:1])
    ends = builder.map(lambda last: cast(last, I64) + 1, last_key_indices)
    starts = constant(0, I64)
    if is_first_prompt != 1:
        starts = builder.map(lambda v: (v - query_count) * (1 - is_first_prompt), ends)
    positions = _compute_positions(builder, starts, query_count)
    if node.get("do_rotary"):
        if not (cos_cache and sin_cache):
            raise ValueError("do_rotary = 1 requires cos_cache and sin_cache")
        if position_ids and is_first_prompt != 0:
            position_ids = _select_prompt_positions(
                builder, position_ids, query_count, is_first_prompt
            )
        rotation = position_ids or positions, cos_cache, sin_cache
        interleaved = bool(node.get("rotary_interleaved"))
        query = _apply_rotary_embedding(builder, query, *rotation, interleaved)
        key = _apply_rotary_embedding(builder, key, *rotation, interleaved)
    query_indices = positions.unsqueeze(1).unsqueeze(3)

    def update_cache(past: View | None, update: View) -> View:
        past = past or update.slice(2, 0, 0)
        cache = pad(builder, past, (0,) * 4, (0, 0, cache_length - past.shape[2], 0))
        return builder.scatter(cache, 2, query_indices, update)

    def is_visible(query_index: Expr, key_index: Expr, end: Expr) -> Expr:
        result = key_index < end
        if node.get("causal", 1):
            result = (key_index <= query_index) & result
        return result & (key_index > query_index - window_size) if window_size >= 0 else result

    if sink is None and node.get("smooth_softmax") == 1:
        sink = constant(0, query.dtype)
    key, value = update_cache(past_key, key), update_cache(past_value, value)
    mask = builder.map(
        is_visible, query_indices, generate_indices(builder, cache_length), extend_rank(ends, 4)
    )
    biases = [_convert_mask_to_bias(builder, mask, _MASKED_SCORE), attention_bias]
    return [_compute_attention(node, query, key, value, biases, sink), key, value]
