"""Recipes for elementwise operators and data movement."""

import numpy as np

from support.graphs.opsets import add_clip, add_pad, add_split
from support.graphs.quantization import add_dequantize, draw_quantization_params, maybe_quantize
from support.graphs.random_graph import TracedExtent

_SINGLE_NODE_ACTIVATIONS = (
    *("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Elu", "Selu", "HardSigmoid", "HardSwish", "Erf"),
    *("Softplus", "Softsign", "Abs", "Neg", "Exp", "Sin", "Cos", "Atan", "Gelu", "Mish"),
)


def add_activation(graph, x):
    match graph.choose(
        *["relu"] * 5, "clip", "clip", "plain", "plain", "silu", "swish", "gelu", "prelu"
    ):
        case "relu":
            return graph.add("Relu", x)
        case "clip":
            return add_clip(graph, x, *graph.choose((0.0, 6.0), (-1.0, 1.0), (0.25, 0.75)))
        case "silu":
            return graph.add(
                "Mul", x, graph.add("Sigmoid", graph.choose(x, x, x, choose_operand(graph, x)))
            )
        case "swish":
            gate = add_clip(graph, graph.add("Add", x, graph.choose(3.0, 3.0, 2.0)), 0.0, 6.0)
            return graph.add("Div", graph.add("Mul", x, gate), 6.0)
        case "gelu":
            gate = graph.add(
                "Add", graph.add("Erf", graph.add("Div", x, graph.choose(2**0.5, 2**0.5, 1.5))), 1.0
            )
            return graph.add("Mul", graph.add("Mul", x, gate), 0.5)
        case "prelu" if x.rank >= 2:
            return graph.add("PRelu", x, graph.draw_normal(x.shape[1], *[1] * (x.rank - 2)))
    return graph.add(graph.choose(*_SINGLE_NODE_ACTIVATIONS), x)


def choose_operand(graph, x):
    """Return an earlier tensor, a new input or a constant that broadcasts to `x`."""
    same_shape = [tensor for tensor in graph.tensors if graph.have_equal_shapes(tensor, x)]
    if same_shape and graph.draw_bool(0.6):
        return graph.choose(*same_shape)
    shape = [graph.choose(n, 1) for n in x.shape][graph.choose(0, graph.draw_integer(0, x.rank)) :]
    shape = graph.choose(shape, shape, x.shape)
    if any(isinstance(n, TracedExtent) for n in shape):
        return maybe_quantize(graph, graph.add_random_input(*shape))
    values = graph.draw_normal(*shape)
    return (
        maybe_quantize(graph, graph.add_input(values))
        if graph.draw_bool(0.3)
        else graph.add_constant(values)
    )


def add_unary(graph, x):
    if graph.draw_bool(0.7):
        return maybe_quantize(graph, add_activation(graph, x))
    positive = graph.add("Add", graph.add("Abs", x), 0.5)
    if graph.draw_bool(0.5):
        return graph.add("Pow", positive, graph.choose(2.0, 3.0, 0.5, -0.5, -1.0, 1.7))
    return graph.add(graph.choose("Sqrt", "Log", "Reciprocal"), positive)


def add_binary(graph, x):
    operator = graph.choose("Add", "Add", "Mul", "Mul", "Sub", "Div", "Max", "Min")
    other = choose_operand(graph, x)
    a, b = graph.choose((x, other), (other, x))
    return maybe_quantize(
        graph,
        graph.add(
            operator, a, graph.add("Add", graph.add("Abs", b), 0.5) if operator == "Div" else b
        ),
    )


def is_far_from_tie(x, measure_gaps):
    """Return whether the gaps are too large for rounding error to change a comparison."""
    return not x.is_coarse and all(
        measure_gaps(array).min(initial=np.inf)
        > 1e-5 + 20 * np.abs(perturbed - array).max(initial=0)
        for array, perturbed in ((x.array, x.perturbed), *x.resized)
    )


def add_select(graph, x):
    graph.require(is_far_from_tie(x, lambda values: np.abs(values - 0.3)))
    condition = graph.add(graph.choose("Less", "Greater"), x, 0.3)
    if graph.draw_bool(0.2):
        graph.outputs.append(condition)
    if graph.draw_bool(0.3):
        return graph.add("Mul", x, graph.add("Cast", condition, to=1))
    return graph.add("Where", condition, x, choose_operand(graph, x))


def add_ranking(graph, x):
    axis = graph.draw_integer(0, x.rank - 1)
    graph.require(x.shape[axis] > 1 and graph.opset >= 10)
    graph.require(is_far_from_tie(x, lambda values: np.diff(np.sort(values, axis), axis=axis)))
    if graph.draw_bool(0.5):
        graph.outputs.append(
            graph.add(graph.choose("ArgMax", "ArgMin"), x, axis=axis, keepdims=graph.choose(0, 1))
        )
        return x
    top_values, indices = graph.add(
        "TopK", x, [graph.draw_integer(1, x.shape[axis])], axis=axis, outputs=2
    )
    graph.outputs.append(indices)
    return top_values


def add_integer_arithmetic(graph, x):
    graph.require(is_far_from_tie(x, lambda values: np.abs(values * 4 - np.rint(values * 4))))
    integers = graph.add("Cast", graph.add("Mul", x, 4.0), to=graph.choose(6, 7))
    divisor = np.array(graph.choose(3, -2), integers.array.dtype)
    return graph.add("Cast", graph.add(graph.choose("Div", "Mod", "Mul"), integers, divisor), to=1)


