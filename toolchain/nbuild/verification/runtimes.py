"""Selects the reference runtime for a model file."""

from pathlib import Path

from nbuild.bundle.build_options import BuildOptions
from nbuild.bundle.interface import ModelInterface
from nbuild.data.schema import TensorSpec
from nbuild.verification.onnx_reference import OnnxRuntime
from nbuild.verification.reference_runtime import ReferenceModel, ReferenceRuntime


def describe_reference_model(
    path: Path, options: BuildOptions, interface: ModelInterface
) -> ReferenceModel:
    """Return the part of the model at `path` that a build with `options` computes."""
    constants = (TensorSpec(name, x.shape, x.dtype) for name, x in interface.constants.items())
    inputs = [spec for spec in (*interface.model_inputs, *constants) if spec.name in options.inputs]
    return ReferenceModel(path, options.outputs, inputs, options.state)


def open_reference_runtime(model: ReferenceModel) -> ReferenceRuntime:
    return OnnxRuntime(model)
