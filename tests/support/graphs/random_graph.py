"""Builds a random ONNX graph node by node, while ONNX Runtime computes each node's value.

Each tensor also has a perturbed value, which gets rounding noise at every node. Its deviation
bounds the error of a correct engine, so the tolerance adapts to each graph's conditioning.
"""

from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import onnx
from nbuild.verification.onnx_reference.session import OnnxSession
from onnx import helper, numpy_helper

from support.model_cases import ModelCase, make_value_info

CHANNEL_COUNTS = (1, 2, 3, 4, 5, 7, 8, 8, 12, 16, 16, 17, 24, 32, 32, 40, 64)

_NOISE_ULPS = 2.5  # of a float tensor's largest magnitude
_FLIP_RATE = 0.03  # the fraction of quantized values that round the other way
_QUANTIZING_PREFIXES = ("Quantize", "QLinear", "QGemm", "DynamicQuantize")


class RecipeRejectedError(Exception):
    """A recipe does not apply to its input tensor, or its result is ill-conditioned."""


class TracedExtent(int):
    """An extent that differs among the sizes of a `DynamicGraph`. Its value is the first."""

    def __new__(cls, sizes, tensor=None, axis=None):
        extent = super().__new__(cls, sizes[0])
        extent.sizes, extent.tensor, extent.axis = tuple(sizes), tensor, axis
        return extent


@dataclass(frozen=True, eq=False)
class TracedTensor:
    name: str
    array: np.ndarray
    perturbed: np.ndarray
    is_coarse: bool = False  # it depends on quantization or on rounding to float16
    scale: float | None = None  # its quantization scale, if it is dequantized
    is_exact: bool = False  # every order of summation gives these bits
    resized: tuple = ()  # the array and its perturbed value at the other sizes, if it has any

    @property
    def shape(self):
        shapes = (array.shape for array, _ in self.resized)
        return tuple(
            TracedExtent(sizes, self, axis) if len(set(sizes)) > 1 else sizes[0]
            for axis, sizes in enumerate(zip(self.array.shape, *shapes, strict=True))
        )

    @property
    def rank(self):
        return self.array.ndim

    def select_size(self, index):
        """Return the static tensor of one size."""
        has_own = index and self.resized
        array, perturbed = self.resized[index - 1] if has_own else (self.array, self.perturbed)
        return replace(self, array=array, perturbed=perturbed, resized=())

    def describe_mismatch(self, actual):
        """Describe how `actual` exceeds the tolerance, or return None if it does not."""
        if (actual.shape, actual.dtype) != (self.shape, self.array.dtype):
            return (
                f"{actual.dtype}{list(actual.shape)} should be {self.array.dtype}{list(self.shape)}"
            )
        if not actual.size:
            return None
        expected = self.array.astype(float)
        error = np.abs(actual - expected)
        deviation = np.abs(self.perturbed - expected)
        abs_max = np.abs(expected).max()
        step = self.scale or float(self.array.dtype.kind != "f")
        if self.is_exact:
            max_error = max_rms = 0
        elif self.is_coarse:
            max_error = 3 * deviation.max() + 1.01 * step + (0 if step else 0.02 * abs_max)
            max_rms = 2 * _compute_rms(deviation) + (
                0.1 * step + 1e-3 * abs_max if expected.size >= 64 else max_error
            )
        else:
            max_error = max_rms = 30 * deviation.max() + (0 if step else 2e-5 * abs_max + 1e-6)
        if error.max() <= max_error and _compute_rms(error) <= max_rms:
            return None
        return (
            f"off by up to {error.max():.3g} (allowed {max_error:.3g}) with an RMS of "
            f"{_compute_rms(error):.3g} (allowed {max_rms:.3g}), in values up to {abs_max:.3g}"
        )


def _compute_rms(x):
    return np.sqrt(np.mean(x**2))


class RandomGraph:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.is_quantized = self.draw_bool(0.35)
        self.is_large = self.draw_bool(0.2)  # large enough for cascades and split-K
        self.max_elements = 80_000 if self.is_large else 16_000  # of a tensor
        self.opset = (
            self.choose(13, 17, 21) if self.is_quantized else self.choose(8, 10, 11, 13, 18, 21)
        )
        self.nodes, self.inputs, self.constants, self.tensors, self.outputs = [], [], [], [], []
        self._name_count = 0
        self._adds_noise, self._is_exact = True, False

    def draw_bool(self, probability):
        return bool(self.rng.random() < probability)

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def draw_integer(self, low, high):
        self.require(low <= high)
        return int(self.rng.integers(low, high + 1))

    def require(self, condition):
        if not condition:
            raise RecipeRejectedError

    def draw_normal(self, *shape, std=1):
        self.require(np.prod(shape) <= 4 * self.max_elements)
        return np.asarray(self.rng.standard_normal(shape) * std, np.float32)

    def make_name(self):
        self._name_count += 1
        return f"v{self._name_count}"

    def add_input(self, array):
        self.inputs.append(TracedTensor(self.make_name(), array, array))
        return self.inputs[-1]

    def add_random_input(self, *shape, std=1):
        return self.add_input(self.draw_normal(*shape, std=std))

    def have_equal_shapes(self, a, b):
        return a.shape == b.shape

    def add_constant(self, values):
        """float64 values become float32."""
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(TracedTensor(self.make_name(), array, array))
        return self.constants[-1]

    @contextmanager
    def try_recipe(self):
        """Roll the graph back if the block raises RecipeRejectedError."""
        lists = self.nodes, self.inputs, self.constants, self.tensors, self.outputs
        lengths = list(map(len, lists))
        try:
            yield
        except RecipeRejectedError:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]

    @contextmanager
    def disable_noise(self, is_exact=False):
        """Nodes of the block get no noise or range check. `is_exact` sets their tolerance to 0."""
        self._adds_noise, self._is_exact = False, is_exact
        try:
            yield
        finally:
            self._adds_noise, self._is_exact = True, False

    def add(self, operator, *operands, outputs=1, captures=(), **attributes):
        """Add a node, and return its results. `captures` are what its subgraphs read."""
        operands = [
            x if x is None or isinstance(x, TracedTensor) else self.add_constant(x)
            for x in operands
        ]
        domain, _, op_type = operator.rpartition(".")
        names = [self.make_name() for _ in range(outputs)]
        input_names = [x.name if x else "" for x in operands]
        node = helper.make_node(op_type, input_names, names, domain=domain, **attributes)
        used = list(dict.fromkeys(filter(None, (*operands, *captures))))
        variables = [x for x in used if x not in self.constants]
        constants = [x for x in used if x not in variables]
        try:
            session = OnnxSession(self.make_model([node], variables, constants, names))
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise RecipeRejectedError from error
        results = self._evaluate_node(node, session, variables)
        self.require(all(x.array.size for x in results))
        self.nodes.append(node)
        return results if outputs > 1 else results[0]

    def _evaluate_node(self, node, session, variables):
        try:
            arrays = session.run({x.name: x.array for x in variables})
            perturbed_arrays = session.run({x.name: x.perturbed for x in variables})
        except Exception as error:
            raise RecipeRejectedError from error
        self.require(all(x.shape == perturbed_arrays[name].shape for name, x in arrays.items()))
        is_quantizing = node.op_type.startswith(_QUANTIZING_PREFIXES)
        is_coarse = (
            is_quantizing
            or any(x.is_coarse for x in variables)
            or arrays[node.output[0]].dtype == np.float16
        )
        return [
            self._perturb_result(
                TracedTensor(name, arrays[name], perturbed_arrays[name], is_coarse),
                is_quantizing,
                bool(variables),
            )
            for name in node.output
        ]

    def _perturb_result(self, tensor, is_quantizing, is_variable):
        array, perturbed = tensor.array, tensor.perturbed
        self.require(array.size <= 4 * self.max_elements)
        if not array.size:
            return tensor
        if not self._adds_noise:
            return replace(tensor, is_exact=self._is_exact)
        self.require(np.isfinite(array).all())
        abs_max = np.abs(array.astype(float)).max()
        self.require(abs_max < 1e6 or array.dtype.kind != "f")
        if is_variable and array.dtype.kind == "f":
            perturbed = perturbed + self.draw_normal(
                *array.shape, std=_NOISE_ULPS * float(np.finfo(array.dtype).eps) * abs_max
            )
        elif is_quantizing and array.ndim:
            flips = self.rng.choice(
                [-1, 0, 1], array.shape, p=[_FLIP_RATE / 2, 1 - _FLIP_RATE, _FLIP_RATE / 2]
            )
            flips.flat[self.draw_integer(0, flips.size - 1)] = 1
            perturbed = np.clip(
                perturbed + flips, np.iinfo(array.dtype).min, np.iinfo(array.dtype).max
            )
        deviation = np.abs(perturbed.astype(float) - array).max()
        self.require(deviation <= (0.08 if tensor.is_coarse else 1e-4) * abs_max + is_quantizing)
        return replace(tensor, perturbed=np.asarray(perturbed, array.dtype))

    def _describe_input(self, tensor):
        return make_value_info(tensor.name, tensor.array)

    def make_model(self, nodes, inputs, constants, outputs):
        graph = helper.make_graph(
            nodes,
            "random",
            list(map(self._describe_input, inputs)),
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [numpy_helper.from_array(x.array, x.name) for x in constants],
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def make_case(self, name):
        model = self.make_model(
            self.nodes, self.inputs, self.constants, [x.name for x in self.outputs]
        )
        return ModelCase(name, model, {x.name: x.array for x in self.inputs})
