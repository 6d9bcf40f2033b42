"""Recipes for shape arithmetic and data-dependent extents, in a `DynamicGraph`."""

import numpy as np

from support.graphs import control_flow, elementwise, reductions
from support.graphs.dynamic_graph import MAX_EXTENT, SIZE_COUNT
from support.graphs.opsets import add_reduce
from support.graphs.random_graph import TracedExtent

_INT64_MAX = 2**63 - 1


def _choose_dynamic_axis(graph, x):
    axes = [axis for axis, extent in enumerate(x.shape) if isinstance(extent, TracedExtent)]
    graph.require(axes)
    return graph.choose(*axes)


def _add_extent(graph, x, axis):
    """Return a scalar, in one of the forms that exporters write."""
    shape = graph.add("Shape", x)
    if graph.draw_bool(0.7):
        return graph.add("Gather", shape, graph.choose(axis, axis - x.rank))
    return graph.add("Reshape", graph.add("Slice", shape, [axis], [axis + 1]), np.int64([]))


def _to_vector(graph, scalar):
    return graph.add("Reshape", scalar, [1])


def _add_positions(graph, x, axis):
    """Return the indices along `axis`, in a shape that broadcasts against `x`."""
    positions = graph.add("Range", 0, _add_extent(graph, x, axis), 1)
    shape = [0, *[1] * (x.rank - 1 - axis)]
    return graph.add("Reshape", positions, shape) if shape[1:] else positions


def add_position_encoding(graph, x):
    axis = _choose_dynamic_axis(graph, x)
    if graph.draw_bool(0.5):
        positions = graph.add("Cast", _add_positions(graph, x, axis), to=1)
        return graph.add("Add", x, graph.add("Sin", graph.add("Mul", positions, 0.125)))
    row_count = max(x.shape[axis].sizes) + graph.choose(0, 3)
    inner_shape = [1 if isinstance(n, TracedExtent) else n for n in x.shape[axis + 1 :]]
    end = _to_vector(graph, _add_extent(graph, x, axis))
    return graph.add(
        "Add", x, graph.add("Slice", graph.draw_normal(row_count, *inner_shape), [0], end)
    )


def add_length_mask(graph, x):
    axis = _choose_dynamic_axis(graph, x)
    lengths = [np.array(graph.draw_integer(0, n)) for n in x.shape[axis].sizes]
    is_valid = graph.add("Less", _add_positions(graph, x, axis), graph.add_resized_input(lengths))
    if graph.draw_bool(0.5):
        return graph.add("Where", is_valid, x, -1.0)
    return graph.add("Mul", x, graph.add("Cast", is_valid, to=1))


def add_mean_by_extent(graph, x):
    axis = _choose_dynamic_axis(graph, x)
    count = graph.add("Cast", graph.add("Add", _add_extent(graph, x, axis), 1), to=1)
    total = add_reduce(graph, "Sum", x, [axis], graph.draw_bool(0.5))
    return graph.add("Div", total, graph.choose(count, graph.add("Sqrt", count)))


def add_relative_slice(graph, x):
    axis = _choose_dynamic_axis(graph, x)
    if graph.draw_bool(0.5):
        start, stop, step = graph.choose(
            *((1, _INT64_MAX, 1), (0, -1, 1), (2, -1, 2), (-3, _INT64_MAX, 1), (0, 5, 1)),
            *((0, _INT64_MAX, 2), (1, _INT64_MAX, 3), (-1, -_INT64_MAX, -1)),
        )
        return graph.add("Slice", x, [start], [stop], [axis], [step])
    middle = _to_vector(graph, graph.add("Div", _add_extent(graph, x, axis), graph.choose(2, 3)))
    first = graph.add("Slice", x, [0], middle, [axis])
    second = graph.add("Slice", x, middle, [_INT64_MAX], [axis])
    if graph.draw_bool(0.5):
        return graph.choose(first, second)
    return graph.add("Concat", graph.add("Neg", second), first, axis=axis)


def add_last_step(graph, x):
    axis = _choose_dynamic_axis(graph, x)
    index = graph.choose(-1, graph.add("Sub", _add_extent(graph, x, axis), 1))
    return graph.add("Gather", x, index, axis=axis)


