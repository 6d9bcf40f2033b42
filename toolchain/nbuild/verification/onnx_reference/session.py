"""An in-process ONNX Runtime session, with the workarounds applied."""

import ctypes
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from nbuild.data.arrays import NamedArrays
from nbuild.data.dtypes import parse_dtype
from nbuild.frontend.onnx.reader import read_model
from nbuild.verification.onnx_reference.workarounds import apply_workarounds, lower_versions

_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_BFLOAT16_TYPE_NAME, _BFLOAT16_ELEMENT_TYPE = "tensor(bfloat16)", 16


def make_session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1  # results must not depend on the core count
    options.log_severity_level = 4  # errors arrive as exceptions
    options.add_session_config_entry("session.disable_prepacking", "1")
    return options


class OnnxSession:
    def __init__(
        self, model: Path | onnx.ModelProto, options: onnxruntime.SessionOptions | None = None
    ) -> None:
        """With `options` that save the optimized model, only the declared versions are changed."""
        is_saved = options is not None and options.optimized_model_filepath
        self._session = onnxruntime.InferenceSession(
            _rewrite_model(model, lower_versions if is_saved else apply_workarounds),
            options or make_session_options(),
            providers=["CPUExecutionProvider"],
            enable_fallback=False,
        )

    def run(self, feed: NamedArrays) -> NamedArrays:
        """Return the outputs by name. Entries of `feed` that are not inputs are ignored."""
        session, inputs = self._session, {}
        for spec in (*session.get_inputs(), *session.get_overridable_initializers()):
            if (value := feed.get(spec.name)) is None:
                continue
            # A literal from --const has no declared type or shape.
            if value.size == 1 and value.ndim != len(spec.shape):
                value = np.full([n if isinstance(n, int) else 1 for n in spec.shape], value.item())
            element_type = spec.type.removeprefix("tensor(").removesuffix(")")
            inputs[spec.name] = np.asarray(
                value, parse_dtype(_NUMPY_NAMES.get(element_type, element_type))
            )
        outputs = session.get_outputs()
        if any(spec.type == _BFLOAT16_TYPE_NAME for spec in (*session.get_inputs(), *outputs)):
            ort_inputs = {name: _to_ort_value(value) for name, value in inputs.items()}
            results = list(map(_from_ort_value, session.run_with_ort_values(None, ort_inputs)))
        else:
            results = session.run(None, inputs)
        return dict(zip((spec.name for spec in outputs), results, strict=True))


def _rewrite_model(
    model: Path | onnx.ModelProto, rewrite: Callable[[onnx.ModelProto], bool]
) -> Path | bytes:
    """An unmodified file is loaded by its path, which needs less memory."""
    proto = read_model(model) if isinstance(model, Path) else deepcopy(model)
    return proto.SerializeToString() if rewrite(proto) or not isinstance(model, Path) else model


def _to_ort_value(array: np.ndarray) -> onnxruntime.OrtValue:
    """ONNX Runtime cannot convert a bfloat16 array, so its bits are passed as uint16."""
    array = np.asarray(array, order="C")
    if array.dtype.name != "bfloat16":
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    bits = array.view(np.uint16)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _BFLOAT16_ELEMENT_TYPE)


def _from_ort_value(value: onnxruntime.OrtValue) -> np.ndarray:
    if value.data_type() != _BFLOAT16_TYPE_NAME:
        return value.numpy().copy()
    bits = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(bits, parse_dtype("bfloat16")).reshape(value.shape())
