"""Recipes for convolutions, pooling and resizing, on tensors of [batch, channels, *spatial]."""

import math

import numpy as np

from support.graphs import elementwise
from support.graphs.opsets import add_pad, add_split
from support.graphs.quantization import (
    add_dequantize,
    add_qdq_pair,
    add_weights_and_bias,
    draw_quantization_params,
    maybe_quantize,
    quantize_weights,
)
from support.graphs.random_graph import CHANNEL_COUNTS


def _draw_window(graph, x, size=None, keeps_size=False):
    rank = x.rank - 2
    graph.require(rank >= 1)
    if (
        not keeps_size and x.shape[-1] > 60 and graph.draw_bool(0.4)
    ):  # as the first layer of an audio model
        size = graph.choose(10, 16, 31, 129, 256)
        ones, padding = [1] * (rank - 1), [0] * (rank - 1) + [graph.choose(0, size // 2)]
        return {
            "kernel_shape": [*ones, size],
            "strides": [*ones, graph.choose(1, 5, size // 2)],
            "pads": padding * 2,
        }
    if keeps_size or graph.draw_bool(0.7):
        size, stride = (
            size or graph.choose(1, 1, 3, 3, 3, 5, 2),
            1 if keeps_size else graph.choose(1, 1, 2),
        )
        padding = size // 2 if keeps_size or graph.draw_bool(0.8) else 0
        return {
            "kernel_shape": [size] * rank,
            "strides": [stride] * rank,
            "pads": [padding] * 2 * rank,
        }
    sizes = [graph.choose(1, 2, 3, 3, 4, 7) for _ in range(rank)]
    window = {"kernel_shape": sizes, "strides": [graph.choose(1, 1, 2, 3) for _ in sizes]}
    if graph.draw_bool(0.25):
        # ONNX Runtime shifts a window that is smaller than its stride, where the standard does not.
        graph.require(all(np.greater_equal(sizes, window["strides"])))
        return window | {"auto_pad": graph.choose("SAME_UPPER", "SAME_LOWER", "VALID")}
    return window | {"pads": [graph.draw_integer(0, size - 1) for size in sizes * 2]}


def _draw_pool_window(graph, x):
    """Reject windows that are larger than the padded image, which ONNX Runtime may accept."""
    window = _draw_window(graph, x)
    pads = np.reshape(window.get("pads", [0, 0]), (2, -1)).sum(axis=0)
    graph.require(all(window["kernel_shape"] <= x.shape[2:] + pads))
    return window


def _maybe_dilate(graph, window):
    if "pads" in window and graph.draw_bool(0.15):
        return window | {"dilations": [graph.choose(1, 2, 3) for _ in window["strides"]]}
    return window


def _draw_groups(graph, x, filter_count):
    """Return the group count and the filter count."""
    channel_count = x.shape[1]
    if graph.draw_bool(0.6):
        return 1, filter_count
    groups = graph.choose(
        channel_count, channel_count, *(n for n in (2, 3, 4) if channel_count % n == 0)
    )
    return groups, groups * graph.choose(1, 1, 1, 2, 3 if groups == channel_count else 8)


def _add_bare_conv(graph, x, filter_count, window, groups=1):
    shape = (filter_count, x.shape[1] // groups, *window["kernel_shape"])
    weights, bias = add_weights_and_bias(graph, x, shape, 0, math.prod(shape[1:]))
    return graph.add("Conv", x, weights, *[bias] * graph.draw_bool(0.8), group=groups, **window)


def _add_epilogue(graph, x):
    x = add_batch_norm(graph, x) if graph.draw_bool(0.05 if graph.is_quantized else 0.3) else x
    if graph.draw_bool(0.1):
        graph.tensors.append(x)  # a second consumer prevents fusion
    if graph.draw_bool(0.6):
        x = elementwise.add_activation(
            graph, maybe_quantize(graph, x) if graph.draw_bool(0.3) else x
        )
    return maybe_quantize(graph, x)


def add_conv(graph, x):
    window = _maybe_dilate(graph, _draw_window(graph, x))
    groups, filter_count = _draw_groups(graph, x, graph.choose(*CHANNEL_COUNTS))
    return _add_epilogue(graph, _add_bare_conv(graph, x, filter_count, window, groups))


def add_conv_with_runtime_weights(graph, x):
    window, filter_count = _draw_window(graph, x), graph.choose(*CHANNEL_COUNTS[:9])
    weights = graph.add_input(
        graph.draw_normal(filter_count, x.shape[1], *window["kernel_shape"], std=0.2)
    )
    return graph.add("Conv", x, weights, **window)


def add_convs_with_shared_weights(graph, x):
    window = _draw_window(graph, x, 3, keeps_size=True)
    weights = graph.add_constant(
        graph.draw_normal(x.shape[1], x.shape[1], *window["kernel_shape"], std=0.1)
    )
    for _ in range(2):
        x = add_batch_norm(graph, graph.add("Conv", x, weights, **window))
    return x


def add_batch_norm(graph, x):
    graph.require(x.rank >= 2)
    scale, shift, mean, std = (graph.draw_normal(x.shape[1]) for _ in range(4))
    return graph.add("BatchNormalization", x, scale, shift, mean, std**2 + 0.3, epsilon=0.01)


def add_bottleneck(graph, x):
    pointwise, channel_count = _draw_window(graph, x, 1, keeps_size=True), x.shape[1]
    expanded_count = channel_count * graph.choose(2, 3, 6)
    y = _add_epilogue(graph, _add_bare_conv(graph, x, expanded_count, pointwise))
    y = _add_epilogue(
        graph,
        _add_bare_conv(
            graph,
            y,
            expanded_count,
            _draw_window(graph, y, graph.choose(3, 5), graph.draw_bool(0.6)),
            expanded_count,
        ),
    )
    y = maybe_quantize(
        graph,
        _add_bare_conv(
            graph,
            add_squeeze_excite(graph, y) if graph.draw_bool(0.2) else y,
            channel_count,
            pointwise,
        ),
    )
    return maybe_quantize(graph, graph.add("Add", y, x)) if graph.have_equal_shapes(y, x) else y


def add_residual_block(graph, x):
    window = _draw_window(graph, x, 3, keeps_size=True)
    y = _add_bare_conv(
        graph,
        _add_epilogue(graph, _add_bare_conv(graph, x, graph.choose(*CHANNEL_COUNTS), window)),
        x.shape[1],
        window,
    )
    return _add_epilogue(
        graph, graph.add("Add", *graph.choose((x, y := maybe_quantize(graph, y)), (y, x)))
    )


def add_squeeze_excite(graph, x):
    pointwise = _draw_window(graph, x, 1, keeps_size=True)
    mean = maybe_quantize(graph, graph.add("GlobalAveragePool", x))
    gate = _add_bare_conv(
        graph,
        _add_epilogue(graph, _add_bare_conv(graph, mean, graph.choose(2, 4, 6), pointwise)),
        x.shape[1],
        pointwise,
    )
    return maybe_quantize(
        graph,
        graph.add(
            "Mul", x, maybe_quantize(graph, graph.add(graph.choose("Sigmoid", "HardSigmoid"), gate))
        ),
    )


def add_pool(graph, x):
    operator = graph.choose("MaxPool", "MaxPool", "AveragePool", "LpPool")
    window = _draw_pool_window(graph, x)
    if operator != "LpPool" and graph.opset >= 10 and "pads" in window:
        window["ceil_mode"] = int(graph.draw_bool(0.3))
    if operator == "AveragePool":
        window["count_include_pad"] = int(graph.draw_bool(0.5))
    return maybe_quantize(graph, graph.add(operator, x, **window))


def add_global_pool(graph, x):
    graph.require(x.rank >= 3)
    return maybe_quantize(graph, graph.add(graph.choose("GlobalAveragePool", "GlobalMaxPool"), x))


def add_padded_layer(graph, x):
    graph.require(x.rank >= 3)
    before, after = (
        [0, graph.draw_bool(0.1), *graph.rng.integers(0, 3, x.rank - 2)] for _ in range(2)
    )
    mode = graph.choose("constant", "constant", "constant", "edge", "reflect")
    y = add_pad(graph, x, [int(n) for n in (*before, *after)], graph.choose(0.0, 0.0, 0.5), mode)
    return graph.choose(add_conv, add_conv, add_pool)(
        graph, maybe_quantize(graph, y) if graph.draw_bool(0.5) else y
    )


def add_conv_transpose(graph, x):
    window = _maybe_dilate(graph, _draw_window(graph, x))
    groups, filter_count = _draw_groups(graph, x, graph.choose(*CHANNEL_COUNTS[:11]))
    if graph.draw_bool(0.4) and "pads" in window:
        window["output_padding"] = [
            graph.draw_integer(0, stride - 1) for stride in window["strides"]
        ]
    shape = (x.shape[1], filter_count // groups, *window["kernel_shape"])
    weights, _ = add_weights_and_bias(graph, x, shape, 1, x.shape[1] // groups * 4)
    return _add_epilogue(
        graph,
        graph.add(
            "ConvTranspose", x, weights, graph.draw_normal(filter_count), group=groups, **window
        ),
    )


def add_resize(graph, x):
    graph.require(x.rank == 4)
    scales = [
        1.0,
        1.0,
        *graph.choose([2.0, 2.0], [graph.choose(0.5, 1.0, 1.5, 2.0, 3.0) for _ in range(2)]),
    ]
    mode = graph.choose("nearest", "linear")
    if graph.opset < 10:
        return graph.add("Upsample", x, scales=scales, mode=mode)
    if graph.opset == 10:
        return graph.add("Resize", x, scales, mode=mode)
    transforms = "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
    attributes = {
        "mode": graph.choose(mode, mode, "cubic"),
        "coordinate_transformation_mode": graph.choose(*transforms),
        "nearest_mode": graph.choose("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
    }
    empty = np.zeros(0, np.float32)
    if graph.draw_bool(0.5):
        return maybe_quantize(graph, graph.add("Resize", x, empty, scales, **attributes))
    sizes = [*x.shape[:2], graph.draw_integer(1, 20), graph.draw_integer(1, 20)]
    return maybe_quantize(graph, graph.add("Resize", x, empty, empty, sizes, **attributes))


def add_shuffle_unit(graph, x):
    graph.require(x.rank == 4 and x.shape[1] % 2 == 0)
    (batch, channel_count, *spatial), half = x.shape, x.shape[1] // 2
    identity, branch = add_split(graph, x, 1, [half, half])
    branch = _add_epilogue(
        graph,
        _add_bare_conv(
            graph, maybe_quantize(graph, branch), half, _draw_window(graph, x, 1, keeps_size=True)
        ),
    )
    pairs = graph.add(
        "Reshape", graph.add("Concat", identity, branch, axis=1), [batch, 2, half, *spatial]
    )
    mixed = graph.add("Transpose", pairs, perm=[0, 2, 1, 3, 4])
    return maybe_quantize(graph, graph.add("Reshape", mixed, [batch, channel_count, *spatial]))


def add_inception_block(graph, x):
    windows = [
        _draw_window(graph, x, graph.choose(1, 3), keeps_size=True)
        for _ in range(graph.draw_integer(1, 3))
    ]
    parts = [
        _add_epilogue(graph, _add_bare_conv(graph, x, graph.choose(*CHANNEL_COUNTS[:11]), window))
        for window in windows
    ]
    parts.insert(graph.draw_integer(0, len(parts)), x)
    return _add_epilogue(graph, graph.add("Concat", *parts, axis=1))


def add_pixel_shuffle(graph, x):
    graph.require(x.rank == 4)
    if graph.draw_bool(0.4):
        return graph.add("SpaceToDepth", x, blocksize=2)
    y = _add_bare_conv(graph, x, 4 * graph.choose(1, 3, 4), _draw_window(graph, x))
    mode = {"mode": graph.choose("DCR", "CRD")} if graph.opset >= 11 else {}
    return graph.add("DepthToSpace", y, blocksize=2, **mode)


def add_instance_norm(graph, x):
    graph.require(math.prod(x.shape[2:]) > 1)  # for one element, the result is only rounding error
    return graph.add(
        "InstanceNormalization", x, graph.draw_normal(x.shape[1]), graph.draw_normal(x.shape[1])
    )


def add_qlinear_conv(graph, x):
    graph.require(graph.is_quantized)
    window = _maybe_dilate(graph, _draw_window(graph, x))
    dtype = graph.choose(np.uint8, np.uint8, np.int8)
    groups, filter_count = _draw_groups(graph, x, graph.choose(*CHANNEL_COUNTS))
    values = graph.draw_normal(filter_count, x.shape[1] // groups, *window["kernel_shape"], std=0.2)
    params = draw_quantization_params(graph, x, dtype)
    weights = quantize_weights(graph, values, 0, graph.choose(np.int8, dtype))
    quantized = graph.add("QuantizeLinear", x, *params)
    bias = graph.rng.integers(-999, 999, filter_count, np.int32)
    output_params = draw_quantization_params(
        graph,
        graph.add("Conv", add_qdq_pair(graph, x, params), values, group=groups, **window),
        dtype,
    )
    y = graph.add(
        "QLinearConv", quantized, *params, *weights, *output_params, bias, group=groups, **window
    )
    if graph.have_equal_shapes(y, x):
        y = graph.add(
            f"com.microsoft.QLinear{graph.choose('Add', 'Mul')}",
            y,
            *output_params,
            quantized,
            *params,
            *output_params,
        )
    elif graph.draw_bool(0.3):
        y = graph.add("MaxPool", y, **_draw_pool_window(graph, y))
    elif graph.draw_bool(0.2):
        graph.outputs.append(y)
    return add_dequantize(graph, y, output_params)


def add_integer_conv(graph, x):
    graph.require(graph.is_quantized)
    window = _maybe_dilate(graph, _draw_window(graph, x))
    (groups, filter_count) = _draw_groups(graph, x, graph.choose(*CHANNEL_COUNTS))
    shape = (filter_count, x.shape[1] // groups, *window["kernel_shape"])
    weights = graph.rng.integers(0, 256, shape, np.uint8)
    weight_zero_point = np.uint8(graph.draw_integer(110, 140))
    scale, zero_point = draw_quantization_params(graph, x, np.uint8)
    quantized = graph.add("QuantizeLinear", x, scale, zero_point)
    if graph.draw_bool(0.5):
        quantized, scale, zero_point = graph.add("DynamicQuantizeLinear", x, outputs=3)
    accumulators = graph.add(
        "ConvInteger", quantized, weights, zero_point, weight_zero_point, group=groups, **window
    )
    output_scale = graph.add("Mul", scale, 0.01 / math.sqrt(math.prod(shape[1:])))
    return _add_epilogue(
        graph, graph.add("Mul", graph.add("Cast", accumulators, to=1), output_scale)
    )


def add_conv_pool_conv(graph, x):
    return add_conv(
        graph, graph.choose(add_pool, add_pool, add_global_pool)(graph, add_conv(graph, x))
    )


RECIPES = {
    add_integer_conv: 2,
    add_conv_pool_conv: 2,
    add_conv: 14,
    add_bottleneck: 4,
    add_qlinear_conv: 4,
    add_pool: 4,
    **dict.fromkeys(
        (
            add_residual_block,
            add_padded_layer,
            add_conv_transpose,
            add_resize,
            add_shuffle_unit,
            add_inception_block,
        ),
        2,
    ),
    **dict.fromkeys(
        (add_squeeze_excite, add_global_pool, add_batch_norm, add_pixel_shuffle, add_instance_norm),
        1,
    ),
    **dict.fromkeys((add_conv_with_runtime_weights, add_convs_with_shared_weights), 0.5),
}
