"""Tensors in a byte stream. runtime_c/program/stream.h has the format."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nbuild.data.schema import TensorSpec

ReadBytes = Callable[[int], bytes]


def encode_tensors(arrays: Sequence[np.ndarray], specs: Sequence[TensorSpec]) -> Iterator[bytes]:
    for array, spec in zip(arrays, specs, strict=True):
        if spec.is_dynamic:
            yield struct.pack(f"<{array.ndim}Q", *array.shape)
        yield array.tobytes()


def read_tensors(read: ReadBytes, specs: Sequence[TensorSpec]) -> list[np.ndarray]:
    arrays = []
    for spec in specs:
        rank = len(spec.shape)
        shape = struct.unpack(f"<{rank}Q", read(8 * rank)) if spec.is_dynamic else spec.shape
        data = bytearray(read(math.prod(shape) * spec.dtype.itemsize))
        arrays.append(np.frombuffer(data, spec.dtype).reshape(shape))
    return arrays
