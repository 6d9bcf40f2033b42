"""Many small layers in one graph, so that one build checks them all."""

from dataclasses import dataclass

import numpy as np
from nbuild.ir.builder import Builder
from nbuild.ir.dtypes import BF16, BOOL, F16, F32, F64, FLOATS
from nbuild.ir.graph import Graph
from nbuild.ir.shapes import invert_permutation
from nbuild.ir.tensor import Tensor, constant

from support.interpreter import interpret

LAYOUTS = ("dense", "sliced", "transposed", "flipped", "stepped", "repeated")
TOLERANCES = {F64: 1e-12, F32: 2e-5, F16: 2e-3, BF16: 1e-2}


@dataclass
class BatchLayer:
    name: str
    inputs: list
    ops: list
    output: object
    tolerance: float | None
    each: bool


class Batch(Builder):
    """Build a layer from `input` and `weights` as with any builder, then end it with `expect`."""

    def __init__(self, seed=0):
        super().__init__()
        self.rng = np.random.default_rng(seed)
        self.layers, self.feed, self._inputs = [], {}, []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def shuffled(self, values, count):
        """`count` of the values in random order, with none left out until all have come."""
        return np.resize(self.rng.permutation(values), count).tolist()

    def random(self, shape, dtype=F32):
        if dtype in FLOATS:
            return self.rng.standard_normal(shape).astype(dtype)
        low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return self.rng.integers(low, high, shape, dtype, endpoint=True)

    def given(self, values):
        """A run-time input with these values."""
        values = np.asarray(values, order="C")
        tensor = Tensor(f"x{len(self.feed)}", values.shape, values.dtype)
        self.feed[tensor.name] = values
        self._inputs.append(tensor)
        return tensor.view()

    def input(self, shape, dtype=F32, layout="dense"):
        """A random run-time input, which lies in its buffer as `layout` says."""
        if layout == "dense" or not shape or 0 in shape:
            return self.given(self.random(shape, dtype))
        axis = self.between(0, len(shape) - 1)

        def make_resized_input(axis, length):
            return self.input((*shape[:axis], length, *shape[axis + 1 :]), dtype)

        match layout:
            case "sliced":
                last = len(shape) - 1
                return make_resized_input(last, shape[last] + 3).slice(
                    last, self.pick(0, 3), shape[last]
                )
            case "transposed":
                order = self.rng.permutation(len(shape)).tolist()
                return self.input([shape[i] for i in order], dtype).permute(
                    invert_permutation(order)
                )
            case "flipped":
                return self.input(shape, dtype).flip(axis)
            case "stepped":
                return make_resized_input(axis, 2 * shape[axis] - 1).slice(axis, 0, shape[axis], 2)
            case "repeated":
                return make_resized_input(axis, 1).broadcast(shape)

    def any_input(self, shape, dtype=F32):
        """Dense half of the time, and else in any layout."""
        return self.input(shape, dtype, self.pick("dense", self.pick(*LAYOUTS[1:])))

    def weights(self, shape, dtype=F32):
        return constant(self.random(shape, dtype))

    def expect(self, name, output, tolerance=None, each=False):
        """Floats may be off by `tolerance` of the largest value, or with `each`, of their own
        value or one. Integers may be off by `tolerance` steps."""
        name = f"{len(self.layers)}: {name}"
        self.layers.append(BatchLayer(name, self._inputs, self.ops, output, tolerance, each))
        self._inputs, self.ops = [], []

    def whole(self):
        return Graph(
            tuple(tensor for layer in self.layers for tensor in layer.inputs),
            tuple(op for layer in self.layers for op in layer.ops),
            tuple(layer.output for layer in self.layers),
            tuple(layer.name for layer in self.layers),
        )

    def check(self, outputs):
        expected = interpret(self.whole(), self.feed)
        mismatches = [
            f"{layer.name}: {mismatch}"
            for layer, reference in zip(self.layers, expected, strict=True)
            if (
                mismatch := describe_mismatch(
                    outputs[layer.name], reference, layer.tolerance, layer.each
                )
            )
        ]
        assert not mismatches, f"{len(mismatches)} layers differ:\n" + "\n".join(mismatches)


def describe_mismatch(actual, reference, tolerance=None, each=False):
    """How `actual` misses `reference`, or None. The tolerance is as for `Batch.expect`."""
    if (actual.shape, actual.dtype) != (reference.shape, reference.dtype):
        return (
            f"{actual.dtype}{list(actual.shape)} should be {reference.dtype}{list(reference.shape)}"
        )
    if reference.dtype in FLOATS:
        tolerance = TOLERANCES[reference.dtype] if tolerance is None else tolerance
        with np.errstate(invalid="ignore"):
            actual, reference = actual.astype(F64), reference.astype(F64)
        scale = 1 if each else np.abs(reference[np.isfinite(reference)]).max(initial=0)
        with np.errstate(all="ignore"):
            is_mismatch = ~np.isclose(
                actual, reference, tolerance * each, tolerance * scale, equal_nan=True
            )
    elif tolerance:
        is_mismatch = np.abs(actual.astype(np.int64) - reference) > tolerance
    else:
        is_mismatch = actual.view(f"u{actual.itemsize}") != reference.view(
            f"u{actual.itemsize}"
        )  # a true must be 1
    if not is_mismatch.any():
        return None
    first = tuple(np.argwhere(is_mismatch)[0].tolist())
    count = f"{is_mismatch.sum()} of {is_mismatch.size}"
    return f"{count} differ; at {first}: got {actual[first]}, expected {reference[first]}"
