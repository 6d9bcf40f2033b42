"""Writes --mean, --scale and --channels to an ONNX model's metadata."""

import onnx

from nbuild.bundle.build_options import BuildOptions
from nbuild.driver.request import format_metadata_options


def store_preprocessing(options: BuildOptions, model: onnx.ModelProto) -> None:
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, metadata | format_metadata_options(options))
