"""Cuts a graph from the front, by turning some of its tensors into inputs."""

import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

import onnx

from nbuild.errors import NbuildError
from nbuild.frontend.model import ShapeBounds
from nbuild.frontend.onnx.input_shapes import fits_declared_shape
from nbuild.frontend.onnx.inputs import format_names, get_declared_shape
from nbuild.frontend.onnx.structure import get_initializer_names
from nbuild.frontend.onnx.tensors import encode_element_type
from nbuild.globs import expand_keys, match_names
from nbuild.ir.dims import Dim, Extent
from nbuild.ir.tensor import View


def select_tensors(graph: onnx.GraphProto, option: str, globs: Sequence[str]) -> list[str]:
    """Return the tensors that `globs` match.

    A glob that matches declared outputs selects only those, for `option` "--outputs".
    """
    produced = (name for node in graph.node for name in node.output if name)
    inputs, initializers = (
        (x.name for x in graph.input),
        sorted(get_initializer_names(graph), key=str),
    )
    names = dict.fromkeys([*inputs, *initializers, *produced])
    preferred = [value.name for value in graph.output] if option == "--outputs" else []
    selected: list[str] = []
    for glob in globs:
        if glob in names:
            selected.append(glob)
        elif matches := match_names(glob, preferred) or match_names(glob, names):
            selected += (name for name in matches if name not in selected)
        else:
            similar = difflib.get_close_matches(glob, sorted(map(str, names)))
            hint = f" Did you mean {format_names(similar)}?" if similar else ""
            raise NbuildError(f"{option} names {glob!r}, which is not a tensor of the model.{hint}")
    return selected


def cut_at_inputs(
    model: onnx.ModelProto,
    names: Collection[str],
    shapes: Mapping[str, ShapeBounds],
    convert_tensor: Callable[[str], View],
) -> onnx.ModelProto:
    """Return a copy of `model` whose first inputs are the tensors `names`.

    The nodes and inputs that become unused remain. A stored or inferred shape is dropped if it
    contradicts `shapes`. `convert_tensor` imports the graph up to a tensor, for the shapes that
    ONNX cannot infer.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph, types, overrides = result.graph, _find_types(model, names), expand_keys(shapes, names)
    declared = [value for value in model.graph.input if value.name not in names]
    del graph.input[:]
    for name in dict.fromkeys(names):
        value = graph.input.add(name=name, type=types[name])
        if name in overrides and not fits_declared_shape(
            get_declared_shape(value), overrides[name]
        ):
            value.type.tensor_type.ClearField("shape")
        elif name not in overrides and get_declared_shape(value) is None:
            with suppress(NbuildError):  # the front may be what nbuild cannot convert
                value.type.CopyFrom(_describe_type(convert_tensor(name)))
    graph.input.extend(declared)
    for node in graph.node:
        node.output[:] = [f"{name}/unused" if name in names else name for name in node.output]
    for index in reversed([i for i, x in enumerate(graph.initializer) if x.name in names]):
        del graph.initializer[index]
    return result


def _describe_type(x: View) -> onnx.TypeProto:
    def describe_axis(extent: Extent) -> int | str | None:
        if not isinstance(extent, Dim):
            return extent
        return next((each.name for each in extent.symbols if each.as_extent() == extent), None)

    return onnx.helper.make_tensor_type_proto(
        encode_element_type(x.dtype), list(map(describe_axis, x.shape))
    )


def _find_types(model: onnx.ModelProto, names: Collection[str]) -> dict[str, onnx.TypeProto]:
    types = _collect_types(model.graph)
    if not all(name in types and types[name].tensor_type.HasField("shape") for name in names):
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            types |= _collect_types(onnx.shape_inference.infer_shapes(model, data_prop=True).graph)
    for name in names:
        if name not in types:
            raise NbuildError(
                f"--inputs names {name!r}, whose type the model neither stores nor implies. Cut "
                "at another tensor, or add its value_info to the model."
            )
    return types


def _collect_types(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    values = (*graph.value_info, *graph.output, *graph.input)
    stored = {
        x.name: onnx.helper.make_tensor_type_proto(x.data_type, x.dims) for x in graph.initializer
    }
    return stored | {x.name: x.type for x in values if x.type.tensor_type.elem_type}
