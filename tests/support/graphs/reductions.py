"""Recipes for matrix products, reductions and norms, with variants that must not be fused."""

import numpy as np

from support.graphs import elementwise
from support.graphs.opsets import add_reduce
from support.graphs.quantization import add_weights_and_bias, maybe_quantize, quantize_weights
from support.graphs.random_graph import CHANNEL_COUNTS, TracedExtent


def _draw_axes(graph, x):
    first = graph.draw_integer(0, x.rank - 1)
    return graph.choose(
        [x.rank - 1],
        [x.rank - 1],
        [first],
        list(range(first, x.rank)),
        [first, 0][: 1 + bool(first)],
    )


def _maybe_break_pattern(graph, matching, mismatching):
    return mismatching if graph.draw_bool(0.1) else matching


def add_linear(graph, x, column_count=None):
    graph.require(x.rank)
    depth, column_count = x.shape[-1], column_count or graph.choose(*CHANNEL_COUNTS, 100)
    if x.rank == 2 and graph.draw_bool(0.6):
        weights, bias = add_weights_and_bias(graph, x, (column_count, depth), 0, depth)
        factors = {
            "alpha": _maybe_break_pattern(graph, 1.0, 0.5),
            "beta": _maybe_break_pattern(graph, 1.0, -2.0),
        }
        return maybe_quantize(graph, graph.add("Gemm", x, weights, bias, transB=1, **factors))
    weights, bias = add_weights_and_bias(graph, x, (depth, column_count), 1, depth)
    y = graph.add("MatMul", x, weights)
    return maybe_quantize(
        graph, graph.add("Add", maybe_quantize(graph, y) if graph.draw_bool(0.5) else y, bias)
    )


def add_classifier(graph, x):
    return elementwise.add_unary(
        graph, add_linear(graph, graph.add("Flatten", x, axis=graph.draw_integer(0, x.rank)))
    )


def add_matmul(graph, x):
    graph.require(x.rank >= 2)
    column_count, batch = graph.choose(*CHANNEL_COUNTS), graph.choose((), x.shape[:-2])
    if graph.draw_bool(0.5):
        other = graph.draw_normal(*batch, column_count, x.shape[-2], std=0.3)
        return graph.add("MatMul", graph.add_input(other) if graph.draw_bool(0.5) else other, x)
    return graph.add(
        "MatMul", x, graph.add_random_input(*batch, x.shape[-1], column_count, std=0.3)
    )


def add_dynamic_linear(graph, x):
    graph.require(graph.is_quantized and x.rank >= 2)
    values = graph.draw_normal(x.shape[-1], graph.choose(*CHANNEL_COUNTS), std=x.shape[-1] ** -0.5)
    weights, weight_scale, weight_zero_point = quantize_weights(
        graph, values, 1, graph.choose(np.int8, np.uint8)
    )
    if graph.draw_bool(0.5):
        quantized, scale, zero_point = graph.add("DynamicQuantizeLinear", x, outputs=3)
        accumulators = graph.add(
            "Cast",
            graph.add("MatMulInteger", quantized, weights, zero_point, weight_zero_point),
            to=1,
        )
        return graph.add("Mul", accumulators, graph.add("Mul", scale, weight_scale))
    return add_linear(graph, x)


def add_attention(graph, x):
    graph.require(x.rank == 3)
    (batch, steps, _), heads, depth = x.shape, graph.choose(1, 2, 3), graph.choose(3, 4, 8, 16)

    def add_projection(permutation):
        y = graph.add("Reshape", add_linear(graph, x, heads * depth), [batch, steps, heads, depth])
        return graph.add("Transpose", y, perm=permutation)

    scores = graph.add("MatMul", add_projection([0, 2, 1, 3]), add_projection([0, 2, 3, 1]))
    scores = graph.add("Div", scores, depth**0.5)
    if graph.draw_bool(0.5):
        scores = graph.add("Add", scores, graph.add_random_input(batch, 1, 1, steps))
    weights = graph.add("Softmax", scores, axis=_maybe_break_pattern(graph, 3, 2))
    if graph.draw_bool(0.1):
        graph.outputs.append(weights)
    mixed = graph.add(
        "Transpose", graph.add("MatMul", weights, add_projection([0, 2, 1, 3])), perm=[0, 2, 1, 3]
    )
    return add_linear(graph, graph.add("Reshape", mixed, [batch, steps, -1]))