def add_frame_stacking(graph, x):
    """Pad an axis to a multiple, and split it."""
    axis, factor = _choose_dynamic_axis(graph, x), graph.choose(2, 3, 4)
    graph.require(x.rank <= 4)
    extent = _add_extent(graph, x, axis)
    count = graph.add("Div", graph.add("Add", extent, factor - 1), factor)
    padding = _to_vector(graph, graph.add("Sub", graph.add("Mul", count, factor), extent))
    zeros = np.zeros(2 * x.rank, np.int64)
    pads = graph.add(
        "Concat", zeros[: x.rank + axis], padding, *[[0]] * (x.rank - 1 - axis), axis=0
    )
    padded = graph.add("Pad", x, pads)
    return graph.add("Reshape", padded, [*x.shape[:axis], -1, factor, *x.shape[axis + 1 :]])


def add_cache_append(graph, x):
    """Concatenate along an axis that has its own bounds."""
    axis = graph.draw_integer(0, x.rank - 1)
    shape = list(x.shape)
    shape[axis] = graph.choose(graph.draw_extent(graph.choose(4, 9, 20)), 1, 3)
    past = graph.add_random_input(*shape)
    return graph.add("Concat", *graph.choose((past, x), (x, past)), axis=axis)


def add_runtime_broadcast(graph, x):
    """The other operand's extent is 1 in some runs, and that of `x` in the others."""
    axis = _choose_dynamic_axis(graph, x)
    sizes = [1 if index % 2 else n for index, n in enumerate(x.shape[axis].sizes)]
    other = graph.add_random_input(*x.shape[:axis], TracedExtent(sizes), *x.shape[axis + 1 :])
    return graph.add(graph.choose("Add", "Mul", "Max"), *graph.choose((x, other), (other, x)))


def add_filled_tensor(graph, x):
    _choose_dynamic_axis(graph, x)
    shape = graph.add("Shape", x)
    if graph.draw_bool(0.3):
        return graph.add("Sub", graph.add("ConstantOfShape", shape), x)
    mean = add_reduce(graph, "Max", x, [graph.draw_integer(0, x.rank - 1)])
    return graph.add(
        "Concat", x, graph.add("Expand", mean, shape), axis=graph.draw_integer(0, x.rank - 1)
    )


def add_causal_attention(graph, x):
    graph.require(x.rank == 3)
    keys = graph.add(
        "Transpose", reductions.add_linear(graph, x, depth := graph.choose(4, 8, 9)), perm=[0, 2, 1]
    )
    scores = graph.add("MatMul", reductions.add_linear(graph, x, depth), keys)
    is_future = graph.add(
        "Less", _add_positions(graph, scores, 1), _add_positions(graph, scores, 2)
    )
    weights = graph.add("Softmax", graph.add("Where", is_future, -30.0, scores), axis=2)
    return graph.add("MatMul", weights, x)


def add_upsampled_skip(graph, x):
    """As in a U-Net: pool, and resize to the shape of the skip connection."""
    graph.require(x.rank == 4)
    pooled = graph.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    empty, mode = np.zeros(0, np.float32), graph.choose("nearest", "linear")
    return graph.add("Add", x, graph.add("Resize", pooled, empty, empty, list(x.shape), mode=mode))


def _add_row_mask(graph, x, axis):
    """Return a condition for each index along `axis`. It is all false at one size, if it is new."""
    if x.rank > 1 and graph.draw_bool(0.5):
        scores = add_reduce(graph, "Mean", x, [i for i in range(x.rank) if i != axis], keep=False)
        graph.require(elementwise.is_far_from_tie(scores, np.abs))
        return graph.add("Greater", scores, 0.0)
    sizes = getattr(x.shape[axis], "sizes", [x.shape[axis]] * SIZE_COUNT)
    rates = (0.5, 1, 0.3, 0.5, 0)
    return graph.add_resized_input(
        [graph.rng.random(n) < p for n, p in zip(sizes, rates, strict=True)]
    )


def add_row_selection(graph, x):
    axis = graph.draw_integer(0, x.rank - 1)
    mask = _add_row_mask(graph, x, axis)
    if graph.draw_bool(0.5):
        return graph.add("Compress", x, mask, axis=axis)
    return graph.add("Gather", x, graph.add("Gather", graph.add("NonZero", mask), 0), axis=axis)


