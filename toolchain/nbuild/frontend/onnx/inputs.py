"""Binds each graph input to a tensor of bounded shape, or to a constant."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx

from nbuild.errors import NbuildError
from nbuild.frontend.model import AxisBounds, ShapeBounds
from nbuild.frontend.onnx.input_shapes import UNNAMED, DeclaredShape, resolve_shapes
from nbuild.frontend.onnx.scope import check_tensor_limits
from nbuild.frontend.onnx.structure import get_initializer_names
from nbuild.frontend.onnx.tensors import decode_storage_type, get_type_name
from nbuild.globs import expand_keys, match_names
from nbuild.ir import dtypes
from nbuild.ir.dtypes import DType
from nbuild.ir.graph import Graph
from nbuild.ir.shapes import get_max_shape
from nbuild.ir.tensor import Tensor, View, constant

_MAX_LISTED_NAMES = 8


def bind_inputs(
    graph: onnx.GraphProto,
    shapes: Mapping[str, ShapeBounds],
    constants: Mapping[str, np.ndarray],
    used_names: Collection[str] | None,
    dims: Mapping[str, AxisBounds],
    sample_shapes: Sequence[Mapping[str, Sequence[int]]],
) -> dict[str, View]:
    """Return a view for each input, or only for those in `used_names` or `constants`.

    An initializer of the same name is an input's default value; only `constants` overrides it.
    """
    declarations, defaults = (
        {value.name: value for value in graph.input},
        get_initializer_names(graph),
    )
    if len(declarations) != len(graph.input):
        raise NbuildError("two of the model's inputs have the same name. Export it again.")
    for option, keys in (("--shape", shapes), ("--const", constants)):
        for key in keys:
            if not match_names(key, declarations):
                valid = format_names(name for name in declarations if name not in defaults)
                raise NbuildError(f"{option} names {key!r}, but the model's inputs are {valid}")
    names = [x for x in declarations if x not in defaults or x in shapes or x in constants]
    constant_views = {
        name: make_constant_input(declarations[name], array)
        for name, array in expand_keys(constants, names).items()
    }
    runtime_dtypes = {
        name: _get_input_dtype(value)
        for name, value in declarations.items()
        if name not in constant_views and name not in defaults
        if used_names is None or name in used_names
    }
    constant_shapes = {name: get_max_shape(view.shape) for name, view in constant_views.items()}
    resolved_shapes = resolve_shapes(
        {name: get_declared_shape(value) for name, value in declarations.items()},
        runtime_dtypes,
        expand_keys(shapes, names) | constant_shapes,
        dims,
        [expand_keys(sample, names) for sample in sample_shapes],
    )
    views = {}
    for name, dtype in runtime_dtypes.items():
        views[name] = Tensor(name, resolved_shapes[name], dtype).view()
        check_tensor_limits(name, views[name])
    return views | constant_views


def list_unused_inputs(declared: onnx.GraphProto, converted: Graph) -> list[str]:
    """Return the inputs of `declared` that `converted` lacks, except those with a default."""
    excluded = get_initializer_names(declared) | {tensor.name for tensor in converted.inputs}
    return [value.name for value in declared.input if value.name not in excluded]


def format_names(names: Iterable[str]) -> str:
    quoted = [repr(name) for name in names]
    omitted_count = len(quoted) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(quoted[:_MAX_LISTED_NAMES]) + suffix or "none"


def get_declared_shape(value: onnx.ValueInfoProto) -> DeclaredShape:
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else _get_axis_name(dim)
        for dim in value.type.tensor_type.shape.dim
    ]


def make_constant_input(value: onnx.ValueInfoProto, array: np.ndarray) -> View:
    """Return `array` in the type of the input `value`. One element takes the declared rank."""
    dtype, array = _get_input_dtype(value), np.asarray(array)
    if array.dtype.kind not in "biuf" and array.dtype not in dtypes.FLOATS:
        raise NbuildError(f"--const {value.name} must be numeric; got {array.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    is_float = dtype in dtypes.FLOATS
    if not np.all(np.isinf(converted) == np.isinf(array) if is_float else converted == array):
        raise NbuildError(f"input {value.name!r} is {dtype}, which cannot hold its --const value")
    declared = get_declared_shape(value)
    if converted.size == 1 and declared is not None:
        converted = converted.reshape((1,) * len(declared))
    return constant(converted, name=value.name)


def _get_input_dtype(value: onnx.ValueInfoProto) -> DType:
    if not value.type.HasField("tensor_type"):
        kind = (value.type.WhichOneof("value") or "missing_type").replace("_", " ")
        raise NbuildError(f"input {value.name!r} has a {kind}, and only tensors are supported")
    dtype = decode_storage_type(value.type.tensor_type.elem_type)
    if dtype not in dtypes.ALL_TYPES:
        raise NbuildError(f"input {value.name!r} has the unsupported type {get_type_name(dtype)}")
    return dtype


def _get_axis_name(dim: onnx.TensorShapeProto.Dimension) -> str:
    """Exporters have several placeholders for an unnamed axis. They do not imply equal sizes."""
    return UNNAMED if dim.dim_param in ("", "-1", "None", "*") else str(dim.dim_param)
