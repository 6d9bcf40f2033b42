"""Recipes whose results are the same in any order of summation, and recipes with outliers."""

import numpy as np

from support.graphs.opsets import add_reduce

_FLOAT, _UINT8, _INT32 = 1, 2, 6


def _draw_integer_image(graph):
    """Piecewise constant, so that many windows are flat."""
    shape = (1, graph.choose(1, 1, 3, 8, 16), graph.draw_integer(2, 4), graph.draw_integer(2, 4))
    levels = graph.choose((0, 1), (0, 1, 1, 1), (0, 255), (0, 7, 100, 1013), tuple(range(-9, 10)))
    image = (
        graph.rng.choice(levels, shape)
        .repeat(graph.draw_integer(3, 7), 2)
        .repeat(graph.draw_integer(3, 7), 3)
    )
    if graph.draw_bool(0.5):
        image = image[:, :1].repeat(shape[1], 1)
    if levels[1] == 1 and graph.draw_bool(0.5):
        return graph.add("Cast", graph.add_input(image.astype(bool)), to=_FLOAT)
    x = graph.add_input(image.astype(np.float32))
    return (
        graph.add("Mul", x, graph.choose(3.0, 255.0))
        if levels[1] == 1 and graph.draw_bool(0.3)
        else x
    )


def _apply_integer_filter(graph, x):
    size, channel_count = graph.choose(1, 3, 3, 5), x.shape[1]
    groups = graph.choose(1, 1, channel_count)
    shape = (graph.choose(channel_count, 2 * channel_count), channel_count // groups, size, size)
    weights = graph.rng.choice(
        graph.choose((1,), (-1, 0, 1), (-2, -1, 0, 1, 2), (0.25, 0.5, 1)), shape
    )
    y = graph.add(
        "Conv", x, weights.astype(np.float32), group=groups, pads=[graph.choose(0, size // 2)] * 4
    )
    divisor = max(float(np.abs(weights[0]).sum()), 1.0)
    if graph.draw_bool(0.6):
        return graph.add(
            "Div", y, graph.choose(divisor, divisor, np.full((shape[0], 1, 1), divisor))
        )
    return graph.choose(
        y, graph.add("Mul", y, 0.1), graph.add("Add", graph.add("Mul", y, 1 / 3), 0.7)
    )


def _apply_mean(graph, x):
    if graph.draw_bool(0.5):
        size = graph.choose(3, 5, 6)
        return graph.add("AveragePool", x, kernel_shape=[size] * 2, pads=[graph.choose(0, 1)] * 4)
    mean = add_reduce(graph, "Mean", x, graph.choose([3], [2], [2, 3]))
    return graph.add("Sub", x, mean) if graph.draw_bool(0.5) else mean


def _apply_discontinuity(graph, x):
    level = float(graph.rng.choice(x.array.ravel()))
    match graph.choose("compare", "round", "cast", "root", "magic", "none"):
        case "compare":
            operator = graph.choose("Greater", "Less", *["Equal"] * (graph.opset >= 11))
            return graph.add("Cast", graph.add(operator, x, level), to=_FLOAT)
        case "round":
            return graph.add(graph.choose("Floor", "Ceil"), x)
        case "cast":
            fits = x.array.min() >= 0 and x.array.max() < 256
            return graph.add("Cast", graph.add("Cast", x, to=_UINT8 if fits else _INT32), to=_FLOAT)
        case "root":
            return graph.add("Sqrt", graph.add("Sub", float(x.array.max()), x))
        case "magic":
            return graph.add("Sub", graph.add("Add", x, 1.5 * 2**23), 1.5 * 2**23)
    return x


def filter_exactly(graph, x):
    with graph.disable_noise(is_exact=True):
        y = graph.choose(_apply_integer_filter, _apply_integer_filter, _apply_mean)(
            graph, _draw_integer_image(graph)
        )
        y = _apply_discontinuity(graph, y)
    graph.outputs.append(y)
    return y if np.abs(y.array).max() < 10 else x


def standardize_flat_signal(graph, x):
    levels = graph.rng.choice([0, 1, 3, 255, 1013], (graph.draw_integer(1, 9), 1))
    with graph.disable_noise(is_exact=True):
        signal = graph.add_input(levels.repeat(graph.draw_integer(2, 200), 1).astype(np.float32))
        centered = graph.add("Sub", signal, add_reduce(graph, "Mean", signal, [1]))
        deviation = graph.add(
            "Sqrt", add_reduce(graph, "Mean", graph.add("Mul", centered, centered), [1])
        )
        graph.outputs.append(graph.add("Div", centered, graph.add("Add", deviation, 1e-8)))
    return x


def compute_local_energy(graph, x):
    """The root of a sum that is exactly zero in part of the image."""
    image = graph.draw_normal(1, 16, graph.draw_integer(12, 20), graph.draw_integer(12, 20))
    image[..., : graph.draw_integer(4, 8)] = 0
    with graph.disable_noise():
        y = graph.add("Abs", graph.add_input(image))
        for _ in range(graph.draw_integer(1, 2)):
            y = graph.add(
                "Conv", y, np.abs(graph.draw_normal(16, 16, 3, 3, std=0.01)), pads=[1] * 4
            )
    return graph.add("Sqrt", y)


def convolve_around_outlier(graph, x):
    """Only the outputs whose receptive field excludes the no-data pixel are compared."""
    size, layer_count = graph.draw_integer(12, 20), graph.draw_integer(1, 3)
    image = graph.draw_normal(1, graph.choose(1, 8, 16), size, size)
    (row, column) = graph.rng.integers(size, size=2)
    image[..., row, column] = graph.choose(-9999.0, 65535.0, 1e20, np.nan, np.inf)
    with graph.disable_noise():
        y = graph.add_input(image)
        for _ in range(layer_count):
            weights = graph.draw_normal(16, y.shape[1], 3, 3, std=0.1)
            y = graph.add(
                graph.choose("Relu", "Identity"),
                graph.add("Conv", y, weights, graph.draw_normal(16), pads=[1] * 4),
            )
    rows, columns = np.indices((size, size))
    is_clean = np.maximum(abs(rows - row), abs(columns - column)) > layer_count
    return graph.add("Where", is_clean, y, 0.0)


RECIPES = {
    filter_exactly: 7,
    standardize_flat_signal: 1,
    compute_local_energy: 1,
    convolve_around_outlier: 0.7,
}
