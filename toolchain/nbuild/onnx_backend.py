"""Implements ONNX's backend interface, which ONNX's conformance tests use.

Keywords are those of `nbuild.build`, such as `target`. A model is compiled on its first run, for
the shapes of those inputs, or for the ranges in `dim` and `shape`. One build serves outputs of any
data-dependent size. An input is constant at build time only if it determines a setting, or a size
that neither the graph nor `max_extent` bounds.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend import base

from nbuild import api
from nbuild.bundle.bundle import Bundle
from nbuild.data.arrays import NamedArrays
from nbuild.errors import NbuildError
from nbuild.frontend.onnx.importer import InputDependentShapeError, convert_model
from nbuild.frontend.onnx.structure import get_initializer_names


def make_feed(model: onnx.ModelProto, inputs: Any) -> NamedArrays:
    """`inputs` is a mapping by name, a sequence in the model's order, or a single array."""
    initializers = get_initializer_names(model.graph)
    names = [value.name for value in model.graph.input if value.name not in initializers]
    if not isinstance(inputs, Mapping):
        arrays = inputs if isinstance(inputs, Sequence) else [inputs]
        if len(arrays) != len(names):
            raise NbuildError(f"inputs must have {len(names)} arrays; got {len(arrays)}.")
        inputs = dict(zip(names, arrays, strict=True))
    if any(value.type.WhichOneof("value") != "tensor_type" for value in model.graph.input):
        raise NbuildError("the model has a non-tensor input, and only tensors are supported.")
    return {
        name: numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for name, x in inputs.items()
    }


def find_constant_inputs(
    model: onnx.ModelProto, feed: NamedArrays, max_extent: int | None = None
) -> NamedArrays:
    """Return the inputs whose values the build needs, or which override an initializer."""
    shapes, initializers = (
        {name: x.shape for name, x in feed.items()},
        get_initializer_names(model.graph),
    )
    constants = {name: x for name, x in feed.items() if name in initializers}
    while True:
        try:
            convert_model(model, shapes, constants, max_extent=max_extent)
            return constants
        except InputDependentShapeError as error:
            if not error.inputs:
                raise
            constants |= {name: feed[name] for name in error.inputs}


class PreparedModel(base.BackendRep):
    """Caches its bundle until a shape that has no range, or a constant input, changes."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model, self._options = model, {"selftest": False, **options}
        self._cached: tuple[Bundle, dict[str, tuple[int, ...]], NamedArrays] | None = None

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The keyword `seed` is that of the model's random operators."""
        feed = make_feed(self._model, inputs)
        bundle, constants = self._get_or_build_bundle(feed)
        variables = {name: x for name, x in feed.items() if name not in constants}
        results = bundle.run(variables, seed=kwargs.get("seed", 0))
        names = [output.name for output in bundle.outputs]
        return base.namedtupledict("Outputs", names)(*(results[name] for name in names))

    def _get_or_build_bundle(self, feed: NamedArrays) -> tuple[Bundle, NamedArrays]:
        has_ranges = self._options.get("dim") or self._options.get("shape")
        shapes = {} if has_ranges else {name: x.shape for name, x in feed.items()}
        if self._cached:
            bundle, cached_shapes, constants = self._cached
            if shapes == cached_shapes and all(
                np.array_equal(feed[k], x) for k, x in constants.items()
            ):
                return bundle, constants
        required = find_constant_inputs(self._model, feed, self._options.get("max_extent"))
        constants = {name: x.copy() for name, x in required.items()}
        bundle = api.build(self._model, const=constants, **{"shape": shapes, **self._options})
        self._cached = bundle, shapes, constants
        return bundle, constants


class OnnxBackend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise NbuildError(f"device must be 'CPU'; got {device!r}.")
        # ONNX's test runner passes its tolerances on to the backend.
        return PreparedModel(model, {k: v for k, v in kwargs.items() if k not in ("rtol", "atol")})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        input_infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        output_infos = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(
            helper.make_graph([node], "node", input_infos, output_infos), opset_imports=[opset]
        )
        return cls.prepare(model, device, **kwargs).run(feed)


is_compatible = OnnxBackend.is_compatible
prepare = OnnxBackend.prepare
run_model = OnnxBackend.run_model
run_node = OnnxBackend.run_node
supports_device = OnnxBackend.supports_device
