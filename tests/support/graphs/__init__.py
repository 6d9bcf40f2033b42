"""Seeded random ONNX graphs: branches, shared tensors, odd sizes, and the patterns that fuse."""

import numpy as np

from support.graphs import (
    control_flow,
    convolutions,
    elementwise,
    exactness,
    reductions,
    runtime_shapes,
)
from support.graphs.dynamic_graph import DynamicGraph
from support.graphs.quantization import maybe_quantize
from support.graphs.random_graph import CHANNEL_COUNTS, RandomGraph

_RECIPES = convolutions.RECIPES | elementwise.RECIPES | reductions.RECIPES | control_flow.RECIPES


def generate_graph(seed):
    """Return the model with its inputs, and a `TracedTensor` for each of its outputs."""
    graph = RandomGraph(seed)
    _add_nodes(graph, _draw_input_shape, _RECIPES | exactness.RECIPES)
    return graph.make_case(f"seed {seed}"), graph.outputs


def generate_dynamic_graph(seed):
    """Like `generate_graph`, but each input and expected output is a list, for successive runs."""
    graph = DynamicGraph(seed)
    _add_nodes(graph, _draw_dynamic_shape, _RECIPES | runtime_shapes.RECIPES)
    return graph.make_case(f"seed {seed}"), list(map(graph.list_runs, graph.outputs))


def _add_nodes(graph, draw_shape, recipes):
    probabilities = np.array(list(recipes.values())) / sum(recipes.values())
    while not graph.tensors:
        with graph.try_recipe():
            graph.tensors.append(maybe_quantize(graph, graph.add_random_input(*draw_shape(graph))))
    results, recipe_count = [], graph.draw_integer(1, 7)
    while len(results) < recipe_count:
        with graph.try_recipe():
            x = graph.tensors[-1] if graph.draw_bool(0.75) else graph.choose(*graph.tensors)
            y = graph.rng.choice(list(recipes), p=probabilities)(graph, x)
            graph.require(y.array.size <= graph.max_elements)
            graph.tensors.append(y)
            results.append(y)
    used_names = {name for node in graph.nodes for name in node.input}
    computed = [y for y in results if y not in graph.inputs]
    graph.outputs += [
        y for y in computed if y.name not in used_names or y is results[-1] or graph.draw_bool(0.1)
    ]
    graph.outputs = list({y.name: y for y in graph.outputs}.values())


def _draw_input_shape(graph):
    batch, channel_count = graph.choose(1, 1, 1, 2), graph.choose(*CHANNEL_COUNTS)
    max_extents = graph.choose((20, 20), (20, 20), (12, 12), (8, 40), (40,), (30,), (), (6, 6, 6))
    if graph.is_large:
        deep = (graph.choose(130, 384, 601), (9, 9))
        wide = (graph.choose(1, 3, 8, 16, 24, 33), (64, 64))
        channel_count, max_extents = graph.choose(
            deep, wide, wide, (graph.choose(1, 2, 5), (3000,)), (channel_count, (700,))
        )
    shape = (batch, channel_count, *(graph.draw_integer(1, limit) for limit in max_extents))
    graph.require(np.prod(shape) <= graph.max_elements // 2)
    return shape


def _draw_dynamic_shape(graph):
    """Those of a static graph are the upper bounds. A sequence may have its channels last."""
    shape = list(_draw_input_shape(graph))
    axes = [axis for axis in range(2, len(shape)) if shape[axis] > 2]
    axes = graph.choose(axes, axes, axes[-1:], axes[:1])
    for axis in axes:
        shape[axis] = graph.draw_extent(shape[axis])
    if not axes or graph.draw_bool(0.15):
        shape[0] = graph.draw_extent(graph.choose(3, 4) if shape[2:] else graph.choose(9, 40))
    if len(shape) == 3 and graph.draw_bool(0.5):
        shape[1:] = shape[2], shape[1]
    return shape