def add_softmax(graph, x):
    axes = _draw_axes(graph, x)
    if graph.draw_bool(0.6):
        return maybe_quantize(
            graph, graph.add(graph.choose("Softmax", "LogSoftmax"), x, axis=axes[0])
        )
    maximum = add_reduce(
        graph,
        _maybe_break_pattern(graph, "Max", "Mean"),
        x,
        _maybe_break_pattern(graph, axes, _draw_axes(graph, x)),
    )
    shifted = graph.add("Sub", x, maximum)
    exponentials = graph.add("Exp", _maybe_break_pattern(graph, shifted, x))
    total = add_reduce(
        graph,
        _maybe_break_pattern(graph, "Sum", "Mean"),
        exponentials,
        _maybe_break_pattern(graph, axes, _draw_axes(graph, x)),
    )
    graph.tensors.append(graph.choose(shifted, exponentials, x, x))
    if graph.draw_bool(0.5):
        return graph.add("Sub", shifted, graph.add("Log", total))
    return graph.add(
        "Div", _maybe_break_pattern(graph, exponentials, graph.add("Exp", shifted)), total
    )


def add_norm(graph, x):
    axes = _draw_axes(graph, x)
    if graph.opset >= 17 and graph.draw_bool(0.4):
        scale, shift = (graph.draw_normal(*x.shape[axes[0] :]) for _ in range(2))
        return maybe_quantize(graph, graph.add("LayerNormalization", x, scale, shift, axis=axes[0]))
    centered = x
    if graph.draw_bool(0.7):
        centered = graph.add(
            "Sub",
            x,
            add_reduce(
                graph,
                _maybe_break_pattern(graph, "Mean", "Max"),
                x,
                _maybe_break_pattern(graph, axes, _draw_axes(graph, x)),
            ),
        )
    other = _maybe_break_pattern(graph, centered, x)
    squares = (
        graph.add("Pow", other, 2.0) if graph.draw_bool(0.5) else graph.add("Mul", other, other)
    )
    variance = add_reduce(
        graph,
        _maybe_break_pattern(graph, "Mean", "Sum"),
        squares,
        _maybe_break_pattern(graph, axes, _draw_axes(graph, x)),
    )
    deviation = graph.add("Sqrt", graph.add("Add", variance, graph.choose(1e-5, 1e-2)))
    graph.tensors.append(graph.choose(centered, deviation, x, x))
    if graph.draw_bool(0.7):
        return elementwise.add_binary(graph, graph.add("Div", centered, deviation))
    return graph.add(
        "Mul", centered, graph.add("Div", _maybe_break_pattern(graph, 1.0, 2.0), deviation)
    )


def add_reduction(graph, x):
    kind = graph.choose("Sum", "Mean", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp")
    return maybe_quantize(
        graph, add_reduce(graph, kind, x, _draw_axes(graph, x), graph.draw_bool(0.6))
    )


def add_cumsum(graph, x):
    axis = graph.draw_integer(0, x.rank - 1)
    return graph.add("CumSum", x, axis, exclusive=graph.choose(0, 1), reverse=graph.choose(0, 1))


def add_einsum(graph, x):
    graph.require(1 <= x.rank <= 5)
    labels = list("abcde"[: x.rank])
    sizes = dict(zip(labels, x.shape, strict=True)) | {"z": graph.choose(1, 3, 8)}
    other, result = (
        graph.rng.permutation(list(sizes))[: graph.draw_integer(1, len(sizes))] for _ in range(2)
    )
    equation = f"{''.join(labels)},{''.join(other)}->{''.join(result)}"
    shape = [sizes[label] for label in other]
    if any(isinstance(extent, TracedExtent) for extent in shape):
        return graph.add("Einsum", x, graph.add_random_input(*shape, std=0.3), equation=equation)
    operand = graph.draw_normal(*shape, std=0.3)
    return graph.add(
        "Einsum",
        x,
        graph.add_input(operand) if graph.draw_bool(0.5) else operand,
        equation=equation,
    )


RECIPES = {
    **dict.fromkeys((add_linear, add_norm, add_attention), 4),
    **dict.fromkeys((add_softmax, add_reduction, add_dynamic_linear), 3),
    **dict.fromkeys((add_classifier, add_matmul), 2),
    **dict.fromkeys((add_cumsum, add_einsum), 1),
}
