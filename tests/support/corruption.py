"""Introduces defects that `verify` and the self-test must detect."""

import numpy as np
from nbuild.frontend.onnx import importer, reader
from onnx import numpy_helper


def corrupt_initializer(monkeypatch, name, factor):
    """Scale an initializer for the compiler only: ONNX Runtime runs in another process."""

    def read_corrupted_model(path):
        model = reader.parse_model(path)
        (tensor,) = (x for x in model.graph.initializer if x.name == name)
        values = np.asarray(numpy_helper.to_array(tensor) * np.float32(factor))
        tensor.CopyFrom(numpy_helper.from_array(values, name))
        return model

    monkeypatch.setattr(importer, "parse_model", read_corrupted_model)


def patch_weights(bundle, mutate):
    weights = (bundle.path / "src/model/weights.bin").read_bytes()
    bundle.program.write_bytes(bundle.program.read_bytes().replace(weights, mutate(weights)))