def add_quantized_elementwise(graph, x):
    graph.require(graph.is_quantized)
    params = draw_quantization_params(graph, x)
    a, b = (
        graph.add("QuantizeLinear", tensor, *params) for tensor in (x, choose_operand(graph, x))
    )
    if graph.draw_bool(0.3):
        return add_dequantize(
            graph,
            graph.add("Where", graph.add_input(graph.draw_normal(*x.shape[-1:]) > 0), a, b),
            params,
        )
    return add_dequantize(graph, graph.add(graph.choose("Min", "Max"), a, b), params)


def add_float16_layers(graph, x):
    graph.require(x.rank)
    half, depth = graph.add("Cast", x, to=10), x.shape[-1]
    weights = graph.draw_normal(depth, graph.choose(1, 7, 16), std=depth**-0.5).astype(np.float16)
    if graph.draw_bool(0.5):
        half = graph.add(
            "MatMul", half, graph.add_input(weights) if graph.draw_bool(0.5) else weights
        )
    half = graph.add(
        graph.choose("Relu", "Tanh", "Softmax"), graph.add("Add", half, np.float16(0.25))
    )
    graph.outputs += [half] * graph.draw_bool(0.3)
    return graph.add("Cast", half, to=1)


def add_transpose(graph, x):
    graph.require(x.rank > 1)
    last, first = [0, *range(2, x.rank), 1], [0, x.rank - 1, *range(1, x.rank - 1)]
    return graph.add(
        "Transpose", x, perm=graph.choose(last, first, graph.rng.permutation(x.rank).tolist())
    )


def add_reshape(graph, x):
    shape, axis = list(x.shape), graph.draw_integer(0, x.rank - 1)
    if graph.draw_bool(0.5):
        stop = graph.draw_integer(axis + 1, x.rank)
        shape[axis:stop] = [-1]
    else:
        factor = graph.choose(*(n for n in range(1, 9) if shape[axis] % n == 0))
        shape[axis : axis + 1] = [factor, shape[axis] // factor]
    graph.require(len(shape) <= 5)
    return maybe_quantize(graph, graph.add("Reshape", x, shape))


def add_slice(graph, x):
    axis = graph.draw_integer(0, x.rank - 1)
    start = graph.draw_integer(0, x.shape[axis] // 2)
    stop = graph.draw_integer(start + 1, x.shape[axis])
    if graph.opset < 10:
        return graph.add("Slice", x, starts=[start], ends=[stop], axes=[axis])
    step = graph.choose(1, 1, 2, -1, -2)
    span = ([start], [stop]) if step > 0 else ([stop], [graph.choose(start, -(2**62))])
    return graph.add("Slice", x, *span, [axis - x.rank], [step])


def add_split_and_concat(graph, x):
    axis = graph.draw_integer(0, x.rank - 1)
    split_index = graph.draw_integer(1, x.shape[axis] - 1)
    first, second = add_split(graph, x, axis, [split_index, x.shape[axis] - split_index])
    graph.tensors.append(first)
    parts = [
        graph.choose(second, add_unary(graph, second)),
        graph.choose(first, add_unary(graph, first)),
    ]
    return maybe_quantize(
        graph, graph.add("Concat", *parts, *[first] * graph.draw_bool(0.3), axis=axis)
    )


def add_concat(graph, x):
    others = [tensor for tensor in graph.tensors if graph.have_equal_shapes(tensor, x)]
    return maybe_quantize(
        graph,
        graph.add("Concat", x, graph.choose(x, *others), axis=graph.draw_integer(0, x.rank - 1)),
    )


def add_expansion(graph, x):
    graph.require(x.rank)
    if graph.draw_bool(0.4):
        return add_pad(
            graph, x, graph.rng.integers(-1, 3, 2 * x.rank).tolist(), graph.choose(0.0, -1.5)
        )
    if graph.draw_bool(0.5):
        return graph.add("Tile", x, [graph.choose(1, 1, 2) for _ in x.shape])
    return graph.add("Expand", x, [graph.choose(1, 3) if n == 1 else n for n in x.shape])


def add_gather(graph, x):
    axis = graph.draw_integer(0, x.rank - 1)
    length = x.shape[axis]
    indices = np.asarray(graph.rng.integers(-length, length, graph.choose((), (3,), (9,), (2, 2))))
    return graph.add(
        "Gather", x, graph.add_input(indices) if graph.draw_bool(0.5) else indices, axis=axis
    )


def add_scatter(graph, x):
    axis = graph.draw_integer(0, x.rank - 1)
    shape = list(x.shape)
    shape[axis] = 1
    indices = graph.rng.integers(0, x.shape[axis], shape)
    return graph.add(
        "ScatterElements", x, graph.add_input(indices), graph.draw_normal(*shape), axis=axis
    )


RECIPES = {
    add_quantized_elementwise: 1,
    add_float16_layers: 1,
    add_binary: 6,
    add_unary: 4,
    add_transpose: 3,
    add_reshape: 3,
    **dict.fromkeys((add_slice, add_split_and_concat, add_concat), 2),
    **dict.fromkeys(
        (add_select, add_ranking, add_integer_arithmetic, add_expansion, add_gather, add_scatter), 1
    ),
}
