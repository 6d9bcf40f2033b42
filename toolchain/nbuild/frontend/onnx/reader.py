"""Reads an ONNX file and its external data, and identifies files of other formats."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from nbuild.errors import NbuildError
from nbuild.frontend.onnx.limits import MAX_MODEL_BYTES
from nbuild.frontend.onnx.structure import list_subgraphs, walk_nodes
from nbuild.frontend.onnx.tensors import decode_storage_type

_EXPORT = "Export the model to ONNX first."
_UNPACK = "Unpack it first."
_FILE_SIGNATURES = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the model with `git lfs pull`.",
    rb"(\xef\xbb\xbf)?\s*<": "an HTML or XML page. Download the raw file, not its web page.",
    rb"PK\x03\x04": f"a zip archive, such as a PyTorch or Keras checkpoint. {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a Python pickle, such as a PyTorch checkpoint. {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file, such as a Keras model. {_EXPORT}",
    rb".{4}TFL3": "a TensorFlow Lite model. Convert it to ONNX first, with tf2onnx.",
    rb".{4}ORTM": "in ONNX Runtime's .ort format. Use the .onnx file that it was made from.",
    rb"GGUF": f"a GGUF file. {_EXPORT}",
    rb'.{4}\0{4}\{"': f"a safetensors file, which has weights and no graph. {_EXPORT}",
    rb"\x93NUMPY": "a NumPy array.",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": f"compressed (gzip or similar). {_UNPACK}",
    rb".{257}ustar": f"a tar archive. {_UNPACK}",
    rb"\x89PNG|\xff\xd8\xff": "an image.",
    rb"(\xef\xbb\xbf)?[\t\n\r -~]+\Z": "text, such as JSON. nbuild reads binary .onnx files.",
}


class _ExternalRange(NamedTuple):
    location: str  # relative to the directory of the model file
    offset: int
    length: int


def read_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """Return the model at `path`, with its external data loaded."""
    model = parse_model(Path(path))
    load_external_data(model, Path(path))
    return model


def parse_model(path: Path) -> onnx.ModelProto:
    """Return the model at `path`, without its external data."""
    with _translate_os_errors(path):
        _check_model_size(path, path.stat().st_size)
        if not path.is_file():
            raise NbuildError(f"{path} is a directory or a device, not an ONNX file")
        content = path.read_bytes()
    try:
        model = onnx.ModelProto.FromString(content)
        if model.HasField("graph") and model.opset_import:
            return model
    except DecodeError:
        pass
    raise NbuildError(f"{path} {_describe_invalid_file(content[:512])}")


def load_external_data(model: onnx.ModelProto, path: Path) -> list[str]:
    """Load the external tensors of the model from `path`. Return their files' relative paths."""
    tensors = [
        tensor
        for tensor in _iterate_stored_tensors(model)
        if tensor.data_location == onnx.TensorProto.EXTERNAL
    ]
    with _translate_os_errors(path):
        ranges = [_resolve_external_range(tensor, path) for tensor in tensors]
        _check_model_size(path, path.stat().st_size + sum(length for _, _, length in ranges))
        for tensor, (location, offset, length) in zip(tensors, ranges, strict=True):
            with (path.parent / location).open("rb") as file:
                file.seek(offset)
                tensor.raw_data = file.read(length)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return sorted({location for location, _, _ in ranges})


def count_stored_elements(model: onnx.ModelProto) -> int:
    """Return the element count that the tensors declare, capped at what a file can contain."""
    return min(sum(map(_count_elements, _iterate_stored_tensors(model))), MAX_MODEL_BYTES)


@contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NbuildError(f"cannot read {error.filename or path}: {error.strerror}") from error


def _check_model_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_MODEL_BYTES:
        raise NbuildError(
            f"{path} is too large: the limit is {MAX_MODEL_BYTES >> 30} GiB, with its external "
            f"data; got {byte_count:,} bytes"
        )


def _describe_invalid_file(header: bytes) -> str:
    if not header:
        return "is empty (0 bytes). Export or download it again."
    for signature, description in _FILE_SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            return f"is not an ONNX model: it is {description}"
    if header.startswith(b"\x08"):  # the tag of `ir_version`, the first field of every model
        return (
            "starts like an ONNX model, but is truncated or corrupt, or nests its graphs "
            "past the limit. Export or download it again."
        )
    return f"is not an ONNX model, or is corrupt. {_EXPORT}"


def _resolve_external_range(tensor: onnx.TensorProto, model_path: Path) -> _ExternalRange:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    subject = f"the external data file {entries.get('location', '')!r} of tensor {tensor.name!r}"
    try:
        location = Path(os.fsdecode(bytes(entries.get("location", ""), "utf-8")))
        file = Path(os.path.realpath(model_path.parent / location))
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0))
    except (TypeError, ValueError) as error:
        raise NbuildError(f"{subject} has a corrupt name, offset or length") from error
    # In a download cache, the model and its data are both symlinks into one other directory.
    if not any(
        map(file.is_relative_to, (model_path.parent.resolve(), model_path.resolve().parent))
    ):
        raise NbuildError(f"{subject} is outside the model's directory. Put it beside the model.")
    # ONNX forbids these, and a bundle could neither copy such a file nor detect its changes.
    if location.is_absolute() or ".." in location.parts:
        raise NbuildError(f"{subject} needs a relative name without '..'. Save the model again.")
    if not file.is_file():
        raise NbuildError(f"{subject} is missing. Put it beside {model_path.name}.")
    available = file.stat().st_size - offset
    if offset < 0 or not 0 <= length <= available:
        raise NbuildError(f"{subject} is truncated. Export or download it again.")
    if not length:
        length = min(
            available, _count_elements(tensor) * decode_storage_type(tensor.data_type).itemsize
        )
    return _ExternalRange(str(location), offset, length)


def _count_elements(tensor: onnx.TensorProto) -> int:
    return max(math.prod(tensor.dims), 0)


def _iterate_stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    bodies = (model.graph.node, *(function.node for function in model.functions))
    nodes = [node for body in bodies for node in walk_nodes(body)]
    for graph in (model.graph, *(graph for node in nodes for graph in list_subgraphs(node))):
        yield from graph.initializer
        yield from _iterate_sparse_parts(graph.sparse_initializer)
    defaults = (attribute for function in model.functions for attribute in function.attribute_proto)
    for attribute in (*defaults, *(attribute for node in nodes for attribute in node.attribute)):
        if attribute.type == onnx.AttributeProto.TENSOR:
            yield attribute.t
        elif attribute.type == onnx.AttributeProto.SPARSE_TENSOR:
            yield from _iterate_sparse_parts([attribute.sparse_tensor])


def _iterate_sparse_parts(tensors: Iterable[onnx.SparseTensorProto]) -> Iterator[onnx.TensorProto]:
    return (part for tensor in tensors for part in (tensor.values, tensor.indices))
