"""Runs the float model and its quantized variants so that their outputs are comparable.

Both get the same random draws. Where the data decides a shape, as in NonMaxSuppression, a variant
continues from the float model's values, so its outputs have the same rows. The error before that
decision is measured on those values, which are temporary outputs of the model.
"""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy

import numpy as np
import onnx

from nbuild.data.arrays import NamedArrays
from nbuild.data.schema import DynamicAxis, TensorSpec
from nbuild.verification.onnx_reference.editing import detach_tensors
from nbuild.verification.onnx_reference.perturbation import DataflowAnalysis
from nbuild.verification.onnx_reference.random_draws import RandomDraws, has_random_nodes
from nbuild.verification.onnx_reference.session import OnnxSession

Columns = dict[str, list[np.ndarray]]  # for each tensor, its value on each sample


def expose_decision_inputs(model: onnx.ModelProto) -> list[str]:
    """Make the inputs of discontinuous operators outputs of `model`, and return their names."""
    names = DataflowAnalysis(model).list_decision_inputs(model.graph)
    output_names = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=x) for x in names if x not in output_names)
    return names


def run_samples(model: onnx.ModelProto, samples: Sequence[NamedArrays]) -> Iterator[NamedArrays]:
    draws = RandomDraws()
    if has_random_nodes(model):
        draws.replace_nodes(model := deepcopy(model))
    session = OnnxSession(model)
    return (draws.run(session.run, sample, index) for index, sample in enumerate(samples))


def run_model(
    model: onnx.ModelProto,
    samples: Sequence[NamedArrays],
    pinned: Mapping[str, Sequence[np.ndarray]] = {},
) -> Columns:
    """The consumers of the outputs in `pinned` read those values instead of the computed ones."""
    names = {}
    if pinned:
        specs = [_describe_values(name, values[0]) for name, values in pinned.items()]
        new_names = detach_tensors(model := deepcopy(model), specs)
        for value in model.graph.output:
            value.name = new_names.get(value.name, value.name)
        names = {new: old for old, new in new_names.items()}
    feeds = [x | {name: pinned[name][i] for name in pinned} for i, x in enumerate(samples)]
    results = list(run_samples(model, feeds))
    return {names.get(name, name): [result[name] for result in results] for name in results[0]}


def _describe_values(name: str, example: np.ndarray) -> TensorSpec:
    """Return the spec of any array with the type and the rank of `example`."""
    axes = tuple(DynamicAxis(index, f"{name}[{index}]", 0) for index in range(example.ndim))
    return TensorSpec(name, (1,) * example.ndim, example.dtype, dynamic_axes=axes)