def add_masked_assignment(graph, x):
    graph.require(x.rank and elementwise.is_far_from_tie(x, lambda values: np.abs(values - 0.3)))
    indices = graph.add("Transpose", graph.add("NonZero", graph.add("Greater", x, 0.3)))
    selected = graph.add("GatherND", x, indices)
    graph.outputs += [indices] * graph.draw_bool(0.3)
    if graph.draw_bool(0.3):
        return selected
    return graph.add("ScatterND", x, indices, graph.add("Tanh", selected))


def add_top_rows(graph, x):
    axis = graph.draw_integer(0, x.rank - 1)
    graph.require(
        elementwise.is_far_from_tie(x, lambda values: np.diff(np.sort(values, axis), axis=axis))
    )
    sizes = getattr(x.shape[axis], "sizes", [x.shape[axis]] * SIZE_COUNT)
    if graph.draw_bool(0.5):
        count = graph.add_resized_input(
            [np.int64([graph.draw_integer(min(n, 1), n)]) for n in sizes]
        )
    else:
        limits = graph.add("Concat", _to_vector(graph, _add_extent(graph, x, axis)), [4], axis=0)
        count = add_reduce(graph, "Min", limits, [0])
    values, indices = graph.add("TopK", x, count, axis=axis, outputs=2)
    graph.outputs.append(indices)
    return values


def add_suppression(graph, x):
    axis = graph.draw_integer(0, x.rank - 1)
    corners = graph.add_random_input(1, x.shape[axis], 4)
    scores = graph.add_random_input(1, graph.choose(1, 1, 2), x.shape[axis])
    limit = graph.choose(3, 10, _INT64_MAX)
    selected = graph.add(
        "NonMaxSuppression", corners, scores, [limit], [0.2], [graph.choose(-9.0, 0.1)]
    )
    graph.outputs += [selected] * graph.draw_bool(0.5)
    return graph.add("Gather", x, graph.add("Gather", selected, 2, axis=1), axis=axis)


def add_unique_rows(graph, x):
    axis = graph.draw_integer(0, x.rank - 1)
    sizes = getattr(x.shape[axis], "sizes", [x.shape[axis]] * SIZE_COUNT)
    labels = graph.add_resized_input([graph.rng.integers(0, n // 2 + 1, n) for n in sizes])
    values, first_indices, *others = graph.add(
        "Unique", labels, outputs=4, sorted=graph.choose(0, 1)
    )
    graph.outputs += [values, *others][: graph.draw_integer(0, 3)]
    return graph.add("Gather", x, first_indices, axis=axis)


def add_computed_length(graph, x):
    """Slice, repeat or index an axis by a count that is an input."""
    axis = graph.draw_integer(0, x.rank - 1)
    counts = (
        graph.draw_integer(2, 9),
        graph.choose(MAX_EXTENT, 11),
        1,
        graph.draw_integer(1, 20),
        0,
    )
    count = graph.add_resized_input(list(map(np.array, counts)))
    match graph.choose("slice", "range", "expand"):
        case "slice":
            return graph.add("Slice", x, [0], _to_vector(graph, count), [axis])
        case "range":
            extent = _add_extent(graph, x, axis)
            indices = graph.add("Mod", graph.add("Range", 0, count, 1), graph.add("Add", extent, 1))
            padded = graph.add("Pad", x, [int(i == axis) for i in range(x.rank)] + [0] * x.rank)
            return graph.add("Gather", padded, indices, axis=axis)
    graph.require(x.rank <= 3)
    return graph.add(
        "Expand", x, graph.add("Concat", _to_vector(graph, count), [1] * x.rank, axis=0)
    )


RECIPES = {
    # Few dynamic tensors suit these, so they are tried more often than in a static graph.
    **dict.fromkeys((reductions.add_attention, control_flow.add_recurrent_layer), 20),
    **dict.fromkeys((reductions.add_matmul, reductions.add_einsum, control_flow.add_scan), 4),
    **dict.fromkeys((add_relative_slice, add_row_selection, add_cache_append), 5),
    **dict.fromkeys((add_position_encoding, add_computed_length), 4),
    add_causal_attention: 10,
    add_runtime_broadcast: 2,
    **dict.fromkeys((add_length_mask, add_frame_stacking, add_masked_assignment), 3),
    **dict.fromkeys((add_mean_by_extent, add_filled_tensor, add_upsampled_skip), 2),
    **dict.fromkeys((add_last_step, add_top_rows, add_suppression, add_unique_rows), 2),
}
