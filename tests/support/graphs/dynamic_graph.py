"""A random graph with dynamic axes, whose tensors are traced at several sizes at once.

The recipes see the first size. An extent that varies is a `TracedExtent`, which becomes shape
arithmetic where a recipe uses it in a shape, and a dynamic axis where it uses it for an input.
"""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from onnx import helper

from support.graphs.random_graph import (
    RandomGraph,
    RecipeRejectedError,
    TracedExtent,
    TracedTensor,
)
from support.model_cases import ModelCase

# The sizes: an odd one, the upper bounds, another one between, a tiny one, and the lower bounds.
SIZE_COUNT, _REQUIRED_SIZE_COUNT = 5, 3
MAX_EXTENT = 64

_CRASHING_IF_EMPTY = {"RNN", "GRU", "LSTM", "Scan", "Einsum", "ConvTranspose"}  # in ONNX Runtime


def parse_dims(model):
    """Return the bounds of the model's dynamic axes, which their names end with."""
    names = {x.dim_param for value in model.graph.input for x in value.type.tensor_type.shape.dim}
    return {name: tuple(map(int, name.split("_")[-2:])) for name in names - {""}}


class DynamicGraph(RandomGraph):
    def __init__(self, seed):
        super().__init__(seed)
        self.opset = max(self.opset, self.choose(11, 13, 13))
        self.max_elements //= 2  # at the first size
        self.size_indices = list(range(SIZE_COUNT))  # those that ONNX Runtime has accepted so far
        self._seed, self._dim_names = seed, {}

    def draw_extent(self, high):
        """Return a new dynamic extent."""
        low = min(self.choose(0, 0, 1, 1, 1, 2, self.draw_integer(1, max(high // 3, 1))), high - 2)
        self.require(low >= 0)
        first = min(self.draw_integer(max(low + 1, high // 3), high - 1) | 1, high - 1)
        sizes = (first, high, self.draw_integer(low + 1, high - 1), self.choose(1, low + 1), low)
        return TracedExtent([max(size, low) for size in sizes])

    def list_sizes(self, extent):
        sizes = getattr(extent, "sizes", [extent] * SIZE_COUNT)
        return [sizes[index] for index in self.size_indices]

    def have_equal_shapes(self, a, b):
        return [*map(self.list_sizes, a.shape)] == [*map(self.list_sizes, b.shape)]

    def add_random_input(self, *shape, std=1):
        if not any(isinstance(extent, TracedExtent) for extent in shape):
            return super().add_random_input(*shape, std=std)
        shapes = zip(*(getattr(n, "sizes", [n] * SIZE_COUNT) for n in shape), strict=True)
        return self.add_resized_input([self.draw_normal(*each, std=std) for each in shapes])

    def add_resized_input(self, arrays):
        first, *others = arrays
        resized = tuple((array, array) for array in others)
        self.inputs.append(TracedTensor(self.make_name(), first, first, resized=resized))
        return self.inputs[-1]

    def add_shape(self, extents):
        """Return a vector of `extents`, of which each traced one is read from its tensor."""
        parts = [
            self.add("Gather", self.add("Shape", n.tensor), [n.axis])
            if isinstance(n, TracedExtent)
            else np.int64([n])
            for n in extents
        ]
        return self.add("Concat", *parts, axis=0) if parts[1:] else parts[0]

    @contextmanager
    def try_recipe(self):
        size_indices = self.size_indices
        with super().try_recipe():
            try:
                yield
            except RecipeRejectedError:
                self.size_indices = size_indices
                raise

    def add(self, operator, *operands, **options):
        operands = [
            self.add_shape(x)
            if isinstance(x, list) and any(isinstance(n, TracedExtent) for n in x)
            else x
            for x in operands
        ]
        return super().add(operator, *operands, **options)

    def make_case(self, name):
        """The feed has a list of arrays for each input: one for each run."""
        output_names = [x.name for x in self.outputs]
        model = self.make_model(self.nodes, self.inputs, self.constants, output_names)
        for value, tensor in zip(model.graph.input, self.inputs, strict=True):
            for declared, extent in zip(
                value.type.tensor_type.shape.dim, tensor.shape, strict=True
            ):
                if isinstance(extent, TracedExtent):
                    declared.dim_param = self._name_dim(extent.sizes)
        feed = {x.name: [each.array for each in self.list_runs(x)] for x in self.inputs}
        return ModelCase(name, model, feed)

    def list_runs(self, tensor):
        """Return `tensor` in each run. The first size replaces those that were dropped."""
        return [tensor.select_size(i if i in self.size_indices else 0) for i in range(SIZE_COUNT)]

    def _name_dim(self, sizes):
        name = f"g{self._seed}_n{len(self._dim_names)}_{min(sizes)}_{max(sizes)}"
        return self._dim_names.setdefault(sizes, name)

    def _describe_input(self, tensor):
        shape = [None if isinstance(n, TracedExtent) else n for n in tensor.shape]
        element_type = helper.np_dtype_to_tensor_dtype(tensor.array.dtype)
        return helper.make_tensor_value_info(tensor.name, element_type, shape)

    def _evaluate_node(self, node, session, variables):
        results = super()._evaluate_node(node, session, variables)
        if not any(x.resized for x in variables):
            return results
        others = [results] * (SIZE_COUNT - 1)
        for index in self.size_indices[1:]:
            operands = [x.select_size(index) for x in variables]
            try:
                if node.op_type in _CRASHING_IF_EMPTY:
                    self.require(all(x.array.size for x in operands))
                others[index - 1] = super()._evaluate_node(node, session, operands)
                self.require(others[index - 1][0].rank == results[0].rank)
                self._check_definedness(node, variables, index, others[index - 1][0])
            except RecipeRejectedError:
                self.require(index >= _REQUIRED_SIZE_COUNT and self.draw_bool(0.7))
                self.size_indices = [i for i in self.size_indices if i != index]
                others[index - 1] = results
        return [
            replace(x, resized=tuple((row[k].array, row[k].perturbed) for row in others))
            for k, x in enumerate(results)
        ]

    def _check_definedness(self, node, variables, index, result):
        """Reject what ONNX Runtime accepts, but ONNX leaves undefined or nbuild documents as an
        error: a window larger than its padded input, the mean of no elements, and a computed 0
        in a shape that copies a nonzero extent."""
        attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
        if "kernel_shape" in attributes:
            space = np.array(variables[0].select_size(index).shape[2:])
            self.require(space.all())
            if node.op_type != "ConvTranspose" and b"SAME" not in attributes.get("auto_pad", b""):
                pads = np.reshape(attributes.get("pads", [0, 0]), (2, -1)).sum(axis=0)
                spans = (np.array(attributes["kernel_shape"]) - 1) * attributes.get("dilations", 1)
                self.require(all(spans < space + pads))
        operands = {x.name: x.select_size(index).array for x in variables}
        if node.op_type in ("ReduceMean", "GlobalAveragePool"):
            self.require(operands[node.input[0]].size or not result.array.size)
        if node.op_type == "Reshape" and node.input[1] in operands:
            self.require(not np.any(result.shape * (operands[node.input[1]] == 0)))
