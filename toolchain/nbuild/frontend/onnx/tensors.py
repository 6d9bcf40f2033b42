"""Converts ONNX element types and TensorProtos to NumPy dtypes and IR constants."""

from typing import TypeAlias

import numpy as np
import onnx
from onnx import numpy_helper

from nbuild.errors import NbuildError
from nbuild.frontend.onnx.node import require_constant
from nbuild.ir import dtypes
from nbuild.ir.dtypes import DType
from nbuild.ir.tensor import View, check_size, constant

StoredTensor: TypeAlias = onnx.TensorProto | onnx.SparseTensorProto


def decode_storage_type(data_type: int) -> DType:
    """Decode a `TensorProto.DataType`, including the storage-only types, such as int4."""
    if data_type not in onnx.helper.get_all_tensor_dtypes():
        raise NbuildError(f"the model has a tensor of unknown element type {data_type}")
    return onnx.helper.tensor_dtype_to_np_dtype(data_type)


def decode_element_type(data_type: int) -> DType:
    """Decode a `TensorProto.DataType` that the IR supports."""
    dtype = decode_storage_type(data_type)
    check_supported_type(dtype)
    return dtype


def encode_element_type(dtype: DType) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(dtype)


def check_supported_type(dtype: DType) -> None:
    if dtype not in dtypes.ALL_TYPES:
        raise TypeError(
            f"the element type {get_type_name(dtype)} is not supported; expected bool, an "
            "integer of 8 to 64 bits or a float of 16 to 64 bits"
        )


def get_type_name(dtype: DType) -> str:
    return "string" if dtype.hasobject else dtype.name


def widen_storage_type(name: str, x: View) -> View:
    """Convert the input `name` to int8 or float32 if it has a storage-only type."""
    if x.dtype in dtypes.ALL_TYPES:
        return x
    dtype = dtypes.I8 if "int" in x.dtype.name else dtypes.F32
    return constant(require_constant(name, x).astype(dtype))


def decode_tensor(proto: StoredTensor) -> View:
    values = proto.values if isinstance(proto, onnx.SparseTensorProto) else proto
    dtype = decode_storage_type(values.data_type)
    check_size(values.name, proto.dims, dtype)
    if dtype.hasobject or dtype.kind == "c":
        raise NbuildError(f"tensor {values.name!r} has the unsupported type {get_type_name(dtype)}")
    if values.data_location == onnx.TensorProto.EXTERNAL:
        raise NbuildError(f"the external data of tensor {values.name!r} is not loaded")
    try:
        array = numpy_helper.to_array(values)
        if isinstance(proto, onnx.SparseTensorProto):
            array = _expand_sparse_values(
                array, decode_tensor(proto.indices).array, tuple(proto.dims)
            )
    except (ValueError, TypeError, IndexError) as error:
        raise NbuildError(
            f"tensor {values.name!r} is corrupt: its data does not match its type {dtype} and its "
            f"shape {list(proto.dims)}"
        ) from error
    if dtype == dtypes.BOOL:
        array = array.view(np.uint8) != 0  # C requires every true value to be 1
    return constant(array, name=values.name or "constant")


def _expand_sparse_values(
    values: np.ndarray, indices: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    dense = np.zeros(shape, values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense
